"""A trait at a locus: what the effects so far leave of it, as evidence about one more."""

from abc import ABC, abstractmethod

import numpy as np

from gwas_mpi.backend.base import slices_for
from gwas_mpi.core.covariates import project_out
from gwas_mpi.core.logistic import expit, fit_logistic
from gwas_mpi.core.null_model import NullModel
from gwas_mpi.finemapping.evidence import Cholesky, Evidence, logistic_evidence
from gwas_mpi.finemapping.features import Features

MIN_GENOTYPE_COUNT = 3
"""A variant may be dominant only if each genotype has this many samples; else one outlier would pass for dominance."""
_PRECISION = 1e-3
"""The rounding step of a residual, relative to a typical one: far below what moves a Bayes factor."""
_LEAST_NOISE = 1e-4
"""The residual variance is at least this share of the trait's, so that a perfect fit has finite z-scores."""
_STRATUM = 0.5
"""The spacing, in log odds, of the strata in which each genotype's samples are counted."""
_MAX_LOG_ODDS = 14
"""Samples beyond this have a risk within a millionth of 0 or 1. They share the last strata, which keeps those few."""


class Likelihood(ABC):
    """Holds the sum of the effects. An effect's *fit* is its mean in each sample, less the covariates' part."""

    noise: float
    """The variance of a score, over its information."""
    precision: float
    """The relative error in a fit."""

    def __init__(self, features: Features, null: NullModel, eligible: np.ndarray) -> None:
        """Only the variants that `eligible` marks may have an effect."""
        self.features = features
        self.null = null
        self.noise = null.offset.variance_ratio
        self._n_slices = max(2, slices_for(null.residual[None], _PRECISION))
        counts = features.class_sums(np.zeros((2, 1, 1)), np.array([features.n_samples]))[..., 0]
        allowed = np.array([eligible, counts.min(axis=0) > MIN_GENOTYPE_COUNT - 0.5])
        if null.trait.family.is_logistic:
            moments = features.moments(null.weights)
            rows = null.basis * null.weights
        else:
            moments = features.squares
            rows = null.basis[1:]  # the features are centred, so without weights the intercept takes nothing more
        loadings = features.dot(rows, n_slices=2) if len(rows) else np.zeros((2, 0, len(eligible)))
        self.root = Cholesky.of(moments, loadings, allowed)
        self._inverse = self.root.inverse()

    @staticmethod
    def of(features: Features, null: NullModel, eligible: np.ndarray) -> "Likelihood":
        kind = _Logistic if null.trait.family.is_logistic else _Gaussian
        return kind(features, null, eligible)

    def fit_of(self, effects: np.ndarray) -> np.ndarray:
        """The fit of `effects` [2, n_variants]."""
        return project_out(self.features.combine(effects), self.null.basis, self.null.weights)

    def score_test(self) -> Evidence:
        """The evidence without any effect, from the likelihood's slope and curvature there."""
        return self._score_test(self.null.scaled_residual, n_features=2)

    def _score_test(self, residual: np.ndarray, n_features: int) -> Evidence:
        scores = self.features.dot(residual[None], self._n_slices, n_features)[:, 0]
        factor = self.noise**-0.5
        return Evidence(self._inverse.transposed_times(scores) * factor, self.root.scaled(factor))

    def correlations(self, variant: int, feature: int) -> np.ndarray:
        """[2, n_variants]: of one of `score_test`'s z-scores with all of them."""
        unit = np.zeros((2, len(self.root.first)))
        unit[feature, variant] = 1
        row = self.fit_of(self._inverse.times(unit)) * self.null.weights
        return self._inverse.transposed_times(self.features.dot(row[None], n_slices=2)[:, 0])

    def log_likelihood_gain(self, explained: np.ndarray) -> np.ndarray:
        """Of effects that explain this much of those z-scores' sum of squares."""
        return explained / 2

    def squared_length(self, fit: np.ndarray | float) -> float:
        """In the units of a squared z-score."""
        return float((fit * self.null.weights * fit).sum()) / self.noise

    @abstractmethod
    def add(self, fit: np.ndarray | float) -> None:
        """Adds to the sum of the effects."""

    @abstractmethod
    def evidence(self, n_features: int) -> Evidence:
        """About one more effect. Only the first `n_features` of z need be right."""

    @abstractmethod
    def estimate_noise(self, uncertainty: float) -> None:
        """`uncertainty` is the effects' posterior variance, summed over the samples."""


