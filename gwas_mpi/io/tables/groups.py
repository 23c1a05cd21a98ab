"""Groups of variants, from a table of variants or a file of intervals."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.headers import list_layout
from gwas_mpi.io.tables.lists import VARIANT_NAMES
from gwas_mpi.io.tables.table import Table
from gwas_mpi.io.tables.text import lines_of
from gwas_mpi.io.tables.variants import Variants

log = logging.getLogger(__name__)
_HEADINGS = {
    "rsid": VARIANT_NAMES,
    "chromosome": ("chromosome", "chr", "chrom"),
    "start": ("start", "chromstart"),
    "end": ("end", "stop", "chromend"),
    "group": ("gene", "group", "set", "name", "gene_id", "gene_name", "symbol"),
}
"""The names that a header may give to the column of each role, the preferred one first."""
_BY_INTERVAL = ("chromosome", "start", "end", "group")
_BY_VARIANT = ("rsid", "group")
"""The roles of the columns in the two kinds of file, in their order where there is no header."""
_FILLED = r'(?i)^([\s,;"]*[^#\s,;"]|"?#(chr|chrom|chromosome|id|rsid|snp|gene)[\s,;"])'
"""A line that is neither blank nor a comment. A header may begin with #."""
_NO_GROUP = ("", ".", "NA", "-")
"""What annotation files write for a variant in no gene."""


def read_groups(path: Path, variants: Variants) -> tuple[np.ndarray, list[str]]:
    """Each variant's group, or -1, and the groups' names. A variant that is in several stays in the first listed.

    With no header, a line is `rsid group` or `chromosome start end group`. Intervals include both ends, except in a
    file named .bed, where they count from 0 and leave the end out.
    """
    numbers, columns = _read_columns(path)
    encoded = pc.dictionary_encode(columns["group"])
    names = encoded.dictionary.to_pylist()
    listed = encoded.indices.to_numpy()
    rows = np.flatnonzero(np.array([name not in _NO_GROUP for name in names])[listed])
    if "start" in columns:
        group, n_shared = _by_interval(path, variants, columns, numbers, rows, listed)
    else:
        ids = columns["rsid"].take(rows).cast(variants.rsid.type)
        group_of_row = np.append(listed[rows], -1)  # the last is for row -1, which an unlisted variant gets
        first = pc.index_in(variants.rsid, ids).fill_null(-1).to_numpy()
        last = len(ids) - 1 - pc.index_in(variants.rsid, ids[::-1]).fill_null(len(ids)).to_numpy()
        group = group_of_row[first]
        n_shared = int((group != group_of_row[last]).sum())
    if (group < 0).all():
        raise GwasError(
            f"--groups: {path} puts none of the variants ({few(variants.rsid[:6].to_pylist(), 3)}) in a group"
        )
    if n_shared:
        log.warning("%s: %d variants are in several groups, and stay in the first", path.name, n_shared)
    return group, names


def _read_columns(path: Path) -> tuple[np.ndarray, dict[str, pa.Array]]:
    """The line number of each row, and the columns by their role."""
    number = next((number for number, line in enumerate(lines_of(path), 1) if re.match(_FILLED, line)), None)
    if not number:
        raise GwasError(f"--groups: {path} is empty")
    layout = list_layout(path, number)
    first = [name.lower() for name in layout.names]
    named = {role: [first.index(name) for name in names if name in first] for role, names in _HEADINGS.items()}
    roles = next((roles for roles in (_BY_INTERVAL, _BY_VARIANT) if all(named[role] for role in roles)), None)
    if roles:
        names = [layout.names[named[role][0]] for role in roles]
    else:
        is_interval = len(first) >= 4 and first[1].isdecimal() and first[2].isdecimal()
        roles = _BY_INTERVAL if is_interval else _BY_VARIANT
        names = list(roles)
        layout = replace(layout, names=names, start=number - 1)
    table = Table(layout)
    table.load(names)
    if layout.delimiter == " " and (row := pc.index(table.trimmed(names[-1]), "").as_py()) >= 0:
        where = f"{path}, line {table.line_numbers[row]}"
        raise GwasError(f"--groups: {where}: expected rsid and gene, or chromosome, start, end and gene")
    return table.line_numbers, {role: table.trimmed(name) for role, name in zip(roles, names, strict=True)}


def _by_interval(
    path: Path,
    variants: Variants,
    columns: dict[str, pa.Array],
    numbers: np.ndarray,
    rows: np.ndarray,
    listed: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Each variant's group, and how many variants are in several. `listed` is each row's group."""
    names, chromosome = variants.chromosomes
    position = variants.position.to_numpy()
    order = np.lexsort((position, chromosome))
    edges = np.searchsorted(chromosome[order], np.arange(len(names) + 1))
    position = position[order]
    group = np.full(len(order), -1)
    shared = np.zeros(len(order), bool)
    place = {name: c for c, name in enumerate(names)}
    is_bed = ".bed" in path.suffixes[-2:]
    cells = zip(*(columns[role].take(rows).to_pylist() for role in ("chromosome", "start", "end")), strict=True)
    for row, (name, start, end) in zip(rows, cells, strict=True):
        if not (start.isdecimal() and end.isdecimal() and int(start) <= int(end) < 2**62):
            raise GwasError(f"--groups: {path}, line {numbers[row]}: {start!r} to {end!r} is not an interval")
        known = chromosomes.find(name, place)
        c = place.get(known or "")
        if c is None:
            continue
        first_base = int(start) + 1 if is_bed else int(start)
        on_chromosome = position[edges[c] : edges[c + 1]]
        low, high = edges[c] + np.searchsorted(on_chromosome, (first_base, int(end) + 1))
        inside = order[low:high]
        shared[inside] |= (group[inside] >= 0) & (group[inside] != listed[row])
        group[inside[group[inside] < 0]] = listed[row]
    return group, int(shared.sum())
