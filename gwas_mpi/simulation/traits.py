"""Simulated traits: genetic effects on odd chromosomes, ancestry, shared environment, covariates and noise."""

from statistics import NormalDist

import numpy as np

from gwas_mpi.options.simulation import TraitDesign
from gwas_mpi.simulation.cohort import Pedigree
from gwas_mpi.streams import stream

_COVARIATE_VARIANCE = 0.1
"""That the covariates add to a liability of variance 1, so that a test has something to adjust for."""
_SMALL_EFFECTS_SHARE = 0.05
"""Of the genetic variance, in the two-Gaussian mixture."""


def draw_effects(design: TraitDesign, trait: int, eligible: np.ndarray, seed: int) -> np.ndarray:
    """Effects, up to a factor and before the MAF exponent; zero outside `eligible` [n_variants]."""
    rng = stream(seed, "effects", trait)
    candidates = np.flatnonzero(eligible)
    n_large = round(design.polygenicity[trait % len(design.polygenicity)] * len(eligible))
    large = rng.choice(len(candidates), np.clip(n_large, 1, len(candidates)), replace=False)
    draws = rng.laplace(size=len(candidates)) if design.effects == "laplace" else rng.standard_normal(len(candidates))
    if design.effects in ("spike-and-slab", "two-gaussian"):
        small = _SMALL_EFFECTS_SHARE if design.effects == "two-gaussian" else 0.0
        spread = np.full(len(candidates), small / len(candidates))
        spread[large] += (1 - small) / len(large)
        draws *= np.sqrt(spread)
    effects = np.zeros(len(eligible), np.float32)
    effects[candidates] = draws
    return effects


def draw_covariates(design: TraitDesign, n_samples: int, seed: int) -> np.ndarray:
    """[n_covariates, n_samples]: one coin toss, then standard normals. None of them tells of ancestry."""
    covariates = stream(seed, "covariates").standard_normal((design.n_covariates, n_samples)).round(4)
    covariates[:1] = covariates[:1] > 0
    return covariates


def draw_trait(
    design: TraitDesign, trait: int, genetic: np.ndarray, pedigree: Pedigree, covariates: np.ndarray, seed: int
) -> np.ndarray:
    """A trait around its `genetic` values, which have variance h2. Apart from covariates, its variance is 1."""
    rng = stream(seed, "environment", trait)
    n_samples = len(genetic)
    population_means = rng.standard_normal(pedigree.population.max() + 1)
    ancestry = _standardise(population_means[pedigree.population])
    ancestry_variance = design.ancestry_variance if ancestry.any() else 0.0
    share_by_degree = np.array([0, 1, 0.5])  # no relative, a full sibling, a half sibling
    shared = design.shared_environment * share_by_degree[pedigree.degree]
    liability = genetic + np.sqrt(ancestry_variance) * ancestry
    liability += np.sqrt(shared) * rng.standard_normal(n_samples)[pedigree.family]
    noise_variance = np.maximum(1 - design.h2 - ancestry_variance - shared, 0)
    liability += np.sqrt(noise_variance) * rng.standard_normal(n_samples)
    from_covariates = _standardise(rng.standard_normal(len(covariates)) @ covariates)
    liability += np.sqrt(_COVARIATE_VARIANCE) * from_covariates
    prevalence = design.prevalence[trait % len(design.prevalence)]
    if prevalence:
        threshold = NormalDist(0, liability.std()).inv_cdf(1 - prevalence)
        return (liability > threshold).astype(np.int64)
    return liability


def _standardise(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std() if np.ptp(values) > 0 else np.zeros(len(values))
