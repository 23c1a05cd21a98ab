"""The genotype matrix as a linear operator, with its variants sharded across ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from gwas_mpi.backend.base import SLAB, Backend
from gwas_mpi.backend.layout import BLOCK, UNIT, Array, alt_mean, imputed_tables, pad_samples, padded
from gwas_mpi.parallel import Ranks

Rows = Callable[[slice | np.ndarray], Array]
"""Gives the packed rows of some of a shard's variants, on the device."""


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

    Arguments and results are host arrays. An axis of variants covers this rank's shard unless it is called global.
    """

    def __init__(self, backend: Backend, ranks: Ranks, plan: VariantPlan, n_samples: int, rows: Rows) -> None:
        self.backend, self.ranks, self.plan, self.n_samples, self.rows = backend, ranks, plan, n_samples, rows
        self.shard = plan.shard(ranks)
        self.n_variants = self.shard.stop - self.shard.start
        self.segment, self.mean = plan.segment[self.shard], plan.mean[self.shard]
        self.tables = backend.to_device(plan.tables[self.shard])
        self.centre = backend.to_device(UNIT * self.mean)
        edges = [int(e) - self.shard.start for e in plan.block_edges if self.shard.start <= e <= self.shard.stop]
        self.blocks = [slice(low, high) for low, high in pairwise(edges)]

    def local(self, index: np.ndarray) -> np.ndarray:
        """Those of the global variants `index` that this rank holds, as places in its shard."""
        return index[(index >= self.shard.start) & (index < self.shard.stop)] - self.shard.start

    def upload(self, rows: np.ndarray) -> Array:
        """Rows over samples as the kernels take them."""
        return self.backend.to_device(pad_samples(rows))

    def _slabs(self, index: np.ndarray | None = None) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Runs of the ascending variants `index` (default: all): their place in it, codes, tables and centres."""
        count, size = self.n_variants if index is None else len(index), SLAB
        if index is not None:  # these rows are copied
            size = int(np.clip(512 * self.backend.cells_at_a_time // self.n_samples // BLOCK * BLOCK, BLOCK, SLAB))
        for start in range(0, count, size):
            place = slice(start, min(start + size, count))
            chosen: Array = place
            on_device: Array = place
            if index is not None and count < self.n_variants:
                chosen, on_device = index[place], self.backend.to_device(index[place])
            yield place, self.rows(chosen), self.tables[on_device], self.centre[on_device]

    def dot(self, rows: np.ndarray, n_slices: int = 2, index: np.ndarray | None = None) -> np.ndarray:
        """rows @ X, float32 [n_rows, n_variants]; or just at the variants `index`."""
        backend, out = self.backend, np.empty((len(rows), self.n_variants if index is None else len(index)), np.float32)
        digits = backend.to_digits(self.upload(rows), n_slices)
        for place, codes, tables, centre in self._slabs(index):
            out[:, place] = backend.to_host(backend.dot(codes, tables, digits, centre) / UNIT)
        return out

    def dot_squares(self, weights: np.ndarray, products: np.ndarray) -> np.ndarray:
        """weights @ X^2 (elementwise), given `products` = weights @ X."""
        backend, out = self.backend, np.empty((len(weights), self.n_variants))
        digits = backend.to_digits(self.upload(weights), 3)
        # Squares about the nearest whole dosage are small, so little cancels when they are moved to the mean.
        whole = np.rint(self.mean)
        squares = np.rint((self.plan.tables[self.shard] / UNIT - whole[:, None]) ** 2 * UNIT / 2)
        tables = backend.to_device(squares, np.uint8)
        for place, codes, _, _ in self._slabs():
            out[:, place] = backend.to_host(backend.dot(codes, tables[place], digits)) / (UNIT / 2)
        gap = self.mean - whole
        return out - 2 * gap * products - gap**2 * weights.sum(axis=1, keepdims=True, dtype=np.float64)

    def combine(self, effects: np.ndarray, n_slices: int = 2) -> np.ndarray:
        """effects @ X' summed over ranks, float32 [n_rows, n_samples]."""
        return self._combine(effects, n_slices, np.zeros_like(self.segment), 1)[0]

    def combine_by_segment(self, effects: np.ndarray, n_slices: int = 2) -> np.ndarray:
        """Each segment's part of `combine`, [n_segments, n_rows, n_samples]."""
        return self._combine(effects, n_slices, self.segment, self.plan.n_segments)

    def _combine(self, effects: np.ndarray, n_slices: int, part: np.ndarray, n_parts: int) -> np.ndarray:
        backend = self.backend
        out = backend.xp.zeros((n_parts, len(effects), padded(self.n_samples)), np.float32)
        for block in self.blocks:
            if effects[:, block].any():
                about = (self.rows(block), self.tables[block], self.centre[block])
                backend.add_product(
                    *about, backend.to_device(effects[:, block] / UNIT), n_slices, out[int(part[block.start])]
                )
        return self._total(out)

    def kinship_product(self, rows: np.ndarray, index: np.ndarray, weights: np.ndarray, n_slices: int) -> np.ndarray:
        """rows @ X diag(weights) X' over the variants `index`, summed over ranks. `weights` runs over the shard."""
        backend, rows = self.backend, self.upload(rows)
        digits, out = backend.to_digits(rows, n_slices), backend.xp.zeros(rows.shape, np.float32)
        for place, codes, tables, centre in self._slabs(index):
            effects = backend.dot(codes, tables, digits, centre) * backend.to_device(weights[index[place]] / UNIT**2)
            backend.add_product(codes, tables, centre, effects, n_slices, out)
        return self._total(out)

    def _total(self, rows: Array) -> np.ndarray:
        return self.backend.to_host(self.sum_on_device(rows))[..., : self.n_samples]

    def sum_on_device(self, array: Array) -> Array:
        """The sum of a device array over ranks. May overwrite it."""
        backend, ranks = self.backend, self.ranks
        if ranks.size == 1:
            return array
        return backend.xp.asarray(ranks.sum(backend.for_mpi(array, ranks.takes_device_arrays)))

    def gather_rows(self, index: np.ndarray) -> np.ndarray:
        """The packed rows of the ascending global variants `index`, on every rank's host."""
        return self.ranks.concatenate(self.backend.to_host(self.rows(self.local(index))))
