"""Approximate Firth regression and the saddlepoint approximation, both from one cumulant generating function.

With x the adjusted variant and p the null probabilities, the score U = x'(y - p) has

    K(t) = sum of ln(1 - p + p e^(t x)) - t p x

and t U - K(t) is the log-likelihood ratio of an effect t, with the null model as an offset. Firth's estimate maximises
that plus ln K''(t) / 2; the saddlepoint solves K'(t) = U. At a rare variant only the carriers are summed: x is so small
in everyone else that their part is Gaussian. At a common one t x is usually so small that K is its Taylor series, whose
cumulants take one pass over the samples.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from gwas_mpi.assoc.host import SharedBasis
from gwas_mpi.backend.cpu.carriers import cumulant_terms
from gwas_mpi.core.distributions import normal_deviates
from gwas_mpi.jit import fast_kernel, kernel, parallel_kernel

_FEW_EXPECTED = 5
"""With x'Wx below this, about the cases expected among carriers, Firth's test rejects up to twice too often. There the
saddlepoint's p-value is taken if it is the larger."""
_MAX_EFFECT = 40.0
"""The largest effect, or saddlepoint, that is looked for."""
_MAX_STEP = 2.0
"""In log odds. K'' vanishes far from 0, where a full Newton step would overshoot."""
_MAX_EXPONENT = 40.0
"""Beyond this t x, a sample's term of K is linear in it. Sixteen factors of e^40 still fit in a float64."""


class TailTests(NamedTuple):
    """The tests to correct, each of one variant against one null model."""

    probabilities: np.ndarray  # float32 [n_nulls, n_samples]
    null: np.ndarray
    variant: np.ndarray
    values: np.ndarray  # [n, 3 or 4], from `Batch.values`
    coefficients: np.ndarray  # [n, n_covariates]: of the variant's weighted regression on the `SharedBasis`
    scores: np.ndarray
    variances: np.ndarray


class Tails(NamedTuple):
    """The one-parameter fit of each test."""

    estimate: np.ndarray
    information: np.ndarray  # K'' at the estimate
    firth: np.ndarray  # the |z| of the likelihood ratio
    saddlepoint: np.ndarray  # the |z| that has the saddlepoint's p-value; infinite where there is none

    def moved(self, tests: TailTests) -> np.ndarray:
        """t U. Over the trait's sum of W, it says how far each effect moves the null model, which the fit holds still.

        It counts for more where little information is left at the estimate, as when no carrier is a case.
        """
        return np.abs(self.estimate * tests.scores) * np.maximum(tests.variances / self.information, 1)

    def chosen(self, correction: str) -> tuple[np.ndarray, np.ndarray]:
        """The |z| that has each corrected p-value, and the name of that test."""
        by_saddlepoint = np.isfinite(self.saddlepoint) & ((correction == "spa") | (self.saddlepoint < self.firth))
        return np.where(by_saddlepoint, self.saddlepoint, self.firth), np.where(by_saddlepoint, b"spa", b"firth")


def correct_tails(genotypes: np.ndarray, tests: TailTests, basis: SharedBasis, correction: str) -> Tails:
    from scipy.special import log_ndtr

    out = np.full((len(tests.scores), 5), np.inf)
    needs_tails = (correction == "spa") | (tests.variances < _FEW_EXPECTED)
    _solve_all(
        words=genotypes.view(np.uint64),
        places=np.stack([tests.variant, tests.null], axis=1),
        values=np.ascontiguousarray(tests.values, np.float32),
        coefficients=np.ascontiguousarray(tests.coefficients, np.float32),
        scores=tests.scores,
        variances=tests.variances,
        probabilities=tests.probabilities,
        basis=basis.rows,
        by_sample=basis.by_sample,
        needs_tails=needs_tails,
        out=out,
    )
    estimate, statistic, near_tail, far_tail, information = out.T
    firth = np.sqrt(np.maximum(statistic, 1e-12))
    saddlepoint = normal_deviates(np.logaddexp(log_ndtr(-near_tail), log_ndtr(-far_tail)))
    return Tails(estimate, information, firth, np.where(np.isfinite(near_tail), saddlepoint, np.inf))


@fast_kernel
def _exp(x: float) -> float:
    """Unlike the library's, this vectorises. The relative error is under 1e-11."""
    y = min(max(x, -_MAX_EXPONENT), _MAX_EXPONENT) / 1024  # ten squarings undo the division
    y = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720 + y / 5040))))))
    for _ in range(10):
        y *= y
    return y


