"""Covariances as whole matrices. They run over *units*: the samples, or in a larger cohort its lines of clones."""

import ctypes
from dataclasses import dataclass

import numpy as np
from numba.extending import get_cython_function_address

from gwas_mpi.backend.layout import BLOCK
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.mixed.exact.covariance import (
    Covariance,
    Projection,
    Relationships,
    inverse_root,
    membership,
    standardised,
)
from gwas_mpi.mixed.models import WHOLE_GENOME
from gwas_mpi.streams import stream
from gwas_mpi.structure.families import families_of_matrix

MAX_UNITS = 4096
"""A trait takes a time cubic in them for each segment, and a matrix over this many takes 134 MB."""
_MATRIX_CELLS = 2**24
"""Traits are fitted side by side while their matrices have no more cells in all."""
_MOST_ABSORBED = 1e4
"""The largest v_i times a unit's samples. Beyond it, float32 predictions would round the residual away."""


class UnitRelationships(Relationships):
    n_typical = 128

    def __init__(self, genotypes: GenotypeOperator, unit: np.ndarray, seed: int) -> None:
        self._genotypes = genotypes
        self._unit = unit
        self._seed = seed
        self._whole = self._products(np.arange(genotypes.n_variants))
        self._families = [family[:, None] == family for family in families_of_matrix(self._whole, len(unit))]
        self.side_by_side = max(1, _MATRIX_CELLS // self._whole.size)

    def _products(self, local: np.ndarray) -> np.ndarray:
        """Of the units' mean genotypes, summed over each rank's `local` variants."""
        genotypes = self._genotypes
        members = membership(self._unit)
        sizes = np.bincount(self._unit)
        total = np.zeros((len(sizes), len(sizes)))
        for start in range(0, len(local), BLOCK):
            run = local[start : start + BLOCK]
            codes = genotypes.backend.to_host(genotypes.rows(run))
            variants = standardised(genotypes.plan, run + genotypes.shard.start, codes, genotypes.n_samples)
            means = members @ variants.T / sizes[:, None]
            total += means @ means.T
        return genotypes.ranks.allreduce(total)

    def without(self, segment: int) -> Covariance:
        genetic = self._whole.copy()
        if segment != WHOLE_GENOME:
            genetic -= self._products(np.flatnonzero(self._genotypes.segment == segment))
        terms = [genetic, genetic @ genetic.T]
        for term in terms:
            term /= max(term.diagonal().mean(), 1e-30)
        return _Matrices(terms + self._families, self._unit, self._seed)


@dataclass
class _Matrices(Covariance):
    terms: list[np.ndarray]
    unit: np.ndarray
    seed: int

    def __post_init__(self) -> None:
        self.n_terms = len(self.terms)
        self.size = len(self.terms[0])
        self.most_variance = _MOST_ABSORBED * self.size / len(self.unit)

    def projection(
        self, observed: np.ndarray, variances: np.ndarray, weights: np.ndarray, fixed: np.ndarray
    ) -> Projection:
        return _Inverse(self, observed, variances, weights, fixed)


class _Inverse(Projection):
    """Inverts the covariance of the units' weighted means. A sample's difference from that mean is its own noise."""

    def __init__(
        self, matrices: _Matrices, observed: np.ndarray, variances: np.ndarray, weights: np.ndarray, fixed: np.ndarray
    ) -> None:
        self.weights = weights
        self._matrices = matrices
        self._present, self._place = np.unique(matrices.unit[observed], return_inverse=True)
        self._members = membership(self._place)
        self._totals = self._members @ weights
        self._covariance = np.zeros(matrices.terms[0].shape)
        for variance, term in zip(variances, matrices.terms, strict=True):
            self._covariance += variance * term
        matrix = self._covariance.take(self._present, axis=0).take(self._present, axis=1)
        matrix.flat[:: len(matrix) + 1] += 1 / self._totals
        self._inverse = _inverted(matrix)
        solved = self._solve(fixed)
        self._fixed = inverse_root(solved @ fixed.T) @ solved

    def _solve(self, rows: np.ndarray) -> np.ndarray:
        means = (self._members @ (rows * self.weights).T).T / self._totals
        return self.weights * (rows + (means @ self._inverse / self._totals - means)[:, self._place])

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self._solve(rows) - rows @ self._fixed.T @ self._fixed

    def _times(self, rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(rows), len(matrix)))
        sums[:, self._present] = (self._members @ rows.T).T
        return (sums @ matrix)[:, self._present[self._place]]

    def images(self, row: np.ndarray) -> np.ndarray:
        return np.concatenate([self._times(row[None], term) for term in self._matrices.terms])

    def traces(self) -> np.ndarray:
        sums = self._members @ self._fixed.T
        among_units = self._inverse - sums @ sums.T
        if len(among_units) < len(self._covariance):
            among_present, among_units = among_units, np.zeros(self._covariance.shape)
            among_units[np.ix_(self._present, self._present)] = among_present
        of_means = (self._members @ self.weights**2) @ ((self._inverse.diagonal() / self._totals - 1) / self._totals)
        of_itself = self.weights.sum() + of_means - (self._fixed**2).sum()
        return np.array([*(np.einsum("ij,ij", among_units, term) for term in self._matrices.terms), of_itself])

    def leading(self, count: int) -> np.ndarray:
        if len(self._present) <= count:
            return self._members.toarray()
        rows = stream(self._matrices.seed, "directions").standard_normal((count, len(self.weights)))
        for _ in range(2):  # subspace iteration
            rows = self._times(rows * self.weights, self._covariance)
            rows = inverse_root(rows * self.weights @ rows.T) @ rows
        return rows


def _inverted(matrix: np.ndarray) -> np.ndarray:
    """Of a positive definite float64 matrix, which is overwritten. SciPy's own wrappers would stop other threads."""
    size, info = ctypes.c_int(len(matrix)), ctypes.c_int()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_void_p] * 4)
    for name in ("dpotrf", "dpotri"):
        routine = signature(get_cython_function_address("scipy.linalg.cython_lapack", name))
        routine(b"U", ctypes.byref(size), matrix.ctypes.data, ctypes.byref(size), ctypes.byref(info))
        if info.value:
            raise np.linalg.LinAlgError("a covariance matrix is not positive definite")
    return np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)
