"""Independent loci: clumps of a trait's significant variants."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.reporting.track import Track
from gwas_mpi.structure.clumping import Correlations, clump

_NOWHERE = -(2**50)
"""The position given to an unplaced variant, which is in the window of no placed one."""


class LdReference(Protocol):
    """The genotypes that LD is measured in."""

    backend: Backend
    n_samples: int
    budget: int
    """The most variants to read for one purpose."""

    def find(self, track: Track, rows: np.ndarray) -> np.ndarray:
        """Each row's variant, or -1."""

    def read(self, variants: np.ndarray) -> np.ndarray:
        """Packed rows."""


@dataclass(frozen=True)
class Loci:
    """Variants are rows of a track. Loci come strongest first."""

    leads: np.ndarray
    members: np.ndarray
    """The significant variants."""
    locus: np.ndarray
    """Of each member."""
    by_ld: np.ndarray
    """Whether LD, and not distance alone, placed each member."""
    start: np.ndarray
    end: np.ndarray

    def __len__(self) -> int:
        return len(self.leads)


def default_window(track: Track) -> int:
    """1 Mb, or where markers are sparse, as in crosses with long LD, the span of 50 of them; at most 10 Mb."""
    return int(np.clip(round(50 * track.spacing, -6), 10**6, 10**7))


def find_loci(track: Track, threshold: float, least_r2: float, window: int, reference: LdReference | None) -> Loci:
    """Clumps the variants whose value reaches `threshold`. Those without genotypes go by distance alone."""
    hits = track.strongest(np.flatnonzero(track.value >= threshold))
    chromosome, position = track.chromosome(hits), track.position(hits)
    placed = position > 0
    at = np.where(placed, position, _NOWHERE)
    lead = np.full(len(hits), -1)
    if reference and len(hits):
        variants = reference.find(track, hits)
        known = np.flatnonzero(variants >= 0)[: reference.budget]
        lead_among_known = clump(
            reference.backend,
            read=lambda places: reference.read(variants[known[places]]),
            n_samples=reference.n_samples,
            chromosome=chromosome[known],
            position=at[known],
            least_r2=least_r2,
            window=window,
        )
        lead[known] = known[lead_among_known]
        _join_unplaced(lead, chromosome, placed, variants, least_r2, reference)
    by_ld = lead >= 0
    _join_by_distance(lead, chromosome, at, window)
    leads, locus = np.unique(lead, return_inverse=True)
    start, end = position[leads], position[leads]
    np.minimum.at(start, locus[placed], position[placed])
    np.maximum.at(end, locus[placed], position[placed])
    return Loci(hits[leads], hits, locus, by_ld, start, end)


def r2_with(reference: LdReference, variant: int, others: np.ndarray) -> np.ndarray:
    rows = reference.read(np.append(others, variant))
    return Correlations(reference.backend, rows, reference.n_samples).squared(len(others), np.arange(len(others)))


def _join_unplaced(
    lead: np.ndarray,
    chromosome: np.ndarray,
    placed: np.ndarray,
    variants: np.ndarray,
    least_r2: float,
    reference: LdReference,
) -> None:
    """A clump of unplaced variants joins the placed lead of its chromosome that it is most in LD with, if any."""
    leads = np.flatnonzero(lead == np.arange(len(lead)))
    for one in leads[~placed[leads]]:
        others = leads[placed[leads] & (chromosome[leads] == chromosome[one])]
        if len(others):
            r2 = r2_with(reference, variants[one], variants[others])
            if r2.max() > least_r2:
                lead[lead == one] = others[r2.argmax()]


def _join_by_distance(lead: np.ndarray, chromosome: np.ndarray, position: np.ndarray, window: int) -> None:
    """In order of strength, each lead, or variant with none yet, takes the free variants within `window`."""
    # One axis for the genome, on which chromosomes, and their unplaced variants, are more than any window apart.
    at = (chromosome << 40) + np.maximum(position, -(2**38))
    free = np.flatnonzero(lead < 0)
    free = free[np.argsort(at[free])]
    starts, stops = np.searchsorted(at[free], at - window), np.searchsorted(at[free], at + window, "right")
    for one in np.flatnonzero(stops > starts).tolist():
        if lead[one] in (-1, one):
            near = free[starts[one] : stops[one]]
            lead[near[lead[near] < 0]] = one
