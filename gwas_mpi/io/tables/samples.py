"""Sample identifiers, and matching them between files."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables import ids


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
        """Each sample's position in `other`, or -1. Stops if they have none in common."""
        found = self.locate(other)
        if (found < 0).all():
            raise GwasError(
                f"no sample IDs in common: {self.source} has {few(self.iid, 3)}; {other.source} has {few(other.iid, 3)}"
            )
        return found

    def locate(self, other: "Samples") -> np.ndarray:
        """Each sample's position in `other`, or -1. Matches on IID where that is unique, else on FID and IID."""
        if self.iid == other.iid and len(set(self.iid)) == len(self):
            return np.arange(len(self))
        ours, theirs = _restored(self.iid, other.iid)
        if self.fid and other.fid and (len(set(ours)) < len(ours) or len(set(theirs)) < len(theirs)):
            our_fids, their_fids = _restored(self.fid, other.fid)
            ours = [f"{fid}\t{iid}" for fid, iid in zip(our_fids, ours, strict=True)]
            theirs = [f"{fid}\t{iid}" for fid, iid in zip(their_fids, theirs, strict=True)]
        if bool(self.fid) != bool(other.fid) and set(ours).isdisjoint(theirs):
            joined = self._joined_ids(), other._joined_ids()
            if not set(joined[0]).isdisjoint(joined[1]):
                ours, theirs = joined
        position = {key: i for i, key in enumerate(theirs)}
        shared = position.keys() & ours
        self._refuse_damaged(other, set(ours) - shared, position.keys() - shared)
        for samples, keys, distinct in ((self, ours, set(ours)), (other, theirs, position)):
            if len(distinct) == len(keys):
                continue
            if repeated := [key for key, count in Counter(keys).items() if count > 1 and key in shared]:
                shown = [key.replace("\t", " ") for key in repeated]
                remedy = "keep one row for each"
                if not (self.fid and other.fid):
                    remedy += ", or give FIDs too"
                raise GwasError(f"{samples.source}: sample IDs occur more than once ({few(shown, 3)}); {remedy}")
        return np.array([position.get(key, -1) for key in ours], np.int64)

    def _refuse_damaged(self, other: "Samples", ours: set[str], theirs: set[str]) -> None:
        """Stops if some of the IDs that are left over would have matched, but for what a spreadsheet did to them."""
        if not (ours and theirs):
            return
        by_damage = {tuple(map(ids.damaged, key.split("\t"))): key for key in sorted(theirs)}
        for key in sorted(ours):
            twin = by_damage.get(tuple(map(ids.damaged, key.split("\t"))))
            for own, others in zip(key.split("\t"), twin.split("\t"), strict=True) if twin else ():
                if own != others and (cause := ids.why_damaged(own, others)):
                    raise GwasError(f"{self.source} has the ID {own}, and {other.source} has {others}: {cause}")


def _restored(ours: list[str], theirs: list[str]) -> tuple[list[str], list[str]]:
    """With whole numbers for the IDs such as 1e+05 that the other list lacks."""
    if not ids.has_floats(ours + theirs):
        return ours, theirs
    shared = set(ours).intersection(theirs)
    first, second = ([name if name in shared else ids.restored(name) for name in names] for names in (ours, theirs))
    return first, second
