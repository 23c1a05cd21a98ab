"""The Numba backend."""

import math

import numba
import numpy as np

from gwas_mpi.backend.base import AdamState, Backend, Int8Rows, SweepModels, SweepVariants, Update, digit_limit
from gwas_mpi.backend.cpu import bits as bit_kernels
from gwas_mpi.backend.cpu import pairs as pair_kernels
from gwas_mpi.backend.cpu import products, stochastic
from gwas_mpi.backend.cpu.descent import CpuDescent
from gwas_mpi.backend.cpu.dosages import CpuDosages
from gwas_mpi.backend.cpu.isa import ISA
from gwas_mpi.backend.cpu.networks import CpuNetworks
from gwas_mpi.backend.cpu.sweep import sweep
from gwas_mpi.backend.layout import BLOCK, CHUNK, Array, aligned_empty, padded

_MANY_COLUMNS = 24
_MANY_VARIANTS = 48
"""With this many of both, X'R is faster if it decodes once for all columns."""


def _padded_tables(tables: np.ndarray) -> np.ndarray:
    if len(tables) % BLOCK == 0:
        return tables
    whole = np.zeros((padded(len(tables)), 4), np.uint8)
    whole[: len(tables)] = tables
    return whole


class CpuBackend(CpuDosages, CpuDescent, CpuNetworks, Backend):
    """Runs on as many threads as Numba is set to when it is made."""

    name = "cpu"
    description = f"CPU, {ISA.name} kernels"
    gram_panel = 64
    max_models = 256
    sparse_share = 0.015
    compares_all_pairs = False

    def __init__(self) -> None:
        self._n_threads = numba.get_num_threads()

    def count_codes(self, codes: Array, masks: Array) -> Array:
        counts = np.empty((len(masks), len(codes), 4), np.int32)
        words = masks.view(np.uint64)
        n_kept = np.bitwise_count(words).sum(1, np.int64)
        bit_kernels.count_codes(codes.view(np.uint64), words, n_kept, counts)
        return counts

    def quantize(self, rows: Array, n_slices: int, weights: Array, weight_of_row: Array) -> Int8Rows:
        n_rows, n_padded = rows.shape
        digits = aligned_empty((n_rows, n_slices, n_padded), np.int8)
        scale = np.empty(n_rows, np.float32)
        total = np.empty(n_rows, np.int64)
        limit = float(digit_limit(n_slices))
        products.quantize(rows, weights, weight_of_row, limit, digits, scale, total)
        return Int8Rows(digits.reshape(-1, n_padded), scale, total)

    def expand(self, codes: Array, tables: Array, mask: Array) -> Array:
        digits = aligned_empty((len(codes), len(mask)), np.int8)
        products.expand(codes, tables, mask.copy(), digits)
        return digits

    def dot_digits(self, codes: Array, tables: Array, digits: Array, first_sample: int = 0) -> Array:
        n_blocks = -(-len(codes) // BLOCK)
        # Too few blocks would leave threads idle. Those that share a block split its samples, and one of them then
        # adds up their sums.
        n_parts = 1 if n_blocks >= 4 * self._n_threads else self._n_threads // math.gcd(n_blocks, self._n_threads)
        too_split = digits.shape[1] < 4 * CHUNK * (n_parts**2 - 1)
        if len(digits) < _MANY_COLUMNS or len(codes) < _MANY_VARIANTS or too_split:
            sums = np.zeros((len(digits), len(codes)), np.int64)
            if len(codes):
                products.dot_few(codes, tables, digits, first_sample, sums, self._n_threads)
            return sums
        parts = np.zeros((n_parts, len(digits), len(codes)), np.int64)
        products.dot_many(codes, _padded_tables(tables), digits, first_sample, parts)
        return parts.sum(axis=0) if n_parts > 1 else parts[0]

    def to_update(self, effects: Array, centre: Array, n_slices: int) -> Update:
        peaks = np.maximum(np.abs(effects).max(axis=1), 1e-25)  # a row of zeros needs a scale too
        scale = peaks / digit_limit(n_slices)
        rounded = np.rint(effects / scale[:, None])
        offset = -(rounded @ centre.astype(rounded.dtype)) * scale
        rest = rounded.astype(np.int32)
        digits = np.zeros((len(effects) * n_slices, padded(effects.shape[1])), np.int8)
        for s in range(n_slices):
            digits[s::n_slices, : effects.shape[1]] = rest.astype(np.int8)
            rest = (rest + 128) >> 8
        scales = (scale[:, None] * 256.0 ** np.arange(n_slices)).ravel()
        return Update(digits, scales.astype(np.float32), offset.astype(np.float32))

    def add_digits(self, codes: Array, tables: Array, update: Update, out: Array, first_sample: int = 0) -> None:
        products.add_digits(codes, _padded_tables(tables), *update, out, first_sample, self._n_threads)

    def sweep(
        self,
        sums: Array,
        residuals: Int8Rows,
        correlation: Array,
        variants: SweepVariants,
        models: SweepModels,
        start: int,
        segment: int,
        n_sweeps: int,
    ) -> Update:
        n_models = len(models.index)
        scale, offset = np.empty((2, n_models), np.float32)
        update = Update(np.zeros((n_models, BLOCK), np.int8), scale, offset)
        sweep(
            sums, residuals.scale, residuals.total, correlation, start, segment, n_sweeps, *variants, *models, *update
        )
        return update

    def draw_gradients(
        self,
        mean: Array,
        variance: Array,
        values: Array,
        masks: Array,
        index: Array,
        first_sample: int,
        key: int,
        binary: bool,
    ) -> tuple[Array, Array]:
        out = np.empty((2, *mean.shape), np.float32)
        stochastic.draw_gradients(mean, variance, values, masks, index, first_sample, key, binary, out)
        return out[0], out[1]

    def adam_step(self, state: AdamState, gradient: Array, curvature: Array, rate: Array, step: int) -> None:
        stochastic.adam_step(*state, gradient, curvature, rate, step)

    def close_pairs(self, bits: Array, start: int, stop: int, limit: int, capacity: int) -> Array | None:
        pairs = np.empty((self._n_threads, capacity, 2), np.int32)
        found = np.empty(self._n_threads, np.int64)
        pair_kernels.close_pairs(bits, start, stop, limit, pairs, found)
        if found.sum() > capacity:
            return None
        return np.concatenate([part[:count] for part, count in zip(pairs, found, strict=True)])
