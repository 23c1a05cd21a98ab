"""Keeps a skewed trait, or an outlier, from passing for an effect in a few carriers.

The Gaussian log-likelihood of k carriers gains k m^2 / 2 from their mean residual m. If the tails are heavy, chance
gives that mean far more often. Its true cost is k I(m), where I(m) is the largest t m - K(t), and K is the cumulant
generating function of the residuals themselves. So each genotype's parabola keeps its peak, in the trait's units, and
is flattened until it gains no more than that.
"""

import numpy as np

_SIGNIFICANT = 3.5
"""Standard errors. A skewness or kurtosis nearer to 0 may be that of a normal trait."""
_HARMLESS_SKEWNESS = 0.1
_HARMLESS_KURTOSIS = 0.2
"""Up to these, the gain of five carriers at z = 5 is wrong by under a tenth."""
_RARE_EXTREME = 100
"""A normal trait of n samples passes z^2 = 2 ln(n times this) less than once in 500."""
_BINS_PER_UNIT = 20
"""Of asinh(residual), in which the residuals are counted."""
_TILTS = np.geomspace(1e-3, 8, 96)
"""The values of |t| at which I is tabulated."""
_HARMLESS_GAIN = 1.0
"""No set comes from a gain this small, so none is lowered beyond it. That keeps every curvature positive."""
_BOUND = 4
_BOUND_ROUNDS = 3
"""Residuals are clipped at this many deviations of the clipped residuals, as these few rounds find it."""


class _Rate:
    """The function I, of some residuals."""

    def __init__(self, residuals: np.ndarray) -> None:
        bins = np.rint(np.arcsinh(residuals / residuals.std()) * _BINS_PER_UNIT).astype(int)
        bins -= bins.min()
        counts = np.bincount(bins)
        shares = counts[counts > 0] / len(residuals)
        values = np.bincount(bins, residuals)[counts > 0] / counts[counts > 0] - residuals.mean()
        tilts = np.concatenate([-_TILTS[::-1], _TILTS]) / residuals.std()
        exponents = np.outer(tilts, values)
        peaks = exponents.max(axis=1)
        tilted = np.exp(exponents - peaks[:, None]) * shares
        means = tilted @ values / tilted.sum(axis=1)
        rates = tilts * means - peaks - np.log(tilted.sum(axis=1))
        self._means = means
        self._slopes = rates / means
        """I(m) / m, which is nearly straight between the tabulated means, whatever the tails."""

    def __call__(self, means: np.ndarray) -> np.ndarray:
        return means * np.interp(means, self._means, self._slopes)


class HeavyTails:
    """One outlier makes any large mean cheap. So the mean of the clipped residuals may vouch for a genotype too."""

    def __init__(self, residuals: np.ndarray) -> None:
        self.bound = np.inf
        for _ in range(_BOUND_ROUNDS):
            clipped = np.clip(residuals, -self.bound, self.bound)
            self.bound = _BOUND * np.sqrt(clipped @ clipped / len(clipped))
        self._rates = _Rate(residuals), _Rate(np.clip(residuals, -self.bound, self.bound))

    @staticmethod
    def of(residuals: np.ndarray) -> "HeavyTails | None":
        """None if their tails are no heavier than a normal trait's."""
        n = len(residuals)
        centred = residuals - residuals.mean()
        squares = centred * centred
        variance = squares.mean()
        if variance == 0:
            return None
        skewness = squares @ centred / n / variance**1.5
        kurtosis = squares @ squares / n / variance**2 - 3
        is_heavy = (
            abs(skewness) > max(_HARMLESS_SKEWNESS, _SIGNIFICANT * np.sqrt(6 / n))
            or kurtosis > max(_HARMLESS_KURTOSIS, _SIGNIFICANT * np.sqrt(24 / n))
            or squares.max() > 2 * np.log(n * _RARE_EXTREME) * variance
        )
        return HeavyTails(centred) if is_heavy else None

    def kept_share(self, z: np.ndarray, counts: np.ndarray, deviation: float, is_test: bool) -> np.ndarray:
        """[3, n_variants]: of each genotype's Gaussian gain z^2 / 2, where z takes the noise to have `deviation`.

        `z` [2, 3, n_variants] is of the residuals as they are, and clipped. One outlier among k of n samples still
        gains up to ln(n / k). That is taken off too, as far as the tails have already lowered the gain, so that no
        single sample makes a set; unless the result `is_test`, and so needs only the right tail.
        """
        gaussian = np.maximum(z[0] ** 2 / 2, 1e-12)
        means = z * (z * z[0] > 0) * deviation / np.sqrt(counts)
        gains = [counts * rate(mean) for rate, mean in zip(self._rates, means, strict=True)]
        if is_test:
            return np.maximum(gains[0], 1e-12) / gaussian
        gain = np.clip(np.maximum(*gains), 1e-12, gaussian)
        one_sample = np.minimum(np.log(counts.sum(axis=0) / counts), gaussian - gain)
        return np.maximum(gain - one_sample, np.minimum(gain, _HARMLESS_GAIN)) / gaussian
