"""What step 2 makes of a loaded genome's scores, for the lasso and the Monte Carlo commands.

Their passes take every variant's score to vary alike, with missing calls at the mean. Step 2's tests know better.
"""

import numpy as np

from gwas_mpi.assoc.base import AssociationOptions
from gwas_mpi.assoc.choice import TEST_OF
from gwas_mpi.backend.layout import MISSING
from gwas_mpi.core.distributions import NOMINAL_Z
from gwas_mpi.core.null_model import NullModel
from gwas_mpi.core.variance import relative_variances
from gwas_mpi.penalised.genome import Genome
from gwas_mpi.penalised.problem import Regression

_SLAB_CELLS = 2**26
"""Genotypes that are tested at a time. The ranks take turns, so that no result depends on their number."""
_LEAST_FACTOR = 1.05
"""A score that overstates less than this changes no selection, and its variant keeps the usual penalty."""


def _has_unequal_variances(null: NullModel) -> bool:
    return not null.trait.family.is_logistic and relative_variances([null])[0] is not None


def in_doubt(genome: Genome, null: NullModel) -> np.ndarray:
    """Marks the variants whose score may not have the variance that a pass takes it to have."""
    are_all = null.offset.absorption is not None or _has_unequal_variances(null)
    return (genome.genotypes.plan.counts[:, MISSING] > 0) | are_all


def rescore(
    genome: Genome, null: NullModel, variants: np.ndarray, corrects_tails: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Collective: the z of these ascending variants' plain scores, and `Associations.inflation`."""
    options = AssociationOptions(corrects_tails=corrects_tails, may_weight=False)
    test = TEST_OF[null.trait.family](genome.backend, [null.trait], options)
    test.set_covariates(null.covariates[1:])
    test.set_offsets([null.offset])
    found = np.zeros((2, len(variants)))
    size = max(1, _SLAB_CELLS // genome.n_samples)
    for turn, start in enumerate(range(0, len(variants), size)):
        rows = genome.genotypes.gather_rows(variants[start : start + size])
        if turn % genome.ranks.size == genome.ranks.rank:
            results = test.run(rows)[0]
            found[:, start : start + size] = results.beta / results.standard_error, results.inflation
    z, inflation = genome.ranks.allreduce(found)
    return z, inflation


def with_fair_penalties(regression: Regression, null: NullModel, corrects_tails: bool) -> Regression:
    """Collective: multiplies each variant's penalty by as much as its score overstates the evidence.

    That is by unequal variances and missing calls; and if it `corrects_tails`, by whatever else step 2 allows for.
    """
    genome = regression.genome
    called_share = 1 - genome.genotypes.plan.counts[:, MISSING] / genome.n_samples
    is_unequal = _has_unequal_variances(null)
    if not (corrects_tails or is_unequal or called_share.min() < 1):
        return regression
    apparent = np.abs(genome.gradients(null.residual)) / np.linalg.norm(null.residual)
    is_strong = apparent > NOMINAL_Z
    may_vary_more = is_unequal | (called_share * _LEAST_FACTOR**2 < 1)  # at most, the called have all the variance
    variants = np.flatnonzero(may_vary_more | is_strong & (corrects_tails | (called_share < 1)))
    z, inflation = rescore(genome, null, variants, corrects_tails)
    # A strong score may also be biased, or lie in a heavy tail. It is then brought down to its calibrated size.
    is_overstated = is_strong[variants] & (corrects_tails | (inflation != 1)) & ~np.isnan(z)
    overstatement = np.where(is_overstated, apparent[variants] / np.fmax(np.abs(z), NOMINAL_Z), 1)
    factors = np.fmax(overstatement, np.sqrt(inflation))
    is_unfair = factors > _LEAST_FACTOR
    if not is_unfair.any():
        return regression
    return regression.on(genome.with_penalty_factors(variants[is_unfair], factors[is_unfair]))
