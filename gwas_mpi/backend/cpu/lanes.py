"""A Numba type for sixteen float32 values in vector registers, so that one sweep updates sixteen models at once."""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from gwas_mpi.backend.cpu.isa import I32, I64, broadcast, call, splat

N_LANES = 16
"""One AVX-512 vector of float32. LLVM splits it where vectors are narrower."""
_LOG2_E = 1.4426950408889634
_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, N_LANES)


class Lanes(numba.types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _widen(context: Any, b: ir.IRBuilder, value: ir.Value, kind: Any) -> ir.Value:
    return value if isinstance(kind, Lanes) else broadcast(b, context.cast(b, value, kind, numba.float32), N_LANES)


def _lower(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        vectors = [_widen(context, b, value, kind) for value, kind in zip(values, signature.args, strict=True)]
        return emit(b, *vectors)

    return lower


def _fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return call(b, "llvm.fmuladd.v16f32", _VECTOR, x, y, z)


def _maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _exp(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """e^x as 2^n 2^f, with a Taylor series for |f| <= 1/2; the relative error is under 1e-5. x is cut off at -60."""
    floor = splat(_FLOAT, N_LANES, -60.0)
    power = b.fmul(_maximum(b, x, floor), splat(_FLOAT, N_LANES, _LOG2_E))
    # A float32 holds n + 127 from bit 23 on.
    biased = b.fptosi(b.fadd(power, splat(_FLOAT, N_LANES, 127.5)), ir.VectorType(I32, N_LANES))
    fraction = b.fsub(power, b.sitofp(b.sub(biased, splat(I32, N_LANES, 127)), _VECTOR))
    series = splat(_FLOAT, N_LANES, 1.3333558e-3)
    for coefficient in (9.6181291e-3, 5.5504109e-2, 2.4022651e-1, 6.9314718e-1, 1.0):
        series = _fma(b, series, fraction, splat(_FLOAT, N_LANES, coefficient))
    return b.fmul(series, b.bitcast(b.shl(biased, splat(I32, N_LANES, 23)), _VECTOR))


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        return Lanes()(x, y), _lower(lambda b, x, y: getattr(b, instruction)(x, y))

    overload(operation)(lambda x, y: (lambda x, y: apply(x, y)) if Lanes() in (x, y) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic
def fill(_: Any, x: Any) -> Any:
    return Lanes()(x), _lower(lambda b, x: x)


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return Lanes()(x, y, z), _lower(_fma)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    return Lanes()(x), _lower(_exp)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return Lanes()(x), _lower(lambda b, x: call(b, "llvm.sqrt.v16f32", _VECTOR, x))


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return Lanes()(x), _lower(lambda b, x: call(b, "llvm.fabs.v16f32", _VECTOR, x))


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    return Lanes()(x, y), _lower(_maximum)


def _row(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    data = cgutils.create_struct_proxy(signature.args[0])(context, b, values[0]).data
    return b.bitcast(b.gep(data, [b.mul(values[1], I64(N_LANES))]), _VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """array[row], of a contiguous float32 array [n, N_LANES]."""

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return b.load(_row(context, b, signature, values), align=4)

    return Lanes()(array, numba.int64), lower


@intrinsic
def store(_: Any, array: Any, row: Any, value: Any) -> Any:
    """array[row] = value."""

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> Any:
        b.store(values[2], _row(context, b, signature, values), align=4)
        return context.get_dummy_value()

    return numba.void(array, numba.int64, value), lower
