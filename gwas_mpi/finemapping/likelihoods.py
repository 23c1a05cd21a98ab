"""A trait at a locus: what the effects so far leave of it, as evidence about one more."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gwas_mpi.core.covariates import project_out
from gwas_mpi.core.logistic import expit, fit_logistic
from gwas_mpi.finemapping.baseline import Baseline
from gwas_mpi.finemapping.evidence import Cholesky, Evidence, class_evidence, class_scores, logistic_evidence
from gwas_mpi.finemapping.features import Features
from gwas_mpi.finemapping.missing import Called
from gwas_mpi.finemapping.tails import HeavyTails

MIN_GENOTYPE_COUNT = 3
"""A variant may be dominant only if each genotype has this many samples."""
_LEAST_NOISE = 1e-4
"""The residual variance is at least this share of the trait's, so that a perfect fit has finite z-scores."""
_STRATUM = 0.5
"""The spacing, in log odds, of the strata in which each genotype's samples are counted."""
_MAX_LOG_ODDS = 14
"""Samples beyond this have a risk within a millionth of 0 or 1. They share the last strata, which keeps those few."""
_SHIFT_STEP = 0.25
"""In log odds. Variants whose called samples' risks agree this closely share their strata."""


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

    @staticmethod
    def of(features: Features, baseline: Baseline, called: Called, eligible: np.ndarray) -> "Likelihood":
        kind = _Logistic if baseline.null.trait.family.is_logistic else _Gaussian
        return kind(features, baseline, called, eligible)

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


class _Gaussian(Likelihood):
    precision = 1e-4

    def __init__(self, features: Features, baseline: Baseline, called: Called, eligible: np.ndarray) -> None:
        super().__init__(features, baseline, called, eligible)
        self._residual = self.null.scaled_residual.copy()
        self._tails = baseline.tails

    def judge_tails(self, sure: Sequence[np.ndarray]) -> bool:
        before, self._tails = self._tails, self._baseline.tails_of(self.null.scaled_residual - sum(sure))
        return bool(before or self._tails)

    def _adjusted(self) -> Cholesky:
        return self.root.scaled(self.noise**-0.5 / self._spread)

    def contributions(self) -> np.ndarray:
        return self._residual * self.null.weights

    @cached_property
    def marginal(self) -> Evidence:
        return self.evidence(n_features=2) if self._tails else self.score_test

    @cached_property
    def tests(self) -> np.ndarray:
        return (self._tilted(self._tails, is_test=True) if self._tails else self.score_test).z

    def add(self, fit: np.ndarray | float) -> None:
        self._residual -= fit

    def evidence(self, n_features: int) -> Evidence:
        if self._tails:
            return self._tilted(self._tails, is_test=False)
        return self._score_test(self._scores(self.contributions(), n_features))

    def _tilted(self, tails: HeavyTails, is_test: bool) -> Evidence:
        root = self._adjusted()
        weights = self._class_weights
        plain = Cholesky.of_classes(weights)
        sample_weights = self.null.weights
        bound = tails.bound / np.sqrt(np.where(sample_weights > 0, sample_weights, 1))
        clipped = project_out(np.clip(self._residual, -bound, bound), self.null.basis, sample_weights)
        sums = np.array([self._class_scores(row * sample_weights, plain) for row in (self._residual, clipped)])
        # Uncertain dosages spread a few carriers over many samples, so they count by the information that is left.
        left = np.clip((self.root.first / plain.first) ** 2, 1e-6, 1)
        deviation = (self.noise / self.null.offset.variance_ratio) ** 0.5
        kept = tails.kept_share(sums / np.sqrt(weights), np.maximum(self._counts, 1e-6) * left, deviation, is_test)
        tilted = class_evidence(weights * kept, sums[0] / weights)
        return Evidence(tilted.z * root.usable, tilted.root @ plain.inverse() @ root)

    def _class_scores(self, row: np.ndarray, plain: Cholesky) -> np.ndarray:
        """[3, n_variants]: the scores of three `plain` genotypes that would have the z-scores of `row`."""
        scores = self._scores(row)
        z = self._score_test(scores).z
        # An outlier's homozygote must be told from the heterozygotes even where it is too rare for dominance.
        lone = ~self.root.usable[1] & (self._counts.min(axis=0) > 0.5)
        z[1, lone] = (plain.inverse().transposed_times(scores)[1] / self._spread)[lone] / self.noise**0.5
        return class_scores(plain.transposed_times(z))

    def log_likelihood_gain(self, explained: np.ndarray) -> np.ndarray:
        total = (self.features.n_samples - len(self.null.basis)) / self.null.offset.variance_ratio
        return -total / 2 * np.log(np.maximum(1 - explained / total, _LEAST_NOISE))

    def estimate_noise(self, uncertainty: float) -> None:
        # The intercept is not counted, as in SuSiE.
        freedom = self.features.n_samples - len(self.null.basis) + 1
        variance = (self._residual @ self.contributions() + uncertainty) / freedom
        self.noise = self.null.offset.variance_ratio * max(variance, _LEAST_NOISE)


class _Logistic(Likelihood):
    """The other effects are an offset, under which the covariates are fitted again."""

    precision = 3e-3

    def __init__(self, features: Features, baseline: Baseline, called: Called, eligible: np.ndarray) -> None:
        super().__init__(features, baseline, called, eligible)
        null = self.null
        self._predictor = np.array(null.predictor)
        self._anchor = np.median(self._predictor[null.trait.observed])
        self._shifts = _SHIFT_STEP * np.rint(called.log_odds_shift / _SHIFT_STEP)
        self._count_factor = called.weight_share.copy()
        risks = self._predictor[null.trait.observed]
        for shift in np.unique(self._shifts[self._shifts != 0]):
            risk = expit(risks + shift)
            self._count_factor[self._shifts == shift] *= null.weights.sum() / (risk @ (1 - risk))
        self._count_factor *= called.variance_ratio
        # Covariates, relatives and uncertain calls leave less information than three plain genotypes would have. The
        # shortfall under the null model carries scores to those genotypes, and their effects back.
        plain = Cholesky.of_classes(self._class_weights * called.variance_ratio)
        adjusted = self._adjusted()
        self._shortfall = plain.inverse() @ adjusted
        self._to_classes = adjusted.inverse() @ plain

    def _adjusted(self) -> Cholesky:
        return self.root.scaled(self.noise**-0.5 * self._spread)

    def add(self, fit: np.ndarray | float) -> None:
        self._predictor += fit

    def contributions(self) -> np.ndarray:
        trait = self.null.trait
        self._predictor = fit_logistic(trait.filled, self._predictor, self.null.basis, trait.observed)
        return (trait.filled - expit(self._predictor)) * trait.observed

    def evidence(self, n_features: int) -> Evidence:
        features = self.features
        scores = self._to_classes.transposed_times(self._scores(self.contributions()) / self.noise)
        odds, strata = _stratify(self._predictor, self.null.trait.observed, self._anchor)
        counts = features.class_sums(features.dot(strata, n_slices=1), strata.sum(axis=1, dtype=float))
        counts *= self._count_factor[:, None]
        z = np.zeros_like(scores)
        root = np.zeros((3, len(self._shifts)))
        for shift in np.unique(self._shifts):
            own = self._shifts == shift
            z[:, own], root[:, own] = logistic_evidence(scores[:, own], counts[:, own], odds * np.exp(shift))
        return Evidence(z * self.root.usable, Cholesky(*root) @ self._shortfall)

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
