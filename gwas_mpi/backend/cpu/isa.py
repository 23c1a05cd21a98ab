"""The operations in which instruction sets differ: a byte table look-up, and dot products of bytes and of words.

The variant follows Numba's compilation target, which is also the key of its cache. It is the host CPU unless
NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_TYPED_VNNI = llvmlite.binding.llvm_version_info[0] >= 22
"""Whether the VNNI intrinsics take vectors of bytes and of words. In older LLVMs they take 32-bit lanes."""


def splat(element: ir.Type, count: int, value: float) -> ir.Constant:
    return ir.VectorType(element, count)([value] * count)


def shuffle(b: ir.IRBuilder, first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(order))(list(order)))


def broadcast(b: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    single = b.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return shuffle(b, single, single, [0] * count)


def call(b: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


@dataclass(frozen=True)
class Isa:
    name: str
    width: int  # bytes in a vector
    rows: int  # genotype vectors in a register tile
    depth: int  # pairs of vectors that `dot` takes at once
    shuffle_bytes: str | None  # the intrinsic that indexes 16-byte tables, if there is one
    dot: Callable[[ir.IRBuilder, ir.Value, Sequence[ir.Value], Sequence[ir.Value]], ir.Value]
    """dot(b, sums, unsigned, signed): each 32-bit lane of `sums` plus the products of its bytes in all pairs."""

    def dot_words(self, b: ir.IRBuilder, sums: ir.Value, first: ir.Value, second: ir.Value) -> ir.Value:
        """Each 32-bit lane of `sums` plus the two products of its signed 16-bit halves in `first` and `second`."""
        halves = ir.VectorType(I16, self.width // 2)
        sixteen = splat(I32, self.width // 4, 16)
        if self.width == 64:
            operand = halves if _TYPED_VNNI else sums.type
            x, y = b.bitcast(first, operand), b.bitcast(second, operand)
            return call(b, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, x, y)
        if self.width == 32:
            x, y = b.bitcast(first, halves), b.bitcast(second, halves)
            return b.add(sums, call(b, "llvm.x86.avx2.pmadd.wd", sums.type, x, y))
        x, y = (b.ashr(b.shl(vector, sixteen), sixteen) for vector in (first, second))
        low = b.mul(x, y)
        high = b.mul(b.ashr(first, sixteen), b.ashr(second, sixteen))
        return b.add(sums, b.add(low, high))

    def look_up(self, b: ir.IRBuilder, tables: ir.Value, codes: ir.Value, table_of: Sequence[int]) -> ir.Value:
        """Replaces each byte of `codes` (0 to 3) from table `table_of` it, among the four in its 16 of `tables`."""
        base = [4 * table for table in table_of]
        if self.shuffle_bytes:
            return call(b, self.shuffle_bytes, codes.type, tables, b.or_(codes, codes.type(base)))
        result = shuffle(b, tables, tables, base)
        for code in (1, 2, 3):
            chosen = b.icmp_unsigned("==", codes, splat(I8, self.width, code))
            result = b.select(chosen, shuffle(b, tables, tables, [i + code for i in base]), result)
        return result


def _vnni_dot(b: ir.IRBuilder, sums: ir.Value, unsigned: Sequence[ir.Value], signed: Sequence[ir.Value]) -> ir.Value:
    operand = unsigned[0].type if _TYPED_VNNI else sums.type
    x, w = b.bitcast(unsigned[0], operand), b.bitcast(signed[0], operand)
    return call(b, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, x, w)


def _avx2_dot(b: ir.IRBuilder, sums: ir.Value, unsigned: Sequence[ir.Value], signed: Sequence[ir.Value]) -> ir.Value:
    ones = splat(I16, 16, 1)
    p = [call(b, "llvm.x86.avx2.pmadd.ub.sw", ones.type, x, w) for x, w in zip(unsigned, signed, strict=True)]
    total = b.add(b.add(p[0], p[1]), b.add(p[2], p[3]))
    return b.add(sums, call(b, "llvm.x86.avx2.pmadd.wd", sums.type, total, ones))


def _plain_dot(b: ir.IRBuilder, sums: ir.Value, unsigned: Sequence[ir.Value], signed: Sequence[ir.Value]) -> ir.Value:
    total = splat(I16, 8, 0)
    eight = splat(I16, 8, 8)
    for pair in zip(unsigned, signed, strict=True):
        x, w = (b.bitcast(vector, total.type) for vector in pair)
        low = b.mul(b.and_(x, splat(I16, 8, 255)), b.ashr(b.shl(w, eight), eight))
        total = b.add(total, b.add(low, b.mul(b.lshr(x, eight), b.ashr(w, eight))))
    halves = b.bitcast(total, sums.type)
    sixteen = splat(I32, 4, 16)
    return b.add(sums, b.add(b.ashr(b.shl(halves, sixteen), sixteen), b.ashr(halves, sixteen)))


def _choose() -> Isa:
    chosen = numba.config.CPU_FEATURES
    features = set((get_host_cpu_features() if chosen is None else chosen).split(","))
    if {"+avx512vnni", "+avx512bw"} <= features:
        return Isa(
            "AVX-512 VNNI", width=64, rows=4, depth=1, shuffle_bytes="llvm.x86.avx512.pshuf.b.512", dot=_vnni_dot
        )
    if "+avx2" in features:
        return Isa("AVX2", width=32, rows=2, depth=4, shuffle_bytes="llvm.x86.avx2.pshuf.b", dot=_avx2_dot)
    return Isa("portable", width=16, rows=1, depth=4, shuffle_bytes=None, dot=_plain_dot)


ISA = _choose()
