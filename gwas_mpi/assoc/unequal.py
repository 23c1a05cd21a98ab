"""Scores of quantitative traits whose residual variance v differs between samples.

Where it is safe, a sample's residual is weighted by 1 / v, which gains power. Otherwise the score stays as it is, and
only its variance changes. Either way a test needs x'Dx, with x the adjusted variant and D = 1 / v or v. That comes from
two products and the unweighted loadings b, since a variant's regression on the covariates does not depend on D:

    x'Dx = the D-weighted sum of squares about the mean - b'Gb,        G = the covariates' D-weighted Gram matrix
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gwas_mpi.assoc.batch import Batch
from gwas_mpi.assoc.columns import Columns
from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import transformed, weighted_gram
from gwas_mpi.core.null_model import NullModel

_MOST_WEIGHT = 5.0
"""Over the mean variance's weight. A group in which a trait hardly varies has no effects either, and must not count."""
_MOST_MISCALIBRATION = 0.01
"""Step 1 measured the variance ratio without weights. They can change it by its distance from 1 times their spread."""
_NARROW = 8.0
"""A D whose extremes are within this factor is resolved by two slices, or by one word."""
_MOST_ERROR = 0.04
"""In x'Dx, for a bound that is several times the usual error. Beyond it, x'Dx is summed sample by sample."""


class Weighting(NamedTuple):
    """One trait's. Arrays over samples are on the device, and 0 where it is missing."""

    is_weighted: bool
    residual: Array  # whose product with a variant is the score
    diagonal: Array  # D, which is the variance of each sample's `residual`
    gram: np.ndarray  # of the trait's whole basis, under D


def weighting(null: NullModel, variances: Array, may_weight: bool) -> Weighting:
    """From the trait's `relative_variances`."""
    xp = namespace(variances)
    observed = null.weights
    basis = null.covariates
    weights = observed / variances
    sums = xp.stack([observed.sum(), weights.sum(), weights @ weights, weights.max()])
    n_observed, total, squares, largest = on_host(sums).tolist()
    spread = n_observed * squares / total**2 - 1
    miscalibration = abs(null.offset.variance_ratio - 1) * spread
    is_exact = null.offset.absorption is not None  # the exact model's variances hold for the plain score alone
    if not may_weight or is_exact or largest > _MOST_WEIGHT or miscalibration > _MOST_MISCALIBRATION:
        return Weighting(False, null.scaled_residual, observed * variances, weighted_gram(basis, observed * variances))
    gram = weighted_gram(basis, weights)
    coefficients = np.linalg.solve(gram, on_host(basis @ (weights * null.scaled_residual)))
    residual = weights * (null.scaled_residual - transformed(coefficients, basis))
    dispersion = float(residual @ residual) / total / (1 - len(basis) / n_observed)
    return Weighting(True, residual / dispersion, weights / dispersion, gram / dispersion)


class WeightedSquares:
    """x'Dx, for each of several traits."""

    def __init__(self, backend: Backend, weightings: Sequence[Weighting], set_of: np.ndarray, dosages: bool) -> None:
        xp = backend.xp
        self._set_of = set_of
        self._grams = [
            own.gram[1:, 1:] - np.outer(own.gram[0, 1:], own.gram[0, 1:]) / own.gram[0, 0] for own in weightings
        ]
        rows = xp.stack([own.diagonal for own in weightings])
        least = xp.where(rows > 0, rows, np.inf).min(axis=1)
        sums = [(rows > 0).sum(axis=1), rows.sum(axis=1), (rows * rows).sum(axis=1), rows.max(axis=1) / least]
        n_observed, self._totals, squares, ranges = backend.to_host(xp.stack(sums))[:, :, None]
        self._deviations = np.sqrt(np.maximum(squares / n_observed - (self._totals / n_observed) ** 2, 0))
        self.plain = Columns(backend, rows, set_of, n_slices=2 if ranges.max() < _NARROW else 3, dosages=dosages)
        self.squared = copy.copy(self.plain)

    def __call__(self, batch: Batch, loadings: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """x'Dx [n_traits, n_variants], and where it is too rough. Each set's `loadings` lack the intercept's."""
        own = [loadings[s] for s in self._set_of]
        forms = batch.dot(self.squared) - batch.dot(self.plain) ** 2 / self._totals
        forms -= [(gram @ b * b).sum(axis=0) for gram, b in zip(self._grams, own, strict=True)]
        squares = batch.squares[self._set_of]
        explained = np.array([(b * b).sum(axis=0) for b in own])
        # The two regressions differ by chance, and because a missing call does not follow the covariates.
        by_chance = np.sqrt(explained * np.maximum(squares - explained, 0) / np.maximum(squares, 1e-30))
        error = 2 * self._deviations * (by_chance + explained * (1 - batch.called_share[self._set_of]))
        return forms, error >= _MOST_ERROR * forms
