"""A trait at a locus: what the effects so far leave of it, as evidence about one more."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gwas_mpi.core.covariates import project_out
from gwas_mpi.finemapping.baseline import Baseline
from gwas_mpi.finemapping.evidence import Cholesky, Evidence
from gwas_mpi.finemapping.features import Features
from gwas_mpi.finemapping.missing import Called

MIN_GENOTYPE_COUNT = 3
"""A variant may be dominant only if each genotype has this many samples."""


class Likelihood(ABC):
    """Holds the sum of the effects. An effect's *fit* is its mean in each sample, less the covariates' part."""

    noise: float
    """The variance of a score, over its information."""
    precision: float
    """The relative error in a fit."""

    def __init__(self, features: Features, baseline: Baseline, called: Called, eligible: np.ndarray) -> None:
        """Only the variants that `eligible` marks may have an effect."""
        self.features = features
        self.null = null = baseline.null
        self._baseline = baseline
        self.noise = null.offset.variance_ratio
        self._counts = called.share * features.class_sums(np.zeros((2, 1, 1)), np.array([features.n_samples]))[..., 0]
        allowed = np.array([eligible & called.varies, self._counts.min(axis=0) > MIN_GENOTYPE_COUNT - 0.5])
        if baseline.has_weights:
            moments = features.moments(null.weights)
            rows = null.basis * null.weights
        else:
            moments = features.squares
            rows = null.basis[1:]  # the features are centred, so without weights the intercept takes nothing more
        loadings = features.dot(rows, n_slices=2) if len(rows) else np.zeros((2, 0, len(eligible)))
        self.root = Cholesky.of(moments, loadings, allowed)
        self._inverse = self.root.inverse()
        self._called = called
        self._spread = np.sqrt(called.variance_ratio)

    def fit_of(self, effects: np.ndarray) -> np.ndarray:
        """The fit of `effects` [2, n_variants]."""
        return project_out(self.features.combine(effects), self.null.basis, self.null.weights)

    @cached_property
    def marginal(self) -> Evidence:
        """The `evidence` without any effect. It must be asked for before one is added."""
        return self.evidence(n_features=2)

    @cached_property
    def tests(self) -> np.ndarray:
        """[2, n_variants]: the z-scores that are reported of each variant alone. The same holds of them."""
        return self.marginal.z

    @cached_property
    def score_test(self) -> Evidence:
        """The evidence without any effect, from the likelihood's slope and curvature there."""
        return self._score_test(self._scores(self._baseline.contributions))

    def _scores(self, row: np.ndarray, n_features: int = 2) -> np.ndarray:
        return self.features.dot(row[None], self._baseline.n_slices, n_features)[:, 0]

    def _score_test(self, scores: np.ndarray) -> Evidence:
        return Evidence(self._inverse.transposed_times(scores) / (self._spread * self.noise**0.5), self._adjusted())

    @cached_property
    def _class_weights(self) -> np.ndarray:
        """[3, n_variants]: each genotype's sum of the weights."""
        weights = self.null.weights
        sums = self.features.class_sums(self.features.dot(weights[None], n_slices=2), weights.sum())[..., 0]
        return np.maximum(sums * self._called.weight_share, 1e-6)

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

    def judge_tails(self, sure: Sequence[np.ndarray]) -> bool:
        """Takes the noise's shape from what these fits leave of the trait. Returns whether the evidence changes."""
        return False

    @abstractmethod
    def _adjusted(self) -> Cholesky:
        """Of the information, given the noise and the samples that have a call."""

    @abstractmethod
    def contributions(self) -> np.ndarray:
        """[n_samples]: the row whose product with a feature is its score, given the effects."""

    @abstractmethod
    def add(self, fit: np.ndarray | float) -> None:
        """Adds to the sum of the effects."""

    @abstractmethod
    def evidence(self, n_features: int) -> Evidence:
        """About one more effect. Only the first `n_features` of z need be right."""

    @abstractmethod
    def estimate_noise(self, uncertainty: float) -> None:
        """`uncertainty` is the effects' posterior variance, summed over the samples."""
