"""Building blocks of the intrinsics that are generated for the instruction set in use."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from gwas_mpi.backend.cpu.isa import I8, I32, I64, ISA, broadcast, call, splat

WIDTH = ISA.width
"""Bytes in a vector."""
LANES = WIDTH // 4
"""32-bit lanes in a vector."""
F32 = ir.FloatType()
BYTES = ir.VectorType(I8, WIDTH)
WORDS = ir.VectorType(I32, LANES)
FLOATS = ir.VectorType(F32, LANES)


def generated(generate: Callable[..., None]) -> Any:
    """An intrinsic that takes one tuple of integers, and whose body is generate(builder, *integers)."""

    def typer(_: Any, arguments: Any) -> Any:
        def lower(context: Any, b: ir.IRBuilder, _: Any, values: Any) -> Any:
            cells = cgutils.unpack_tuple(b, values[0])
            generate(b, *(context.cast(b, v, t, numba.int64) for v, t in zip(cells, arguments, strict=True)))
            return context.get_dummy_value()

        return numba.void(arguments), lower

    return intrinsic(typer)


def at(b: ir.IRBuilder, base: ir.Value, *offsets: int | tuple[ir.Value, ir.Value | int]) -> ir.Value:
    """base plus constants and products."""
    for offset in offsets:
        if isinstance(offset, int):
            base = b.add(base, I64(offset))
        else:
            count, stride = offset
            base = b.add(base, b.mul(count, I64(stride) if isinstance(stride, int) else stride))
    return base


def load(b: ir.IRBuilder, kind: ir.Type, address: ir.Value) -> ir.Value:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def store(b: ir.IRBuilder, value: ir.Value, address: ir.Value) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def prefetch(b: ir.IRBuilder, address: ir.Value) -> None:
    """For reading (0), with moderate locality (2), of data (1)."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.inttoptr(address, I8.as_pointer()), I32(0), I32(2), I32(1))


def repeat_word(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return b.bitcast(broadcast(b, load(b, I32, address), LANES), BYTES)


def decode(b: ir.IRBuilder, packed: ir.Value, shifts: list[int], tables: ir.Value, table_of: list[int]) -> ir.Value:
    """The table entries of the code that a shift of each 32-bit lane brings to the low bits of each byte."""
    shifted = b.bitcast(b.lshr(b.bitcast(packed, WORDS), WORDS(shifts)), BYTES)
    return ISA.look_up(b, tables, b.and_(shifted, splat(I8, WIDTH, 3)), table_of)


def decode_pair(b: ir.IRBuilder, packed: ir.Value, pair: int, table: ir.Value) -> ir.Value:
    """Of one variant, whose `table` is repeated."""
    return decode(b, packed, [2 * pair] * LANES, table, [0] * WIDTH)


fetch = generated(prefetch)
