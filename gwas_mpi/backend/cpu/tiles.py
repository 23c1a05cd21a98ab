"""Register tiles of the packed products, as Numba intrinsics generated for the instruction set in use.

All arguments are addresses, byte strides or counts. Within a chunk of 256 samples, digits are ordered by bit pair:
position 64 p + i holds sample 4 i + p, which is how shifting and masking 64 packed bytes yields them.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from gwas_mpi.backend.cpu.isa import I8, I32, I64, ISA, broadcast, call, shuffle, splat

ROWS = ISA.rows
WIDTH = ISA.width
LANES = WIDTH // 4
COLUMNS = 6
"""The widest tile, in rows of digits."""
BYTES, WORDS = ir.VectorType(I8, WIDTH), ir.VectorType(I32, LANES)


def _generated(generate: Callable[..., None]) -> Any:
    """An intrinsic that takes one tuple of integers, and whose body is generate(builder, *integers)."""

    def typer(_: Any, arguments: Any) -> Any:
        def lower(context: Any, b: ir.IRBuilder, _: Any, values: Any) -> Any:
            cells = cgutils.unpack_tuple(b, values[0])
            generate(b, *(context.cast(b, v, t, numba.int64) for v, t in zip(cells, arguments, strict=True)))
            return context.get_dummy_value()

        return numba.void(arguments), lower

    return intrinsic(typer)


def _at(b: ir.IRBuilder, base: ir.Value, *offsets: int | tuple[ir.Value, ir.Value | int]) -> ir.Value:
    """base plus constants and products."""
    for offset in offsets:
        if isinstance(offset, int):
            base = b.add(base, I64(offset))
        else:
            base = b.add(base, b.mul(offset[0], I64(offset[1]) if isinstance(offset[1], int) else offset[1]))
    return base


def _load(b: ir.IRBuilder, kind: ir.Type, address: ir.Value) -> ir.Value:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def _store(b: ir.IRBuilder, value: ir.Value, address: ir.Value) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def _prefetch(b: ir.IRBuilder, address: ir.Value) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.inttoptr(address, I8.as_pointer()), I32(0), I32(2), I32(1))


def _repeat_word(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return b.bitcast(broadcast(b, _load(b, I32, address), LANES), BYTES)


def _decode(b: ir.IRBuilder, packed: ir.Value, pair: int, tables: ir.Value, spread: bool = False) -> ir.Value:
    shifted = b.bitcast(b.lshr(b.bitcast(packed, WORDS), splat(I32, LANES, 2 * pair)), BYTES)
    return ISA.look_up(b, tables, b.and_(shifted, splat(I8, WIDTH, 3)), spread)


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


def _dot_tile(n_rows: int, n_columns: int) -> Any:
    """out[column, row] (int64) += the dot product of a variant and a row of digits, over `n_chunks` chunks."""

    def generate(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        codes, stride, tables, digits, digit_stride, n_chunks, out, out_stride = arguments
        sums = _zeros(b, n_rows, n_columns)
        table = [_repeat_word(b, _at(b, tables, 4 * row)) for row in range(n_rows)]
        parts = I64(64 // WIDTH)
        with cgutils.for_range(b, b.mul(n_chunks, parts)) as loop:
            x = [_at(b, codes, (loop.index, WIDTH), (stride, row)) for row in range(n_rows)]
            w = _at(b, digits, (b.udiv(loop.index, parts), 256), (b.urem(loop.index, parts), WIDTH))
            for address in x:
                _prefetch(b, _at(b, address, (stride, n_rows)))
            _multiply(
                b,
                sums,
                lambda row, pair: _decode(b, _load(b, BYTES, x[row]), pair, table[row]),
                lambda column, pair: _load(b, BYTES, _at(b, w, (digit_stride, column), 64 * pair)),
            )
        for row in range(n_rows):
            for column in range(n_columns):
                total = call(b, f"llvm.vector.reduce.add.v{LANES}i32", I32, b.load(sums[row][column]))
                cell = _at(b, out, (out_stride, column), 8 * row)
                _store(b, b.add(_load(b, I64, cell), b.sext(total, I64)), cell)

    return _generated(generate)


def _add_tile(n_columns: int) -> Any:
    """sums[column, ROWS * LANES] (int32, 256 a column) += digits @ interleaved, over 16 * n_steps variants."""

    def generate(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        interleaved, digits, digit_stride, n_steps, out = arguments
        sums = _zeros(b, ROWS, n_columns)
        with cgutils.for_range(b, n_steps) as loop:
            x, w = _at(b, interleaved, (loop.index, 16 * WIDTH)), _at(b, digits, (loop.index, 16))
            _multiply(
                b,
                sums,
                lambda row, step: _load(b, BYTES, _at(b, x, (4 * step + row) * WIDTH)),
                lambda column, step: _repeat_word(b, _at(b, w, (digit_stride, column), 4 * step)),
            )
        for row in range(ROWS):
            for column in range(n_columns):
                cell = _at(b, out, 1024 * column + WIDTH * row)
                _store(b, b.add(_load(b, WORDS, cell), b.load(sums[row][column])), cell)

    return _generated(generate)


def _word_tile(n_columns: int) -> Any:
    """out[column, row] (int64) += the dot product of a row of levels and one of words, over `n_steps` vectors."""

    def generate(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        levels, stride, words, word_stride, n_steps, out, out_stride = arguments
        sums = _zeros(b, ROWS, n_columns)
        with cgutils.for_range(b, n_steps) as loop:
            rows = [_at(b, levels, (loop.index, WIDTH), (stride, row)) for row in range(ROWS)]
            x = [_load(b, WORDS, address) for address in rows]
            for address in rows:
                _prefetch(b, _at(b, address, (stride, ROWS)))
            for column in range(n_columns):
                w = _load(b, WORDS, _at(b, words, (loop.index, WIDTH), (word_stride, column)))
                for row, cells in enumerate(sums):
                    b.store(ISA.dot_words(b, b.load(cells[column]), x[row], w), cells[column])
        for column in range(n_columns):
            # Halves of pairs of vectors are added until one lane is left for each row.
            vectors = [b.sext(b.load(cells[column]), ir.VectorType(I64, LANES)) for cells in sums]
            for run in (LANES >> k for k in range(1, LANES.bit_length())):
                step = min(2, len(vectors))
                lanes = [i for i in range(step * vectors[0].type.count) if not i & run]
                pairs = [(vectors[i], vectors[i + step - 1]) for i in range(0, len(vectors), step)]
                vectors = [b.add(shuffle(b, *p, lanes), shuffle(b, *p, [i + run for i in lanes])) for p in pairs]
            cell = _at(b, out, (out_stride, column))
            _store(b, b.add(_load(b, vectors[0].type, cell), vectors[0]), cell)

    return _generated(generate)


words_1, words_2, words_4, words_6 = (_word_tile(n) for n in (1, 2, 4, COLUMNS))
dot_4x1, dot_4x2, dot_4x4, dot_4x6 = (_dot_tile(ROWS, n) for n in (1, 2, 4, COLUMNS))
dot_1x1 = _dot_tile(1, 1)
add_1, add_2, add_4, add_6 = (_add_tile(n) for n in (1, 2, 4, COLUMNS))


PAIR_ROWS, PAIR_COLUMNS = (4, 32) if WIDTH == 64 else (2, WIDTH // 2)


@_generated
def distances(b: ir.IRBuilder, *arguments: ir.Value) -> None:
    """out[row, column] (int64): in how many bits two samples differ, and after them the least of those.

    `own` is [PAIR_ROWS, n_words], and `others` is [n_words, PAIR_COLUMNS].
    """
    own, others, n_words, out = arguments
    lanes, n_vectors = WIDTH // 8, PAIR_COLUMNS // (WIDTH // 8)
    kind = ir.VectorType(I64, lanes)
    sums = [cgutils.alloca_once_value(b, splat(I64, lanes, 0)) for _ in range(PAIR_ROWS * n_vectors)]
    with cgutils.for_range(b, n_words) as loop:
        columns = [_load(b, kind, _at(b, others, (loop.index, 8 * PAIR_COLUMNS), WIDTH * v)) for v in range(n_vectors)]
        for row in range(PAIR_ROWS):
            word = broadcast(b, _load(b, I64, _at(b, own, (n_words, 8 * row), (loop.index, 8))), lanes)
            for column, cell in zip(columns, sums[row * n_vectors :], strict=False):
                b.store(b.add(b.load(cell), call(b, f"llvm.ctpop.v{lanes}i64", kind, b.xor(word, column))), cell)
    least = b.load(sums[0])
    for i, cell in enumerate(sums):
        _store(b, b.load(cell), _at(b, out, WIDTH * i))
        least = call(b, f"llvm.smin.v{lanes}i64", kind, least, b.load(cell))
    _store(b, call(b, f"llvm.vector.reduce.smin.v{lanes}i64", I64, least), _at(b, out, WIDTH * len(sums)))


@_generated
def interleave(b: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Decodes one chunk of four variants so that each 32-bit lane holds one sample's four table entries.

    Each run of WIDTH samples goes to `out` + run * out_stride as four vectors, one a bit pair.
    """
    *rows, tables, out, out_stride = arguments
    table = _load(b, ir.VectorType(I8, 16), tables)
    table = shuffle(b, table, table, [i % 16 for i in range(WIDTH)])
    for row in rows:
        _prefetch(b, _at(b, row, 64))
    for run in range(256 // WIDTH):
        merged = splat(I32, LANES, 0)
        for position, row in enumerate(rows):
            packed = b.zext(_load(b, ir.VectorType(I8, LANES), _at(b, row, run * LANES)), WORDS)
            merged = b.or_(merged, b.shl(packed, splat(I32, LANES, 8 * position)))
        for pair in range(4):
            _store(b, _decode(b, merged, pair, table, spread=True), _at(b, out, (out_stride, run), pair * WIDTH))


@_generated
def restore_order(b: ir.IRBuilder, sums: ir.Value) -> None:
    """Puts 256 sums, ordered as `interleave` orders samples, in sample order."""
    for run in range(256 // WIDTH):
        address = _at(b, sums, 4 * WIDTH * run)
        values = _load(b, ir.VectorType(I32, WIDTH), address)
        _store(b, shuffle(b, values, values, [i % 4 * LANES + i // 4 for i in range(WIDTH)]), address)


@_generated
def order_by_pair(b: ir.IRBuilder, digits: ir.Value) -> None:
    """Puts one chunk of bytes, in sample order, in the order of digits."""
    words = [_load(b, ir.VectorType(I32, 16), _at(b, digits, 64 * part)) for part in range(4)]
    for part, word in enumerate(words):
        for pair in range(4):
            picked = b.trunc(b.lshr(word, splat(I32, 16, 8 * pair)), ir.VectorType(I8, 16))
            _store(b, picked, _at(b, digits, 64 * pair + 16 * part))


@_generated
def decode_chunk(b: ir.IRBuilder, codes: ir.Value, table: ir.Value, mask: ir.Value, out: ir.Value) -> None:
    """Writes one chunk of a variant as digits, times `mask`, which is in the order of digits."""
    for part in range(0, 64, WIDTH):
        for pair in range(4):
            values = _decode(b, _load(b, BYTES, _at(b, codes, part)), pair, _repeat_word(b, table))
            weights = _load(b, BYTES, _at(b, mask, 64 * pair + part))
            _store(b, b.mul(values, weights), _at(b, out, 64 * pair + part))
