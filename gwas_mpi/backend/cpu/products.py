"""Threaded loops around the register tiles. `Backend` states each kernel's contract."""

import numba
import numpy as np

from gwas_mpi.backend.cpu import tiles
from gwas_mpi.backend.cpu.tiles import COLUMNS, ROWS, WIDTH
from gwas_mpi.backend.layout import CHUNK
from gwas_mpi.jit import kernel, parallel_kernel

_SPAN = 128
"""Chunks in one tile call: its digits stay in the second-level cache, and its 32-bit sums cannot overflow."""
_DEPTH = 256
"""Variants decoded at a time for XB: a tile's share stays in the first-level cache."""


@kernel
def tile_width(remaining: int) -> int:
    return COLUMNS if remaining >= COLUMNS else 4 if remaining >= 4 else min(remaining, 2)


@kernel
def _dot_rows(
    codes: np.ndarray, tables: np.ndarray, digits: np.ndarray, first: int, out: np.ndarray, rows: tuple
) -> None:
    stride, length, out_stride = codes.shape[1], digits.shape[1], 8 * out.shape[1]
    low, high = rows
    tiled = high - (high - low) % ROWS
    for chunk in range(0, length // CHUNK, _SPAN):
        n_chunks = min(_SPAN, length // CHUNK - chunk)
        column = 0
        while column < len(digits):
            width = tile_width(len(digits) - column)
            x, t = np.int64(codes.ctypes.data) + first // 4 + 64 * chunk, np.int64(tables.ctypes.data)
            w = np.int64(digits.ctypes.data) + length * column + CHUNK * chunk
            o = np.int64(out.ctypes.data) + out_stride * column
            for row in range(low, tiled, ROWS):
                arguments = (x + stride * row, stride, t + 4 * row, w, length, n_chunks, o + 8 * row, out_stride)
                if width == COLUMNS:
                    tiles.dot_4x6(arguments)
                elif width == 4:
                    tiles.dot_4x4(arguments)
                elif width == 2:
                    tiles.dot_4x2(arguments)
                else:
                    tiles.dot_4x1(arguments)
            for row in range(tiled, high):
                for c in range(width):
                    cell = o + out_stride * c + 8 * row
                    tiles.dot_1x1((x + stride * row, stride, t + 4 * row, w + length * c, length, n_chunks, cell, 0))
            column += width


@parallel_kernel
def dot_digits(
    codes: np.ndarray, tables: np.ndarray, digits: np.ndarray, first: int, out: np.ndarray, n_threads: int
) -> None:
    group = ROWS * min(64 // ROWS, -(-len(codes) // (ROWS * n_threads)))
    for task in numba.prange(-(-len(codes) // group)):
        low = np.int64(task) * group
        _dot_rows(codes, tables, digits, first, out, (low, min(low + group, len(codes))))


@kernel
def aligned_bytes(count: int) -> np.ndarray:
    buffer = np.empty(count + 64, np.uint8)
    start = -np.int64(buffer.ctypes.data) % 64
    return buffer[start : start + count]


@kernel
def _chunk_sums(codes: np.ndarray, tables: np.ndarray, digits: np.ndarray, chunk: int, x: int, sums: int) -> None:
    """Adds digits @ X' for one chunk of samples to the int32 sums at `sums`, decoding into the scratch at `x`."""
    stride, last, run_bytes = codes.shape[1], len(codes) - 1, _DEPTH * WIDTH
    base = np.int64(codes.ctypes.data) + 64 * chunk
    for start in range(0, len(codes), _DEPTH):
        n_steps = -(-min(_DEPTH, len(codes) - start) // 16)
        for j in range(start, start + 16 * n_steps, 4):
            # Past the end any row will do: its digits are zero.
            rows = (
                base + stride * min(j, last),
                base + stride * min(j + 1, last),
                base + stride * min(j + 2, last),
                base + stride * min(j + 3, last),
            )
            tiles.interleave(rows + (np.int64(tables.ctypes.data) + 4 * j, x + (j - start) * WIDTH, run_bytes))  # noqa: RUF005
        for run in range(CHUNK // WIDTH):
            column = 0
            while column < len(digits):
                width = tile_width(len(digits) - column)
                w = np.int64(digits.ctypes.data) + digits.shape[1] * column + start
                for pair in range(0, 4, ROWS):
                    cell = sums + 4 * CHUNK * column + WIDTH * (4 * run + pair)
                    arguments = (x + run * run_bytes + pair * WIDTH, w, digits.shape[1], n_steps, cell)
                    if width == COLUMNS:
                        tiles.add_6(arguments)
                    elif width == 4:
                        tiles.add_4(arguments)
                    elif width == 2:
                        tiles.add_2(arguments)
                    else:
                        tiles.add_1(arguments)
                column += width


@kernel
def _add_chunks(
    codes: np.ndarray,
    tables: np.ndarray,
    digits: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    out: np.ndarray,
    first: int,
    low: int,
    high: int,
) -> None:
    n_slices, n_sums = len(digits) // len(out), CHUNK * len(digits)
    scratch = aligned_bytes(4 * n_sums + CHUNK * _DEPTH)
    sums, address = scratch[: 4 * n_sums].view(np.int32), np.int64(scratch.ctypes.data)
    for chunk in range(low, high):
        sums[:] = 0
        _chunk_sums(codes, tables, digits, first // CHUNK + chunk, address + 4 * n_sums, address)
        for column in range(len(digits)):
            tiles.restore_order((address + 4 * CHUNK * column,))
            row = column // n_slices
            factor, shift = scale[column], offset[row] if column % n_slices == n_slices - 1 else np.float32(0)
            source, target = sums[CHUNK * column :], out[row, CHUNK * chunk :]
            for i in range(CHUNK):
                target[i] += factor * np.float32(source[i]) + shift


@parallel_kernel
def add_digits(
    codes: np.ndarray,
    tables: np.ndarray,
    digits: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    out: np.ndarray,
    first: int,
    n_threads: int,
) -> None:
    """`tables` has a row for each column of `digits`."""
    n_chunks = out.shape[1] // CHUNK
    for task in numba.prange(n_threads):
        low, high = np.int64(task) * n_chunks // n_threads, (np.int64(task) + 1) * n_chunks // n_threads
        _add_chunks(codes, tables, digits, scale, offset, out, first, low, high)


@kernel
def _quantize_row(values: np.ndarray, weights: np.ndarray, limit: float, digits: np.ndarray) -> tuple[np.floating, int]:
    # Magnitudes order as their bit patterns do, and an integer maximum vectorises.
    largest = np.int32(0)
    for i in range(len(values)):
        largest = max(largest, np.int32(np.float32(values[i] * weights[i]).view(np.int32) & 0x7FFFFFFF))
    peak = max(np.int32(largest).view(np.float32), np.float32(1e-20))
    inverse, total = np.float32(limit) / peak, 0
    rest = np.empty(CHUNK, np.int32)
    for start in range(0, len(values), CHUNK):
        source, weight = values[start:], weights[start:]
        for i in range(CHUNK):
            rest[i] = np.int32(np.rint(source[i] * weight[i] * inverse))
            total += rest[i]
        for s in range(len(digits)):
            target = digits[s, start:]
            for i in range(CHUNK):
                target[i] = rest[i]
                rest[i] = np.int32(rest[i] + np.int32(128)) >> 8
            tiles.order_by_pair((target.ctypes.data,))
    return peak / np.float32(limit), total


@parallel_kernel
def quantize(
    rows: np.ndarray,
    weights: np.ndarray,
    weight_of_row: np.ndarray,
    limit: float,
    digits: np.ndarray,
    scale: np.ndarray,
    total: np.ndarray,
) -> None:
    """`digits` is [n_rows, n_slices, n_padded]."""
    for row in numba.prange(len(rows)):
        scale[row], total[row] = _quantize_row(rows[row], weights[weight_of_row[row]], limit, digits[row])


@kernel
def expand(codes: np.ndarray, tables: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    """Reorders `mask` in place."""
    for start in range(0, len(mask), CHUNK):
        tiles.order_by_pair((mask[start:].ctypes.data,))
    for j in range(len(codes)):
        x, table, target = codes[j].ctypes.data, tables[j].ctypes.data, out[j].ctypes.data
        for start in range(0, len(mask), CHUNK):
            tiles.decode_chunk((x + start // 4, table, mask.ctypes.data + start, target + start))
