"""The CUDA backend: thin CuPy launchers. Each kernel's header, in kernels/, says what its grid means."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from gwas_mpi.backend.base import (
    ADAM_DECAYS,
    AdamState,
    Backend,
    Int8Rows,
    Residuals,
    SweepBlock,
    SweepModels,
    SweepVariants,
    Update,
    digit_limit,
)
from gwas_mpi.backend.cuda.descent import CudaDescent
from gwas_mpi.backend.cuda.dosages import CudaDosages
from gwas_mpi.backend.cuda.launcher import THREADS, groups
from gwas_mpi.backend.cuda.networks import CudaNetworks
from gwas_mpi.backend.layout import BLOCK, CHUNK, Array, padded

_MAX_SPAN = 1024


def _window(codes: Array, first_sample: int) -> tuple[int, int]:
    """The chunks in a packed row, and the first of them that a product covers."""
    return 4 * codes.shape[1] // CHUNK, first_sample // CHUNK


def _tile_rows(n_rows: int) -> int:
    """The narrowest compiled tile that holds `n_rows`, or the widest there is."""
    return next((rows for rows in (8, 16, 32) if n_rows <= rows), 64)


class CudaBackend(CudaDosages, CudaDescent, CudaNetworks, Backend):
    name = "cuda"
    gram_panel = BLOCK
    max_models = 1280

    def count_codes(self, codes: Array, masks: Array) -> Array:
        counts = self.empty((len(masks), len(codes), 4), np.int32)
        grid = (groups(len(codes), THREADS // 32), len(masks))
        self._launch("count_codes", "count_codes", grid, codes, masks, counts, len(codes), codes.shape[1] // 8)
        return counts

    def quantize(self, rows: Array, n_slices: int, weights: Array, weight_of_row: Array) -> Int8Rows:
        residuals = Residuals(rows, weights, weight_of_row, n_slices)
        digits = self._blank_digits(residuals)
        self._write_digits(residuals, self._find_peaks(residuals), digits)
        return digits

    def _blank_digits(self, residuals: Residuals) -> Int8Rows:
        n_rows, n_padded = residuals.rows.shape
        digits = self.empty((n_rows * residuals.n_slices, n_padded), np.int8)
        return Int8Rows(digits, self.empty((n_rows,), np.float32), self.xp.zeros(n_rows, np.int64))

    def _find_peaks(self, residuals: Residuals) -> Array:
        n_rows, n_words = len(residuals.rows), residuals.rows.shape[1] // 16
        peaks = self.xp.zeros(n_rows, np.int32)
        self._launch("quantize", "find_peaks", (n_rows, groups(n_words, THREADS)), *residuals[:3], peaks, n_words)
        return peaks

    def _write_digits(self, residuals: Residuals, peaks: Array, out: Int8Rows) -> None:
        n_rows, n_words = len(residuals.rows), residuals.rows.shape[1] // 16
        sizes = (n_words, residuals.n_slices, np.float32(digit_limit(residuals.n_slices)))
        grid = (n_rows, groups(n_words, THREADS))
        self._launch("quantize", "write_digits", grid, *residuals[:3], peaks, *out, *sizes)

    def expand(self, codes: Array, tables: Array, mask: Array) -> Array:
        digits, n_words = self.empty((len(codes), len(mask)), np.int8), len(mask) // 16
        self._launch("expand", "expand", (len(codes), groups(n_words, THREADS)), codes, tables, mask, digits, n_words)
        return digits

    def dot_digits(self, codes: Array, tables: Array, digits: Array, first_sample: int = 0) -> Array:
        sums = self.xp.zeros((len(digits), len(codes)), np.int64)
        self._dot_digits(codes, tables, digits, sums, first_sample)
        return sums

    def _dot_digits(self, codes: Array, tables: Array, digits: Array, sums: Array, first_sample: int = 0) -> None:
        n_variants, n_rows, n_chunks = len(codes), len(digits), digits.shape[1] // CHUNK
        tile = _tile_rows(n_rows)
        grid = (groups(n_variants, 256), groups(n_rows, tile))
        span = self._span(grid, n_chunks, _MAX_SPAN)
        arguments = (codes, tables, digits, sums, n_variants, n_rows, n_chunks, span, *_window(codes, first_sample))
        self._launch("dot_digits", f"dot_digits_{tile}", (*grid, groups(n_chunks, span)), *arguments)

    def to_update(self, effects: Array, centre: Array, n_slices: int) -> Update:
        n_rows, n_variants = effects.shape
        update = self._blank_update(n_rows, n_slices, n_variants)
        arguments = (effects, self.to_device(centre, np.float64), *update, n_variants, n_slices)
        name = f"round_effects_{8 * effects.dtype.itemsize}"
        self._launch("round_effects", name, (n_rows,), *arguments, np.float32(digit_limit(n_slices)))
        return update

    def _blank_update(self, n_rows: int, n_slices: int, n_variants: int) -> Update:
        digits = self.empty((n_rows * n_slices, padded(n_variants)), np.int8)
        return Update(digits, self.empty((n_rows * n_slices,), np.float32), self.empty((n_rows,), np.float32))

    def add_digits(self, codes: Array, tables: Array, update: Update, out: Array, first_sample: int = 0) -> None:
        self._add_digits(codes, tables, update, out, (out, self._unread, self._unread, False), first_sample)

    @cached_property
    def _unread(self) -> Array:
        """For a pointer that a kernel will not follow."""
        return self.empty((0,), np.int32)

    def _add_digits(
        self, codes: Array, tables: Array, update: Update, out: Array, peaks: tuple, first_sample: int = 0
    ) -> None:
        """`peaks` are the kernel's `weights`, `weight_of_row`, `peak` and `finds_peaks`."""
        n_rows, tile = len(out), _tile_rows(len(out))
        grid = (out.shape[1] // CHUNK, groups(n_rows, tile))
        sizes = (len(codes), n_rows, *_window(codes, first_sample), len(update.digits) // n_rows)
        self._launch("add_digits", f"add_digits_{tile}", grid, codes, tables, *update, out, *peaks, *sizes)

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
        update, peaks = self._blank_update(n_models, 1, BLOCK), self.empty((n_models,), np.int32)
        inputs = (sums, residuals.scale, residuals.total, peaks, correlation)
        self._sweep(inputs, variants, models, update, sums.shape[1], start, segment, n_sweeps)
        return update

    def _sweep(
        self, inputs: tuple, variants: SweepVariants, models: SweepModels, out: Update, n_block: int, *place: int
    ) -> None:
        """`inputs` are the kernel's first five arguments, and `place` its last three."""
        n_models, n_covariates = models.drift.shape
        sizes = (n_models, len(inputs[0]) // n_models, n_block, len(variants.mean), n_covariates)
        grid = (groups(n_models, THREADS // 32),)
        self._launch("sweep", "sweep", grid, *inputs, *variants, *models, *out, *sizes, *place)

    def sweep_blocks(
        self,
        blocks: Iterable[SweepBlock],
        residuals: Residuals,
        variants: SweepVariants,
        models: SweepModels,
        n_sweeps: int,
    ) -> None:
        """Four launches a block, which the host never waits for. Each kernel readies the buffers of a later one."""
        digits, update = self._blank_digits(residuals), self._blank_update(len(residuals.rows), 1, BLOCK)
        sums, peaks = self.xp.zeros((len(digits.digits), BLOCK), np.int64), self._find_peaks(residuals)
        next_peaks = (residuals.weights, residuals.weight_of_row, peaks, True)
        for codes, tables, correlation, start, segment in blocks:
            self._write_digits(residuals, peaks, digits)
            self._dot_digits(codes, tables, digits.digits, sums)
            inputs = (sums, digits.scale, digits.total, peaks, correlation)
            self._sweep(inputs, variants, models, update, len(codes), start, segment, n_sweeps)
            self._add_digits(codes, tables, update, residuals.rows, next_peaks)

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
        out, n_batch = (self.empty(mean.shape, np.float32), self.empty(mean.shape, np.float32)), mean.shape[1]
        arguments = (mean, variance, values, masks, index, *out, n_batch, values.shape[1], first_sample, key, binary)
        self._launch("draw_gradients", "draw_gradients", (len(mean), groups(n_batch, THREADS)), *arguments)
        return out

    def adam_step(self, state: AdamState, gradient: Array, curvature: Array, rate: Array, step: int) -> None:
        n_models, n_variants = gradient.shape
        arguments = (*state, gradient, curvature, rate, n_variants, step, *map(np.float32, ADAM_DECAYS))
        self._launch("adam_step", "adam_step", (n_models, groups(n_variants, THREADS)), *arguments)

    def close_pairs(self, bits: Array, start: int, stop: int, limit: int, capacity: int) -> Array | None:
        pairs, found = self.empty((capacity, 2), np.int32), self.xp.zeros(1, np.uint64)
        grid = (groups(bits.shape[1] - start, THREADS), groups(stop - start, 32))
        self._launch("close_pairs", "close_pairs", grid, bits, pairs, found, *bits.shape, start, stop, limit, capacity)
        n_found = int(self.to_host(found)[0])
        return pairs[:n_found] if n_found <= capacity else None
