"""Sample identifiers, and matching them between files."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError, few


def males(sex: pa.Array | None) -> np.ndarray | None:
    """From a column of PLINK's codes; None if it names no male."""
    if sex is None:
        return None
    male_codes = pa.array(["1", "M", "MALE"], sex.type)
    male = pc.is_in(pc.ascii_upper(sex), male_codes).to_numpy(zero_copy_only=False)
    return male if male.any() else None


@dataclass(frozen=True)
class Samples:
    source: str
    """The file that lists them, for messages."""
    iid: list[str]
    fid: list[str] | None
    male: np.ndarray | None = field(default=None, compare=False)
    """Who is male, if the genotypes say."""

    def __len__(self) -> int:
        return len(self.iid)

    def take(self, index: np.ndarray) -> "Samples":
        chosen = index.tolist()
        return Samples(self.source, [self.iid[i] for i in chosen], self.fid and [self.fid[i] for i in chosen])

    def _joined_ids(self) -> list[str]:
        """FID_IID, as PLINK writes samples into a BGEN."""
        return [f"{fid}_{iid}" for fid, iid in zip(self.fid, self.iid, strict=True)] if self.fid else self.iid

    def find_in(self, other: "Samples") -> np.ndarray:
        """Each sample's position in `other`, or -1. Matches on IID where that is unique, else on FID and IID."""
        if self.iid == other.iid and len(set(self.iid)) == len(self):
            return np.arange(len(self))
        ours: Sequence[Hashable] = self.iid
        theirs: Sequence[Hashable] = other.iid
        if self.fid and other.fid and (len(set(ours)) < len(ours) or len(set(theirs)) < len(theirs)):
            ours, theirs = list(zip(self.fid, self.iid, strict=True)), list(zip(other.fid, other.iid, strict=True))
        if bool(self.fid) != bool(other.fid) and set(ours).isdisjoint(theirs):
            ours, theirs = self._joined_ids(), other._joined_ids()
        position = {key: i for i, key in enumerate(theirs)}
        shared = position.keys() & ours
        if not shared:
            raise GwasError(
                f"no sample IDs in common: {self.source} has {few(self.iid, 3)}; {other.source} has {few(other.iid, 3)}"
            )
        for samples, keys, distinct in ((self, ours, set(ours)), (other, theirs, position)):
            if len(distinct) == len(keys):
                continue
            if repeated := [key for key, count in Counter(keys).items() if count > 1 and key in shared]:
                shown = [" ".join(key) if isinstance(key, tuple) else key for key in repeated]
                remedy = "keep one row for each"
                if not (self.fid and other.fid):
                    remedy += ", or give FIDs too"
                raise GwasError(f"{samples.source}: sample IDs occur more than once ({few(shown, 3)}); {remedy}")
        return np.array([position.get(key, -1) for key in ours], np.int64)
