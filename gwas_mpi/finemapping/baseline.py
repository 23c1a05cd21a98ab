"""A trait's null model as fine-mapping takes it, with what all the loci of a chromosome share."""

from dataclasses import replace

import numpy as np

from gwas_mpi.backend.base import slices_for
from gwas_mpi.core.covariates import orthonormal_basis
from gwas_mpi.core.null_model import NullModel
from gwas_mpi.core.variance import relative_variances
from gwas_mpi.finemapping.tails import HeavyTails

_PRECISION = 1e-3
"""The rounding step of a residual, relative to a typical one: far below what moves a Bayes factor."""
_QUIET = 0.2
_CONSTANT_SHARE = 0.95
"""A trait is as good as constant in the samples of so small a relative variance, if this share have one value."""


class Baseline:
    def __init__(self, null: NullModel) -> None:
        """`null` has equal weights. A quantitative trait is fitted again if its samples differ in variance."""
        is_logistic = null.trait.family.is_logistic
        self.null = null = null if is_logistic else _weighted(null)
        self.has_weights = bool((null.weights != null.trait.observed).any())
        self.contributions = null.scaled_residual if is_logistic else null.scaled_residual * null.weights
        """The row whose product with a feature is its score. Its variance is in proportion to the weights."""
        self.n_slices = max(2, slices_for(self.contributions[None], _PRECISION))
        self.tails = None if is_logistic else self.tails_of(null.scaled_residual)

    def tails_of(self, residual: np.ndarray) -> HeavyTails | None:
        standardised = residual * np.sqrt(self.null.weights) if self.has_weights else residual
        return HeavyTails.of(standardised[self.null.trait.observed])


def _weighted(null: NullModel) -> NullModel:
    """With the weights 1 / variance. Scaling each variant's z instead would favour the tags that are the less noisy."""
    [variances] = relative_variances([null])
    if variances is None:
        return null
    trait = null.trait
    is_quiet = trait.observed & (variances < _QUIET)
    quiet = trait.values[is_quiet]
    if len(quiet) and np.mean(quiet == np.median(quiet)) >= _CONSTANT_SHARE:
        trait = trait.only_in(~is_quiet)  # they have no effects, but would have most of the weight
    n_samples = trait.observed.sum()
    weights = trait.observed / variances
    weights *= n_samples / weights.sum()
    # Step 1 measured the variance ratio without weights, which can change it by about this much.
    ratio = null.offset.variance_ratio
    ratio += abs(ratio - 1) * min(weights @ weights / n_samples - 1, 1)
    offset = replace(null.offset, variance_ratio=ratio)
    return trait.family.fit([trait], orthonormal_basis(null.covariates, weights), weights, [offset])[0]
