"""Approximate Firth regression and the saddlepoint approximation, both from one cumulant generating function.

With x the adjusted variant and p the null probabilities, the score U = x'(y - p) has

    K(t) = sum of ln(1 - p + p e^(t x)) - t p x

and t U - K(t) is the log-likelihood ratio of an effect t, with the null model as an offset. Firth's estimate maximises
that plus ln K''(t) / 2; the saddlepoint solves K'(t) = U. At a rare variant only the carriers are summed: x is so small
in everyone else that their part is Gaussian.
"""

import math

import numba
import numpy as np

from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.jit import fast_kernel, kernel, parallel_kernel

_SPARSE = 0.05
"""The largest share of carriers that are summed alone."""
_FAINT = 0.02
"""A dosage up to this makes no carrier."""
_FEW_EXPECTED = 5
"""With x'Wx below this, about the cases expected among carriers, Firth's test rejects up to twice too often. There the
saddlepoint's p-value is taken if it is the larger."""
_LONGEST = 40.0
"""The largest effect, or saddlepoint, that is looked for."""


def correct_tails(
    codes: np.ndarray,
    dosages: np.ndarray,
    loadings: np.ndarray,
    scores: np.ndarray,
    variances: np.ndarray,
    basis: np.ndarray,
    probabilities: np.ndarray,
    correction: str,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Firth's estimate for each variant, the |z| that has its corrected p-value, and the name of that test.

    `codes` and `dosages` are from `Batch.on_host`, and `loadings` [n_covariates, n] are on `basis`.
    """
    from scipy.special import log_ndtr, ndtri_exp

    out, needs_tails = np.full((len(codes), 4), np.inf), (correction == "spa") | (variances < _FEW_EXPECTED)
    _solve_all(
        codes.view(np.uint8),
        dosages,
        np.ascontiguousarray(loadings.T),
        scores,
        variances,
        basis,
        probabilities,
        needs_tails,
        out,
    )
    estimate, statistic, near_tail, far_tail = out.T
    firth = np.sqrt(np.maximum(statistic, 1e-12))
    log_p = np.minimum(np.logaddexp(log_ndtr(-near_tail), log_ndtr(-far_tail)), -1e-6)
    saddlepoint = -ndtri_exp(log_p - np.log(2))
    by_saddlepoint = np.isfinite(near_tail) & ((correction == "spa") | (saddlepoint < firth))
    return estimate, np.where(by_saddlepoint, saddlepoint, firth), np.where(by_saddlepoint, b"spa", b"firth")


@fast_kernel
def _exp(x: float) -> float:
    """Unlike the library's, this vectorises. The relative error is under 1e-11."""
    y = min(max(x, -40.0), 40.0) / 1024
    y = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720 + y / 5040))))))
    for _ in range(10):
        y *= y
    return y


@fast_kernel
def _derivatives(x: np.ndarray, p: np.ndarray, rest: float, t: float) -> tuple[float, float, float]:
    """K', K'' and K'''. `rest` is the variance of the samples that are left out of `x`."""
    first, second, third = rest * t, rest, 0.0
    for i in range(len(x)):
        odds = p[i] * _exp(t * x[i])
        inverse = 1 / (1 - p[i] + odds)
        q = odds * inverse
        term = x[i] * x[i] * q * (1 - p[i]) * inverse
        first, second, third = first + x[i] * (q - p[i]), second + term, third + term * x[i] * (1 - 2 * q)
    return first, max(second, 1e-100), third