@kernel
def _series(terms: np.ndarray, t: float, skipped: int) -> float:
    """The sum of terms[k] t^k skipped! / (k + skipped)!"""
    total = 0.0
    for k in range(len(terms) - 1, -1, -1):
        total = terms[k] + total * t / (k + skipped + 1)
    return total


@fast_kernel
def _derivatives(x: np.ndarray, p: np.ndarray, rest: np.ndarray, t: float) -> tuple[float, float, float]:
    """K', K'' and K'''. `rest` has the cumulants, from the second on, of the samples that are left out of `x`."""
    first = t * _series(rest, t, 1)
    second = _series(rest, t, 0)
    third = _series(rest[1:], t, 0)
    for i in range(len(x)):
        odds = p[i] * _exp(t * x[i])
        inverse = 1 / (1 - p[i] + odds)
        q = odds * inverse
        term = x[i] * x[i] * q * (1 - p[i]) * inverse
        first += x[i] * (q - p[i])
        second += term
        third += term * x[i] * (1 - 2 * q)
    return first, max(second, 1e-100), third


@fast_kernel
def _cumulant(x: np.ndarray, p: np.ndarray, rest: np.ndarray, t: float) -> float:
    """K itself."""
    factors = np.ones(-(-len(x) // 16) * 16)
    total = t * t / 2 * _series(rest, t, 2)
    for i in range(len(x)):
        factors[i] = 1 - p[i] + p[i] * _exp(t * x[i])
        total += p[i] * -t * x[i] + max(t * x[i] - _MAX_EXPONENT, 0.0) * (p[i] > 0)
    for start in range(0, len(factors), 16):  # one logarithm for sixteen factors
        product = 1.0
        for i in range(16):
            product *= factors[start + i]
        total += math.log(product)
    return total


@kernel
def _solve(
    x: np.ndarray, p: np.ndarray, rest: np.ndarray, score: float, t: float, penalty: float
) -> tuple[float, float]:
    """The root of score - K' + penalty K''' / K'' by bracketed Newton steps from `t`, and K'' there."""
    low, high = -_MAX_EFFECT, _MAX_EFFECT
    for _ in range(100):
        first, second, third = _derivatives(x, p, rest, t)
        step = (score - first + penalty * third / second) / second
        if abs(step) < 1e-4 or high - low < 1e-5:
            break
        if step > 0:
            low = t
        else:
            high = t
        step = min(max(step, -_MAX_STEP), _MAX_STEP)
        t = t + step if low < t + step < high and abs(step) < (high - low) * 0.9 else (low + high) / 2
    return t, second


@kernel
def _tail(x: np.ndarray, p: np.ndarray, rest: np.ndarray, score: float, start: float) -> float:
    """The normal deviate of the tail beyond `score` (Barndorff-Nielsen); infinite if the score is out of reach."""
    t, second = _solve(x, p, rest, score, start, penalty=0.0)
    if abs(t) > _MAX_EFFECT - 0.01:
        return math.inf
    root = math.sqrt(max(2 * (t * score - _cumulant(x, p, rest, t)), 1e-12))
    return root + math.log(abs(t) * math.sqrt(second) / root) / root


@kernel
def _solve_one(terms: tuple, score: float, variance: float, needs_tails: bool, out: np.ndarray) -> None:
    """Fills `out` with Firth's estimate and likelihood-ratio statistic, perhaps the two tails' deviates, and K''."""
    x, p, rest = terms
    start = min(max(score / variance, -_MAX_STEP), _MAX_STEP)
    estimate, second = _solve(x, p, rest, score, start, penalty=0.5)
    gain = estimate * score - _cumulant(x, p, rest, estimate)
    out[0] = estimate
    out[1] = 2 * gain + math.log(second / _derivatives(x, p, rest, 0.0)[1])
    out[4] = second
    if needs_tails:
        out[2] = _tail(x, p, rest, score, estimate)
        out[3] = _tail(x, p, rest, -score, -estimate)


@parallel_kernel
def _solve_all(
    words: np.ndarray,
    places: np.ndarray,
    values: np.ndarray,
    coefficients: np.ndarray,
    scores: np.ndarray,
    variances: np.ndarray,
    probabilities: np.ndarray,
    basis: np.ndarray,
    by_sample: np.ndarray,
    needs_tails: np.ndarray,
    out: np.ndarray,
) -> None:
    for j in numba.prange(len(places)):
        null = (probabilities[places[j, 1]], basis, by_sample)
        terms = cumulant_terms((words[places[j, 0]], values[j], coefficients[j]), null, scores[j], variances[j])
        _solve_one(terms, scores[j], variances[j], needs_tails[j], out[j])
