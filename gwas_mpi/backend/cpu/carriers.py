"""One variant, sample by sample, for the tests that need more than products; see `gwas_mpi.assoc.tails` and `skew`.

A variant is its row of packed codes or of levels, as words; its value at each code, or at 0, missing and 2 LEVEL; and
its loadings on the covariates. If the value of a missing call is NaN, the samples that lack a call are left out.
"""

import numpy as np

from gwas_mpi.backend.cpu.bits import trailing_zeros
from gwas_mpi.backend.layout import LEVEL, LOW_BITS
from gwas_mpi.jit import fast_kernel, kernel

_SPARSE = 0.05
"""The largest share of carriers that are summed alone."""
_FAINT = 0.02
"""A dosage up to this makes no carrier."""
_SERIES = 0.6
"""Up to this |t x|, cumulants beyond the sixth add under 0.1% to any sample's term."""
_RUN = 2048
"""Samples that are adjusted at a time: their floats stay in the cache, and are summed in float32."""
_OVERSHOOT = 1.2
"""The estimate is near score / variance, and further out where a rare trait's variant protects."""


@kernel
def _carriers_of_codes(words: np.ndarray, dosages: np.ndarray, n: int, carriers: np.ndarray, x: np.ndarray) -> int:
    """Lists the carriers among `n` samples with their `x`, and counts them; -1 if they might not fit."""
    count = 0
    one = np.uint64(1)
    non_carriers = np.uint64(0) if dosages[0] == 0 else ~np.uint64(0)
    for w in range((n + 31) // 32):
        differences = words[w] ^ non_carriers
        marks = (differences | differences >> one) & LOW_BITS
        while marks:
            i = 32 * w + trailing_zeros(marks) // 2
            if i >= n:
                break
            if count == len(x):
                return -1
            dosage = dosages[(words[w] >> np.uint64(i % 32 * 2)) & np.uint64(3)]
            carriers[count] = i
            x[count] = dosage
            count += not np.isnan(dosage)
            marks &= marks - one
    return count


@kernel
def _values(words: np.ndarray, dosages: np.ndarray, start: int, x: np.ndarray) -> None:
    """Of the samples from `start` on, which is a multiple of 16. `x` covers whole sixteens."""
    if len(dosages) == 3:
        levels = words.view(np.int16)[start:]
        slope = (dosages[2] - dosages[0]) / np.float32(2 * LEVEL)
        at_zero, missing = dosages[0], dosages[1]
        for i in range(len(x)):
            x[i] = missing if levels[i] < 0 else at_zero + slope * np.float32(levels[i])
        return
    packed = words.view(np.uint8)[start // 4 :]
    spread = np.empty(len(x) // 4, np.uint32)
    codes = spread.view(np.uint8)
    a, b, c, d = dosages[0], dosages[1], dosages[2], dosages[3]
    for i in range(len(spread)):
        spread[i] = (packed[i] | packed[i] << 6 | packed[i] << 12 | packed[i] << 18) & 0x03030303
    for i in range(len(x)):
        x[i] = (d if codes[i] & 1 else c) if codes[i] & 2 else (b if codes[i] & 1 else a)


@kernel
def _carriers_of_levels(words: np.ndarray, dosages: np.ndarray, n: int, carriers: np.ndarray, x: np.ndarray) -> int:
    """The same for levels."""
    count = 0
    values = np.empty(256, np.float32)
    for start in range(0, n, 256):
        _values(words, dosages, start, values)
        for i in range(min(256, n - start)):
            if values[i] > _FAINT:
                if count == len(x):
                    return -1
                value = values[i]
                carriers[count] = start + i
                x[count] = value
                count += 1
    return count


@kernel
def _adjust(variant: tuple, basis: np.ndarray, start: int, stop: int, scratch: np.ndarray) -> np.ndarray:
    """The adjusted variant at a run of samples."""
    words, dosages, loadings = variant
    x = scratch[: stop - start]
    _values(words, dosages, start, scratch[: -(-len(x) // 16) * 16])
    for c in range(len(loadings)):
        loading = loadings[c]
        covariate = basis[c, start:]
        for i in range(len(x)):
            x[i] -= loading * covariate[i]
    for i in range(len(x)):
        x[i] = np.float32(0) if np.isnan(x[i]) else x[i]
    return x


@kernel
def decode_rows(words: np.ndarray, variants: np.ndarray, dosages: np.ndarray, n: int) -> np.ndarray:
    """float32 [n_variants, n]: these of the rows of `words`, each with its own `dosages`."""
    rows = np.empty((len(variants), -(-n // 16) * 16), np.float32)
    for j in range(len(variants)):
        _values(words[variants[j]], dosages[j], 0, rows[j])
    return rows[:, :n]


@kernel
def adjusted_row(variant: tuple, basis: np.ndarray) -> np.ndarray:
    """The adjusted variant in every sample."""
    n = basis.shape[1]
    scratch = np.empty(_RUN, np.float32)
    x = np.empty(n)
    for start in range(0, n, _RUN):
        for i, value in enumerate(_adjust(variant, basis, start, min(start + _RUN, n), scratch)):
            x[start + i] = value
    return x


@kernel
def adjusted_carriers(variant: tuple, by_sample: np.ndarray) -> tuple[bool, np.ndarray, np.ndarray]:
    """Whether the carriers are few; and if so, who they are and the adjusted variant in each."""
    words, dosages, loadings = variant
    n = len(by_sample)
    carriers = np.empty(int(_SPARSE * n), np.int64)
    x = np.empty(int(_SPARSE * n))
    if len(dosages) == 4:
        count = _carriers_of_codes(words, dosages, n, carriers, x)
    else:
        count = _carriers_of_levels(words, dosages, n, carriers, x)
    for k in range(count):
        row = by_sample[carriers[k]]
        fit = np.float32(0)
        for c in range(len(loadings)):
            fit += loadings[c] * row[c]
        x[k] -= fit
    return count >= 0, carriers[: max(count, 0)], x[: max(count, 0)]


@fast_kernel
def _add_cumulants(x: np.ndarray, p: np.ndarray, out: np.ndarray) -> int:
    """Returns the bits of the largest x^2 that has any weight; they order as the floats do."""
    one, six, twelve = np.float32(1), np.float32(6), np.float32(12)
    second = third = fourth = fifth = sixth = np.float32(0)
    largest = np.int32(0)
    for i in range(len(x)):
        w = p[i] * (one - p[i])
        skew = (one - p[i] - p[i]) * x[i]
        square = x[i] * x[i]
        term = w * square
        largest = max(largest, np.float32(square if w > 0 else w).view(np.int32))
        second += term
        third += term * skew
        term *= square
        fourth += term * (one - six * w)
        fifth += term * skew * (one - twelve * w)
        sixth += term * square * (one - w * (np.float32(30) - np.float32(120) * w))
    for k, value in enumerate((second, third, fourth, fifth, sixth)):
        out[k] += value
    return int(largest)


@kernel
def cumulant_terms(
    variant: tuple, null: tuple, score: float, variance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x and p of the samples that K sums one by one, and the cumulants of the rest."""
    probabilities, basis, by_sample = null
    rest = np.zeros(5)
    n = len(probabilities)
    are_few, carriers, x = adjusted_carriers(variant, by_sample)
    if are_few:
        p = np.empty(len(x))
        summed = 0.0
        for k in range(len(x)):
            p[k] = probabilities[carriers[k]]
            summed += x[k] ** 2 * p[k] * (1 - p[k])
        rest[0] = max(variance - summed, 0.0)
        return x, p, rest
    scratch = np.empty(_RUN, np.float32)
    largest = 0
    for start in range(0, n, _RUN):
        run = _adjust(variant, basis, start, min(start + _RUN, n), scratch)
        largest = max(largest, _add_cumulants(run, probabilities[start:], rest))
    if (_OVERSHOOT * score / variance) ** 2 * np.int32(largest).view(np.float32) < _SERIES**2:
        return x[:0], x[:0], rest
    rest[:] = 0
    return adjusted_row(variant, basis), probabilities.astype(np.float64), rest
