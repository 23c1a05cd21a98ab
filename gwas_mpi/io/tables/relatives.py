"""Kinship tables."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np

from gwas_mpi.core.kinship import THIRD_DEGREE, Kinship
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.table import Table

log = logging.getLogger(__name__)
_MAX_RELATIONSHIP = 1.2
"""Identical twins have 1, which is twice their kinship. The rest is room for noise and inbreeding."""
_KEYS = ("iid1", "id1")
_OTHER_HALF = {".kin0": ".kin", ".kin": ".kin0"}
"""KING puts the pairs within a family in .kin, and the rest in .kin0."""
_End = tuple[str, str]
"""The FID and IID of one of a pair."""


def _is_kings(table: Table) -> bool:
    """PLINK 2's table has every pair, and UK Biobank's has no families."""
    return "ID1" in table.names and bool({"FID", "FID1"} & set(table.names)) and "NSNP" not in table.names


def kinship_files(path: Path | None) -> list[Path]:
    """That which is given, and the other half of KING's output if it is beside it."""
    if not path:
        return []
    for suffix, other in _OTHER_HALF.items():
        if suffix in path.suffixes[-2:]:
            half = path.with_name(other.join(path.name.rsplit(suffix, 1)))
            if half.is_file() and _is_kings(Table.headed(path, _KEYS)):
                return [path, half]
    return [path]


def read_kinship(path: Path, samples: Samples) -> Kinship | None:
    """KING's, PLINK 2's or UK Biobank's table. Pairs beyond third degree, or outside `samples`, are ignored.

    Returns None for half of KING's output, which leaves the relatives to be found in the genotypes.
    """
    tables = [Table.headed(file, _KEYS, may_be_empty=True) for file in kinship_files(path)]
    firsts: list[_End] = []
    seconds: list[_End] = []
    values = np.zeros(0)
    for table in tables:
        own_firsts, own_seconds, kinship = _read_pairs(table)
        firsts += own_firsts
        seconds += own_seconds
        values = np.append(values, 2 * kinship)
    if len(tables) > 1:
        log.info("Reading the other pairs of KING from %s", tables[1].path)
    elif _is_kings(tables[0]) and _lacks_families(firsts, seconds, samples):
        log.warning("%s lacks the pairs within families, and has no .kin beside it: using the genotypes instead", path)
        return None
    if not len(values):
        return Kinship.unrelated(len(samples))
    place = {key: i for i, key in enumerate(dict.fromkeys(firsts + seconds))}
    fids, iids = map(list, zip(*place, strict=True))
    found = Samples(str(path), iids, fids if all(fids) else None).find_in(samples)
    sample_of_end = found[[place[key] for key in firsts + seconds]]
    pairs = np.sort(sample_of_end.reshape(2, -1).T, axis=1)
    if (values > _MAX_RELATIONSHIP).any():
        raise GwasError(f"--kinship: {path} has a kinship of {np.nanmax(values) / 2:g}, but identical twins have 0.5")
    kept = (pairs[:, 0] >= 0) & (pairs[:, 0] != pairs[:, 1]) & (values >= THIRD_DEGREE)
    pairs, first = np.unique(pairs[kept], axis=0, return_index=True)
    return Kinship(np.ones(len(samples)), pairs, values[kept][first])


def _read_pairs(table: Table) -> tuple[list[_End], list[_End], np.ndarray]:
    columns = {name.lower(): name for name in table.names}
    if "kinship" not in columns or not columns.keys() & {"iid2", "id2"}:
        raise GwasError(
            f"--kinship: {table.path} needs the columns ID1, ID2 and Kinship; it has {few(table.names, 10)}"
        )
    iids = [columns.get(f"iid{side}") or columns[f"id{side}"] for side in "12"]
    fids = [columns.get(f"fid{side}") or columns.get("fid") for side in "12"]
    table.load([*iids, *filter(None, fids), columns["kinship"]])
    firsts, seconds = (
        list(zip(table.labels(fid) if fid else [""] * len(table.line_numbers), table.labels(iid), strict=True))
        for fid, iid in zip(fids, iids, strict=True)
    )
    return firsts, seconds, table.numbers(columns["kinship"])


def _lacks_families(firsts: list[_End], seconds: list[_End], samples: Samples) -> bool:
    """Whether samples share a family, though no pair does. PLINK's family 0 is none."""
    if any(first[0] == second[0] for first, second in zip(firsts, seconds, strict=True)):
        return False
    sizes = Counter(samples.fid or [fid for fid, _ in {*firsts, *seconds}])
    return any(size > 1 for fid, size in sizes.items() if fid != "0")
