"""The CUDA backend: thin CuPy launchers. Each kernel's header, in kernels/, says what its grid means.

A launch lists its arguments as the kernel does. A starred NamedTuple stands for as many consecutive parameters.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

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
from gwas_mpi.backend.cuda.launcher import THREADS, WARPS, ceil_div
from gwas_mpi.backend.cuda.networks import CudaNetworks
from gwas_mpi.backend.layout import BLOCK, CHUNK, Array, padded

_MAX_SPAN = 1024
"""The most chunks that a block of dot_digits.cu may sum in 32 bits."""
_BLOCK_VARIANTS = 256
"""Variants that a block of dot_digits.cu owns."""
_THREAD_SAMPLES = 16
"""Samples that a thread of quantize.cu or expand.cu owns: the codes of one 32-bit word."""
_BLOCK_SAMPLES = 32
"""Samples that a block of close_pairs.cu compares with each thread's own."""


class _PeakSearch(NamedTuple):
    """The parameters with which add_digits.cu also finds the peaks of the weighted rows that it writes."""

    weights: Array
    weight_of_row: Array
    peak: Array
    finds_peaks: bool


class _SweepInputs(NamedTuple):
    """The first parameters of sweep.cu."""

    sums: Array
    scale: Array
    total: Array
    peak: Array
    correlation: Array


class _SweepSizes(NamedTuple):
    """The last parameters of sweep.cu."""

    n_models: int
    n_slices: int
    n_block: int
    n_variants: int
    n_covariates: int
    start: int
    segment: int
    n_sweeps: int


def _window(codes: Array, first_sample: int) -> tuple[int, int]:
    """The kernels' `row_chunks` and `origin`: the chunks in a packed row, and the first that a product covers."""
    return 4 * codes.shape[1] // CHUNK, first_sample // CHUNK


def _tile_rows(n_rows: int) -> int:
    """The narrowest compiled tile that holds `n_rows`, or the widest there is."""
    return next((rows for rows in (8, 16, 32) if n_rows <= rows), 64)


