"""The Quickdraws paper's calibration: matching the effective sample size of plain regression in unrelated samples.

    chi2 = k chi2_raw,      k = [1 + v (n / n_ref) (mean chi2_ref - 1)] / mean chi2_raw
    v = rho var(y) / held-out variance of the LOCO residual,      rho = mean of l / (1 + h2 (l - 1))

There is one k a segment. Means of chi-square run over its model variants with a MAF above 1%, and l over the
eigenvalues of the kinship.
"""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.backend.arrays import on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.covariates import orthonormal_basis, project_out
from gwas_mpi.core.designs import make_designs
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.records import Cause, Failure
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError
from gwas_mpi.mixed.calibration import null_models
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.mixed.population import PopulationStructure
from gwas_mpi.mixed.search import ChosenPrior

MAX_FAMILY = 5000
"""A family's eigenvalues come from a dense matrix, in a time that is cubic in its size."""
_MIN_REFERENCE = 100
"""Unrelated samples beyond the number of covariates. The noise of their mean chi-square enters k."""
_MIN_MAF = 0.01
_MAX_H2 = 0.95
"""At an h2 of 1, the eigenvalue 0 of identical twins would make rho 0 / 0."""
_LEAST_MEAN = 0.25
"""On a short chromosome, noise alone could ask for a mean chi-square below 0."""


def unrelated_samples(kinship: Kinship) -> np.ndarray:
    """A mask of samples with no relative among them. Those with the fewest relatives are taken first."""
    ends = np.concatenate([kinship.pairs, kinship.pairs[:, ::-1]])
    ends = ends[np.argsort(ends[:, 0], kind="stable")]
    edges = np.searchsorted(ends[:, 0], np.arange(len(kinship.diagonal) + 1))
    n_relatives = np.diff(edges)
    kept = np.ones(len(kinship.diagonal), bool)
    for sample in np.argsort(n_relatives, kind="stable")[(n_relatives == 0).sum() :].tolist():
        if kept[sample]:
            kept[ends[edges[sample] : edges[sample + 1], 1]] = False
    return kept


def effective_share(kinship: Kinship, h2: float) -> float:
    """rho: what a sample is worth, given its relatives."""
    from scipy.sparse import coo_array, csgraph

    n_samples = len(kinship.diagonal)
    graph = coo_array((kinship.values, tuple(kinship.pairs.T)), shape=(n_samples, n_samples))
    _, family = csgraph.connected_components(graph, directed=False)
    sizes = np.bincount(family)
    if sizes.max() > MAX_FAMILY:
        raise GwasError(
            f"--calibration ess takes families of up to {MAX_FAMILY:,}, not {sizes.max():,}; use the default"
        )
    order = np.argsort(family, kind="stable")
    place = np.empty(n_samples, int)  # of each sample within its family
    place[order] = np.arange(n_samples) - (np.cumsum(sizes) - sizes)[family[order]]
    pair_family = family[kinship.pairs[:, 0]]
    total = 0.0
    for size in np.unique(sizes).tolist():
        families = np.flatnonzero(sizes == size)
        own = sizes[pair_family] == size
        first, second = place[kinship.pairs[own]].T
        blocks = np.zeros((len(families), size, size))
        blocks[np.searchsorted(families, pair_family[own]), first, second] = kinship.values[own]
        eigenvalues = np.maximum(1 + np.linalg.eigvalsh(blocks + blocks.swapaxes(1, 2)), 0)
        total += (eigenvalues / (1 + h2 * (eigenvalues - 1))).sum()
    return total / n_samples


def without_reference(traits: Sequence[Trait], unrelated: np.ndarray, n_covariates: int) -> dict[str, Failure]:
    """The traits that `ess_ratios` cannot calibrate."""
    failures = {}
    for trait in traits:
        values = trait.values[trait.observed & unrelated]
        if len(values) < _MIN_REFERENCE + n_covariates or np.ptp(values) == 0:
            reason = f"the {len(values)} unrelated samples with {trait.name} are too few or all alike"
            failures[trait.name] = Failure(Cause.BEYOND_LIMITS, f"--calibration ess: {reason}")
    return failures


