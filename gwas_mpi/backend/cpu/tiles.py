"""Register tiles of the packed products and of bit distances, as Numba intrinsics.

All arguments are addresses, byte strides or counts. A caller gives them as one tuple, so a generator's `arguments` are
unpacked in that order. A product's first argument is its `tile_width`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from gwas_mpi.backend.cpu.emit import (
    BYTES,
    F32,
    FLOATS,
    LANES,
    WIDTH,
    WORDS,
    at,
    decode_pair,
    generated,
    load,
    prefetch,
    repeat_word,
    store,
)
from gwas_mpi.backend.cpu.isa import I32, I64, ISA, broadcast, call, shuffle, splat
from gwas_mpi.jit import kernel

ROWS = ISA.rows
"""Vectors of genotypes in a tile."""
COLUMNS = 6
"""The widest tile, in rows of digits."""
PAIR_ROWS = 4 if WIDTH == 64 else 2
PAIR_COLUMNS = WIDTH // 2
"""A tile of `close_cells` has four vectors of sums for each row. AVX-512 has twice the registers, so twice the rows."""


@kernel
def tile_width(remaining: int) -> int:
    """The widest of the compiled tiles that `remaining` rows of digits fill."""
    return COLUMNS if remaining >= COLUMNS else 4 if remaining >= 4 else min(remaining, 2)


def _of_each_width(generate: Callable[..., None]) -> Any:
    def choose(b: ir.IRBuilder, width: ir.Value, *arguments: ir.Value) -> None:
        for n_columns in (COLUMNS, 4, 2, 1):
            with b.if_then(b.icmp_signed("==", width, I64(n_columns))):
                generate(b, n_columns, *arguments)

    return generated(choose)


def _multiply(
    b: ir.IRBuilder,
    sums: list[list[ir.Value]],
    genotypes: Callable[[int, int], ir.Value],
    weights: Callable[[int, int], ir.Value],
) -> None:
    """Adds genotypes(row, step) . weights(column, step) to sums[row][column], for four steps."""
    for first in range(0, 4, ISA.depth):
        steps = range(first, first + ISA.depth)
        x = [[genotypes(row, step) for step in steps] for row in range(len(sums))]
        for column in range(len(sums[0])):
            w = [weights(column, step) for step in steps]
            for row, cells in enumerate(sums):
                b.store(ISA.dot(b, b.load(cells[column]), x[row], w), cells[column])


def _zeros(b: ir.IRBuilder, n_rows: int, n_columns: int) -> list[list[ir.Value]]:
    return [[cgutils.alloca_once_value(b, splat(I32, LANES, 0)) for _ in range(n_columns)] for _ in range(n_rows)]


def _add_totals(b: ir.IRBuilder, vectors: list[ir.Value], out: ir.Value) -> None:
    """Adds each vector's sum to its int64 at `out`. Halves of pairs are added until one lane is left for each."""
    kind = ir.VectorType(I64, len(vectors))
    for run in (LANES >> k for k in range(1, LANES.bit_length())):
        step = min(2, len(vectors))
        lanes = [i for i in range(step * vectors[0].type.count) if not i & run]
        partners = [i + run for i in lanes]
        pairs = [(vectors[i], vectors[i + step - 1]) for i in range(0, len(vectors), step)]
        vectors = [b.add(shuffle(b, x, y, lanes), shuffle(b, x, y, partners)) for x, y in pairs]
    store(b, b.add(load(b, kind, out), b.sext(vectors[0], kind)), out)