class CudaBackend(CudaDosages, CudaDescent, CudaNetworks, Backend):
    name = "cuda"
    gram_panel = BLOCK
    max_models = 1280

    def count_codes(self, codes: Array, masks: Array) -> Array:
        n_variants = len(codes)
        n_words = codes.shape[1] // 8
        counts = self.empty((len(masks), n_variants, 4), np.int32)
        launch = self._kernel("count_codes", grid=(ceil_div(n_variants, WARPS), len(masks)))
        launch(codes, masks, counts, n_variants, n_words)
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
        rows, weights, weight_of_row, _ = residuals
        n_words = rows.shape[1] // _THREAD_SAMPLES
        peak = self.xp.zeros(len(rows), np.int32)
        launch = self._kernel("quantize", "find_peaks", grid=(len(rows), ceil_div(n_words, THREADS)))
        launch(rows, weights, weight_of_row, peak, n_words)
        return peak

    def _write_digits(self, residuals: Residuals, peak: Array, out: Int8Rows) -> None:
        rows, weights, weight_of_row, n_slices = residuals
        n_words = rows.shape[1] // _THREAD_SAMPLES
        limit = np.float32(digit_limit(n_slices))
        launch = self._kernel("quantize", "write_digits", grid=(len(rows), ceil_div(n_words, THREADS)))
        launch(rows, weights, weight_of_row, peak, out.digits, out.scale, out.total, n_words, n_slices, limit)

    def expand(self, codes: Array, tables: Array, mask: Array) -> Array:
        digits = self.empty((len(codes), len(mask)), np.int8)
        n_words = len(mask) // _THREAD_SAMPLES
        launch = self._kernel("expand", grid=(len(codes), ceil_div(n_words, THREADS)))
        launch(codes, tables, mask, digits, n_words)
        return digits

    def dot_digits(self, codes: Array, tables: Array, digits: Array, first_sample: int = 0) -> Array:
        sums = self.xp.zeros((len(digits), len(codes)), np.int64)
        self._dot_digits(codes, tables, digits, sums, first_sample)
        return sums

    def _dot_digits(self, codes: Array, tables: Array, digits: Array, sums: Array, first_sample: int = 0) -> None:
        n_variants = len(codes)
        n_rows = len(digits)
        n_chunks = digits.shape[1] // CHUNK
        tile = _tile_rows(n_rows)
        grid = (ceil_div(n_variants, _BLOCK_VARIANTS), ceil_div(n_rows, tile))
        span = self._span(grid, n_chunks, _MAX_SPAN)
        row_chunks, origin = _window(codes, first_sample)
        launch = self._kernel("dot_digits", f"dot_digits_{tile}", grid=(*grid, ceil_div(n_chunks, span)))
        launch(codes, tables, digits, sums, n_variants, n_rows, n_chunks, span, row_chunks, origin)

    def to_update(self, effects: Array, centre: Array, n_slices: int) -> Update:
        n_rows, n_variants = effects.shape
        update = self._blank_update(n_rows, n_slices, n_variants)
        centre = self.to_device(centre, np.float64)
        limit = np.float32(digit_limit(n_slices))
        launch = self._kernel("round_effects", f"round_effects_{8 * effects.dtype.itemsize}", grid=(n_rows,))
        launch(effects, centre, *update, n_variants, n_slices, limit)
        return update

    def _blank_update(self, n_rows: int, n_slices: int, n_variants: int) -> Update:
        digits = self.empty((n_rows * n_slices, padded(n_variants)), np.int8)
        return Update(digits, self.empty((n_rows * n_slices,), np.float32), self.empty((n_rows,), np.float32))

    def add_digits(self, codes: Array, tables: Array, update: Update, out: Array, first_sample: int = 0) -> None:
        no_search = _PeakSearch(weights=out, weight_of_row=self._unread, peak=self._unread, finds_peaks=False)
        self._add_digits(codes, tables, update, out, no_search, first_sample)

    @cached_property
    def _unread(self) -> Array:
        """For a pointer that a kernel will not follow."""
        return self.empty((0,), np.int32)

    def _add_digits(
        self, codes: Array, tables: Array, update: Update, out: Array, search: _PeakSearch, first_sample: int = 0
    ) -> None:
        n_variants = len(codes)
        n_rows, n_padded = out.shape
        n_slices = len(update.digits) // n_rows
        tile = _tile_rows(n_rows)
        row_chunks, origin = _window(codes, first_sample)
        launch = self._kernel("add_digits", f"add_digits_{tile}", grid=(n_padded // CHUNK, ceil_div(n_rows, tile)))
        launch(codes, tables, *update, out, *search, n_variants, n_rows, row_chunks, origin, n_slices)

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
        update = self._blank_update(n_models, 1, BLOCK)
        peak = self.empty((n_models,), np.int32)
        inputs = _SweepInputs(sums, residuals.scale, residuals.total, peak, correlation)
        self._sweep(inputs, variants, models, update, sums.shape[1], start, segment, n_sweeps)
        return update

    def _sweep(
        self,
        inputs: _SweepInputs,
        variants: SweepVariants,
        models: SweepModels,
        update: Update,
        n_block: int,
        start: int,
        segment: int,
        n_sweeps: int,
    ) -> None:
        n_models, n_covariates = models.drift.shape
        n_slices = len(inputs.sums) // n_models
        n_variants = len(variants.mean)
        launch = self._kernel("sweep", grid=(ceil_div(n_models, WARPS),))
        sizes = _SweepSizes(n_models, n_slices, n_block, n_variants, n_covariates, start, segment, n_sweeps)
        launch(*inputs, *variants, *models, *update, *sizes)

    def sweep_blocks(
        self,
        blocks: Iterable[SweepBlock],
        residuals: Residuals,
        variants: SweepVariants,
        models: SweepModels,
        n_sweeps: int,
    ) -> None:
        """Four launches a block, which the host never waits for. Each kernel readies the buffers of a later one."""
        digits = self._blank_digits(residuals)
        update = self._blank_update(len(residuals.rows), 1, BLOCK)
        sums = self.xp.zeros((len(digits.digits), BLOCK), np.int64)
        peak = self._find_peaks(residuals)
        search = _PeakSearch(residuals.weights, residuals.weight_of_row, peak, finds_peaks=True)
        for codes, tables, correlation, start, segment in blocks:
            self._write_digits(residuals, peak, digits)
            self._dot_digits(codes, tables, digits.digits, sums)
            inputs = _SweepInputs(sums, digits.scale, digits.total, peak, correlation)
            self._sweep(inputs, variants, models, update, len(codes), start, segment, n_sweeps)
            self._add_digits(codes, tables, update, residuals.rows, search)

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
        n_models, n_batch = mean.shape
        n_padded = values.shape[1]
        residuals = self.empty(mean.shape, np.float32)
        curvatures = self.empty(mean.shape, np.float32)
        launch = self._kernel("draw_gradients", grid=(n_models, ceil_div(n_batch, THREADS)))
        launch(
            mean, variance, values, masks, index, residuals, curvatures, n_batch, n_padded, first_sample, key, binary
        )
        return residuals, curvatures

    def adam_step(self, state: AdamState, gradient: Array, curvature: Array, rate: Array, step: int) -> None:
        n_models, n_variants = gradient.shape
        first, second = map(np.float32, ADAM_DECAYS)
        launch = self._kernel("adam_step", grid=(n_models, ceil_div(n_variants, THREADS)))
        launch(*state, gradient, curvature, rate, n_variants, step, first, second)

    def close_pairs(self, bits: Array, start: int, stop: int, limit: int, capacity: int) -> Array | None:
        n_words, n_samples = bits.shape
        pairs = self.empty((capacity, 2), np.int32)
        found = self.xp.zeros(1, np.uint64)
        grid = (ceil_div(n_samples - start, THREADS), ceil_div(stop - start, _BLOCK_SAMPLES))
        launch = self._kernel("close_pairs", grid=grid)
        launch(bits, pairs, found, n_words, n_samples, start, stop, limit, capacity)
        n_found = int(self.to_host(found)[0])
        return pairs[:n_found] if n_found <= capacity else None
