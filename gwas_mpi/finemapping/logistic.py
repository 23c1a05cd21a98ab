"""The likelihood of a binary trait."""

import numpy as np

from gwas_mpi.core.logistic import expit, fit_logistic
from gwas_mpi.finemapping.baseline import Baseline
from gwas_mpi.finemapping.evidence import Cholesky, Evidence, logistic_evidence
from gwas_mpi.finemapping.features import Features
from gwas_mpi.finemapping.likelihoods import Likelihood
from gwas_mpi.finemapping.missing import Called

_STRATUM = 0.5
"""The spacing, in log odds, of the strata in which each genotype's samples are counted."""
_MAX_LOG_ODDS = 14
"""Samples beyond this have a risk within a millionth of 0 or 1. They share the last strata, which keeps those few."""
_SHIFT_STEP = 0.25
"""In log odds. Variants whose called samples' risks agree this closely share their strata."""


class Logistic(Likelihood):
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
