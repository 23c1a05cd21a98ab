"""The tail of a score S = sum of a e, where the residuals e are dealt to the samples at random.

The adjusted variant a, with a sum of squares of 1, is a few values with their counts. The residuals, of variance 1,
are a histogram and a list of outliers. Each sample draws from the histogram, and each outlier falls on one sample:

    M(t) = product over values of (mean over the histogram of e^(t a e))^count
           * product over outliers of (mean over samples of e^(t a e)) * e^(rest t^2 / 2)

`rest` is the variance that those two summaries lose. The tail is the integral of M(t) e^(-t s) / (2 pi i t) along the
vertical line through the saddlepoint. The usual saddlepoint formula takes the integrand for a Gaussian, which it is not
when one outlier can make the score, so here it is summed by the trapezoid rule.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.cpu.carriers import adjusted_carriers, adjusted_row
from gwas_mpi.jit import fast_kernel, kernel

_LEVELS = 6
"""A variant's values are rounded into so many bins on each side of 0, and replaced by each bin's mean."""
_IN_CARRIERS = 0.9
"""With less of its variance in the carriers, as at a tag of a conditioned variant, every sample is looked at."""
_LEAST_REST = 0.12**2
"""A score with few possible values is smoothed by this variance, so that the integrand dies away."""
_ALIASING = 9.0
"""The trapezoid rule adds tails that are a period apart. The period keeps them under e^-9 of Chernoff's bound."""
_NEGLIGIBLE = 3e-4
"""Of the sum so far. It ends after three terms in a row that are smaller."""
_MAX_TERMS = 1000
"""Most sums take under 50. One that has not ended gives way to Chernoff's bound."""
_FAR_SHARE = math.log(0.003)
"""The other tail is left out where its bound is under this share of the first."""


class ResidualShape(NamedTuple):
    """Standardised residuals, less the histogram's mean."""

    values: np.ndarray
    """The means of the histogram's bins, and then the outliers."""
    shares: np.ndarray
    """Of each bin."""


@kernel
def log_p_values(
    words: np.ndarray,
    variants: np.ndarray,
    values: np.ndarray,
    coefficients: np.ndarray,
    z: np.ndarray,
    variances: np.ndarray,
    basis: np.ndarray,
    by_sample: np.ndarray,
    deviations: np.ndarray,
    n_observed: int,
    shape: ResidualShape,
) -> np.ndarray:
    """`log_p_value` of each test; see `skew.Permutations`."""
    out = np.empty(len(variants))
    for j in range(len(variants)):
        variant = (words[variants[j]], values[j], coefficients[j])
        _, carriers, a = adjusted_carriers(variant, by_sample)
        for k in range(len(a)):
            a[k] *= deviations[carriers[k]]
        variance = _sum_of_squares(a)
        if variance < _IN_CARRIERS * variances[j]:
            a = adjusted_row(variant, basis)
            for i in range(len(a)):
                a[i] *= deviations[i]
            variance = _sum_of_squares(a)
        else:
            variance = variances[j]
        levels, counts = _histogram(a, n_observed)
        out[j] = log_p_value(levels / math.sqrt(variance), counts, shape, z[j])
    return out