@fast_kernel
def _cumulant(x: np.ndarray, p: np.ndarray, rest: float, t: float) -> float:
    factors, total = np.ones(-(-len(x) // 16) * 16), rest * t * t / 2
    for i in range(len(x)):
        factors[i] = 1 - p[i] + p[i] * _exp(t * x[i])
        total += p[i] * -t * x[i] + max(t * x[i] - 40, 0.0) * (p[i] > 0)
    for start in range(0, len(factors), 16):  # one logarithm for sixteen factors, each under e^40
        product = 1.0
        for i in range(16):
            product *= factors[start + i]
        total += math.log(product)
    return total


@kernel
def _solve(x: np.ndarray, p: np.ndarray, rest: float, score: float, t: float, penalty: float) -> tuple[float, float]:
    """The root of score - K' + penalty K''' / K'' by bracketed Newton steps from `t`, and K'' there."""
    low, high = -_LONGEST, _LONGEST
    for _ in range(100):
        first, second, third = _derivatives(x, p, rest, t)
        step = (score - first + penalty * third / second) / second
        if abs(step) < 1e-4 or high - low < 1e-5:
            break
        low, high = (t, high) if step > 0 else (low, t)
        step = min(max(step, -2.0), 2.0)
        t = t + step if low < t + step < high and abs(step) < (high - low) * 0.9 else (low + high) / 2
    return t, second


@kernel
def _tail(x: np.ndarray, p: np.ndarray, rest: float, score: float, start: float) -> float:
    """The normal deviate of the tail beyond `score` (Barndorff-Nielsen); infinite if the score is out of reach."""
    t, second = _solve(x, p, rest, score, start, 0.0)
    if abs(t) > _LONGEST - 0.01:
        return math.inf
    root = math.sqrt(max(2 * (t * score - _cumulant(x, p, rest, t)), 1e-12))
    return root + math.log(abs(t) * math.sqrt(second) / root) / root


@kernel
def _carriers_of_codes(row: np.ndarray, dosages: np.ndarray, most: int, carriers: np.ndarray, x: np.ndarray) -> int:
    """Lists the carriers with their `x`, if they are at `most` so many. Otherwise gives -1, and everyone's `x`."""
    count, plain = 0, 0 if dosages[0] == 0 else 255
    for byte in range((len(x) + 3) // 4):
        if row[byte] != plain and count <= most:
            for i in range(4 * byte, min(4 * byte + 4, len(x))):
                carriers[count] = i
                count += (row[byte] ^ plain) >> 2 * (i % 4) & 3 != 0
    for k in range(count if count <= most else len(x)):
        i = carriers[k] if count <= most else k
        x[k] = dosages[row[i >> 2] >> 2 * (i & 3) & 3]
    return count if count <= most else -1


@kernel
def _carriers_of_levels(row: np.ndarray, dosages: np.ndarray, most: int, carriers: np.ndarray, x: np.ndarray) -> int:
    count, slope = 0, (dosages[2] - dosages[0]) / (2 * LEVEL)
    for i in range(len(x)):
        x[i] = dosages[1] if row[i] < 0 else dosages[0] + slope * row[i]
    for i in range(len(x)):
        carriers[count] = i
        count += x[i] > _FAINT
        if count > most:
            return -1
    for k in range(count):
        x[k] = x[carriers[k]]
    return count


@kernel
def _adjusted(row: np.ndarray, dosages: np.ndarray, loadings: np.ndarray, basis: np.ndarray, p: np.ndarray) -> tuple:
    """The adjusted variant and the probabilities, at the carriers if they are few and else at every sample."""
    carriers, x, most = np.empty(len(p) + 4, np.int64), np.empty(len(p)), int(_SPARSE * len(p))
    if len(dosages) == 4:
        count = _carriers_of_codes(row, dosages, most, carriers, x)
    else:
        count = _carriers_of_levels(row.view(np.int16), dosages, most, carriers, x)
    if count >= 0:
        own = np.empty(count)
        for k, i in enumerate(carriers[:count]):
            own[k] = p[i]
            for c in range(len(loadings)):
                x[k] -= loadings[c] * basis[c, i]
        return x[:count], own
    for c in range(len(loadings)):
        loading, covariate = loadings[c], basis[c]
        for i in range(len(p)):
            x[i] -= loading * covariate[i]
    return x, p


@kernel
def _solve_one(x: np.ndarray, p: np.ndarray, score: float, variance: float, needs_tails: bool, out: np.ndarray) -> None:
    summed = _derivatives(x, p, 0.0, 0.0)[1]
    rest = max(variance - summed, 0.0)
    estimate, second = _solve(x, p, rest, score, min(max(score / variance, -2.0), 2.0), 0.5)
    out[0] = estimate
    out[1] = 2 * (estimate * score - _cumulant(x, p, rest, estimate)) + math.log(second / (summed + rest))
    if needs_tails:
        out[2], out[3] = _tail(x, p, rest, score, estimate), _tail(x, p, rest, -score, -estimate)


@parallel_kernel
def _solve_all(
    codes: np.ndarray,
    dosages: np.ndarray,
    loadings: np.ndarray,
    scores: np.ndarray,
    variances: np.ndarray,
    basis: np.ndarray,
    probabilities: np.ndarray,
    needs_tails: np.ndarray,
    out: np.ndarray,
) -> None:
    for j in numba.prange(len(codes)):
        x, p = _adjusted(codes[j], dosages[j], loadings[j], basis, probabilities)
        _solve_one(x, p, scores[j], variances[j], needs_tails[j], out[j])
