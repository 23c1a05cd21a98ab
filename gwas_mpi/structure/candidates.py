"""The screen for relatives: pairs of samples that differ in few bits, without comparing all pairs where that is slow.

Relatives share rare alleles. A hash gives each sample the first rare allele that it carries, in a random order, so two
samples agree with the probability J that an allele of either is carried by both. With relationship r and a share f of
carriers, J = s / (2 - s) for s = r + (1 - r) f: at f = 3%, ten times more for half siblings than for strangers. A
*round* compares only the samples that agree in several hashes, and there are enough rounds to bring relatives together.
It looks at half of their bits first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.cpu.pairs import KEYS, bucket_keys, close_in_buckets, distances
from gwas_mpi.backend.layout import aligned_empty
from gwas_mpi.parallel import Ranks
from gwas_mpi.parallel.threads import in_threads
from gwas_mpi.progress import Progress

_DEVIATIONS = 3.8
"""A pair must differ in fewer bits than the median, by this share of it over the root of the number of markers. A lower
value misses fewer distant relatives, and leaves more pairs to measure."""
_PER_SAMPLE = 100
"""The candidates that a screen should let through for a sample, at most."""
_N_STRANGERS = 50_000
"""Random pairs, whose distances set the limits."""
_LEAST_QUANTILE = 2e-4
"""About ten of the random pairs lie below it. A lower quantile would rest on too few."""
_STRIPE = 2048
"""Samples that one call compares with all later ones. More take fewer calls, and a longer list of pairs."""
_SECOND_DEGREE = 0.25
"""The relationship that the rounds are planned for."""
_MEETINGS = 8
"""How often second-degree relatives are expected to share a bucket."""
_LEAST_AGREEMENT = 0.1
"""Bounds the number of rounds, which grows as a power of 1 over the chance that relatives agree in a hash."""
_TRIAL_ROUNDS = 4
"""Rounds whose buckets are counted, to estimate the cost of a plan."""
_SORTING_COST = 130
"""Of bringing a sample to its bucket, in comparisons of half the bits."""
_ROUNDS_AT_ONCE = 8
"""In one thread's job, which drops the pairs that its rounds repeat."""
_HALF_PASSES = 0.003
"""The share of strangers whose other half is looked at too."""


@dataclass(frozen=True)
class Screen:
    """A pair passes if its `bits` differ in under `limit`."""

    bits: np.ndarray  # uint64 [n_words, n_samples]
    limit: int
    strangers: np.ndarray  # int32 [n, 2]: random pairs

    @staticmethod
    def of(bits: np.ndarray, n_markers: int, rng: np.random.Generator) -> "Screen":
        n_samples = bits.shape[1]
        strangers = rng.integers(n_samples, size=(_N_STRANGERS, 2), dtype=np.int32)
        strangers = strangers[strangers[:, 0] != strangers[:, 1]]
        usual = distances(_by_sample(bits), strangers)
        limit_by_spread = np.median(usual) * (1 - _DEVIATIONS / np.sqrt(n_markers))
        passing_share = np.clip(2 * _PER_SAMPLE / n_samples, _LEAST_QUANTILE, 0.5)
        limit_by_count = np.quantile(usual, passing_share)
        return Screen(bits, int(min(limit_by_spread, limit_by_count)), strangers)


def among_all(backend: Backend, ranks: Ranks, screen: Screen, progress: Progress) -> Iterator[np.ndarray]:
    """This rank's share of the pairs that pass, a run at a time."""
    n_samples = screen.bits.shape[1]
    bits = backend.to_device(screen.bits)
    stripes = [(start, min(start + _STRIPE, n_samples)) for start in range(0, n_samples, _STRIPE)]
    stripes = stripes[ranks.rank :: ranks.size][::-1]
    capacity = max(n_samples, 4 * _PER_SAMPLE * _STRIPE)  # one sample's pairs always fit, so halving ends
    while stripes:
        start, stop = stripes.pop()
        close = backend.close_pairs(bits, start, stop, screen.limit, capacity)
        if close is None:
            middle = (start + stop) // 2
            stripes += [(middle, stop), (start, middle)]
        else:
            yield backend.to_host(close)
            progress.update(1 - (1 - stop / n_samples) ** 2, 1)


