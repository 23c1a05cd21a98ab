"""Predictions and gradients on working sets, sixteen samples at a time; `DescentKernels` has the contracts."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gwas_mpi.backend.cpu.isa import I32, ISA, broadcast, call, shuffle, splat
from gwas_mpi.backend.cpu.lanes import N_LANES, Lanes, absolute, exp, fill, fma, load, maximum, store
from gwas_mpi.jit import kernel, parallel_kernel

SPAN = 4096
"""Samples whose floats stay in the first-level cache, and are summed in single precision."""
_WORDS = SPAN // N_LANES
"""A span's 32-bit words of codes."""
_Table = numba.types.UniTuple(numba.float32, 4)


@intrinsic
def _decode(_: Any, word: Any, table: Any) -> Any:
    """table[code], for the sixteen codes of a word."""

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        words = broadcast(b, values[0], N_LANES)
        entries = [b.extract_value(values[1], code) for code in range(4)]
        if ISA.width == 64:  # one instruction looks up the two low bits of each lane
            table = ir.VectorType(ir.FloatType(), 4)(ir.Undefined)
            for code, entry in enumerate(entries):
                table = b.insert_element(table, entry, I32(code))
            table = shuffle(b, table, table, [i % 4 for i in range(N_LANES)])
            codes = b.lshr(words, words.type([2 * i for i in range(N_LANES)]))
            return call(b, "llvm.x86.avx512.vpermilvar.ps.512", table.type, table, codes)
        low, high = (
            b.icmp_unsigned("!=", b.and_(words, words.type([1 << 2 * i + bit for i in range(N_LANES)])), words.type(0))
            for bit in (0, 1)
        )
        x = [broadcast(b, entry, N_LANES) for entry in entries]
        return b.select(high, b.select(low, x[3], x[2]), b.select(low, x[1], x[0]))

    return Lanes()(numba.uint32, _Table), lower


@intrinsic
def _total(_: Any, x: Any) -> Any:
    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        sums = values[0]
        for gap in (8, 4, 2, 1):
            sums = b.fadd(sums, shuffle(b, sums, sums, [i ^ gap for i in range(N_LANES)]))
        return b.extract_element(sums, I32(0))

    return numba.float32(x), lower


@intrinsic
def _where_positive(_: Any, x: Any, yes: Any, no: Any) -> Any:
    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return b.select(b.fcmp_ordered(">", values[0], splat(ir.FloatType(), N_LANES, 0.0)), values[1], values[2])

    return Lanes()(x, yes, no), lower


@kernel
def _table(values: np.ndarray, j: int) -> tuple:
    return values[j, 0], values[j, 1], values[j, 2], values[j, 3]


@kernel
def _next_active(effects: np.ndarray, j: int, stop: int) -> int:
    while j < stop and effects[j] == 0:
        j += 1
    return j


@kernel
def _predict_span(sets: tuple, model: int, terms: tuple, responses: tuple, binary: bool, span: int) -> tuple:
    words, row, values, edges = sets
    effects, covariates, coefficients = terms
    outcomes, weights, predictors, residuals, curvatures = responses
    first = span * _WORDS
    n_words = min(_WORDS, words.shape[1] - first)
    start = model * words.shape[1] + first
    for i in range(n_words):
        store(predictors, start + i, fill(0))
    # Three active variants share each load and store. At the end, one may stand in for others with no effect.
    j = _next_active(effects, np.int64(edges[model]), edges[model + 1])
    stop = edges[model + 1]
    while j < stop:
        k = _next_active(effects, j + 1, stop)
        m = _next_active(effects, k + 1, stop)
        after = _next_active(effects, m + 1, stop)
        zero = np.float32(0)
        effect_j = effects[j]
        effect_k = effects[k] if k < stop else zero
        effect_m = effects[m] if m < stop else zero
        k = k if k < stop else j
        m = m if m < stop else j
        codes_j, codes_k, codes_m = words[row[j], first:], words[row[k], first:], words[row[m], first:]
        table_j, table_k, table_m = _table(values, j), _table(values, k), _table(values, m)
        for i in range(n_words):
            total = fma(_decode(codes_j[i], table_j), effect_j, load(predictors, start + i))
            total = fma(_decode(codes_k[i], table_k), effect_k, total)
            store(predictors, start + i, fma(_decode(codes_m[i], table_m), effect_m, total))
        j = after
    for c in range(len(covariates)):
        at = c * words.shape[1] + first
        coefficient = coefficients[model, c]
        for i in range(n_words):
            store(predictors, start + i, fma(load(covariates, at + i), coefficient, load(predictors, start + i)))
    loss = total_curvature = fill(0)
    for i in range(start, start + n_words):
        predictor = load(predictors, i)
        outcome = load(outcomes, i)
        weight = load(weights, i)
        if binary:
            odds = exp(0 - absolute(predictor))
            likelier = 1 / (odds + 1)
            residual = outcome - _where_positive(predictor, likelier, odds * likelier)
            curvature = weight * odds * likelier * likelier
            s = odds / (odds + 2)  # log(1 + odds) = 2 artanh(s)
            t = s * s
            series = fma(fma(fma(fma(fma(fma(t, 1 / 13, 1 / 11), t, 1 / 9), t, 1 / 7), t, 1 / 5), t, 1 / 3), t, 1)
            loss = fma(weight, maximum(predictor, 0) - outcome * predictor + 2 * s * series, loss)
        else:
            residual = outcome - predictor
            curvature = weight
            loss = fma(weight * 0.5, residual * residual, loss)
        store(residuals, i, weight * residual)
        store(curvatures, i, curvature)
        total_curvature = total_curvature + curvature
    return _total(loss), _total(total_curvature)


