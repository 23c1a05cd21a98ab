"""Tables with a row for each variant, read into tracks."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.io.results.reading import Kinds, map_runs
from gwas_mpi.io.tables.chromosomes import genome_order, plain
from gwas_mpi.reporting.track import HASH_BITS, MAF_EDGES, Track

FREQUENCY = "effect_allele_frequency"
_CODED = pa.dictionary(pa.int32(), pa.string())
VARIANT = {"chromosome": _CODED, "base_pair_location": pa.int64(), "effect_allele": _CODED, "other_allele": _CODED}
VARIANT |= {"rsid": pa.string()}


def _coded(column: pa.Array | pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    coded = pc.dictionary_encode(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def _hashes(column: pa.Array | pa.ChunkedArray, seed: int) -> np.ndarray:
    words, code = _coded(column)
    return np.array([zlib.crc32(f"{seed}{word.upper()}{seed}".encode()) for word in words], np.int64)[code]


def variant_keys(position: np.ndarray, alt: pa.Array, ref: pa.Array, rsid: pa.Array) -> np.ndarray:
    """`Track.key`, from the alleles, and for an unplaced variant from its ID too."""
    hashes = _hashes(alt, 1) + 3 * _hashes(ref, 2)
    if len(unplaced := np.flatnonzero(position <= 0)):
        hashes[unplaced] += _hashes(rsid.take(unplaced), 3)
    return position << HASH_BITS | hashes & (2**HASH_BITS - 1)


def table_keys(table: pa.Table) -> np.ndarray:
    described = (table[name] for name in ("effect_allele", "other_allele", "rsid"))
    return variant_keys(table["base_pair_location"].to_numpy(), *described)


class _Part(NamedTuple):
    """Rows of one chromosome."""

    chromosome: str
    key: np.ndarray
    value: np.ndarray
    maf_class: np.ndarray
    described: np.ndarray
    details: pa.Table
    n_missing: int


def read_track(
    paths: Sequence[Path], value: str, others: Kinds, described: Callable[[pa.Table], np.ndarray]
) -> tuple[Track, list[Path]]:
    """The column `value`, with `others` for the rows that `described` marks and for each chromosome's largest.

    Each chromosome comes from the first file that has it. Also returns the files that repeat one.
    """
    kinds, parts, repeating = VARIANT | {value: pa.float32(), **others}, dict[str, list[_Part]](), []
    for path in paths:
        earlier = set(parts)
        for part in (part for run in map_runs(path, kinds, lambda run: _split(run, value, described)) for part in run):
            if plain(part.chromosome) in earlier:
                repeating.append(path)
            else:
                parts.setdefault(plain(part.chromosome), []).append(part)
    n_missing = sum(part.n_missing for own in parts.values() for part in own)
    names = [name for name in sorted(parts, key=genome_order) if any(len(part.key) for part in parts[name])]
    edges = np.cumsum([0, *(sum(len(part.key) for part in parts[name]) for name in names)])
    arrays = [np.empty(edges[-1], kind) for kind in (np.int64, np.float32, np.int8, bool)]
    details = [_as_text(pa.schema(kinds).empty_table())]
    for name, start, stop in zip(names, edges, edges[1:], strict=False):
        own = parts.pop(name)
        columns, table = [np.concatenate(c) for c in zip(*(p[1:5] for p in own), strict=True)], [p[5] for p in own]
        details.append(pa.concat_tables(table))
        if (np.diff(position := columns[0] >> HASH_BITS) < 0).any():
            details[-1] = details[-1].take(np.argsort(position[columns[3]], kind="stable"))
            columns = [column[np.argsort(position, kind="stable")] for column in columns]
        for array, column in zip(arrays, columns, strict=True):
            array[start:stop] = column
    key, values, maf_class, marked = arrays
    whole = pa.concat_tables(details).combine_chunks()
    return Track(names, edges, key, values, maf_class, np.flatnonzero(marked), whole, n_missing), [*{*repeating}]


def _as_text(table: pa.Table) -> pa.Table:
    return table.cast(pa.schema([(f.name, pa.string() if f.type == _CODED else f.type) for f in table.schema]))


def _split(table: pa.Table, value: str, described: Callable[[pa.Table], np.ndarray]) -> list[_Part]:
    values, key, marked = np.clip(table[value].to_numpy(), 0, 1e8), table_keys(table), described(table)
    maf_class = np.zeros(len(values), np.int8)
    if FREQUENCY in table.column_names:
        frequency = table[FREQUENCY].to_numpy()
        maf = np.minimum(frequency, 1 - frequency)
        for edge in MAF_EDGES:
            maf_class += maf >= edge
    (names, code), known, parts = _coded(table["chromosome"]), ~np.isnan(values), []
    order, counts = np.argsort(code, kind="stable"), np.bincount(code, minlength=len(names))
    for name, every in zip(names, np.split(order, np.cumsum(counts)[:-1]), strict=True):
        rows = every[known[every]]
        own = marked[rows]
        if len(rows):
            own[values[rows].argmax()] = True
        details = _as_text(table.take(rows[own]))
        parts.append(_Part(name, key[rows], values[rows], maf_class[rows], own, details, len(every) - len(rows)))
    return parts