@dataclass(frozen=True)
class Rounds:
    carried: np.ndarray  # uint64 [n_words, n_samples]: who carries each rare allele
    hashes: np.ndarray  # [n_rounds, n_hashes, 3], as `bucket_keys` takes them
    cost: float
    """As a share of that of comparing all pairs."""

    @staticmethod
    def cheapest(carried: np.ndarray, carriers: float, rng: np.random.Generator) -> "Rounds":
        """`carriers` is the usual share of samples that carry one of the alleles."""
        n_words, n_samples = carried.shape
        shared = _SECOND_DEGREE + (1 - _SECOND_DEGREE) * carriers
        has_key = 1 - (1 - carriers) ** KEYS
        agreement = shared / (2 - shared) * has_key
        plans = []
        for n_hashes in (2, 3, 4):
            n_rounds = int(_MEETINGS / max(agreement, _LEAST_AGREEMENT) ** n_hashes)
            hashes = rng.integers([n_words, n_words, 64], size=(max(n_rounds, _TRIAL_ROUNDS), n_hashes, 3))
            trials = (bucket_keys(carried, of_round) for of_round in hashes[:_TRIAL_ROUNDS])
            sizes = [np.unique(keys[keys >= 0], return_counts=True)[1] for keys in trials]
            one_round = np.mean([size @ size / 2 for size in sizes]) + _SORTING_COST * n_samples
            plans.append(Rounds(carried, hashes, len(hashes) * one_round / n_samples**2))
        return min(plans, key=lambda plan: plan.cost)

    def pairs(self, ranks: Ranks, screen: Screen, progress: Progress) -> Iterator[np.ndarray]:
        """Those of `among_all` that some round brings together. A pair may come in several runs."""
        halves = [_by_sample(screen.bits[half::2]) for half in range(2)]
        limits = [int(np.quantile(distances(rows, screen.strangers), _HALF_PASSES)) for rows in halves]
        mine = range(ranks.rank, len(self.hashes), ranks.size)

        def one_round(number: int, capacity: int = screen.bits.shape[1]) -> np.ndarray:
            out = np.empty((capacity, 2), np.int32)
            keys = bucket_keys(self.carried, self.hashes[number])
            half = number % 2
            found = close_in_buckets(halves[half], keys, self.hashes.shape[1], limits[half], out)
            if found > capacity:
                return one_round(number, found)
            out = out[:found]
            n_differing = distances(halves[0], out) + distances(halves[1], out)
            return np.sort(out[n_differing < screen.limit], axis=1)

        def some_rounds(start: int) -> np.ndarray:
            found = [one_round(number) for number in mine[start : start + _ROUNDS_AT_ONCE]]
            return distinct_pairs(np.concatenate(found))

        jobs = [partial(some_rounds, start) for start in range(0, len(mine), _ROUNDS_AT_ONCE)]
        for done, pairs in enumerate(in_threads(jobs, len(jobs)), 1):
            yield pairs
            progress.update(done, len(jobs))


def _by_sample(bits: np.ndarray) -> np.ndarray:
    rows = aligned_empty(bits.T.shape, np.uint64)
    rows[:] = bits.T
    return rows


def distinct_pairs(pairs: np.ndarray) -> np.ndarray:
    """Of int32 `pairs` [n, 2], in order."""
    keys = np.sort(pairs[:, 0].astype(np.int64) << 32 | pairs[:, 1])
    keys = keys[np.diff(keys, prepend=-1) != 0]
    return np.column_stack([keys >> 32, keys]).astype(np.int32)
