"""How the samples that have a variant's call differ from the rest, as when calls are missing by batch or by status.

A missing call at the exact mean centres the score on the called samples. Its variance must come from them too.
"""

from typing import NamedTuple

import numpy as np

from gwas_mpi.finemapping.baseline import Baseline
from gwas_mpi.finemapping.features import Features

_SIGNIFICANT = 4
"""Standard errors. A smaller difference may be chance, and allowing for it would only jostle a strong signal's PIPs."""
_LEAST_RATIO = 1e-3
"""If the called samples have less than this share of the trait's variance, it is as good as constant in them."""
_MOST_BATCHES = 8
"""That may each have a variance of their own. Any more are corrected variant by variant."""
_BEYOND_CHANCE = 30
"""The part of a chi-square above this is signal. Scaling it for an imputed variant would hand the effect to a tag."""


class Called(NamedTuple):
    """Each field is [n_variants]. An imputed call counts as far as it is certain."""

    share: np.ndarray
    """Of the samples."""
    weight_share: np.ndarray
    variance_ratio: np.ndarray
    """The variance of a score, over what the null model expects of those samples."""
    log_odds_shift: np.ndarray
    """How much commoner cases are among them than it expects."""
    varies: np.ndarray
    """Whether the trait varies among them."""


class Missingness:
    def __init__(self, features: Features, baseline: Baseline) -> None:
        """Gives the exact means to the missing calls of the variants that are `informative`."""
        self._features = features
        self._row = baseline.contributions
        n = features.n_samples
        n_called = np.maximum(features.n_called, 1)
        self.informative = np.zeros(len(n_called), bool)
        """The variants whose called samples differ from the rest in the trait's mean or variance."""
        self._weight_share = n_called / n
        self.kept = n_called / n
        """The share of each variant's information that its calls have."""
        self._ratio = np.ones(len(n_called))
        self._shift = np.zeros(len(n_called))
        if (features.n_called == n).all():
            return
        null, row = baseline.null, baseline.contributions
        weights = null.weights * (row @ row / null.weights.sum())
        rows = np.array([row, row * row - weights])  # each adds up to 0
        sums = -features.missing_sums(rows)
        if baseline.has_weights:
            self._weight_share = np.clip(1 - features.missing_sums(weights[None])[0] / weights.sum(), 1e-3 / n, 1)
            self.kept = self._weight_share.copy()
        chance = np.outer((rows * rows).sum(axis=1), self.kept * (1 - self.kept))
        self.informative = (sums**2 > _SIGNIFICANT**2 * chance).any(axis=0) & (features.n_called % n > 0)
        if not len(index := np.flatnonzero(self.informative)):
            return
        features.fill_exactly(index)
        expected = weights.sum() * self._weight_share[index]
        (excess, extra), n_called = sums[:, index], n_called[index]
        variance = expected + extra - excess**2 / n_called
        self._ratio[index] = variance / np.maximum(expected, 1e-9)
        # More variance is more information about log odds, but less about a mean.
        information = np.maximum(self._ratio[index], _LEAST_RATIO) ** (1 if null.trait.family.is_logistic else -1)
        self.kept[index] *= np.minimum(information, 1)
        if null.trait.family.is_logistic:
            cases = null.trait.filled.sum() - features.missing_sums(null.trait.filled[None])[0, index]
            found, foreseen = np.clip([cases, cases - excess], 0.25, n_called - 0.25)
            self._shift[index] = np.log(found / (n_called - found) * (n_called - foreseen) / foreseen)
            self._ratio[index] *= np.minimum(cases, n_called - cases) > 0.5

    def batches(self) -> np.ndarray:
        """bool [n_batches, n_samples]: the missing calls of the variants whose samples differ most in variance."""
        features = self._features
        index = np.flatnonzero(self.informative)
        share = features.n_called[index] / features.n_samples
        differences = np.log(np.maximum(self._ratio[index], _LEAST_RATIO)) ** 2 * share / (1 - share)
        # The variants of one batch have the same count of calls, and one stands for them all.
        index = index[np.argsort(-differences, kind="stable")]
        firsts = np.sort(np.unique(features.n_called[index], return_index=True)[1])
        return np.isnan(features.dosages(index[firsts[:_MOST_BATCHES]]))

    def _chi_square(self) -> np.ndarray:
        """Roughly, of each variant's additive test, as if its calls were missing at random."""
        features = self._features
        row = self._row
        scores = features.dot(row[None], n_slices=2, n_features=1)[0, 0]
        return scores**2 / np.maximum(features.squares[0], 1e-9) / (row @ row / features.n_samples)

    def called(self) -> Called:
        features = self._features
        share = np.maximum(features.n_called, 1) / features.n_samples
        certainty = np.zeros(len(share))
        for j, _, values in features.imputations:
            imputed = values[0] @ values[0]
            of_calls = max(features.squares[0, j] - imputed, 1e-9) / features.n_called[j]
            certainty[j] = min(imputed / values.shape[1] / of_calls, 1)
        # The part of a variant that others predict is seen in every sample, and only the rest needs the correction.
        share, weight_share = certainty + (1 - certainty) * np.array([share, self._weight_share])
        unpredicted = 1 - certainty / weight_share
        if (certainty * self.informative).any():
            unpredicted *= 1 - certainty * (1 - _BEYOND_CHANCE / np.maximum(self._chi_square(), _BEYOND_CHANCE))
        ratio = 1 + unpredicted * (np.maximum(self._ratio, _LEAST_RATIO) - 1)
        return Called(share, weight_share, ratio, unpredicted * self._shift, self._ratio > _LEAST_RATIO)
