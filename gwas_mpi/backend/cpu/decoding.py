"""Intrinsics that lay out genotypes and floats as the register tiles take them.

All arguments are addresses, byte strides or counts. Within a chunk of 256 samples, digits are ordered by bit pair:
position 64 p + i holds sample 4 i + p, which is how shifting and masking 64 packed bytes yields them.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from gwas_mpi.backend.cpu.emit import (
    BYTES,
    F32,
    LANES,
    WIDTH,
    WORDS,
    at,
    decode,
    decode_pair,
    generated,
    load,
    prefetch,
    repeat_word,
    store,
)
from gwas_mpi.backend.cpu.isa import I8, I32, I64, broadcast, call, shuffle, splat


def _unpack(b: ir.IRBuilder, pair: Sequence[ir.Value], size: int) -> list[ir.Value]:
    """Alternates `size` bytes of each: from the low halves of every 16 bytes, and then from the high halves."""
    order = [i // 16 * 16 + i % 16 // (2 * size) * size + i % size + i // size % 2 * WIDTH for i in range(WIDTH)]
    return [shuffle(b, pair[0], pair[1], [i + half for i in order]) for half in (0, 8)]


@generated
def by_sample(b: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Decodes one chunk of four variants so that each 32-bit lane holds one sample's four table entries.

    Each run of WIDTH samples goes to `out` + run * out_stride as four vectors.
    """
    *rows, tables, out, out_stride = arguments
    table = load(b, ir.VectorType(I8, 16), tables)
    table = shuffle(b, table, table, [i % 16 for i in range(WIDTH)])
    for row in rows:
        prefetch(b, at(b, row, 64))
    for first in range(0, 64, WIDTH):
        packed = [load(b, BYTES, at(b, row, first)) for row in rows]
        halves = zip(_unpack(b, packed[:2], 1), _unpack(b, packed[2:], 1), strict=True)
        merged = [b.bitcast(vector, WORDS) for half in halves for vector in _unpack(b, half, 2)]
        for group in range(WIDTH // 4):  # of four bytes of each row
            for lanes in range(0, 16, LANES):
                run, part = divmod((4 * first + 16 * group + lanes) // LANES, 4)
                source = merged[group % 4]
                spread = shuffle(b, source, source, [group // 4 * 4 + (lanes + i) // 4 for i in range(LANES)])
                entries = decode(b, spread, [0, 2, 4, 6] * (LANES // 4), table, [0, 1, 2, 3] * LANES)
                store(b, entries, at(b, out, (out_stride, run), part * WIDTH))


@generated
def by_variant(
    b: ir.IRBuilder, codes: ir.Value, stride: ir.Value, last: ir.Value, tables: ir.Value, out: ir.Value
) -> None:
    """Decodes one chunk of LANES variants so that each 32-bit lane holds four table entries of one variant.

    The vector for each four digits goes to `out`, four vectors apart. Past the `last` row, that one is read again.
    """
    table = load(b, BYTES, tables)
    rows = [at(b, codes, (call(b, "llvm.smin.i64", I64, last, I64(row)), stride)) for row in range(LANES)]
    for row in rows:
        prefetch(b, at(b, row, 64))
    for first in range(0, 64, WIDTH):
        words = [load(b, WORDS, at(b, row, first)) for row in rows]
        for _ in range(LANES.bit_length() - 1):  # so many perfect shuffles transpose a square
            orders = [[half + i // 2 + i % 2 * LANES for i in range(LANES)] for half in (0, LANES // 2)]
            words = [shuffle(b, words[i], words[i + LANES // 2], order) for i in range(LANES // 2) for order in orders]
        for i, word in enumerate(words):
            for pair in range(4):
                entries = decode(b, word, [2 * pair] * LANES, table, [k // 4 % 4 for k in range(WIDTH)])
                store(b, entries, at(b, out, (64 * pair + first + 4 * i) * WIDTH))


def _weighted(b: ir.IRBuilder, values: ir.Value, weights: ir.Value, index: ir.Value) -> ir.Value:
    """The products of the `index`th 64 floats of two rows."""
    value, weight = (load(b, ir.VectorType(F32, 64), at(b, row, (index, 256))) for row in (values, weights))
    return b.fmul(value, weight)


@generated
def find_peak(b: ir.IRBuilder, values: ir.Value, weights: ir.Value, length: ir.Value, out: ir.Value) -> None:
    """Writes the largest magnitude of a product. Magnitudes order as their bit patterns do."""
    kind = ir.VectorType(I32, 64)
    peak = cgutils.alloca_once_value(b, splat(I32, 64, 0))
    with cgutils.for_range(b, b.udiv(length, I64(64))) as loop:
        size = b.and_(b.bitcast(_weighted(b, values, weights, loop.index), kind), splat(I32, 64, 0x7FFFFFFF))
        b.store(call(b, "llvm.smax.v64i32", kind, b.load(peak), size), peak)
    store(b, call(b, "llvm.vector.reduce.smax.v64i32", I32, b.load(peak)), out)


@generated
def write_digits(b: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Rounds values * weights * the float at `factor` to `n_slices` rows of digits, and writes their int64 `total`.

    Meanwhile it fetches the row that follows `values`.
    """
    values, weights, length, factor, n_slices, digits, total = arguments
    factor = broadcast(b, load(b, F32, factor), 64)
    kind = ir.VectorType(I32, 64)
    rest = cgutils.alloca_once(b, kind)
    sums = cgutils.alloca_once_value(b, splat(I64, 16, 0))
    with cgutils.for_range(b, b.udiv(length, I64(64))) as loop:
        for line in range(0, 256, 64):
            prefetch(b, at(b, values, (length, 4), (loop.index, 256), line))
        scaled = b.fmul(_weighted(b, values, weights, loop.index), factor)
        b.store(b.fptosi(call(b, "llvm.rint.v64f32", scaled.type, scaled), kind), rest)
        for start in range(0, 64, 16):
            part = shuffle(b, b.load(rest), b.load(rest), range(start, start + 16))
            b.store(b.add(b.load(sums), b.sext(part, sums.type.pointee)), sums)
        first = at(b, digits, (b.udiv(loop.index, I64(4)), 256), (b.urem(loop.index, I64(4)), 16))
        with cgutils.for_range(b, n_slices) as slices:
            _store_by_pair(b, b.trunc(b.load(rest), ir.VectorType(I8, 64)), at(b, first, (slices.index, length)))
            b.store(b.ashr(b.add(b.load(rest), splat(I32, 64, 128)), splat(I32, 64, 8)), rest)
    store(b, call(b, "llvm.vector.reduce.add.v16i64", I64, b.load(sums)), total)


def _store_by_pair(b: ir.IRBuilder, samples: ir.Value, first: ir.Value) -> None:
    """Puts 64 neighbouring samples' bytes in their places in a chunk of digits."""
    ordered = shuffle(b, samples, samples, [4 * (i % 16) + i // 16 for i in range(64)])
    for pair in range(4):
        store(b, shuffle(b, ordered, ordered, range(16 * pair, 16 * pair + 16)), at(b, first, 64 * pair))


@generated
def order_by_pair(b: ir.IRBuilder, digits: ir.Value) -> None:
    """Puts one chunk of bytes, in sample order, in the order of digits."""
    for part, samples in enumerate([load(b, ir.VectorType(I8, 64), at(b, digits, 64 * i)) for i in range(4)]):
        _store_by_pair(b, samples, at(b, digits, 16 * part))


@generated
def decode_chunk(b: ir.IRBuilder, codes: ir.Value, table: ir.Value, mask: ir.Value, out: ir.Value) -> None:
    """Writes one chunk of a variant as digits, times `mask`, which is in the order of digits."""
    for part in range(0, 64, WIDTH):
        for pair in range(4):
            values = decode_pair(b, load(b, BYTES, at(b, codes, part)), pair, repeat_word(b, table))
            weights = load(b, BYTES, at(b, mask, 64 * pair + part))
            store(b, b.mul(values, weights), at(b, out, 64 * pair + part))
