"""The exact test of Hardy-Weinberg equilibrium (Wigginton et al. 2005), with the mid-p rule (Graffelman, Moreno 2013).

Given n samples with a and b copies of the two alleles, h heterozygotes have the chance

    2^h n! a! b! / (h! ((a - h) / 2)! ((b - h) / 2)! (2n)!)

The p-value sums the counts that are less likely than the observed one, and half of those that are as likely. Each
chance follows from its neighbour's, and few are needed: the work grows with the square root of n.
"""

import functools
import math

import numpy as np

from gwas_mpi.jit import kernel

_TIE = 1e-9
"""Chances that differ by a smaller share are equal, but for rounding."""
_NEGLIGIBLE = 1e-9
"""A tail's sum ends at this share of its first term."""
_LEAST_BY_COMPLEMENT = 0.02
"""From here on, one less the likelier counts has the six digits that are written, and takes a fifth of the terms."""
_LEAST_LOG_CHANCE = -706.0
"""Near the smallest double. The p-value of a less likely count is given as 0."""


def mid_p_values(counts: np.ndarray) -> np.ndarray:
    """From whole `counts` [3, ...] of samples with 0, 1 and 2 copies of an allele. NaN where there are none."""
    flat = np.ascontiguousarray(counts.reshape(3, -1), np.int64)
    n_alleles = 2 * int(flat.sum(axis=0).max(initial=0))
    return _mid_p_values(flat, _log_factorials(n_alleles.bit_length())).reshape(counts.shape[1:])


@functools.cache
def _log_factorials(n_bits: int) -> np.ndarray:
    return _log_factorials_below(2**n_bits)


@kernel
def _log_factorials_below(size: int) -> np.ndarray:
    return np.array([math.lgamma(i + 1.0) for i in range(size)])


@kernel
def _mid_p_values(counts: np.ndarray, log_factorial: np.ndarray) -> np.ndarray:
    out = np.full(counts.shape[1], np.nan)
    for j in range(len(out)):
        first, hets, second = counts[0, j], counts[1, j], counts[2, j]
        n = first + hets + second
        if n:
            of_alleles = log_factorial[2 * first + hets] + log_factorial[2 * second + hets] - log_factorial[2 * n]
            of_genotypes = log_factorial[n] - log_factorial[first] - log_factorial[hets] - log_factorial[second]
            log_chance = of_alleles + of_genotypes + hets * math.log(2)
            is_tiny = log_chance < _LEAST_LOG_CHANCE
            out[j] = 0.0 if is_tiny else _mid_p(float(first), float(hets), float(second), math.exp(log_chance))
    return out


@kernel
def _ratio(first: float, hets: float, second: float, step: float) -> float:
    """The chance of 2 `step` more heterozygotes, where `step` is 1 or -1, over that of these counts. 0 at the ends."""
    if step > 0:
        return 4 * first * second / ((hets + 1) * (hets + 2))
    return hets * (hets - 1) / (4 * (first + 1) * (second + 1))


@kernel
def _tail(first: float, hets: float, second: float, step: float) -> float:
    """The summed chance of the counts beyond these, over their own, where chances fall with each `step`."""
    total = 0.0
    term = 1.0
    while term > _NEGLIGIBLE:
        term *= _ratio(first, hets, second, step)
        total += term
        first, hets, second = first - step, hets + 2 * step, second - step
    return total


@kernel
def _mid_p(first: float, hets: float, second: float, chance: float) -> float:
    """Walks from the observed counts, which have this `chance`, over the mode to the first that are no likelier."""
    step = 1.0 if _ratio(first, hets, second, 1.0) >= _ratio(first, hets, second, -1.0) else -1.0
    likelier = 0.0
    term = chance
    moved = 0.0
    while True:
        term *= _ratio(first - moved, hets + 2 * moved, second - moved, step)
        moved += step
        if term <= chance * (1 + _TIE):
            break
        likelier += term
    half_of_ties = (chance + (term if term >= chance * (1 - _TIE) else 0.0)) / 2
    p_value = 1 - likelier - half_of_ties
    if p_value >= _LEAST_BY_COMPLEMENT:
        return p_value
    near = chance * (1 + _tail(first, hets, second, -step))
    far = term * (1 + _tail(first - moved, hets + 2 * moved, second - moved, step)) if term > 0 else 0.0
    return near + far - half_of_ties
