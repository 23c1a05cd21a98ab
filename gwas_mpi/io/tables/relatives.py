"""Kinship tables."""

from pathlib import Path

import numpy as np

from gwas_mpi.core.kinship import THIRD_DEGREE, Kinship
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.table import Table

_MAX_RELATIONSHIP = 1.2
"""Identical twins have 1, which is twice their kinship. The rest is room for noise and inbreeding."""


def read_kinship(path: Path, samples: Samples) -> Kinship:
    """KING's .kin0, PLINK 2's or UK Biobank's table. Pairs beyond third degree, or outside `samples`, are ignored."""
    table = Table(path, ("iid1", "id1"))
    columns = {name.lower(): name for name in table.names}
    if "kinship" not in columns or not columns.keys() & {"iid2", "id2"}:
        raise GwasError(f"--kinship: {path} needs the columns ID1, ID2 and Kinship; it has {few(table.names, 10)}")
    ends: list[tuple[str, str]] = []
    for side in "12":
        iid = table.labels(columns.get(f"iid{side}") or columns[f"id{side}"])
        fid = table.labels(columns[f"fid{side}"]) if f"fid{side}" in columns else [""] * len(iid)
        ends += zip(iid, fid, strict=True)
    place = {key: i for i, key in enumerate(dict.fromkeys(ends))}
    iids, fids = map(list, zip(*place, strict=True))
    found = Samples(str(path), iids, fids if all(fids) else None).find_in(samples)
    sample_of_end = found[[place[key] for key in ends]]
    pairs = np.sort(sample_of_end.reshape(2, -1).T, axis=1)
    values = 2 * table.numbers(columns["kinship"])
    if (values > _MAX_RELATIONSHIP).any():
        raise GwasError(f"--kinship: {path} has a kinship of {np.nanmax(values) / 2:g}, but identical twins have 0.5")
    kept = (pairs[:, 0] >= 0) & (pairs[:, 0] != pairs[:, 1]) & (values >= THIRD_DEGREE)
    pairs, first = np.unique(pairs[kept], axis=0, return_index=True)
    return Kinship(np.ones(len(samples)), pairs, values[kept][first])
