"""The CUDA backend: thin CuPy launchers. Each kernel's header, in kernels/, says what its grid means."""

from typing import Any

import numpy as np

from gwas_mpi.backend.base import (
    ADAM_DECAYS,
    AdamState,
    Backend,
    Digits,
    SweepModels,
    SweepVariants,
    Update,
    digit_limit,
)
from gwas_mpi.backend.cuda.descent import CudaDescent
from gwas_mpi.backend.cuda.dosages import CudaDosages
from gwas_mpi.backend.cuda.launcher import THREADS, groups
from gwas_mpi.backend.cuda.networks import CudaNetworks
from gwas_mpi.backend.layout import BLOCK, CHUNK, Array

_MAX_SPAN = 1024


def why_unavailable() -> str | None:
    """Why no GPU can be used, or None if one can."""
    try:
        import cupy
    except ImportError:
        return "CuPy does not load; install the cuda12 or cuda13 extra, as suits the driver"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CuPy sees no GPU"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CuPy sees no GPU ({error})"


def gpu_names() -> list[str]:
    import cupy

    runtime = cupy.cuda.runtime
    return [runtime.getDeviceProperties(device)["name"].decode() for device in range(runtime.getDeviceCount())]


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

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.xp.empty(shape, dtype)

    def to_host(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)

    def for_mpi(self, array: Array, direct: bool) -> Array:
        if not direct:
            return self.to_host(array)
        self.xp.cuda.runtime.deviceSynchronize()  # MPI knows nothing of streams
        return array

    def free_memory(self, n_ranks_on_node: int) -> int:
        self.xp.get_default_memory_pool().free_all_blocks()
        runtime = self.xp.cuda.runtime
        return runtime.memGetInfo()[0] // groups(n_ranks_on_node, runtime.getDeviceCount())

    def count_codes(self, codes: Array, masks: Array) -> Array:
        counts = self.empty((len(masks), len(codes), 4), np.int32)
        grid = (groups(len(codes), THREADS // 32), len(masks))
        self._launch("count_codes", "count_codes", grid, codes, masks, counts, len(codes), codes.shape[1] // 8)
        return counts

    def quantize(self, rows: Array, n_slices: int, weights: Array, weight_of_row: Array) -> Digits:
        (n_rows, n_padded), xp = rows.shape, self.xp
        out = Digits(
            xp.empty((n_rows * n_slices, n_padded), np.int8), xp.empty(n_rows, np.float32), xp.zeros(n_rows, np.int64)
        )
        inputs, n_words = (rows, weights, weight_of_row, xp.zeros(n_rows, np.int32)), n_padded // 16
        grid = (n_rows, groups(n_words, THREADS))
        self._launch("quantize", "find_peaks", grid, *inputs, n_words)
        self._launch(
            "quantize", "write_digits", grid, *inputs, *out, n_words, n_slices, np.float32(digit_limit(n_slices))
        )
        return out

    def expand(self, codes: Array, tables: Array, mask: Array) -> Array:
        digits, n_words = self.empty((len(codes), len(mask)), np.int8), len(mask) // 16
        self._launch("expand", "expand", (len(codes), groups(n_words, THREADS)), codes, tables, mask, digits, n_words)
        return digits

    def dot_digits(self, codes: Array, tables: Array, digits: Array, first_sample: int = 0) -> Array:
        n_variants, n_rows, n_chunks = len(codes), len(digits), digits.shape[1] // CHUNK
        sums, tile = self.xp.zeros((n_rows, n_variants), np.int64), _tile_rows(n_rows)
        grid = (groups(n_variants, 256), groups(n_rows, tile))
        span = self._span(grid, n_chunks, _MAX_SPAN)
        arguments = (codes, tables, digits, sums, n_variants, n_rows, n_chunks, span, *_window(codes, first_sample))
        self._launch("dot_digits", f"dot_digits_{tile}", (*grid, groups(n_chunks, span)), *arguments)
        return sums

    def add_digits(self, codes: Array, tables: Array, update: Update, out: Array, first_sample: int = 0) -> None:
        n_slices, tile = len(update.digits) // len(out), _tile_rows(len(out))
        grid = (out.shape[1] // CHUNK, groups(len(out), tile))
        arguments = (codes, tables, *update, out, len(codes), len(out), *_window(codes, first_sample), n_slices)
        for s in range(n_slices):
            self._launch("add_digits", f"add_digits_{tile}", grid, *arguments, s)

    def sweep(
        self,
        sums: Array,
        residuals: Digits,
        correlation: Array,
        variants: SweepVariants,
        models: SweepModels,
        start: int,
        segment: int,
        n_sweeps: int,
    ) -> Update:
        n_models, n_covariates = models.drift.shape
        update = Update(
            self.empty((n_models, BLOCK), np.int8), *(self.empty((n_models,), np.float32) for _ in range(2))
        )
        arrays = (sums, residuals.scale, residuals.total, correlation, *variants, *models, *update)
        sizes = (n_models, len(sums) // n_models, sums.shape[1], len(variants.mean), n_covariates)
        self._launch("sweep", "sweep", (groups(n_models, THREADS // 32),), *arrays, *sizes, start, segment, n_sweeps)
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
