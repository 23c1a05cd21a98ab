"""The product of dosage levels and words, on register tiles."""

import numba
import numpy as np

from gwas_mpi.backend.cpu import tiles
from gwas_mpi.backend.cpu.emit import WIDTH
from gwas_mpi.backend.cpu.products import aligned_bytes
from gwas_mpi.backend.cpu.tiles import ROWS, tile_width
from gwas_mpi.backend.dosages import SQUARE_BITS, DosageKernels, Plane, rows_taken
from gwas_mpi.backend.layout import Array
from gwas_mpi.jit import kernel, parallel_kernel

_SPAN = 32 * WIDTH
"""Samples in one tile call: each 32-bit lane then sums 128 products, which cannot overflow."""
_GROUP = 64
"""Variants that take a span of words while it is in the second-level cache."""


class CpuDosages(DosageKernels):
    def dot_words(self, levels: Array, planes: tuple[Plane, ...], words: Array, n_squared: int | None = None) -> Array:
        n_tiled = len(levels) + -len(levels) % ROWS
        sums = np.zeros((len(planes), len(words), n_tiled), np.int64)
        n_rows = rows_taken(planes, len(words), n_squared)
        _dot_words(levels, np.column_stack([planes, n_rows]), words, sums)
        return sums[..., : len(levels)]


@kernel
def _take_plane(levels: np.ndarray, plane: int, out: np.ndarray) -> None:
    if plane == Plane.SQUARE_LOW:
        for i in range(len(levels)):
            out[i] = (levels[i] * levels[i]) & (2**SQUARE_BITS - 1)
    elif plane == Plane.SQUARE_HIGH:
        for i in range(len(levels)):
            out[i] = np.int32(levels[i] * levels[i]) >> SQUARE_BITS
    elif plane == Plane.MISSING:
        for i in range(len(levels)):
            out[i] = levels[i] < 0
    else:
        for i in range(len(levels)):
            out[i] = levels[i]


@kernel
def _dot_group(levels: np.ndarray, planes: np.ndarray, words: np.ndarray, low: int, out: np.ndarray) -> None:
    n_variants, length = levels.shape
    out_stride = 8 * out.shape[2]
    scratch = aligned_bytes(2 * ROWS * _SPAN).view(np.int16)
    for start in range(0, length, _SPAN):
        count = min(_SPAN, length - start)
        for row in range(low, min(low + _GROUP, n_variants), ROWS):
            for p in range(len(planes)):
                x = np.int64(levels.ctypes.data) + 2 * (row * length + start)
                stride = 2 * length
                if planes[p, 0] != Plane.LEVEL or row + ROWS > n_variants:
                    x = np.int64(scratch.ctypes.data)
                    stride = 2 * _SPAN
                    for r in range(min(ROWS, n_variants - row)):
                        _take_plane(levels[row + r, start : start + count], planes[p, 0], scratch[r * _SPAN :])
                column = 0
                while column < planes[p, 1]:
                    width = tile_width(planes[p, 1] - column)
                    w = np.int64(words.ctypes.data) + 2 * (column * length + start)
                    cell = np.int64(out.ctypes.data) + out_stride * (p * len(words) + column) + 8 * row
                    tiles.dot_words((width, x, stride, w, 2 * length, 2 * count // WIDTH, cell, out_stride))
                    column += width


@parallel_kernel
def _dot_words(levels: np.ndarray, planes: np.ndarray, words: np.ndarray, out: np.ndarray) -> None:
    """`planes` has each one's kind and number of rows. `out` has room for whole tiles of variants."""
    for task in numba.prange(-(-len(levels) // _GROUP)):
        _dot_group(levels, planes, words, np.int64(task) * _GROUP, out)
