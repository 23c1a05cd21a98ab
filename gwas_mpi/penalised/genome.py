"""All variants, standardised and sharded by whole groups, and the passes over them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gwas_mpi.backend.descent import Screened
from gwas_mpi.backend.layout import BLOCK, HET, HOM_ALT, MISSING, UNIT, Array, alt_mean, dosage_variance, imputed_tables
from gwas_mpi.backend.operator import GenotypeOperator, VariantPlan
from gwas_mpi.penalised.penalty import Penalty

_SLAB_BYTES = 2**26
"""The most packed genotypes that a pass takes at a time."""
_MAX_ROWS = 256
"""Residuals in one pass."""
_RUN = 2**15
"""Variants whose counts `in_runs` takes at a time."""
_MAX_INT32 = 2**31 - 1


def in_runs(function: Callable[[np.ndarray], np.ndarray], counts: np.ndarray) -> np.ndarray:
    """`function` of each variant's counts. Every rank does this for all variants, so its temporaries are kept small."""
    return np.concatenate([function(counts[start : start + _RUN]) for start in range(0, len(counts), _RUN)])


@dataclass(frozen=True)
class GroupedPlan(VariantPlan):
    """Variants that lie group by group, in one segment."""

    penalty: Penalty

    @cached_property
    def mean(self) -> np.ndarray:
        """With missing calls at exactly the mean, and not as the tables round them."""
        return in_runs(alt_mean, self.counts)

    @cached_property
    def tables(self) -> np.ndarray:
        return imputed_tables(self.mean)

    @cached_property
    def block_edges(self) -> np.ndarray:
        """None cuts a group, so that no group is shared by two ranks."""
        return np.unique(self.penalty.edges[self.penalty.group_of(np.r_[: len(self) : BLOCK, len(self)])])


@dataclass(frozen=True)
class Best:
    """The groups with the highest scores, best first."""

    groups: np.ndarray
    scores: np.ndarray