@kernel
def _histogram(a: np.ndarray, n_samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Its values and their counts. The middle bin has the samples that `a` does not list, and makes the sum 0."""
    counts = np.zeros(2 * _LEVELS + 1)
    sums = np.zeros(2 * _LEVELS + 1)
    largest = 1e-30
    for value in a:
        largest = max(largest, abs(value))
    for value in a:
        level = int(value * (_LEVELS / largest) + (_LEVELS + 0.5))
        counts[level] += 1
        sums[level] += value
    counts[_LEVELS] += n_samples - len(a)
    if len(a) < n_samples:
        sums[_LEVELS] -= sums.sum()
    return sums[counts > 0] / counts[counts > 0] - sums.sum() / n_samples, counts[counts > 0]


@kernel
def log_p_value(a: np.ndarray, counts: np.ndarray, shape: ResidualShape, score: float) -> float:
    """The natural logarithm of P(|S| >= |score|). `counts @ a` is 0."""
    n_bins = len(shape.shares)
    residual_variance = (shape.shares * shape.values[:n_bins] ** 2).sum()
    residual_variance += (shape.values[n_bins:] ** 2).sum() / counts.sum()
    rest = max(1 - (counts * a**2).sum() * residual_variance, _LEAST_REST)
    products = a.reshape(-1, 1) * shape.values.reshape(1, -1) * math.copysign(1.0, score)
    near = _log_tail(products, counts, shape.shares, rest, abs(score), -math.inf)
    far = _log_tail(-products, counts, shape.shares, rest, abs(score), near + _FAR_SHARE)
    return max(near, far) + math.log1p(math.exp(-abs(near - far)))


@kernel
def _log_tail(
    products: np.ndarray, counts: np.ndarray, shares: np.ndarray, rest: float, score: float, ignored: float
) -> float:
    """ln P(S >= score), or minus infinity if that is clearly under `ignored`. `products` are a e."""
    tilted = np.empty_like(products)
    largest = max(products.max(), 1e-9)
    t = min(score, 8 / largest)  # a start beyond this would be all one outlier's
    low, high = 0.0, math.inf
    for _ in range(60):
        cumulant, mean, variance = _tilt(products, counts, shares, rest, t, tilted)
        step = (score - mean) / variance
        if step * step * variance < 0.01:  # any line near the saddlepoint serves
            break
        low, high = (t, high) if step > 0 else (low, t)
        t = t + step if low < t + step < min(high, 2 * t) else min((low + high) / 2, 2 * t)
    else:
        cumulant, mean, variance = _tilt(products, counts, shares, rest, t, tilted)
    bound = min(cumulant - t * score, 0.0)
    if bound < ignored:
        return -math.inf
    period = max((_ALIASING - bound) / t, 6 * math.sqrt(variance), 1.5 * largest)
    share = _integral(products, counts, tilted, len(shares), rest, score, t, 2 * math.pi / period)
    return bound + math.log(share) if 0 < share < 1 else bound


@kernel
def _tilt(
    products: np.ndarray, counts: np.ndarray, shares: np.ndarray, rest: float, t: float, tilted: np.ndarray
) -> tuple[float, float, float]:
    """ln M(t) and its two derivatives. `tilted` gets the probabilities of each draw under the tilt."""
    n_bins = len(shares)
    sample_shares = counts / counts.sum()
    sums = np.array([rest * t * t / 2, rest * t, rest])
    for k in range(len(counts)):
        _tilt_draw(products[k, :n_bins], shares, t, counts[k], tilted[k, :n_bins], sums)
    for j in range(n_bins, products.shape[1]):
        _tilt_draw(products[:, j], sample_shares, t, 1.0, tilted[:, j], sums)
    return sums[0], sums[1], sums[2]


@kernel
def _tilt_draw(
    values: np.ndarray, shares: np.ndarray, t: float, count: float, tilted: np.ndarray, sums: np.ndarray
) -> None:
    """Adds `count` draws from one distribution to the three `sums`."""
    peak = values.max()
    total = first = second = 0.0
    for i in range(len(values)):
        tilted[i] = shares[i] * math.exp(t * (values[i] - peak))
        total += tilted[i]
        first += tilted[i] * values[i]
        second += tilted[i] * values[i] ** 2
    for i in range(len(values)):
        tilted[i] /= total
    sums[0] += count * (math.log(total) + t * peak)
    sums[1] += count * first / total
    sums[2] += count * max(second / total - (first / total) ** 2, 0.0)


@kernel
def _integral(
    products: np.ndarray,
    counts: np.ndarray,
    tilted: np.ndarray,
    n_bins: int,
    rest: float,
    score: float,
    t: float,
    step: float,
) -> float:
    """The tail over Chernoff's bound, or 0 if the sum does not end."""
    turn_real = np.cos(step * products)
    turn_imag = np.sin(step * products)
    real = tilted.copy()
    imag = np.zeros_like(real)
    total = 0.5 / t
    n_small = 0
    for i in range(1, _MAX_TERMS):
        y = i * step
        _turn(real.reshape(-1), imag.reshape(-1), turn_real.reshape(-1), turn_imag.reshape(-1))
        exponent = complex(-rest * y * y / 2, y * (rest * t - score))
        for k in range(len(counts)):
            draw = complex(_sum(real[k, :n_bins]), _sum(imag[k, :n_bins]))
            exponent += counts[k] * complex(math.log(draw.real**2 + draw.imag**2 + 1e-300) / 2, cmath.phase(draw))
        term = cmath.exp(exponent) / complex(t, y)
        for j in range(n_bins, products.shape[1]):
            draw = 0j
            for k in range(len(counts)):
                draw += complex(real[k, j], imag[k, j])
            term *= draw
        total += term.real
        n_small = n_small + 1 if term.real**2 + term.imag**2 < (_NEGLIGIBLE * total) ** 2 else 0
        if n_small == 3:
            return total * step / math.pi
    return 0.0


@fast_kernel
def _turn(real: np.ndarray, imag: np.ndarray, by_real: np.ndarray, by_imag: np.ndarray) -> None:
    for i in range(len(real)):
        real[i], imag[i] = real[i] * by_real[i] - imag[i] * by_imag[i], real[i] * by_imag[i] + imag[i] * by_real[i]


@fast_kernel
def _sum(values: np.ndarray) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total


@fast_kernel
def _sum_of_squares(values: np.ndarray) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i] * values[i]
    return total
