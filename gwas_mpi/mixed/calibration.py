"""The default calibration: the variance of a score under the null, from who is related to whom.

Given the LOCO residual r, the variance of x'r at an unlinked variant x is proportional to r'Kr, with K the true
relationships. Close relatives give the part of K that `Kinship.variance_ratio` measures. In a dense cohort that does
not get the exact model the rest matters too, and cannot be measured from the genotypes, because r was fitted to them.
There, traits are drawn from the fitted model, fitted in the same way, and tested on the segment that was left out of
both; their mean chi-square is the missing factor.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.covariates import orthonormal_basis, project_out
from gwas_mpi.core.designs import designs_for
from gwas_mpi.core.families import GAUSSIAN
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.null_model import LocoOffset, NullModel
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed.loco import TOLERANCE, spread_over_segments
from gwas_mpi.mixed.models import Models, Optimiser, Prior
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.mixed.population import PopulationStructure
from gwas_mpi.streams import stream

_NULL_TESTS = 10_000
"""Independent ones to aim for, which would put the factor within about 1%."""
_MIN_REPLICATES, MAX_REPLICATES = 8, 200
"""Each is one more model to fit, and the control variate's slope needs several."""
_LEAST_CAUSAL = 100
"""A sparser draw would make the factor hang on a few variants."""
DETERMINED = 0.5
"""Statuses that stray less than this share of what their risks imply are no draws from those risks. Scaling a score up
by so much would take it past the end of its distribution, and give false hits."""


def null_models(structure: PopulationStructure, trait: Trait, predictions: Array) -> Iterator[NullModel]:
    """For each row of `predictions`, the one that step 2 will test against. The arguments are on the device."""
    observed = trait.observed.astype(float)
    basis = orthonormal_basis(structure.everyone.covariates, observed)
    wider = namespace(basis).concatenate([basis, structure.loco_components[0]])
    for segment, prediction in enumerate(predictions):
        further = structure.test_basis(basis, segment, observed)
        size = len(basis) + len(further)
        wider[len(basis) : size] = further
        # The null model's covariates are overwritten by the next segment's.
        yield from trait.family.fit([trait], wider[:size], observed, [LocoOffset(prediction)])


def kinship_ratios(structure: PopulationStructure, kinship: Kinship, trait: Trait, predictions: Array) -> np.ndarray:
    """The variance ratio that close relatives give each row of `predictions`. Not collective.

    `kinship`, the trait and the predictions are on the device.
    """
    observed = trait.observed.astype(float)
    ratios = [
        kinship.variance_ratio(null.residual, observed) * _spread(null)
        for null in null_models(structure, trait, predictions)
    ]
    return on_host(namespace(predictions).stack(ratios))


def _spread(null: NullModel) -> Array:
    """The residual's sum of squares over what the tests take for granted; 1 if the prediction determines the trait."""
    spread = (null.residual @ null.residual) / null.expected_squares
    return namespace(null.residual).where(spread < DETERMINED, 1.0, spread)


