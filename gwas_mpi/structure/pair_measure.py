"""The relationship of given pairs of samples, on the markers that both have."""

import numba
import numpy as np

from gwas_mpi.backend.cpu.bits import popcount, trailing_zeros
from gwas_mpi.backend.layout import MISSING, UNIT, Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.jit import parallel_kernel
from gwas_mpi.structure.sample_bits import n_words, whole_dosages, write_sample_bits

_PATCHY = 0.02
"""A sample that lacks a smaller share of the markers has them at the nearest whole dosage, which is far quicker and
moves a relationship by about 0.01 at most."""


class PairMeasure:
    """Products of hard calls, less the part that the covariates' `basis` explains."""

    def __init__(self, genotypes: GenotypeOperator, markers: np.ndarray, basis: Array) -> None:
        backend = genotypes.backend
        plan = genotypes.plan
        codes = genotypes.gather_rows(markers)
        dosages = whole_dosages(plan.tables[markers])
        # A dosage is the sum of two bits: whether it is above 0, and whether it is above 1. A third marks no call.
        planes = (dosages > 0, dosages > 1, np.broadcast_to(np.arange(4) == MISSING, dosages.shape))
        self._bits = bits = np.empty((4 * codes.shape[1], len(planes), n_words(markers)), np.uint64)
        for plane, truth in enumerate(planes):
            write_sample_bits(codes, truth, bits.ravel()[plane * bits.shape[2] :], steps=(1, bits[0].size))
        self._is_patchy = np.bitwise_count(bits[:, 2]).sum(axis=1) > _PATCHY * len(markers)

        codes = backend.to_device(codes)
        rows = backend.to_padded(basis)
        loadings = backend.dot(codes, backend.to_device(plan.tables[markers]), backend.to_digits(rows, 3)) / UNIT
        fitted = backend.xp.zeros(rows.shape, np.float32)
        backend.add_product(codes, backend.to_device(dosages), backend.xp.zeros(len(markers)), loadings, 3, fitted)
        # With X = Q'L + E, EE' = XX' - Q'H - H'Q, where H = LX' - LL'Q / 2.
        half = fitted[:, : basis.shape[1]] - loadings @ loadings.T @ basis / 2
        low_rank = backend.xp.stack([basis.T, half.T], axis=1)
        self._low_rank = backend.to_host(backend.to_device(low_rank))  # `to_device` makes it contiguous
        self._loadings = np.ascontiguousarray(backend.to_host(loadings).T)
        counts = plan.counts[markers]
        squares = (counts * (plan.tables[markers] / UNIT) ** 2).sum(axis=1) - (self._loadings**2).sum(axis=1)
        self._variance = np.maximum(squares / (basis.shape[1] - counts[:, MISSING]), 1e-12)

    def __call__(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's relationship, and the share of the markers' variance that it rests on."""
        products, lacking = np.zeros((2, len(pairs)))
        pairs = np.ascontiguousarray(pairs)
        _products(self._bits, self._low_rank, pairs, products)
        patchy = np.flatnonzero(self._is_patchy[pairs].any(axis=1))
        if len(patchy):
            markers = (self._loadings, self._variance)
            _leave_out_uncalled(self._bits, self._low_rank, markers, pairs, patchy, products, lacking)
        total = self._variance.sum()
        shared = np.maximum(1 - lacking / total, 1 / len(self._variance))
        return products / (total * shared), shared


@parallel_kernel
def _products(bits: np.ndarray, low_rank: np.ndarray, pairs: np.ndarray, out: np.ndarray) -> None:
    for p in numba.prange(len(pairs)):
        i, j = pairs[p, 0], pairs[p, 1]
        count = 0
        explained = 0.0
        a, b, c, d = bits[i, 0], bits[i, 1], bits[j, 0], bits[j, 1]
        for w in range(len(a)):
            count += popcount(a[w] & c[w]) + popcount(a[w] & d[w]) + popcount(b[w] & c[w]) + popcount(b[w] & d[w])
        for k in range(low_rank.shape[2]):
            explained += low_rank[i, 0, k] * low_rank[j, 1, k] + low_rank[i, 1, k] * low_rank[j, 0, k]
        out[p] = count - explained


@parallel_kernel
def _leave_out_uncalled(
    bits: np.ndarray,
    low_rank: np.ndarray,
    markers: tuple,
    pairs: np.ndarray,
    chosen: np.ndarray,
    products: np.ndarray,
    lacking: np.ndarray,
) -> None:
    """Takes the markers that either sample lacks out of the `chosen` products, and sums their variance."""
    loadings, variance = markers
    for c in numba.prange(len(chosen)):
        p = chosen[c]
        i, j = pairs[p, 0], pairs[p, 1]
        one = np.uint64(1)
        for w in range(bits.shape[2]):
            uncalled = bits[i, 2, w] | bits[j, 2, w]
            while uncalled:
                marker = 64 * w + trailing_zeros(uncalled)
                bit = uncalled & (~uncalled + one)
                uncalled ^= bit
                first = float(popcount(bits[i, 0, w] & bit) + popcount(bits[i, 1, w] & bit))
                second = float(popcount(bits[j, 0, w] & bit) + popcount(bits[j, 1, w] & bit))
                for k in range(loadings.shape[1]):
                    first -= low_rank[i, 0, k] * loadings[marker, k]
                    second -= low_rank[j, 0, k] * loadings[marker, k]
                products[p] -= first * second
                lacking[p] += variance[marker]
