"""The samples of several genotype files as one cohort, with the sex that any of the files gives."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables.samples import Samples, males

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SexedSamples(Samples):
    female: np.ndarray | None = field(default=None, compare=False)
    """Who is said to be female, and not merely of unknown sex."""

    @staticmethod
    def of(path: Path, iid: pa.Array, fid: pa.Array | None, sex: pa.Array | None) -> "SexedSamples":
        """`sex` has PLINK's codes."""
        female = None
        if sex is not None:
            codes = pa.array(["2", "F", "FEMALE"], sex.type)
            female = pc.is_in(pc.ascii_upper(sex), codes).to_numpy(zero_copy_only=False)
        families = None if fid is None else fid.to_pylist()
        return SexedSamples(str(path), iid.to_pylist(), families, male=males(sex), female=female)


class Cohort:
    """Everyone in any file, in order of first appearance."""

    def __init__(self, first: SexedSamples) -> None:
        self._ids = first
        self._sources: list[str] = []
        self._said_by = np.full((2, len(first)), -1, np.int32)
        """A file that calls each sample male, and one that calls it female; or -1."""

    def add(self, samples: SexedSamples) -> np.ndarray | range:
        """Where each of a file's `samples` is in the cohort. A range means that they are its first, in order."""
        place: np.ndarray | range = range(len(samples))
        if (samples.iid, samples.fid) != (self._ids.iid, self._ids.fid):
            found = samples.find_in(self._ids)
            self._append(samples.take(np.flatnonzero(found < 0)))
            found[found < 0] = np.arange(len(self._ids) - (found < 0).sum(), len(self._ids))
            place = place if np.array_equal(found, np.arange(len(samples))) else found
        for said_by, is_so in zip(self._said_by, (samples.male, samples.female), strict=True):
            if is_so is not None:
                said_by[np.flatnonzero(is_so) if isinstance(place, range) else place[is_so]] = len(self._sources)
        self._sources.append(samples.source)
        self._refuse_conflicts()
        return place

    def _append(self, new: Samples) -> None:
        fid = self._ids.fid and self._ids.fid + (new.fid or new.iid)
        self._ids = replace(self._ids, iid=self._ids.iid + new.iid, fid=fid)
        self._said_by = np.pad(self._said_by, ((0, 0), (0, len(new))), constant_values=-1)

    def _refuse_conflicts(self) -> None:
        if len(both := np.flatnonzero((self._said_by >= 0).all(axis=0))):
            as_male, as_female = (self._sources[number] for number in self._said_by[:, both[0]])
            raise GwasError(
                f"{self._ids.iid[both[0]]} is male in {as_male}, but female in {as_female}; the files conflict on "
                f"the sex of {len(both):,} sample(s), so correct it, or write 0 where it is unknown"
            )

    def samples(self, places: Sequence[np.ndarray | range]) -> SexedSamples:
        """Once all files are added. `places` are what `add` gave."""
        n_absent = [len(self._ids) - len(place) for place in places]
        if lacking := [f"{source} lacks {n:,}" for source, n in zip(self._sources, n_absent, strict=True) if n]:
            log.warning("The genotype files have different samples, and are matched by ID: %s", few(lacking))
        male, female = (is_so if is_so.any() else None for is_so in self._said_by >= 0)
        return replace(self._ids, male=male, female=female)