def dense_factor(optimiser: Optimiser, structure: PopulationStructure, trait: Trait, prior: Prior, seed: int) -> float:
    """The mean null chi-square of a trait with these samples and prior, after the correction for close relatives."""
    genotypes = optimiser.genotypes
    backend, xp = genotypes.backend, genotypes.backend.xp
    observed = backend.to_device(trait.observed, np.float32)
    kinship = structure.kinship.on(backend)
    n_observed = int(trait.observed.sum())
    if trait.family.is_logistic:  # a quantitative trait with as much signal stands in
        outcomes = Outcomes.of(backend, [trait], structure.everyone.covariates)
        signal = trait.family.genetic_variance(prior.h2) * float(outcomes.curvature.sum()) / n_observed
        prior = replace(prior, h2=signal / (1 + signal))
    # Keyed by the trait itself, so that simulation errors average out over traits.
    rng = stream(seed, "null traits", int(np.flatnonzero(trait.values > np.nanmean(trait.values)).sum()))
    designs, _ = designs_for(genotypes, structure.everyone, observed)
    basis = designs.basis(0)
    norm = designs.norm[0]
    tests_per_segment = max(structure.moments.n_independent, 1) / genotypes.plan.n_segments
    n_replicates = int(np.clip(_NULL_TESTS / tests_per_segment, _MIN_REPLICATES, MAX_REPLICATES))
    left_out = spread_over_segments(genotypes, n_replicates)
    genetic = project_out(_draw_genetic_values(genotypes, prior, left_out, rng), basis, observed)
    genetic *= xp.sqrt(prior.h2 / xp.maximum(genetic**2 @ observed / n_observed, 1e-30))[:, None]
    noise = backend.to_device(np.sqrt(1 - prior.h2) * rng.standard_normal(genetic.shape))
    values = (project_out(genetic + noise, basis, observed) * observed).astype(np.float32)
    curvature = xp.broadcast_to(observed, values.shape)
    outcomes = Outcomes(GAUSSIAN, values, xp.zeros_like(values), curvature, scale=np.ones(n_replicates))
    models = Models.cold(
        optimiser, outcomes, np.arange(n_replicates), np.zeros(n_replicates, int), [prior] * n_replicates
    )
    models.left_out[:] = left_out
    optimiser.fit(models, designs, TOLERANCE)

    sums = np.zeros((3, n_replicates))  # chi-squares of the LOCO residual, those of the true noise, and their count
    for segment in np.unique(left_out).tolist():
        own = np.flatnonzero(left_out == segment)
        tested = np.flatnonzero((genotypes.segment == segment) & (norm > 0))
        wider = xp.concatenate([basis, structure.test_basis(basis, segment, observed)])
        rows = xp.concatenate([values[own] - models.predictor[own], noise[own]])
        rows = project_out(rows, wider, observed) * observed
        variance = (rows**2).sum(axis=1) / (n_observed - len(wider))
        variance[: len(own)] *= xp.stack([kinship.variance_ratio(row, observed) for row in rows[: len(own)]])
        products = on_host(genotypes.dot(xp.concatenate([rows, wider[len(basis) :] * observed]), index=tested))
        squares = np.maximum(norm[tested] ** 2 - (products[len(rows) :] ** 2).sum(axis=0), 1e-3)
        sums[:2, own] = ((products[: len(rows)] ** 2 / squares).sum(axis=1) / on_host(variance)).reshape(2, -1)
        sums[2, own] = len(tested)
    sums = genotypes.ranks.allreduce(sums)
    has_tests = sums[2] > 0
    if has_tests.sum() < 2:
        return 1.0
    fitted, control = sums[:2, has_tests] / sums[2, has_tests]
    # The true noise has a mean chi-square of exactly 1, and shares most of each draw's luck: a control variate.
    slope = np.cov(fitted, control)[0, 1] / control.var(ddof=1)
    return float(fitted.mean() - slope * (control.mean() - 1))


def _draw_genetic_values(
    genotypes: GenotypeOperator, prior: Prior, left_out: np.ndarray, rng: np.random.Generator
) -> Array:
    """One row from the prior, up to its scale, for each of `left_out`; that segment has no effects."""
    plan = genotypes.plan
    effect_sd = plan.variance ** (prior.exponent / 2)
    causal_share = max(prior.sparsity, _LEAST_CAUSAL / len(plan))
    effects = np.empty((len(left_out), genotypes.n_variants), np.float32)
    for row, segment in zip(effects, left_out, strict=True):
        causal = (rng.random(len(plan)) < causal_share) & (plan.segment != segment)
        row[:] = np.where(causal, effect_sd * rng.standard_normal(len(plan)), 0)[genotypes.shard]
    return genotypes.combine(genotypes.backend.to_device(effects))
