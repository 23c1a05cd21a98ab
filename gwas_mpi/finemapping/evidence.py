"""All that a single effect needs to know of the data: a few numbers a variant, whatever the sample size.

An effect beta = (additive, dominance) multiplies a variant's two features. If their information is I = U'U, with U
upper triangular, and their scores are s, then with u = U beta and z = U'^-1 s the log-likelihood gains z'u - |u|^2 / 2.
"""

from typing import NamedTuple

import numpy as np

from gwas_mpi.core.covariates import LEAST_LEFT

_LEAST = 1e-6
"""Information, or a count of samples, that is as good as none. It keeps divisions finite."""
_SMALL_SHIFT = 1e-3
"""In log odds. Up to this, the score test's parabola is as good as the likelihood."""
_LAST_STEP = 0.03
"""In log odds. A Newton step this short leaves an error of the order of its square."""


class Cholesky(NamedTuple):
    """U = [[first, corner], [0, second]], for each variant. A zero on the diagonal leaves that feature out."""

    first: np.ndarray
    corner: np.ndarray
    second: np.ndarray

    @staticmethod
    def of(moments: np.ndarray, loadings: np.ndarray, allowed: np.ndarray) -> "Cholesky":
        """From the features' `moments`, less what their `loadings` [2, n_covariates, n_variants] explain.

        A feature is left out unless `allowed` [2, n_variants], or if next to nothing of it is left.
        """
        aa, ad, dd = moments - (loadings[[0, 0, 1]] * loadings[[0, 1, 1]]).sum(axis=1)
        usable = allowed[0] & (aa > np.maximum(LEAST_LEFT * moments[0], _LEAST))
        first = np.sqrt(np.where(usable, aa, 0))
        corner = ad * _inverse(first)
        left = dd - corner**2
        usable &= allowed[1] & (left > np.maximum(LEAST_LEFT * moments[2], _LEAST))
        return Cholesky(first, corner, np.sqrt(np.where(usable, left, 0)))

    @staticmethod
    def of_classes(weights: np.ndarray) -> "Cholesky":
        """Of three genotypes with positive information `weights` [3, n_variants], given an intercept."""
        low, middle, high = weights
        total = low + middle + high
        first = np.sqrt((low * middle + middle * high + 4 * low * high) / total)
        return Cholesky(first, middle * (low - high) / total / first, 2 / np.sqrt(1 / low + 4 / middle + 1 / high))

    @property
    def usable(self) -> np.ndarray:
        """bool [2, n_variants]: the features that are not left out."""
        return np.array([self.first, self.second]) > 0

    def scaled(self, factor: np.ndarray | float) -> "Cholesky":
        return Cholesky(self.first * factor, self.corner * factor, self.second * factor)

    def inverse(self) -> "Cholesky":
        first, second = _inverse(self.first), _inverse(self.second)
        return Cholesky(first, -self.corner * first * second, second)

    def __matmul__(self, other: "Cholesky") -> "Cholesky":
        corner = self.first * other.corner + self.corner * other.second
        return Cholesky(self.first * other.first, corner, self.second * other.second)

    def times(self, pair: np.ndarray) -> np.ndarray:
        return np.array([self.first * pair[0] + self.corner * pair[1], self.second * pair[1]])

    def transposed_times(self, pair: np.ndarray) -> np.ndarray:
        return np.array([self.first * pair[0], self.corner * pair[0] + self.second * pair[1]])


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


class Evidence(NamedTuple):
    z: np.ndarray  # [2, n_variants]; 0 for a feature that is left out
    root: Cholesky


def class_scores(scores: np.ndarray) -> np.ndarray:
    """[3, n_variants]: each genotype's sum of a residual whose total is 0, from the features' `scores`."""
    return np.array([-scores[0] - scores[1], 2 * scores[1], scores[0] - scores[1]]) / 2


def class_evidence(weights: np.ndarray, peak: np.ndarray) -> Evidence:
    """Of three genotypes, whose log-likelihoods are parabolas of these curvatures and peaks [3, n_variants]."""
    _, heterozygous, homozygous = weights * (peak - (weights * peak).sum(axis=0) / weights.sum(axis=0))
    root = Cholesky.of_classes(weights)
    return Evidence(root.inverse().transposed_times(np.array([heterozygous + 2 * homozygous, heterozygous])), root)


def logistic_evidence(scores: np.ndarray, counts: np.ndarray, odds: np.ndarray) -> Evidence:
    """A Laplace approximation for each variant, from its `scores` [2, n_variants].

    `counts` [3, n_variants, n_strata] has each genotype's samples by their `odds` [n_strata] without the effect. The
    log-likelihood of a genotype's shift in log odds is replaced by the parabola with the same peak that is also exact
    at no shift. So |z|^2 is the likelihood ratio, which unlike the score and Wald statistics holds for rare variants
    and for strong effects.
    """
    counts = np.maximum(counts, 0).reshape(-1, len(odds)) + _LEAST
    p = odds / (1 + odds)
    cases, controls, weights = np.array([p, 1 - p, p * (1 - p)]) @ counts.T
    # Each genotype's cases, less those expected.
    excess = class_scores(scores).ravel()
    # A genotype with no cases, or no controls, is given half of one, or half as many as expected.
    excess = np.clip(excess, np.minimum(0.5, cases / 2) - cases, controls - np.minimum(0.5, controls / 2))
    peak = excess / weights
    far = np.flatnonzero(np.abs(peak) > _SMALL_SHIFT)
    peak[far] = _shifts(counts[far], odds, np.log((cases + excess) / (controls - excess))[far])
    cumulant = np.einsum("kg,kg->k", counts[far], np.log1p(np.outer(np.expm1(peak[far]), p)))
    gain = peak[far] * (cases + excess)[far] - cumulant
    weights[far] = np.maximum(2 * gain / np.maximum(peak[far] ** 2, _LEAST**2), _LEAST * weights[far])
    return class_evidence(weights.reshape(3, -1), peak.reshape(3, -1))


def _shifts(counts: np.ndarray, odds: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The shift of all strata's log odds that brings each row's overall log odds to `target`.

    By Newton's method, which gives way to bisection where its step is long.
    """
    shift = np.zeros(len(counts))
    moving = np.arange(len(counts))
    low, high = target - np.log(odds[-1]), target - np.log(odds[0])
    for _ in range(50):
        now = shift[moving]
        shifted = np.outer(np.exp(now), odds)
        control_share = 1 / (1 + shifted)
        controls = counts[moving] * control_share
        cases = controls * shifted
        variance = np.einsum("kg,kg->k", cases, control_share)
        cases, controls = cases.sum(axis=1), controls.sum(axis=1)
        step = (target[moving] - np.log(cases / controls)) * cases * controls / ((cases + controls) * variance)
        low[moving] = np.where(step > 0, np.maximum(low[moving], now), low[moving])
        high[moving] = np.where(step < 0, np.minimum(high[moving], now), high[moving])
        is_short = np.abs(step) <= np.maximum(1, (high - low)[moving] / 2)
        shift[moving] = np.where(is_short, now + step, (low + high)[moving] / 2)
        moving = moving[np.abs(step) > _LAST_STEP]
        if not len(moving):
            break
    return shift
