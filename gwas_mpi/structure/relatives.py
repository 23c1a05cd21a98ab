"""Close relatives, found from the genotypes.

Pairs are screened on one bit a marker (carries the minor allele, or not), which costs a few cycles a pair. The few
that pass are measured on other markers, with the covariates and ancestry taken out.
"""

from statistics import NormalDist

import numba
import numpy as np

from gwas_mpi.backend.cpu.bits import popcount
from gwas_mpi.backend.layout import HOM_ALT, HOM_REF, MISSING, UNIT, Array, padded
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.designs import Designs
from gwas_mpi.core.kinship import THIRD_DEGREE, Kinship
from gwas_mpi.jit import parallel_kernel
from gwas_mpi.progress import Progress
from gwas_mpi.streams import stream
from gwas_mpi.structure import candidates
from gwas_mpi.structure.sample_bits import n_words, write_sample_bits

_SCREEN_MARKERS = 2048
"""Every pair may be compared on these, so they set the screen's time. More would find more distant relatives."""
_MEASURE_MARKERS = 4096
"""On which the pairs that pass are measured. The noise of a relationship falls with the root of their number."""
_RARE_MARKERS = 4096
"""From which the hashes draw."""
_FLAW_PENALTY = 5
"""The weight of a marker's missing calls against its information; in the screen, of its ancestry too."""
_REUSE_PENALTY = 0.2
"""Steers the measure away from the screen's markers, on which a pair that passed by chance looks related."""
_BACKGROUND_PAIRS = 5000
"""Random pairs, whose measured relationships give the background's spread."""
_MAD_TO_SD = 1.4826
"""A normal distribution's standard deviation, over its median absolute deviation."""
_DEVIATIONS = 4.0
"""Of the background, by which a pair must stand clear of it even in a small cohort."""
_FALSE_PAIRS = 0.03
"""For each sample, at most. Pairs grow with the square of the samples, so a larger cohort asks for more evidence."""
_LEAST_FOR_ROUNDS = 40_000
"""Samples. Comparing all pairs takes a time quadratic in them, and rounds pay only where that is long."""
_WORTHWHILE = 0.8
"""The largest estimated cost at which rounds are used, as a share of comparing all pairs, which misses none."""
_IDEAL_CARRIERS = 0.02
"""The share of carriers that is sought for the hashes. Commoner alleles put more strangers in one bucket, and rarer
ones leave more samples with none."""


def find_relatives(genotypes: GenotypeOperator, everyone: Designs, seed: int, progress: Progress) -> Kinship:
    plan = genotypes.plan
    ranks = genotypes.ranks
    n_samples = genotypes.n_samples
    # Markers that follow ancestry would let every pair from one population through the screen.
    explained = 1 - ranks.concatenate(everyone.norm[0]) ** 2 / (n_samples * plan.variance)
    major_homozygotes = np.where(plan.mean <= 1, plan.counts[:, HOM_REF], plan.counts[:, HOM_ALT])
    carriers = 1 - major_homozygotes / n_samples
    uncalled = plan.counts[:, MISSING] / n_samples
    screen_merit = -np.abs(carriers - 0.5) - _FLAW_PENALTY * (explained + uncalled)
    common = _best_of_each_stretch(screen_merit, _SCREEN_MARKERS)
    measure_merit = plan.variance - explained - _FLAW_PENALTY * uncalled
    measure_merit[common] -= _REUSE_PENALTY
    measure = _Measure(genotypes, _best_of_each_stretch(measure_merit, _MEASURE_MARKERS), everyone.basis(0))
    screen = candidates.Screen.of(_carrier_bits(genotypes, common), len(common), stream(seed, "pairs"))
    background = _MAD_TO_SD * np.median(np.abs(measure(screen.strangers[:_BACKGROUND_PAIRS])))
    deviations = max(_DEVIATIONS, -NormalDist().inv_cdf(2 * _FALSE_PAIRS / n_samples))
    least = max(THIRD_DEGREE, deviations * background)

    if rounds := _rounds(genotypes, carriers - uncalled, seed):
        runs = rounds.pairs(ranks, screen, progress)
    else:
        runs = candidates.among_all(genotypes.backend, ranks, screen, progress)
    found = [np.zeros((0, 2), np.int32)]
    for close in runs:
        if rounds:  # close relatives meet again and again
            known = np.concatenate(found).view(np.int64)  # a pair as one number
            close = close[~np.isin(close.view(np.int64)[:, 0], known, assume_unique=True)]
        found.append(close[measure(close) > least])
    pairs = candidates.distinct_pairs(ranks.concatenate(np.concatenate(found)))
    with_themselves = np.arange(n_samples, dtype=np.int32).repeat(2).reshape(-1, 2)
    return Kinship(measure(with_themselves), pairs, measure(pairs))