def _dot_packed(b: ir.IRBuilder, n_rows: int, n_columns: int, *arguments: ir.Value) -> None:
    """out[column, row] (int64) += the dot product of a variant and a row of digits, over `n_chunks` chunks."""
    codes, stride, tables, digits, digit_stride, n_chunks, out, out_stride = arguments
    sums = _zeros(b, n_rows, n_columns)
    table = [repeat_word(b, at(b, tables, 4 * row)) for row in range(n_rows)]
    parts = I64(64 // WIDTH)
    with cgutils.for_range(b, b.mul(n_chunks, parts)) as loop:
        x = [at(b, codes, (loop.index, WIDTH), (stride, row)) for row in range(n_rows)]
        w = at(b, digits, (b.udiv(loop.index, parts), 256), (b.urem(loop.index, parts), WIDTH))
        for address in x:
            prefetch(b, at(b, address, (stride, n_rows)))
        _multiply(
            b,
            sums,
            lambda row, pair: decode_pair(b, load(b, BYTES, x[row]), pair, table[row]),
            lambda column, pair: load(b, BYTES, at(b, w, (digit_stride, column), 64 * pair)),
        )
    for column in range(n_columns):
        _add_totals(b, [b.load(cells[column]) for cells in sums], at(b, out, (out_stride, column)))


dot_packed = _of_each_width(lambda b, *arguments: _dot_packed(b, ROWS, *arguments))
dot_packed_cell = generated(lambda b, *arguments: _dot_packed(b, 1, 1, *arguments))


def _multiply_decoded(
    b: ir.IRBuilder, n_columns: int, decoded: ir.Value, digits: ir.Value, digit_stride: ir.Value, n_steps: ir.Value
) -> list[list[ir.Value]]:
    """ROWS vectors of sums for each column, over 16 * n_steps digits. `decoded` has four vectors for every four."""
    sums = _zeros(b, ROWS, n_columns)
    with cgutils.for_range(b, n_steps) as loop:
        x = at(b, decoded, (loop.index, 16 * WIDTH))
        w = at(b, digits, (loop.index, 16))
        _multiply(
            b,
            sums,
            lambda row, step: load(b, BYTES, at(b, x, (4 * step + row) * WIDTH)),
            lambda column, step: repeat_word(b, at(b, w, (digit_stride, column), 4 * step)),
        )
    return [[b.load(cells[column]) for cells in sums] for column in range(n_columns)]


@_of_each_width
def dot_decoded(b: ir.IRBuilder, n_columns: int, *arguments: ir.Value) -> None:
    """out[column, ROWS * LANES] (int32) += one chunk of digits @ the variants that `decoding.by_variant` left."""
    decoded, digits, digit_stride, out, out_stride, ahead = arguments
    for column in range(n_columns):
        prefetch(b, at(b, digits, (digit_stride, column), (ahead, 1)))
    for column, vectors in enumerate(_multiply_decoded(b, n_columns, decoded, digits, digit_stride, I64(16))):
        for row, total in enumerate(vectors):
            cell = at(b, out, (out_stride, column), WIDTH * row)
            store(b, b.add(load(b, WORDS, cell), total), cell)


@_of_each_width
def add_decoded(b: ir.IRBuilder, n_columns: int, *arguments: ir.Value) -> None:
    """ROWS * LANES floats gain a column's factor times its digits @ what `decoding.by_sample` left, plus its shift.

    `targets` lists the address of each column's row of floats, to which `place` is added.
    """
    decoded, digits, digit_stride, n_steps, targets, place, factors, shifts = arguments
    out = [b.add(load(b, I64, at(b, targets, 8 * column)), place) for column in range(n_columns)]
    for address in out:
        for line in range(0, ROWS * WIDTH, 64):
            prefetch(b, at(b, address, line))
    for column, vectors in enumerate(_multiply_decoded(b, n_columns, decoded, digits, digit_stride, n_steps)):
        factor, shift = (broadcast(b, load(b, F32, at(b, row, 4 * column)), LANES) for row in (factors, shifts))
        for row, total in enumerate(vectors):
            change = call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, b.sitofp(total, FLOATS), factor, shift)
            cell = at(b, out[column], WIDTH * row)
            store(b, b.fadd(load(b, FLOATS, cell), change), cell)


@_of_each_width
def dot_words(b: ir.IRBuilder, n_columns: int, *arguments: ir.Value) -> None:
    """out[column, row] (int64) += the dot product of a row of levels and one of words, over `n_steps` vectors."""
    levels, stride, words, word_stride, n_steps, out, out_stride = arguments
    sums = _zeros(b, ROWS, n_columns)
    with cgutils.for_range(b, n_steps) as loop:
        rows = [at(b, levels, (loop.index, WIDTH), (stride, row)) for row in range(ROWS)]
        x = [load(b, WORDS, address) for address in rows]
        for address in rows:
            prefetch(b, at(b, address, (stride, ROWS)))
        for column in range(n_columns):
            w = load(b, WORDS, at(b, words, (loop.index, WIDTH), (word_stride, column)))
            for row, cells in enumerate(sums):
                b.store(ISA.dot_words(b, b.load(cells[column]), x[row], w), cells[column])
    for column in range(n_columns):
        vectors = [b.sext(b.load(cells[column]), ir.VectorType(I64, LANES)) for cells in sums]
        _add_totals(b, vectors, at(b, out, (out_stride, column)))


@generated
def close_cells(b: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Sets bit `column` of out[row] (int64) if those two samples differ in under `limit` bits.

    `own` is [PAIR_ROWS, n_words], and `others` is [n_words, PAIR_COLUMNS].
    """
    own, others, n_words, limit, out = arguments
    lanes = WIDTH // 8
    n_vectors = PAIR_COLUMNS // (WIDTH // 8)
    kind = ir.VectorType(I64, lanes)
    sums = [cgutils.alloca_once_value(b, splat(I64, lanes, 0)) for _ in range(PAIR_ROWS * n_vectors)]
    with cgutils.for_range(b, n_words) as loop:
        columns = [load(b, kind, at(b, others, (loop.index, 8 * PAIR_COLUMNS), WIDTH * v)) for v in range(n_vectors)]
        for row in range(PAIR_ROWS):
            word = broadcast(b, load(b, I64, at(b, own, (n_words, 8 * row), (loop.index, 8))), lanes)
            for column, cell in zip(columns, sums[row * n_vectors :], strict=False):
                n_differing = call(b, f"llvm.ctpop.v{lanes}i64", kind, b.xor(word, column))
                b.store(b.add(b.load(cell), n_differing), cell)
    for row in range(PAIR_ROWS):
        marks = I64(0)
        for v, cell in enumerate(sums[row * n_vectors : (row + 1) * n_vectors]):
            close = b.bitcast(b.icmp_signed("<", b.load(cell), broadcast(b, limit, lanes)), ir.IntType(lanes))
            marks = b.or_(marks, b.shl(b.zext(close, I64), I64(lanes * v)))
        store(b, marks, at(b, out, 8 * row))
