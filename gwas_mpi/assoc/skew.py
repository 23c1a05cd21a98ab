"""P-values of a quantitative trait that is not normal, at the variants whose score is not normal either.

They come from the score's distribution when the standardised residuals are dealt to the samples at random, which
`inversion` computes. This module chooses the tests that need it, and summarises the residuals and each variant.
"""

from typing import NamedTuple

import numpy as np

from gwas_mpi.assoc.host import SampleNull, SharedBasis
from gwas_mpi.assoc.inversion import ResidualShape, log_p_values
from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.cpu.carriers import adjusted_row
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.distributions import NOMINAL_Z, normal_deviates

_NOT_NORMAL = 11.0
"""The Jarque-Bera statistic that 4 normal traits in 1,000 pass."""
_MOST_ERROR = 0.05
"""In ln p: the normal tail is kept where the terms that it lacks add up to less."""
_CERTAIN_Z = 5.5
_MAJOR_SHARE = 0.01
"""A hit that is this certain, and explains this much, keeps the normal tail if the trait is normal but for it."""
_OUTLIER = 4.0
"""In standard deviations. Nearer residuals are so many that it does not matter whether one is drawn twice."""
_MAX_OUTLIERS = 16
"""Nor does it for those that come after so many."""
_RESIDUAL_BINS = 40
"""Even in the inverse hyperbolic sine, so that a far residual is right to a few percent."""


class SkewScreen:
    """Knows each trait's skewness, excess kurtosis and farthest residual."""

    def __init__(self, residuals: Array, variances: Array) -> None:
        """Takes the rows of the scores, and each sample's variance; [n_traits, n_samples], 0 where it is missing."""
        xp = namespace(residuals)
        standardised = residuals / xp.sqrt(xp.maximum(variances, 1e-30))
        squares = standardised * standardised
        higher = [xp.einsum("ts,ts->t", squares, other) for other in (standardised, squares)]
        sums = xp.stack([xp.count_nonzero(variances, axis=1), squares.sum(axis=1), *higher, squares.max(axis=1)])
        n, second, third, fourth, largest = on_host(sums).astype(float)[:, :, None]
        skewness = third / n / (second / n) ** 1.5
        kurtosis = fourth * n / second**2 - 3
        self.is_normal = n * (skewness**2 / 6 + kurtosis**2 / 24) < _NOT_NORMAL
        self._squared_skewness = skewness**2
        self._kurtosis = np.maximum(kurtosis, 0)
        self._farthest = np.sqrt(largest * n / second)

    def __call__(self, z: np.ndarray, n_carriers: np.ndarray) -> np.ndarray:
        """Marks the tests [n_traits, n_variants] whose normal tail is in doubt.

        `n_carriers` is the adjusted variant's sum of squares, which about counts those that make its score.
        """
        if self.is_normal.all():
            return np.zeros(z.shape, bool)
        # Edgeworth's terms; the first of skewness cancels between the two tails.
        error = (self._squared_skewness * z**6 / 72 + self._kurtosis * z**4 / 24) / n_carriers
        # They say nothing of a residual that is so far out that its carrier alone gives a good part of the score.
        can_jump = self._farthest**2 * z**2 > 4 * n_carriers
        return ~self.is_normal & (z > NOMINAL_Z) & ((error > _MOST_ERROR) | can_jump)


class Permutations(NamedTuple):
    """What the tails need of one trait."""

    basis: SharedBasis
    deviations: np.ndarray  # float32 [n_samples]: of the residual in each, and 0 where it is missing
    n_observed: int
    shape: ResidualShape
    residuals: np.ndarray  # float32 [n_samples], standardised

    @staticmethod
    def of(null: SampleNull) -> "Permutations":
        deviations = np.sqrt(null.variances)
        observed = deviations > 0
        residuals = null.residual / np.where(observed, deviations, 1)
        own = residuals[observed].astype(float)
        return Permutations(null.basis, deviations, len(own), _shape(own / own.std()), residuals)

    def deviates(
        self,
        genotypes: np.ndarray,
        variants: np.ndarray,
        values: np.ndarray,
        coefficients: np.ndarray,
        z: np.ndarray,
        variances: np.ndarray,
    ) -> np.ndarray:
        """The |z| that has the p-value of each of these rows of `genotypes`; infinite if the normal one holds.

        Each has its `Batch.values`, its `coefficients` on the basis, its signed `z`, and the variance of its score
        among independent samples.
        """
        words = genotypes.view(np.uint64)
        values = np.ascontiguousarray(values, np.float32)
        coefficients = np.ascontiguousarray(coefficients, np.float32)
        log_p = log_p_values(
            words=words,
            variants=variants,
            values=values,
            coefficients=coefficients,
            z=z,
            variances=variances,
            basis=self.basis.rows,
            by_sample=self.basis.by_sample,
            deviations=self.deviations,
            n_observed=self.n_observed,
            shape=self.shape,
        )
        deviates = normal_deviates(log_p)
        is_major = (deviates > _CERTAIN_Z) & (deviates < np.abs(z)) & (z**2 > _MAJOR_SHARE * self.n_observed)
        for j in np.flatnonzero(is_major).tolist():
            if self._is_normal_given((words[variants[j]], values[j], coefficients[j])):
                deviates[j] = np.inf
        return deviates

    def _is_normal_given(self, variant: tuple) -> bool:
        """Whether it is this variant's own effect that makes the trait look skewed."""
        a = adjusted_row(variant, self.basis.rows) * self.deviations
        left = self.residuals - a @ self.residuals / (a @ a) * a
        return bool(SkewScreen(left[None], (self.deviations[None] > 0) * 1.0).is_normal.all())


def _shape(residuals: np.ndarray) -> ResidualShape:
    far = np.flatnonzero(np.abs(residuals - residuals.mean()) > _OUTLIER)
    outliers = far[np.argsort(-np.abs(residuals[far]), kind="stable")[:_MAX_OUTLIERS]]
    rest = np.delete(residuals, outliers)
    mean = rest.mean()
    rest -= mean
    places = np.arcsinh(rest)
    bins = ((places - places.min()) * (_RESIDUAL_BINS / (np.ptp(places) + 1e-9))).astype(np.intp)
    counts = np.bincount(bins)
    means = np.bincount(bins, rest)[counts > 0] / counts[counts > 0]
    means *= np.sqrt(len(rest) / len(residuals))  # every sample draws from the histogram, the outliers' too
    return ResidualShape(np.concatenate([means, residuals[outliers] - mean]), counts[counts > 0] / len(rest))
