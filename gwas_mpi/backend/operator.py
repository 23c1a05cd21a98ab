"""The genotype matrix as a linear operator, with its variants sharded across ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from gwas_mpi.backend.base import SLAB, Backend, Int8Rows
from gwas_mpi.backend.layout import BLOCK, UNIT, Array, alt_mean, imputed_tables, padded
from gwas_mpi.backend.rows import Rows
from gwas_mpi.parallel import Ranks

_GENOTYPES_A_CELL = 512
"""Scales the backend's `cells_at_a_time` to the genotypes that are copied for one product. A larger copy takes more
memory, and needs fewer calls."""


@dataclass(frozen=True)
class VariantPlan:
    """All ranks' variants, sorted by *segment*: the unit that a LOCO fit leaves out, usually one chromosome."""

    counts: np.ndarray  # [n_variants, 4], of each code
    segment: np.ndarray  # [n_variants]

    def __len__(self) -> int:
        return len(self.segment)

    @property
    def n_segments(self) -> int:
        return int(self.segment[-1]) + 1

    @cached_property
    def tables(self) -> np.ndarray:
        return imputed_tables(alt_mean(self.counts))

    @cached_property
    def mean(self) -> np.ndarray:
        """Of the dosages as the tables impute them. So is `variance`."""
        return (self.counts * (self.tables / UNIT)).sum(1) / self.counts.sum(1)

    @cached_property
    def variance(self) -> np.ndarray:
        return (self.counts * (self.tables / UNIT - self.mean[:, None]) ** 2).sum(1) / self.counts.sum(1)

    @cached_property
    def block_edges(self) -> np.ndarray:
        """Blocks of at most BLOCK variants, none across two segments. They do not depend on the rank count."""
        bounds = np.searchsorted(self.segment, np.arange(self.n_segments + 1))
        starts = [np.arange(low, high, BLOCK) for low, high in pairwise(bounds)]
        return np.concatenate([*starts, [len(self)]])

    def shard(self, ranks: Ranks) -> slice:
        """The whole blocks that this rank holds."""
        blocks = ranks.share(len(self.block_edges) - 1)
        return slice(int(self.block_edges[blocks.start]), int(self.block_edges[blocks.stop]))


