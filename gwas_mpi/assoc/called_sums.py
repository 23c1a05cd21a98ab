"""The kernels of `called`: a null model's least-squares problem among a variant's called samples, and its score there.

Sums go from one variant's called samples to the next's by those that differ, who are few within an array.
"""

import math
from typing import NamedTuple

import numpy as np

from gwas_mpi.assoc.host import SampleNull
from gwas_mpi.backend.cpu.carriers import decode_rows
from gwas_mpi.jit import fast_kernel, kernel

_LEAST_PIVOT = 1e-7
"""Of a covariate's information in all samples. With less among the called it is dropped, as sex is on Y."""
_RUN = 1024
"""Samples that are summed in float32, and whose covariates stay in the cache."""


class CalledSums(NamedTuple):
    """A null model's arrays, and its `sums` over the samples that are not `missing`, which the kernels update."""

    basis: np.ndarray
    by_sample: np.ndarray
    residual: np.ndarray
    weights: np.ndarray
    variances: np.ndarray
    floors: np.ndarray  # of each covariate's pivot
    missing: np.ndarray
    gram: np.ndarray
    gradient: np.ndarray
    totals: np.ndarray

    @staticmethod
    def of(null: SampleNull) -> "CalledSums":
        arrays = (null.basis.rows, null.basis.by_sample, null.residual, null.weights, null.variances)
        nobody = np.zeros(len(null.weights), bool)
        gram, gradient, totals = (sums.copy() for sums in null.sums)
        return CalledSums(*arrays, _LEAST_PIVOT * np.diag(gram), nobody, gram, gradient, totals)


class Solved(NamedTuple):
    """Arrays run over variants."""

    steps: np.ndarray  # [n, n_covariates]: to the null model's best coefficients among the called
    is_scored: np.ndarray  # whether the step is within the limits; if not, what follows is not filled
    coefficients: np.ndarray  # [n, n_covariates]: of the variant's regression on the basis
    results: np.ndarray  # [n, 6]: score, information, variance, the squares explained, dispersion, degrees of freedom


@kernel
def solve(sums: CalledSums, words: np.ndarray, variants: np.ndarray, values: np.ndarray, limits: np.ndarray) -> Solved:
    """For these rows of `words`, whose `values` are NaN at a missing call."""
    n_covariates, n_samples = sums.basis.shape
    steps = np.zeros((len(variants), n_covariates))
    found = Solved(steps, np.zeros(len(variants), np.bool_), steps.copy(), np.zeros((len(variants), 6)))
    factor = np.zeros((n_covariates, n_covariates))
    for j in range(len(variants)):
        x = decode_rows(words, variants[j : j + 1], values[j : j + 1], n_samples).ravel()
        _leave_out(sums, x)
        rank = _factorise(sums.gram, sums.floors, factor)
        gain = _substitute(factor, sums.gradient, steps[j])
        if (np.abs(steps[j]) > limits).any():
            continue
        found.is_scored[j] = True
        explained = _substitute(factor, _loadings(x, sums.weights, sums.basis), found.coefficients[j])
        score, information, variance = _adjusted_sums(x, found.coefficients[j], sums)
        n_called, squares, expected = sums.totals
        dispersion = (squares - gain) * n_called / max(expected * (n_called - rank), 1e-30)
        for i, value in enumerate((score, information, variance, explained, dispersion, n_called - rank)):
            found.results[j, i] = value
    return found


@kernel
def _leave_out(sums: CalledSums, x: np.ndarray) -> None:
    """Makes the samples in which `x` is NaN the missing ones, and sets it to 0 there."""
    is_changed = np.zeros(-(-len(x) // 8) * 8, np.bool_)
    missing = sums.missing
    for i in range(len(x)):
        is_missing = np.isnan(x[i])
        is_changed[i] = is_missing != missing[i]
        missing[i] = is_missing
        x[i] = np.float32(0) if is_missing else x[i]
    row = np.empty(len(sums.gram))
    for word, marks in enumerate(is_changed.view(np.uint64)):
        if marks:
            for i in range(8 * word, 8 * word + 8):
                if is_changed[i] and sums.weights[i] > 0:
                    sign = -1.0 if missing[i] else 1.0
                    weight, residual = np.float64(sums.weights[i]), np.float64(sums.residual[i])
                    for c in range(len(row)):
                        row[c] = sums.by_sample[i, c]
                        sums.gradient[c] += sign * residual * row[c]
                    _add_square(sums.gram, row, sign * weight)
                    sums.totals[0] += sign
                    sums.totals[1] += sign * residual**2 / weight
                    sums.totals[2] += sign * sums.variances[i] / weight


@fast_kernel
def _add_square(gram: np.ndarray, row: np.ndarray, weight: float) -> None:
    """To the lower triangle."""
    for a in range(len(row)):
        scaled = weight * row[a]
        for b in range(a + 1):
            gram[a, b] += scaled * row[b]


@fast_kernel
def _factorise(gram: np.ndarray, floors: np.ndarray, factor: np.ndarray) -> int:
    """Cholesky's, with the inverse of each pivot's root on the diagonal, or 0 where it is dropped. Returns the rank."""
    rank = 0
    for a in range(len(gram)):
        for b in range(a + 1):
            left = gram[a, b]
            for c in range(b):
                left -= factor[a, c] * factor[b, c]
            if b < a:
                factor[a, b] = left * factor[b, b]
            else:
                factor[a, a] = 1 / math.sqrt(left) if left > floors[a] else 0.0
                rank += left > floors[a]
    return rank


@fast_kernel
def _substitute(factor: np.ndarray, right: np.ndarray, solution: np.ndarray) -> float:
    """Solves gram @ solution = right, and returns right @ solution."""
    explained = 0.0
    for a in range(len(right)):
        left = right[a]
        for b in range(a):
            left -= factor[a, b] * solution[b]
        solution[a] = left * factor[a, a]
        explained += solution[a] ** 2
    for a in range(len(right) - 1, -1, -1):
        solution[a] *= factor[a, a]
        for b in range(a):
            solution[b] -= factor[a, b] * solution[a]
    return explained


@fast_kernel
def _loadings(x: np.ndarray, weights: np.ndarray, basis: np.ndarray) -> np.ndarray:
    loadings = np.zeros(len(basis))
    for start in range(0, len(x), _RUN):
        weighted = x[start : start + _RUN] * weights[start : start + _RUN]
        for c in range(len(basis)):
            covariate = basis[c, start:]
            total = np.float32(0)
            for i in range(len(weighted)):
                total += weighted[i] * covariate[i]
            loadings[c] += total
    return loadings


@fast_kernel
def _adjusted_sums(x: np.ndarray, coefficients: np.ndarray, sums: CalledSums) -> tuple[float, float, float]:
    """Adjusts `x`, and returns its score, information and variance among the called."""
    score = information = variance = np.float64(0)
    for start in range(0, len(x), _RUN):
        run = x[start : start + _RUN]
        for c in range(len(coefficients)):
            coefficient = np.float32(coefficients[c])
            covariate = sums.basis[c, start:]
            for i in range(len(run)):
                run[i] -= coefficient * covariate[i]
        missing, residual = sums.missing[start:], sums.residual[start:]
        weights, variances = sums.weights[start:], sums.variances[start:]
        first = second = third = np.float32(0)
        for i in range(len(run)):
            value = np.float32(0) if missing[i] else run[i]
            first += value * residual[i]
            second += value * value * weights[i]
            third += value * value * variances[i]
        score += first
        information += second
        variance += third
    return score, information, variance
