"""A trait's null model as fine-mapping takes it, with what all the loci of a chromosome share."""

from dataclasses import replace

import numpy as np

from gwas_mpi.backend.base import slices_for
from gwas_mpi.core.covariates import further_basis, orthonormal_basis, project_out
from gwas_mpi.core.null_model import NullModel
from gwas_mpi.core.variance import relative_variances
from gwas_mpi.finemapping.tails import HeavyTails

_PRECISION = 1e-3
"""The rounding step of a residual, relative to a typical one: far below what moves a Bayes factor."""
_QUIET = 0.2
_CONSTANT_SHARE = 0.95
"""A trait is as good as constant in the samples of so small a relative variance, if this share have one value."""
_LEAST_CHANGE = 0.25
"""In ln variance. Weights that change by less in every sample are not worth another fit."""


class Baseline:
    def __init__(self, plain: NullModel, variances: np.ndarray | None) -> None:
        """`plain` has equal weights, and is fitted again with the weights 1 / `variances`.

        Scaling each variant's z by its own variance instead would favour the tags whose carriers are the less noisy.
        """
        self._plain = plain
        self._variances = variances
        is_logistic = plain.trait.family.is_logistic
        self.null = null = plain if variances is None else _weighted(plain, variances)
        self.has_weights = bool((null.weights != null.trait.observed).any())
        self.contributions = null.scaled_residual if is_logistic else null.scaled_residual * null.weights
        """The row whose product with a feature is its score. Its variance is in proportion to the weights."""
        self.n_slices = max(2, slices_for(self.contributions[None], _PRECISION))
        self.tails = None if is_logistic else self.tails_of(null.scaled_residual)

    @staticmethod
    def of(null: NullModel) -> "Baseline":
        """With the variances that the covariates foretell."""
        trait = null.trait
        variances = None if trait.family.is_logistic else relative_variances([null])[0]
        if variances is not None and is_constant(trait.values[variances < _QUIET]):
            # They have no effects, but would have most of the weight.
            trait = trait.only_in(variances >= _QUIET)
            null = trait.family.fit_one(trait, orthonormal_basis(null.covariates, trait.observed), null.offset)
            [variances] = relative_variances([null])
        return Baseline(null, variances)

    def reweighted(self, rows: np.ndarray, fit: np.ndarray | float, floor: float) -> "Baseline | None":
        """With the variances that `rows` help to foretell of what `fit` leaves; or None if they change little.

        No variance falls below the share `floor` of what it is now.
        """
        plain = self._plain
        basis = np.vstack([plain.covariates, further_basis(plain.covariates, rows, plain.weights)])
        left = project_out(plain.residual - fit * self.null.dispersion**0.5, plain.covariates, plain.weights)
        left *= plain.weights
        dispersion = left @ left / plain.weights.sum()
        [variances] = relative_variances([replace(plain, covariates=basis, residual=left, dispersion=dispersion)])
        if variances is None:
            return None
        now = 1 if self._variances is None else self._variances
        variances = np.maximum(variances, floor * now)
        change = np.log(variances / now)
        return Baseline(plain, variances) if np.abs(change).max() > _LEAST_CHANGE else None

    def tails_of(self, residual: np.ndarray) -> HeavyTails | None:
        standardised = residual * np.sqrt(self.null.weights) if self.has_weights else residual
        return HeavyTails.of(standardised[self.null.trait.observed])


def is_constant(values: np.ndarray) -> bool:
    """Or nearly so, where they are not NaN."""
    values = values[~np.isnan(values)]
    return bool(len(values) and np.mean(values == np.median(values)) >= _CONSTANT_SHARE)


def _weighted(null: NullModel, variances: np.ndarray) -> NullModel:
    trait = null.trait
    n_samples = trait.observed.sum()
    weights = trait.observed / variances
    weights *= n_samples / weights.sum()
    # Step 1 measured the variance ratio without weights, which can change it by about this much.
    ratio = null.offset.variance_ratio
    ratio += abs(ratio - 1) * min(weights @ weights / n_samples - 1, 1)
    offset = replace(null.offset, variance_ratio=ratio)
    return trait.family.fit([trait], orthonormal_basis(null.covariates, weights), weights, [offset])[0]
