"""Subsamples and resamples that keep relatives together, and cases and controls in proportion."""

import logging

import numpy as np

from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.traits import Trait

log = logging.getLogger(__name__)
_LARGEST_SHARE = 0.05
"""Of the samples, in one family. A family stays whole, so a larger one would unbalance folds and halves."""
_LEAST_RELATIONSHIPS = (0, 2**-2.5, 2**-1.5, np.inf)
"""Any, second degree, first degree, and none."""


def find_families(kinship: Kinship, largest: float, trait: str) -> tuple[np.ndarray, Kinship]:
    """Numbers from 0 the sets of samples that relationships join, and gives those relationships.

    The most distant are let go, a degree at a time, until no family is above `largest`.
    """
    n_samples = len(kinship.diagonal)
    for least in _LEAST_RELATIONSHIPS:
        is_close = kinship.values >= least
        kept = Kinship(kinship.diagonal, kinship.pairs[is_close], kinship.values[is_close])
        family = np.arange(n_samples)
        if len(kept.values):
            from scipy.sparse import coo_array
            from scipy.sparse.csgraph import connected_components

            graph = coo_array((np.ones(len(kept.values)), tuple(kept.pairs.T)), (n_samples, n_samples))
            family = connected_components(graph, directed=False)[1]
        if np.bincount(family).max() <= largest:
            break
    if least:
        which = f"only the closest {len(kept.values):,} pairs" if len(kept.values) else "none"
        log.warning(
            "%s: relatives join over %d samples into one family, so %s are kept together", trait, largest, which
        )
    return family, kept


class KinGroups:
    """A family is a set of samples that relationships join; most samples are families of one."""

    def __init__(self, kinship: Kinship, trait: Trait) -> None:
        self.of_sample = find_families(kinship, max(2, _LARGEST_SHARE * len(trait.values)), trait.name)[0]
        sizes = np.bincount(self.of_sample)
        cases = np.zeros(len(trait.values)) if trait.n_cases is None else trait.values
        self._cases = np.bincount(self.of_sample, cases).astype(np.int64)
        kind = self._cases * (sizes.max() + 1) + sizes  # one number for each count of cases and size
        order = np.argsort(kind, kind="stable")
        self._strata = np.split(order, np.flatnonzero(np.diff(kind[order])) + 1)

    def __len__(self) -> int:
        return len(self._cases)

    def split(self, rng: np.random.Generator, n_parts: int) -> np.ndarray:
        """Each sample's part. Families of one size and number of cases are dealt evenly."""
        part = np.empty(len(self), np.int64)
        dealt = np.concatenate([rng.permutation(stratum) for stratum in self._strata])
        part[dealt] = (np.arange(len(self)) + rng.integers(n_parts)) % n_parts
        return part[self.of_sample]

    def resample(self, rng: np.random.Generator) -> np.ndarray:
        """How often each sample is drawn, when families with a case and those without are drawn with replacement."""
        kinds = (np.flatnonzero(self._cases > 0), np.flatnonzero(self._cases == 0))
        drawn = np.concatenate([rng.choice(kind, len(kind)) for kind in kinds])
        return np.bincount(drawn, minlength=len(self))[self.of_sample]