class Genome:
    """Variants are global places in the plan. Every method that reads genotypes is collective."""

    def __init__(self, genotypes: GenotypeOperator, penalty: Penalty) -> None:
        """`genotypes` follows a `GroupedPlan` of this `penalty`, in which every variant varies."""
        self.genotypes = genotypes
        self.penalty = penalty
        self.backend = genotypes.backend
        self.ranks = genotypes.ranks
        self.n_samples = genotypes.n_samples
        self.mean = genotypes.plan.mean
        self.scale = in_runs(dosage_variance, genotypes.plan.counts) ** -0.5
        """A standardised variant is (dosage - mean) * scale."""
        self._shard = genotypes.shard
        self._first_group, self._stop_group = penalty.group_of(np.array([self._shard.start, self._shard.stop]))
        self._n_missing = genotypes.plan.counts[self._shard, MISSING]

    def __len__(self) -> int:
        return len(self.mean)

    def with_penalty_factors(self, variants: np.ndarray, factors: np.ndarray) -> "Genome":
        """A twin in which these variants are scaled down, which is to multiply their penalties."""
        twin = copy.copy(self)
        vars(twin).pop("_screened", None)
        twin.scale = self.scale.copy()
        twin.scale[variants] /= factors
        return twin

    def gradients(self, residual: np.ndarray) -> np.ndarray:
        """Each standardised variant's product with a centred residual."""
        products = self.genotypes.dot(self.backend.to_device(residual[None]), n_slices=3)
        return self.ranks.concatenate(self.backend.to_host(products)[0]) * self.scale

    def values(self, variants: np.ndarray) -> np.ndarray:
        """[len(variants), 4]: the standardised value of each code."""
        values = (np.array([2.0, 0.0, 1.0, 0.0]) - self.mean[variants, None]) * self.scale[variants, None]
        values[:, MISSING] = 0
        return values

    def fetch(self, variants: np.ndarray) -> Array:
        """The packed rows of these ascending variants, on the device. Each rank asks for its own."""
        if self.ranks.size == 1:
            return self.genotypes.rows(variants)
        wanted = np.unique(self.ranks.concatenate(variants))
        return self.backend.to_device(self.genotypes.gather_rows(wanted)[np.searchsorted(wanted, variants)])

    def screen(
        self,
        residuals: np.ndarray,
        n_best: np.ndarray,
        precise: bool,
        scale: np.ndarray | None = None,
        within: range | None = None,
    ) -> list[Best]:
        """For each of `residuals` [n, n_samples], the n_best[k] groups with the highest entry lambdas.

        If `precise`, a score is an upper bound that allows for all rounding, and is typically within 1% of the truth.
        Otherwise it is an estimate, at a third of the cost. `scale` stands in for the variants' own, and `within`
        names the only groups to look at. The result does not depend on the other residuals, or on the ranks.
        """
        within = range(len(self.penalty)) if within is None else within
        found: list[Best] = []
        for start in range(0, len(residuals), _MAX_ROWS):
            rows = slice(start, start + _MAX_ROWS)
            leaders = self._screen(residuals[rows], n_best[rows], precise, scale, within)
            leaders.parts = self.ranks.allgather(leaders.prune())
            row, group, score = leaders.prune()
            cuts = np.searchsorted(row, np.arange(1, len(leaders.floors)))
            found += map(Best, np.split(group, cuts), np.split(score.astype(np.float64), cuts))
        return found

    def _screen(
        self, residuals: np.ndarray, n_best: np.ndarray, precise: bool, scale: np.ndarray | None, within: range
    ) -> "_Leaders":
        backend = self.backend
        put = backend.to_device
        leaders = _Leaders(n_best)
        n_slices = 2 if precise else 1
        digits = backend.to_digits(backend.to_padded(residuals), n_slices)
        highest_slice = backend.empty((len(residuals), digits.digits.shape[1]), np.int8)
        highest_slice[:] = digits.digits[n_slices - 1 :: n_slices]
        for groups, own, codes in self._slabs(within, max(1024, backend.cells_at_a_time // len(residuals))):
            sums = backend.dot_digits(codes, self.genotypes.tables[own], digits.digits)
            missed = sums[:0]
            if precise and self._n_missing[own].any():
                missed = backend.dot_digits(codes, self._missing_tables[: len(codes)], highest_slice)
            about, edges, shares = self._screened
            about = about[own]
            if scale is not None:
                about = about.copy()
                about[:, 1] = put(scale[self._shard][own])
            own_groups = slice(groups.start - self._first_group, groups.stop - self._first_group)
            variants = Screened(about, edges[own_groups.start : own_groups.stop + 1], shares[own_groups])
            cells, scores = backend.screen(sums, missed, digits, variants, put(leaders.floors))
            leaders.add(cells // len(groups), cells % len(groups) + groups.start, scores)
        return leaders

    def moments(self, rows: np.ndarray, weights: np.ndarray, within: range) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of this rank's variants in the groups `within`, each with rows @ X and, last, weights @ X^2.

        X is centred, but not scaled. Not collective.
        """
        backend = self.backend
        get = backend.to_host
        put = backend.to_device
        row_digits, weight_digits = (backend.to_digits(backend.to_padded(part), 3) for part in (rows, weights[None]))
        row_totals, weight_total = (
            get(part.total)[:, None] * get(part.scale)[:, None].astype(float) for part in (row_digits, weight_digits)
        )
        for _, own, codes in self._slabs(within, 8192):
            place = slice(own.start + self._shard.start, own.stop + self._shard.start)
            mean = self.mean[place]
            missing = self._missing_tables[: len(codes)]
            dosages = np.zeros((len(codes), 4), np.uint8)
            dosages[:, HOM_ALT] = 2
            dosages[:, HET] = 1
            products = get(backend.dot(codes, put(dosages), row_digits))
            weighted_squares = get(backend.dot(codes, put(dosages**2), weight_digits))
            weighted_sums = get(backend.dot(codes, put(dosages), weight_digits))
            called_rows = row_totals - get(backend.dot(codes, missing, row_digits))
            called_weight = weight_total - get(backend.dot(codes, missing, weight_digits))
            squares = weighted_squares - 2 * mean * weighted_sums + mean**2 * called_weight
            yield place, np.vstack([products - mean * called_rows, squares])

    def _slabs(self, within: range, size: int) -> Iterator[tuple[range, slice, Array]]:
        """Runs of this rank's whole groups: the groups, their variants' places in the shard, and their rows."""
        edges = self.penalty.edges
        size = min(size, max(BLOCK, 4 * _SLAB_BYTES // self.n_samples))
        first = max(within.start, self._first_group)
        last = min(within.stop, self._stop_group)
        groups, places = [], []
        while first < last:
            stop = min(last, int(np.searchsorted(edges, np.int32(edges[first] + size))))
            groups.append(range(first, stop))
            places.append(slice(int(edges[first]) - self._shard.start, int(edges[stop]) - self._shard.start))
            first = stop
        return zip(groups, places, self.genotypes.rows.each(places), strict=True)

    @cached_property
    def _missing_tables(self) -> Array:
        """The indicator of a missing call, for each variant of the shard."""
        return self.backend.to_device(np.tile(np.arange(4) == MISSING, (len(self._n_missing), 1)), np.uint8)

    @cached_property
    def _screened(self) -> Screened:
        edges = self.penalty.edges[self._first_group : self._stop_group + 1]
        mean = self.mean[self._shard]
        gap = mean - self.genotypes.plan.tables[self._shard, MISSING] / UNIT
        scale = self.scale[self._shard]
        # Rounding moves each residual by just over half a unit at most, and so a product by that times sum |x|, which
        # is at most n / scale. The higher slice alone, which corrects for the gap, is off by up to 128 units.
        slack = 0.51 * self.n_samples / scale + 128 * np.abs(gap) * self._n_missing
        shares = Penalty(edges - edges[0], self.penalty.mix, self.penalty.size_exponent).shares
        return Screened(*map(self.backend.to_device, (np.stack([mean, scale, gap, slack], axis=1), edges, shares)))


class _Leaders:
    """The best groups so far for each residual, and the score that another must reach to join them."""

    def __init__(self, n_best: np.ndarray) -> None:
        self._n_best = n_best
        self._n_added = 0
        self.floors = np.zeros(len(n_best), np.float32)
        self.parts: list[tuple[np.ndarray, ...]] = [(*np.zeros((2, 0), np.int64), self.floors[:0])]

    def add(self, row: np.ndarray, group: np.ndarray, score: np.ndarray) -> None:
        self.parts.append((row, group, score))
        self._n_added += len(row)
        if self._n_added > 2 * self._n_best.sum():
            self.parts = [self.prune()]
            self._n_added = 0

    def prune(self) -> tuple[np.ndarray, ...]:
        """Rows, groups and scores, by row and then best first. Among equals the first group is the best."""
        row, group, score = map(np.concatenate, zip(*self.parts, strict=True))
        # One integer key sorts by row and then by falling score, since positive floats order as their bits do.
        key = (row << 32) | (_MAX_INT32 - score.view(np.int32))
        ordered = np.sort(key)
        starts = np.searchsorted(ordered, np.arange(len(self.floors) + 1) << 32)
        full = np.diff(starts) >= self._n_best
        last = ordered[(starts[:-1] + self._n_best - 1)[full]]
        self.floors[full] = (_MAX_INT32 - (last & 0xFFFFFFFF)).astype(np.int32).view(np.float32)
        kept = np.flatnonzero(score >= self.floors[row])
        kept = kept[np.lexsort((group[kept], key[kept]))]
        place = np.arange(len(kept)) - np.searchsorted(row[kept], np.arange(len(self.floors)))[row[kept]]
        kept = kept[place < self._n_best[row[kept]]]
        return row[kept], group[kept], score[kept]
