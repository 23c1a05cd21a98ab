"""Close relatives, found from the genotypes.

Pairs are screened on one bit a marker (carries the minor allele, or not), which costs a few cycles a pair. The few
that pass are measured on other markers, with the covariates and ancestry taken out.
"""

from statistics import NormalDist

import numpy as np

from gwas_mpi.backend.layout import HOM_ALT, HOM_REF, MISSING, padded
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.core.designs import Designs
from gwas_mpi.core.kinship import THIRD_DEGREE, Kinship
from gwas_mpi.progress import Progress
from gwas_mpi.streams import stream
from gwas_mpi.structure import candidates
from gwas_mpi.structure.pair_measure import PairMeasure
from gwas_mpi.structure.sample_bits import n_words, whole_dosages, write_sample_bits

_SCREEN_MARKERS = 2048
"""Every pair may be compared on these, so they set the screen's time. More would find more distant relatives."""
_MEASURE_MARKERS = 4096
"""On which the pairs that pass are measured. The noise of a relationship falls with the root of their number."""
_RARE_MARKERS = 4096
"""From which the hashes draw."""
_FLAW_PENALTY = 5
"""The weight of a marker's missing calls against its information; in the screen, of its ancestry too."""
_WELL_CALLED = 0.02
"""The screen takes only markers with at most this share of missing calls, if those are half as many as it wants."""
_LEAST_CALLED = 0.05
"""A sample with a smaller share of the markers is taken to be as inbred as the average."""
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
    ranks = genotypes.ranks
    n_samples = genotypes.n_samples
    carriers, explained, uncalled = _qualities(genotypes, everyone)
    bits, common = screen_bits(genotypes, everyone, seed)
    merit = genotypes.plan.variance - explained - _FLAW_PENALTY * uncalled
    merit[common] -= _REUSE_PENALTY
    measure = PairMeasure(genotypes, _best_of_each_stretch(merit, _MEASURE_MARKERS), everyone.basis(0))
    screen = candidates.Screen.of(bits, len(common), stream(seed, "pairs"))
    values, shared = measure(screen.strangers[:_BACKGROUND_PAIRS])
    background = _MAD_TO_SD * np.median(np.abs(values) * np.sqrt(shared))
    deviations = max(_DEVIATIONS, -NormalDist().inv_cdf(2 * _FALSE_PAIRS / n_samples))

    if rounds := _rounds(genotypes, carriers - uncalled, seed):
        runs = rounds.pairs(ranks, screen, progress)
    else:
        runs = candidates.among_all(genotypes.backend, ranks, screen, progress)
    found = [np.zeros((0, 2), np.int32)]
    for close in runs:
        if rounds:  # close relatives meet again and again
            known = np.concatenate(found).view(np.int64)  # a pair as one number
            close = close[~np.isin(close.view(np.int64)[:, 0], known, assume_unique=True)]
        values, shared = measure(close)
        found.append(close[values > np.maximum(THIRD_DEGREE, deviations * background / np.sqrt(shared))])
    pairs = candidates.distinct_pairs(ranks.concatenate(np.concatenate(found)))
    with_themselves = np.arange(n_samples, dtype=np.int32).repeat(2).reshape(-1, 2)
    diagonal, shared = measure(with_themselves)
    return Kinship(np.where(shared > _LEAST_CALLED, diagonal, 1), pairs, measure(pairs)[0])


def _qualities(genotypes: GenotypeOperator, everyone: Designs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Three shares of each variant: not homozygous for the major allele, explained by the covariates, and uncalled."""
    plan = genotypes.plan
    n_samples = genotypes.n_samples
    explained = 1 - genotypes.ranks.concatenate(everyone.norm[0]) ** 2 / (n_samples * plan.variance)
    major_homozygotes = np.where(plan.mean <= 1, plan.counts[:, HOM_REF], plan.counts[:, HOM_ALT])
    return 1 - major_homozygotes / n_samples, explained, plan.counts[:, MISSING] / n_samples


def screen_bits(genotypes: GenotypeOperator, everyone: Designs, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """uint64 [n_words, n_samples]: who carries the minor allele of some common markers; and those markers.

    A missing call takes the bit of a random sample, so that samples do not look alike for lacking the same markers.
    """
    carriers, explained, uncalled = _qualities(genotypes, everyone)
    # Markers that follow ancestry would let every pair from one population through the screen.
    merit = -np.abs(carriers - 0.5) - _FLAW_PENALTY * (explained + uncalled)
    enough = np.sort(uncalled)[min(len(uncalled), _SCREEN_MARKERS) // 2]
    called = np.flatnonzero(uncalled <= max(_WELL_CALLED, enough))
    markers = called[_best_of_each_stretch(merit[called], _SCREEN_MARKERS)]
    bits = _carrier_bits(genotypes, markers)
    lacking = _bits(genotypes, markers, np.arange(4) == MISSING)
    rng = stream(seed, "donors")
    for word, gaps in zip(bits, lacking, strict=True):
        takers = np.flatnonzero(gaps)
        donors = rng.integers(len(word), size=len(takers))
        word[takers] ^= (word[takers] ^ word[donors]) & gaps[takers]
    return bits, markers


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
    return _bits(genotypes, markers, whole_dosages(plan.tables[markers]) != major_dosage[:, None])


def _bits(genotypes: GenotypeOperator, markers: np.ndarray, truth: np.ndarray) -> np.ndarray:
    bits = np.empty((n_words(markers), padded(genotypes.n_samples)), np.uint64)
    write_sample_bits(genotypes.gather_rows(markers), truth, bits, steps=(bits.shape[1], 1))
    return np.ascontiguousarray(bits[:, : genotypes.n_samples])


def _best_of_each_stretch(merit: np.ndarray, count: int) -> np.ndarray:
    """The best variant in each of `count` equal stretches of the genome, which also thins out LD."""
    stretch = np.arange(len(merit)) * min(count, len(merit)) // len(merit)
    best_first = np.lexsort((-merit, stretch))
    starts = np.flatnonzero(np.diff(stretch, prepend=-1))
    return best_first[starts]