class _Gaussian(Likelihood):
    precision = 1e-4

    def __init__(self, features: Features, null: NullModel, eligible: np.ndarray) -> None:
        super().__init__(features, null, eligible)
        self._residual = null.scaled_residual.copy()

    def add(self, fit: np.ndarray | float) -> None:
        self._residual -= fit

    def evidence(self, n_features: int) -> Evidence:
        return self._score_test(self._residual, n_features)

    def log_likelihood_gain(self, explained: np.ndarray) -> np.ndarray:
        total = (self.features.n_samples - len(self.null.basis)) / self.null.offset.variance_ratio
        return -total / 2 * np.log(np.maximum(1 - explained / total, _LEAST_NOISE))

    def estimate_noise(self, uncertainty: float) -> None:
        # The intercept is not counted, as in SuSiE.
        freedom = self.features.n_samples - len(self.null.basis) + 1
        variance = (self._residual @ self._residual + uncertainty) / freedom
        self.noise = self.null.offset.variance_ratio * max(variance, _LEAST_NOISE)


class _Logistic(Likelihood):
    """The other effects are an offset, under which the covariates are fitted again."""

    precision = 3e-3

    def __init__(self, features: Features, null: NullModel, eligible: np.ndarray) -> None:
        super().__init__(features, null, eligible)
        self._predictor = np.array(null.predictor)
        self._anchor = np.median(self._predictor[null.trait.observed])
        variances = features.class_sums(features.dot(null.weights[None], n_slices=2), null.weights.sum())[..., 0]
        # Covariates, relatives and uncertain calls leave less information than three plain genotypes would have. The
        # shortfall under the null model carries scores to those genotypes, and their effects back.
        plain = Cholesky.of_classes(np.maximum(variances, 1e-6))
        adjusted = self.root.scaled(self.noise**-0.5)
        self._shortfall = plain.inverse() @ adjusted
        self._to_classes = adjusted.inverse() @ plain

    def add(self, fit: np.ndarray | float) -> None:
        self._predictor += fit

    def evidence(self, n_features: int) -> Evidence:
        trait = self.null.trait
        features = self.features
        self._predictor = fit_logistic(trait.filled, self._predictor, self.null.basis, trait.observed)
        residual = (trait.filled - expit(self._predictor)) * trait.observed
        scores = features.dot(residual[None], self._n_slices)[:, 0] / self.noise
        odds, strata = _stratify(self._predictor, trait.observed, self._anchor)
        counts = features.class_sums(features.dot(strata, n_slices=1), strata.sum(axis=1, dtype=float))
        z, root = logistic_evidence(self._to_classes.transposed_times(scores), counts, odds)
        return Evidence(z * self.root.usable, root @ self._shortfall)

    def estimate_noise(self, uncertainty: float) -> None:
        """A binary trait has none to estimate."""


def _stratify(predictor: np.ndarray, observed: np.ndarray, anchor: float) -> tuple[np.ndarray, np.ndarray]:
    """A grid of odds through `anchor`, and each sample's shares [n_strata, n_samples] of the two that keep its mean."""
    samples = np.flatnonzero(observed)
    predictor = np.clip(predictor[samples], -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    below = np.floor((predictor - anchor) / _STRATUM).astype(int)
    grid = anchor + _STRATUM * np.arange(below.min(), below.max() + 2)
    below -= below.min()
    knots = expit(grid)
    upper = (expit(predictor) - knots[below]) / np.diff(knots)[below]
    shares = np.zeros((len(grid), len(observed)), np.float32)
    shares[below, samples] = 1 - upper
    shares[below + 1, samples] = upper
    used = shares.max(axis=1) > 1e-6
    return np.exp(grid[used]), shares[used]
