"""Threaded loops around the register tiles. `Backend` states each kernel's contract.

The intrinsics take one tuple of addresses and byte strides. `x` is the address of genotypes, and `w` of digits.
"""

# ruff: noqa: RUF005 - Numba joins tuples, but cannot unpack one into another

import numba
import numpy as np

from gwas_mpi.backend.cpu import decoding, tiles
from gwas_mpi.backend.cpu.emit import LANES, WIDTH
from gwas_mpi.backend.cpu.tiles import ROWS, tile_width
from gwas_mpi.backend.layout import CACHE_LINE, CHUNK
from gwas_mpi.jit import kernel, parallel_kernel

_SPAN = 128
"""Chunks between flushes of 32-bit sums, which then cannot overflow."""
_DEPTH = 256
"""Variants decoded at a time: a tile's share stays in the first-level cache."""


@kernel
def _dot_rows(
    codes: np.ndarray, tables: np.ndarray, digits: np.ndarray, first: int, out: np.ndarray, rows: tuple
) -> None:
    stride = codes.shape[1]
    length = digits.shape[1]
    out_stride = 8 * out.shape[1]
    low, high = rows
    tiled = high - (high - low) % ROWS
    for chunk in range(0, length // CHUNK, _SPAN):
        n_chunks = min(_SPAN, length // CHUNK - chunk)
        column = 0
        while column < len(digits):
            width = tile_width(len(digits) - column)
            x = np.int64(codes.ctypes.data) + first // 4 + 64 * chunk
            first_table = np.int64(tables.ctypes.data)
            w = np.int64(digits.ctypes.data) + length * column + CHUNK * chunk
            first_cell = np.int64(out.ctypes.data) + out_stride * column
            for row in range(low, tiled, ROWS):
                cell = first_cell + 8 * row
                table = first_table + 4 * row
                tiles.dot_packed((width, x + stride * row, stride, table, w, length, n_chunks, cell, out_stride))
            for row in range(tiled, high):
                for c in range(width):
                    cell = first_cell + out_stride * c + 8 * row
                    table = first_table + 4 * row
                    tiles.dot_packed_cell((x + stride * row, stride, table, w + length * c, 0, n_chunks, cell, 0))
            column += width


@parallel_kernel
def dot_few(
    codes: np.ndarray, tables: np.ndarray, digits: np.ndarray, first: int, out: np.ndarray, n_threads: int
) -> None:
    """`dot_digits` that decodes in registers, again for each tile of columns."""
    group = ROWS * min(64 // ROWS, -(-len(codes) // (ROWS * n_threads)))
    for task in numba.prange(-(-len(codes) // group)):
        low = np.int64(task) * group
        _dot_rows(codes, tables, digits, first, out, (low, min(low + group, len(codes))))


@kernel
def _dot_chunk(genotypes: tuple, digits: np.ndarray, chunk: int, place: int, x: int, sums: np.ndarray) -> None:
    """Adds to `sums` [n_rows, _DEPTH] for one chunk, at byte `place` of the packed rows. `x` is scratch."""
    codes, tables = genotypes
    length = digits.shape[1]
    for group in range(0, len(codes), WIDTH):
        for j in range(group, min(group + WIDTH, len(codes)), LANES):
            table = np.int64(tables.ctypes.data) + 4 * j
            decoded = x + 4 * (j - group)
            decoding.by_variant((codes[j, place:].ctypes.data, codes.shape[1], len(codes) - 1 - j, table, decoded))
        for j in range(group, min(group + WIDTH, len(codes)), ROWS * LANES):
            column = 0
            ahead = CHUNK + j // 64 * 64  # each 64 variants fetch a quarter of the next chunk's digits
            while column < len(digits):
                width = tile_width(len(digits) - column)
                w = np.int64(digits.ctypes.data) + length * column
                cell = np.int64(sums.ctypes.data) + 4 * (_DEPTH * column + j)
                tiles.dot_decoded((width, x + 4 * (j - group), w + CHUNK * chunk, length, cell, 4 * _DEPTH, ahead))
                column += width


@kernel
def _dot_chunks(genotypes: tuple, digits: np.ndarray, first: int, chunks: tuple, out: np.ndarray, start: int) -> None:
    scratch = aligned_bytes(4 * _DEPTH * len(digits) + CHUNK * WIDTH)
    sums = scratch[CHUNK * WIDTH :].view(np.int32).reshape(len(digits), _DEPTH)
    for low in range(chunks[0], chunks[1], _SPAN):
        sums[:] = 0
        for chunk in range(low, min(low + _SPAN, chunks[1])):
            _dot_chunk(genotypes, digits, chunk, first // 4 + 64 * chunk, np.int64(scratch.ctypes.data), sums)
        for column in range(len(digits)):
            source, target = sums[column], out[column, start:]
            for j in range(len(genotypes[0])):
                target[j] += source[j]


@parallel_kernel
def dot_many(codes: np.ndarray, tables: np.ndarray, digits: np.ndarray, first: int, out: np.ndarray) -> None:
    """`dot_digits` that decodes once for all columns. Each of `out` takes a part of the samples; `tables` is padded."""
    n_parts = len(out)
    n_chunks = digits.shape[1] // CHUNK
    for task in numba.prange(n_parts * -(-len(codes) // _DEPTH)):
        start = np.int64(task) // n_parts * _DEPTH
        part = np.int64(task) % n_parts
        chunks = (part * n_chunks // n_parts, (part + 1) * n_chunks // n_parts)
        _dot_chunks((codes[start : start + _DEPTH], tables[start:]), digits, first, chunks, out[part], start)


@kernel
def aligned_bytes(count: int) -> np.ndarray:
    buffer = np.empty(count + CACHE_LINE, np.uint8)
    start = -np.int64(buffer.ctypes.data) % CACHE_LINE
    return buffer[start : start + count]


@kernel
def _decode_run(codes: np.ndarray, tables: np.ndarray, chunk: int, start: int, count: int, x: int) -> None:
    """Writes one chunk of `count` variants, a multiple of four, to the scratch at `x`."""
    stride = codes.shape[1]
    last = len(codes) - 1
    base = np.int64(codes.ctypes.data) + 64 * chunk
    for j in range(start, start + count, 4):
        # Past the end any row will do: its digits are zero.
        rows = (
            base + stride * min(j, last),
            base + stride * min(j + 1, last),
            base + stride * min(j + 2, last),
            base + stride * min(j + 3, last),
        )
        table = np.int64(tables.ctypes.data) + 4 * j
        decoding.by_sample(rows + (table, x + (j - start) * WIDTH, _DEPTH * WIDTH))


@kernel
def _add_chunks(genotypes: tuple, update: tuple, out: np.ndarray, first: int, low: int, high: int) -> None:
    codes, tables = genotypes
    digits, scale, offset = update
    n_slices = len(digits) // len(out)
    stride = digits.shape[1]
    scratch = aligned_bytes(CHUNK * _DEPTH)
    targets = np.empty(len(digits), np.int64)
    shifts = np.zeros((2, len(digits)), np.float32)
    # A row's offset is added once: with its last slice, in the last run of variants. shifts[0] serves the other runs.
    for column in range(len(digits)):
        targets[column] = out[column // n_slices].ctypes.data
        shifts[1, column] = offset[column // n_slices] if column % n_slices == n_slices - 1 else 0
    for chunk in range(low, high):
        for start in range(0, len(codes), _DEPTH):
            n_steps = -(-min(_DEPTH, len(codes) - start) // 16)
            is_last_run = start + _DEPTH >= len(codes)
            run_shifts = shifts[1 if is_last_run else 0]
            _decode_run(codes, tables, first // CHUNK + chunk, start, 16 * n_steps, np.int64(scratch.ctypes.data))
            for vector in range(0, 4 * CHUNK // WIDTH, ROWS):
                x = np.int64(scratch.ctypes.data) + (vector // 4 * _DEPTH + vector % 4) * WIDTH
                column = 0
                while column < len(digits):
                    width = tile_width(len(digits) - column)
                    w = np.int64(digits.ctypes.data) + stride * column + start
                    target = np.int64(targets.ctypes.data) + 8 * column
                    place = 4 * CHUNK * chunk + WIDTH * vector
                    factor = np.int64(scale.ctypes.data) + 4 * column
                    shift = np.int64(run_shifts.ctypes.data) + 4 * column
                    tiles.add_decoded((width, x, w, stride, n_steps, target, place, factor, shift))
                    column += width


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
        _add_chunks((codes, tables), (digits, scale, offset), out, first, low, high)


@kernel
def _quantize_row(
    row: np.ndarray, weights: np.ndarray, limit: np.float32, digits: np.ndarray, scale: np.ndarray, total: np.ndarray
) -> None:
    """Writes the first entries of `scale` and `total`. The intrinsics pass the peak and the factor through `scale`."""
    n_slices, length = digits.shape
    operands = (row.ctypes.data, weights.ctypes.data, length, scale.ctypes.data)
    decoding.find_peak(operands)
    peak = max(scale[0], np.float32(1e-20))  # a row of zeros needs a scale too
    scale[0] = limit / peak
    decoding.write_digits(operands + (n_slices, digits.ctypes.data, total.ctypes.data))
    scale[0] = peak / limit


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
        own_weights = weights[weight_of_row[row]]
        _quantize_row(rows[row], own_weights, np.float32(limit), digits[row], scale[row:], total[row:])


@kernel
def expand(codes: np.ndarray, tables: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    """Reorders `mask` in place."""
    for start in range(0, len(mask), CHUNK):
        decoding.order_by_pair((mask[start:].ctypes.data,))
    for j in range(len(codes)):
        x = codes[j].ctypes.data
        table = tables[j].ctypes.data
        target = out[j].ctypes.data
        for start in range(0, len(mask), CHUNK):
            decoding.decode_chunk((x + start // 4, table, mask.ctypes.data + start, target + start))