@parallel_kernel
def predict(
    words: np.ndarray,
    row: np.ndarray,
    values: np.ndarray,
    edges: np.ndarray,
    models: np.ndarray,
    effects: np.ndarray,
    covariates: np.ndarray,
    coefficients: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray,
    predictors: np.ndarray,
    residuals: np.ndarray,
    curvatures: np.ndarray,
    binary: bool,
    totals: np.ndarray,
) -> None:
    """`totals` is [len(models), n_spans, 2]."""
    for task in numba.prange(len(models) * totals.shape[1]):
        m = np.int64(task) // totals.shape[1]
        span = np.int64(task) % totals.shape[1]
        totals[m, span, 0], totals[m, span, 1] = _predict_span(
            (words, row, values, edges),
            np.int64(models[m]),
            (effects, covariates, coefficients),
            (outcomes, weights, predictors, residuals, curvatures),
            binary,
            span,
        )


@kernel
def _gradient_part(sets: tuple, model: int, floats: tuple, part: int, n_parts: int, outs: tuple) -> None:
    words, row, values, edges = sets
    covariates, residuals, curvatures = floats
    out, covariates_out = outs
    count = edges[model + 1] - edges[model]
    low, high = edges[model] + part * count // n_parts, edges[model] + (part + 1) * count // n_parts
    for first in range(0, words.shape[1], _WORDS):
        n_words = min(_WORDS, words.shape[1] - first)
        start = model * words.shape[1] + first
        # Two variants share each load, and keep four sums in flight.
        for j in range(low, high, 2):
            k = min(j + 1, high - 1)
            codes_j, codes_k = words[row[j], first:], words[row[k], first:]
            table_j, table_k = _table(values, j), _table(values, k)
            gradient_j = gradient_k = curvature_j = curvature_k = fill(0)
            for i in range(n_words):
                x, y = _decode(codes_j[i], table_j), _decode(codes_k[i], table_k)
                residual = load(residuals, start + i)
                curvature = load(curvatures, start + i)
                gradient_j, gradient_k = fma(x, residual, gradient_j), fma(y, residual, gradient_k)
                curvature_j, curvature_k = fma(x * x, curvature, curvature_j), fma(y * y, curvature, curvature_k)
            out[j, 0] += _total(gradient_j)
            out[j, 1] += _total(curvature_j)
            if k > j:
                out[k, 0] += _total(gradient_k)
                out[k, 1] += _total(curvature_k)
        for c in range(part, len(covariates), n_parts):
            at = c * words.shape[1] + first
            gradient = fill(0)
            for i in range(n_words):
                gradient = fma(load(covariates, at + i), load(residuals, start + i), gradient)
            covariates_out[model, c] += _total(gradient)


@parallel_kernel
def gradients(
    words: np.ndarray,
    row: np.ndarray,
    values: np.ndarray,
    edges: np.ndarray,
    models: np.ndarray,
    covariates: np.ndarray,
    residuals: np.ndarray,
    curvatures: np.ndarray,
    n_parts: int,
    out: np.ndarray,
    covariates_out: np.ndarray,
) -> None:
    for task in numba.prange(len(models) * n_parts):
        model = np.int64(models[np.int64(task) // n_parts])
        part = np.int64(task) % n_parts
        _gradient_part(
            (words, row, values, edges),
            model,
            (covariates, residuals, curvatures),
            part,
            n_parts,
            (out, covariates_out),
        )
