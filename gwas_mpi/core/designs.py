"""The variants as each model sees them: on its own samples, and adjusted for the covariates there."""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.covariates import LEAST_LEFT, transformed, whitener

ROWS_A_PASS = 256
"""Designs share a pass over the genotypes up to this many rows, from which on the products set the pace."""


@dataclass(frozen=True)
class Designs:
    """A design weights the samples; 0 leaves one out. X is never adjusted in memory: these stand in for that.

    The first three are on the device.
    """

    covariates: Array  # [n_covariates, n_samples], shared; the first is constant
    weights: Array  # [n_designs, n_samples]
    loadings: Array  # float32 [n_designs, n_covariates, n_variants]: X on each design's orthonormal covariates
    whiteners: np.ndarray  # [n_designs, n_covariates, n_covariates]; a dropped covariate leaves a last row of zeros
    norm: np.ndarray  # float32 [n_designs, n_variants]: the weighted length of the adjusted variant, or 0
    n_samples: np.ndarray  # [n_designs]: of those with weight

    def basis(self, design: int) -> Array:
        """The design's covariates, orthonormal under its weights."""
        transform = self.whiteners[design]
        return transformed(transform[transform.any(axis=1)], self.covariates)

    def degrees_of_freedom(self, design: int) -> int:
        return int(self.n_samples[design] - self.whiteners[design].any(axis=1).sum())

    def inverse_square_norm(self, design: int) -> np.ndarray:
        """1 / norm^2, or 0 for a variant that is left out."""
        squares = self.norm[design].astype(np.float64) ** 2
        return np.divide(1, squares, out=np.zeros_like(squares), where=squares > 0)


def make_designs(genotypes: GenotypeOperator, covariates: Array, weights: Array) -> Designs:
    backend, xp = genotypes.backend, genotypes.backend.xp
    covariates = backend.to_device(covariates, float)
    weights = backend.to_device(weights, float)
    n_designs, n_covariates = len(weights), len(covariates)
    whiteners = np.zeros((n_designs, n_covariates, n_covariates))
    for d, transform in enumerate(backend.map(lambda d: whitener(covariates, weights[d])[0], range(n_designs))):
        whiteners[d, : len(transform)] = transform
    loadings = backend.empty((n_designs, n_covariates, genotypes.n_variants), np.float32)
    norm = np.empty((n_designs, genotypes.n_variants), np.float32)
    n_samples = xp.count_nonzero(weights, axis=1)
    n_together = max(1, ROWS_A_PASS // n_covariates)
    for start in range(0, n_designs, n_together):
        run = slice(start, start + n_together)
        loadings[run] = _loadings(genotypes, covariates, weights[run], whiteners[run])
        totals = weights[run].sum(axis=1, keepdims=True)
        squares = genotypes.dot_squares(weights[run], loadings[run, 0] * xp.sqrt(totals))
        left = squares - xp.square(loadings[run]).sum(axis=1)
        one_carrier = totals / n_samples[run, None]  # about the sum of squares that a singleton has
        is_usable = (left > LEAST_LEFT * squares) & (left > one_carrier / 4)
        norm[run] = backend.to_host(xp.sqrt(xp.where(is_usable, left, 0)).astype(np.float32))
    return Designs(covariates, weights, loadings, whiteners, norm, backend.to_host(n_samples))


def _loadings(genotypes: GenotypeOperator, covariates: Array, weights: Array, whiteners: np.ndarray) -> Array:
    """Of several designs, in one pass."""
    rows = genotypes.backend.empty((len(weights), *covariates.shape), np.float32)

    def fill(d: int) -> None:
        basis = transformed(whiteners[d], covariates)
        basis *= weights[d]
        rows[d] = basis

    genotypes.backend.map(fill, range(len(weights)))
    return genotypes.dot(rows.reshape(-1, rows.shape[2])).reshape(*rows.shape[:2], genotypes.n_variants)


def designs_for(genotypes: GenotypeOperator, everyone: Designs, weights: Array) -> tuple[Designs, np.ndarray]:
    """One design for each distinct row of float32 `weights` [..., n_samples], and which one each row has."""
    backend = genotypes.backend
    rows = weights.reshape(-1, weights.shape[-1])
    if (rows == 1).all():
        return everyone, np.zeros(weights.shape[:-1], int)
    # Rows are told apart by a hash of their bits, so that they need not leave the device.
    factors = backend.to_device(np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64))
    hashes = backend.to_host(backend.xp.stack([(row.view(np.uint32) * factors).sum() for row in rows]))
    first: dict[int, int] = {}
    distinct, index = np.unique([first.setdefault(h, i) for i, h in enumerate(hashes.tolist())], return_inverse=True)
    return make_designs(genotypes, everyone.covariates, rows[distinct]), index.reshape(weights.shape[:-1])