def _rounds(genotypes: GenotypeOperator, carriers: np.ndarray, seed: int) -> candidates.Rounds | None:
    """None if comparing all pairs is about as quick."""
    if genotypes.backend.compares_all_pairs or genotypes.n_samples < _LEAST_FOR_ROUNDS or len(carriers) < _RARE_MARKERS:
        return None
    distance = np.abs(np.log2(np.maximum(carriers, 1e-9) / _IDEAL_CARRIERS))
    # Within a factor of two of the ideal, or as far beyond as gives half of the markers wanted.
    reach = max(1, np.partition(distance, _RARE_MARKERS // 2)[_RARE_MARKERS // 2])
    rare = np.flatnonzero(distance <= reach)
    rare = rare[_best_of_each_stretch(-distance[rare], _RARE_MARKERS)]
    # A hash finds an allele as often as it is carried.
    usual = np.average(carriers[rare], weights=carriers[rare])
    rounds = candidates.Rounds.cheapest(_carrier_bits(genotypes, rare), usual, stream(seed, "hashes"))
    return rounds if rounds.cost < _WORTHWHILE else None


def _carrier_bits(genotypes: GenotypeOperator, markers: np.ndarray) -> np.ndarray:
    """uint64 [n_words, n_samples]: who carries the minor allele."""
    plan = genotypes.plan
    major_dosage = np.where(plan.mean[markers] <= 1, 0, 2)
    carries = _whole_dosages(plan.tables[markers]) != major_dosage[:, None]
    bits = np.empty((n_words(markers), padded(genotypes.n_samples)), np.uint64)
    write_sample_bits(genotypes.gather_rows(markers), carries, bits, steps=(bits.shape[1], 1))
    return np.ascontiguousarray(bits[:, : genotypes.n_samples])


def _best_of_each_stretch(merit: np.ndarray, count: int) -> np.ndarray:
    """The best variant in each of `count` equal stretches of the genome, which also thins out LD."""
    stretch = np.arange(len(merit)) * min(count, len(merit)) // len(merit)
    best_first = np.lexsort((-merit, stretch))
    starts = np.flatnonzero(np.diff(stretch, prepend=-1))
    return best_first[starts]


def _whole_dosages(tables: np.ndarray) -> np.ndarray:
    return (tables + UNIT // 2) // UNIT


class _Measure:
    """Relationships of given pairs: products of hard calls, less the part that the covariates' `basis` explains."""

    def __init__(self, genotypes: GenotypeOperator, markers: np.ndarray, basis: Array) -> None:
        backend = genotypes.backend
        codes = genotypes.gather_rows(markers)
        dosages = _whole_dosages(genotypes.plan.tables[markers])
        # A dosage is the sum of two bits: whether it is above 0, and whether it is above 1.
        self._bits = bits = np.empty((4 * codes.shape[1], 2, n_words(markers)), np.uint64)
        for plane in (0, 1):
            out = bits.ravel()[plane * bits.shape[2] :]
            write_sample_bits(codes, dosages > plane, out, steps=(1, bits[0].size))
        codes = backend.to_device(codes)
        tables = backend.to_device(dosages)
        rows = backend.to_padded(basis)
        loadings = backend.dot(codes, tables, backend.to_digits(rows, 3))
        fitted = backend.xp.zeros(rows.shape, np.float32)
        backend.add_product(codes, tables, backend.xp.zeros(len(markers)), loadings, 3, fitted)
        # With X = Q'L + E, EE' = XX' - Q'H - H'Q, where H = LX' - LL'Q / 2.
        half = fitted[:, : basis.shape[1]] - loadings @ loadings.T @ basis / 2
        low_rank = backend.xp.stack([basis.T, half.T], axis=1)
        self._low_rank = backend.to_host(backend.to_device(low_rank))  # `to_device` makes it contiguous
        squares = (genotypes.plan.counts[markers] * dosages.astype(float) ** 2).sum()
        self._scale = basis.shape[1] / max(squares - float((loadings**2).sum()), 1e-9)

    def __call__(self, pairs: np.ndarray) -> np.ndarray:
        out = np.empty(len(pairs))
        _products(self._bits, self._low_rank, np.ascontiguousarray(pairs), out)
        return out * self._scale


@parallel_kernel
def _products(bits: np.ndarray, low_rank: np.ndarray, pairs: np.ndarray, out: np.ndarray) -> None:
    for p in numba.prange(len(pairs)):
        i, j = pairs[p, 0], pairs[p, 1]
        count = 0
        explained = 0.0
        a, b, c, d = bits[i, 0], bits[i, 1], bits[j, 0], bits[j, 1]
        for w in range(len(a)):
            count += popcount(a[w] & c[w]) + popcount(a[w] & d[w]) + popcount(b[w] & c[w]) + popcount(b[w] & d[w])
        for k in range(low_rank.shape[2]):
            explained += low_rank[i, 0, k] * low_rank[j, 1, k] + low_rank[i, 1, k] * low_rank[j, 0, k]
        out[p] = count - explained
