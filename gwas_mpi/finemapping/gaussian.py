"""The likelihood of a quantitative trait."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gwas_mpi.core.covariates import project_out
from gwas_mpi.finemapping.baseline import Baseline
from gwas_mpi.finemapping.evidence import Cholesky, Evidence, class_evidence, class_scores
from gwas_mpi.finemapping.features import Features
from gwas_mpi.finemapping.likelihoods import Likelihood
from gwas_mpi.finemapping.missing import Called
from gwas_mpi.finemapping.tails import HeavyTails

_LEAST_NOISE = 1e-4
"""The residual variance is at least this share of the trait's, so that a perfect fit has finite z-scores."""


class Gaussian(Likelihood):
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
        counts = np.maximum(self._counts, 1e-6) * left
        kept = tails.kept_share(sums / np.sqrt(weights), counts, deviation, is_test)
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