class GenotypeOperator:
    """X [n_samples, n_variants]: centred, mean-imputed ALT dosages.

    Results are on the device, and so are arguments other than indexes. An axis of variants covers this rank's shard
    unless it is called global.
    """

    def __init__(self, backend: Backend, ranks: Ranks, plan: VariantPlan, n_samples: int, rows: Rows) -> None:
        self.backend = backend
        self.ranks = ranks
        self.plan = plan
        self.n_samples = n_samples
        self.rows = rows
        self.shard = plan.shard(ranks)
        self.n_variants = self.shard.stop - self.shard.start
        self.segment = plan.segment[self.shard]
        self.mean = plan.mean[self.shard]
        self.tables = backend.to_device(plan.tables[self.shard])
        self.centre = backend.to_device(UNIT * self.mean)
        edges = [int(e) - self.shard.start for e in plan.block_edges if self.shard.start <= e <= self.shard.stop]
        self.blocks = [slice(low, high) for low, high in pairwise(edges)]

    def local(self, index: np.ndarray) -> np.ndarray:
        """Those of the global variants `index` that this rank holds, as places in its shard."""
        return index[(index >= self.shard.start) & (index < self.shard.stop)] - self.shard.start

    def _slabs(self, index: np.ndarray | None = None) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Runs of the ascending variants `index` (default: all): their place in it, codes, tables and centres."""
        count = self.n_variants
        size = SLAB
        if index is not None:  # these rows are copied
            count = len(index)
            n_copied = _GENOTYPES_A_CELL * self.backend.cells_at_a_time // self.n_samples
            size = int(np.clip(n_copied // BLOCK * BLOCK, BLOCK, SLAB))
        places = _cut(0, count, size)
        runs: Sequence[slice | np.ndarray] = places
        tables = self.tables
        centre = self.centre
        if index is not None and count < self.n_variants:
            runs = [index[place] for place in places]
            on_device = self.backend.to_device(index)
            tables = tables[on_device]
            centre = centre[on_device]
        for place, codes in zip(places, self.rows.each(runs), strict=True):
            yield place, codes, tables[place], centre[place]

    def to_digits(self, rows: Array, n_slices: int) -> Int8Rows:
        return self.backend.to_digits(self.backend.to_padded(rows), n_slices)

    def dot(self, rows: Array, n_slices: int = 2, index: np.ndarray | None = None) -> Array:
        """rows @ X, float32 [n_rows, n_variants]; or just at the variants `index`."""
        digits = self.to_digits(rows, n_slices)
        out = self.backend.empty((len(rows), self.n_variants if index is None else len(index)), np.float32)
        for place, codes, tables, centre in self._slabs(index):
            out[:, place] = self.backend.dot(codes, tables, digits, centre)
        out /= UNIT
        return out

    def dot_squares(self, weights: Array, products: Array) -> Array:
        """weights @ X^2 (elementwise), given `products` = weights @ X."""
        backend = self.backend
        digits = self.to_digits(weights, 3)
        out = backend.empty((len(weights), self.n_variants), np.float64)
        # Squares about the nearest whole dosage are small, so little cancels when they are moved to the mean.
        whole = np.rint(self.mean)
        squares = np.rint((self.plan.tables[self.shard] / UNIT - whole[:, None]) ** 2 * UNIT / 2)
        tables = backend.to_device(squares, np.uint8)
        for place, codes, _, _ in self._slabs():
            out[:, place] = backend.dot(codes, tables[place], digits)
        gap = backend.to_device(self.mean - whole)
        out /= UNIT / 2
        out -= 2 * gap * products
        out -= gap**2 * weights.sum(axis=1, keepdims=True, dtype=np.float64)
        return out

    def combine(self, effects: Array, n_slices: int = 2) -> Array:
        """effects @ X' summed over ranks, float32 [n_rows, n_samples]."""
        return self._combine(effects, n_slices, [slice(0, self.n_variants)])[0]

    def combine_by_segment(self, effects: Array, n_slices: int = 2, segments: Sequence[int] | None = None) -> Array:
        """The part of `combine` that each of `segments` (default: all) gives, [n_segments, n_rows, n_samples]."""
        edges = np.searchsorted(self.segment, np.arange(self.plan.n_segments + 1)).tolist()
        wanted = range(self.plan.n_segments) if segments is None else segments
        return self._combine(effects, n_slices, [slice(edges[s], edges[s + 1]) for s in wanted])

    def _combine(self, effects: Array, n_slices: int, parts: Sequence[slice]) -> Array:
        backend = self.backend
        effects = effects / UNIT
        out = backend.xp.zeros((len(parts), len(effects), padded(self.n_samples)), np.float32)
        slabs = [(slab, out[p]) for p, part in enumerate(parts) for slab in _cut(part.start, part.stop, SLAB)]
        for (slab, target), codes in zip(slabs, self.rows.each([slab for slab, _ in slabs]), strict=True):
            backend.add_product(codes, self.tables[slab], self.centre[slab], effects[:, slab], n_slices, target)
        return self._total(out)

    def kinship_product(self, rows: Array, index: np.ndarray, weights: np.ndarray, n_slices: int) -> Array:
        """rows @ X diag(weights) X' over the variants `index`, summed over ranks.

        `weights` is on the host, and runs over the shard.
        """
        backend = self.backend
        digits = self.to_digits(rows, n_slices)
        out = backend.xp.zeros((len(rows), padded(self.n_samples)), np.float32)
        factors = backend.to_device(weights[index] / UNIT**2)
        for place, codes, tables, centre in self._slabs(index):
            effects = backend.dot(codes, tables, digits, centre) * factors[place]
            backend.add_product(codes, tables, centre, effects, n_slices, out)
        return self._total(out)

    def _total(self, rows: Array) -> Array:
        return self.sum_on_device(rows)[..., : self.n_samples]

    def sum_on_device(self, array: Array) -> Array:
        """The sum of a device array over ranks. May overwrite it."""
        backend = self.backend
        ranks = self.ranks
        if ranks.size == 1:
            return array
        return backend.to_device(ranks.allreduce(backend.for_mpi(array, ranks.takes_device_arrays)))

    def gather_rows(self, index: np.ndarray) -> np.ndarray:
        """The packed rows of the ascending global variants `index`, on every rank's host."""
        return self.ranks.concatenate(self.backend.to_host(self.rows(self.local(index))))


def _cut(start: int, stop: int, size: int) -> list[slice]:
    return [slice(low, min(low + size, stop)) for low in range(start, stop, size)]
