"""Clumps of variants in linkage disequilibrium."""

from collections.abc import Callable

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import alt_mean, imputed_tables, pack, pad_samples


def clump(
    backend: Backend,
    read: Callable[[np.ndarray], np.ndarray],
    n_samples: int,
    chromosome: np.ndarray,
    position: np.ndarray,
    least_r2: float,
    window: int,
) -> np.ndarray:
    """The lead of each variant's clump, as a place among the variants, which come in order of priority.

    In turn, each variant in no clump yet leads a new one, and takes the free variants within `window` base pairs whose
    r2 with it is above `least_r2`. `read(places)` gives packed rows on the host, for places in order of position; it
    is asked for one stretch of neighbours at a time, and never for a lone variant. A missing call counts as the mean.
    """
    lead = np.arange(len(position))
    order = np.lexsort((position, chromosome))
    apart = (np.diff(chromosome[order]) != 0) | (np.diff(position[order]) > window)
    for stretch in np.split(order, np.flatnonzero(apart) + 1):
        if len(stretch) > 1:
            correlations = Correlations(backend, read(stretch), n_samples)
            leads = _leads_within(correlations, position[stretch], np.argsort(stretch), least_r2, window)
            lead[stretch] = stretch[leads]
    return lead


class Correlations:
    """Between the mean-imputed dosages of packed `rows`."""

    def __init__(self, backend: Backend, rows: np.ndarray, n_samples: int) -> None:
        everyone = np.ones((1, n_samples))
        self._backend = backend
        self._codes = backend.to_device(rows)
        self._n_samples = n_samples
        self._mask = backend.to_device(pad_samples(everyone, np.uint8)[0])
        counts = backend.to_host(backend.count_codes(self._codes, backend.to_device(pack(everyone))))[0]
        tables = imputed_tables(alt_mean(counts))
        self._tables = backend.to_device(tables)
        self._sums = (counts * tables.astype(float)).sum(axis=1)
        self._squares = (counts * tables.astype(float) ** 2).sum(axis=1) - self._sums**2 / n_samples

    def squared(self, one: int, others: np.ndarray) -> np.ndarray:
        """r2, or 0 where a variant is constant."""
        backend = self._backend
        own = slice(one, one + 1)
        index = backend.to_device(others)
        digits = backend.expand(self._codes[own], self._tables[own], self._mask)
        products = backend.to_host(backend.dot_digits(self._codes[index], self._tables[index], digits))[0]
        centred = products - self._sums[one] * self._sums[others] / self._n_samples
        return centred**2 / np.maximum(self._squares[one] * self._squares[others], 1e-3)


def _leads_within(
    correlations: Correlations, position: np.ndarray, by_priority: np.ndarray, least_r2: float, window: int
) -> np.ndarray:
    """`clump` for one stretch, whose `position` ascends."""
    lead = np.arange(len(position))
    free = np.ones(len(position), bool)
    starts = np.searchsorted(position, position - window)
    stops = np.searchsorted(position, position + window, "right")
    for first in by_priority:
        if not free[first]:
            continue
        free[first] = False
        near = starts[first] + np.flatnonzero(free[starts[first] : stops[first]])
        if len(near):
            linked = near[correlations.squared(first, near) > least_r2]
            lead[linked] = first
            free[linked] = False
    return lead