def ess_ratios(
    genotypes: GenotypeOperator,
    structure: PopulationStructure,
    trait: Trait,
    predictions: Array,
    choice: ChosenPrior | None,
    h2: float,
    unrelated: np.ndarray,
) -> np.ndarray:
    """1 / k for each row of `predictions`. `choice` holds the fits that the held-out samples judge, if any."""
    reference = trait.only_in(unrelated)
    n_reference = int(reference.observed.sum())
    covariates = structure.everyone.covariates
    n_segments = genotypes.plan.n_segments
    baseline = genotypes.backend.xp.zeros((n_segments if structure.loco_components.size else 1, genotypes.n_samples))
    signal = _mean_chi2(genotypes, structure, reference, baseline) - 1
    raw = _mean_chi2(genotypes, structure, trait, predictions[:-1])
    gain = _held_out_gain(genotypes, choice, covariates) if choice else np.ones(n_segments + 1)
    gain *= effective_share(structure.kinship.take(np.flatnonzero(trait.observed)), float(np.clip(h2, 0, _MAX_H2)))
    return raw / np.maximum(1 + gain * trait.observed.sum() / n_reference * signal, _LEAST_MEAN)


def _mean_chi2(
    genotypes: GenotypeOperator, structure: PopulationStructure, trait: Trait, predictions: Array
) -> np.ndarray:
    """Of the raw test, in each segment and lastly in all. `predictions` has a row a segment, or one for all."""
    backend, xp = genotypes.backend, genotypes.backend.xp
    weights = Outcomes.of(backend, [trait], structure.everyone.covariates).curvature.astype(float)
    designs = make_designs(genotypes, structure.everyone.covariates, weights)
    common = (np.minimum(genotypes.mean, 2 - genotypes.mean) > 2 * _MIN_MAF) & (designs.norm[0] > 0)
    basis = designs.basis(0)
    chi2 = np.zeros(genotypes.n_variants)
    for segment, null in enumerate(null_models(structure, trait.on(backend), predictions)):
        index = np.flatnonzero(common & ((genotypes.segment == segment) | (len(predictions) == 1)))
        further = structure.test_basis(basis, segment, weights[0])
        products = on_host(
            genotypes.dot(xp.concatenate([null.residual[None], further * weights]), n_slices=3, index=index)
        )
        squares = np.maximum(designs.norm[0, index] ** 2 - (products[1:] ** 2).sum(axis=0), 1e-6)
        dof_share = 1 - (len(basis) + len(further)) / trait.observed.sum()
        chi2[index] = products[0] ** 2 / squares * float(weights.sum() / null.expected_squares) * dof_share
    sums = np.array([np.bincount(genotypes.segment, row, genotypes.plan.n_segments) for row in (chi2, common)], float)
    totals, counts = genotypes.ranks.allreduce(sums)
    if not counts.any():
        raise GwasError("--calibration ess needs model variants with a MAF above 1%")
    overall = totals.sum() / counts.sum()
    return np.append(np.where(counts > 0, totals / np.maximum(counts, 1), overall), overall)


def _held_out_gain(genotypes: GenotypeOperator, choice: ChosenPrior, covariates: Array) -> np.ndarray:
    """var(y) over the held-out variance of the residual, with each segment left out and lastly with none left out."""
    models = choice.models
    outcomes = models.outcomes
    outcome = models.outcome[0]
    weights = outcomes.curvature[outcome]
    removed = project_out(genotypes.combine_by_segment(models.effects), orthonormal_basis(covariates, weights), weights)
    predictors = [*(models.predictor - removed), models.predictor, outcomes.baseline[models.outcome]]
    residuals = ((outcomes.values[outcome] - outcomes.family.mean(p))[choice.held_out] for p in predictors)
    errors = np.array([float((residual**2).sum()) for residual in residuals])
    return errors[-1] / errors[:-1]
