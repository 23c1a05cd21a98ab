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
    lead, order = np.arange(len(position)), np.lexsort((position, chromosome))
    apart = (np.diff(chromosome[order]) != 0) | (np.diff(position[order]) > window)
    for stretch in np.split(order, np.flatnonzero(apart) + 1):
        if len(stretch) > 1:
            correlations = Correlations(backend, read(stretch), n_samples)
            at, free = position[stretch], np.ones(len(stretch), bool)
            starts, stops = np.searchsorted(at, at - window), np.searchsorted(at, at + window, "right")
            for first in np.argsort(stretch):
                if free[first]:
                    free[first] = False
                    if len(near := starts[first] + np.flatnonzero(free[starts[first] : stops[first]])):
                        linked = near[correlations.squared(first, near) > least_r2]
                        lead[stretch[linked]], free[linked] = stretch[first], False
    return lead


class Correlations:
    def __init__(self, backend: Backend, rows: np.ndarray, n_samples: int) -> None:
        everyone = np.ones((1, n_samples))
        self._backend, self._codes, self._n_samples = backend, backend.to_device(rows), n_samples
        self._mask = backend.to_device(pad_samples(everyone, np.uint8)[0])
        counts = backend.to_host(backend.count_codes(self._codes, backend.to_device(pack(everyone))))[0]
        tables = imputed_tables(alt_mean(counts))
        self._tables, self._sums = backend.to_device(tables), (counts * tables.astype(float)).sum(axis=1)
        self._squares = (counts * tables.astype(float) ** 2).sum(axis=1) - self._sums**2 / n_samples

    def squared(self, one: int, others: np.ndarray) -> np.ndarray:
        """r2, or 0 where a variant is constant."""
        backend, own, index = self._backend, slice(one, one + 1), self._backend.to_device(others)
        digits = backend.expand(self._codes[own], self._tables[own], self._mask)
        products = backend.to_host(backend.dot_digits(self._codes[index], self._tables[index], digits))[0]
        centred = products - self._sums[one] * self._sums[others] / self._n_samples
        return centred**2 / np.maximum(self._squares[one] * self._squares[others], 1e-3)
