"""The sampling and update kernels of stochastic VI. `Backend` has the formulas."""

import math

import numba
import numpy as np

from gwas_mpi.backend.base import ADAM_DECAYS
from gwas_mpi.backend.cpu.lanes import N_LANES, absolute, exp, fill, fma, load, maximum, sqrt, store
from gwas_mpi.jit import kernel, parallel_kernel
from gwas_mpi.streams import hashed

_CENTRE = 0
_PRECISION = 1
_MOMENTS = 2
_RATIO = 6
_MEAN = 7
_VARIANCE = 8
_GRADIENT = 9
_CURVATURE = 10
"""These are the rows of a tile's scratch, in the order of `adam_step`'s `rows`. The moments take four."""
_TILE = 512
"""Variants at a time, so that the scratch stays in the first-level cache."""
_LEAST_PRECISION = 0.05
"""A step must leave the precision positive, since it is a divisor. adam_step.cu has the same floor."""


@kernel
def _draw_row(mean: np.ndarray, variance: np.ndarray, data: tuple, key: np.uint32, binary: bool, out: tuple) -> None:
    values, mask, first = data
    residuals, curvatures = out
    for i in range(len(mean)):
        bits = hashed(key, first + i)  # Box-Muller, on its two halves
        radius = math.sqrt(-2 * math.log(((bits >> 16) + 0.5) / 65536))
        draw = radius * math.cos(2 * math.pi * ((bits & 65535) + 0.5) / 65536)
        gap = draw * math.sqrt(max(variance[i], 0))
        above, below = mean[i] + gap, mean[i] - gap
        curvature = 1.0
        if binary:
            above, below = 1 / (1 + math.exp(-above)), 1 / (1 + math.exp(-below))
            curvature = (above * (1 - above) + below * (1 - below)) / 2
        residuals[i] = mask[first + i] * (values[first + i] - (above + below) / 2)
        curvatures[i] = mask[first + i] * curvature


@parallel_kernel
def draw_gradients(
    mean: np.ndarray,
    variance: np.ndarray,
    values: np.ndarray,
    masks: np.ndarray,
    index: np.ndarray,
    first: int,
    key: int,
    binary: bool,
    out: np.ndarray,
) -> None:
    for k in numba.prange(len(mean)):
        data = (values[index[k, 0]], masks[index[k, 1]], first)
        model_key = hashed(np.uint32(key), index[k, 2])
        _draw_row(mean[k], variance[k], data, model_key, binary, (out[0, k], out[1, k]))


@kernel
def _step_tile(work: np.ndarray, odds: float, residual_variance: float, rate: float, step: int) -> None:
    first, second = ADAM_DECAYS
    unbias = 1 / (1 - first ** max(step, 1))
    unbias_squares = 1 / (1 - second ** max(step, 1))
    stride = _TILE // N_LANES
    sd = math.sqrt(residual_variance)
    for j in range(stride):
        centre = load(work, _CENTRE * stride + j)
        precision = load(work, _PRECISION * stride + j)
        if step:
            curvature = load(work, _CURVATURE * stride + j)
            mean = load(work, _MEAN * stride + j)
            towards = fma(curvature, mean - centre, load(work, _GRADIENT * stride + j)) / (precision * sd)
            for p, natural in enumerate((towards, curvature - precision)):
                at = (_MOMENTS + 2 * p) * stride + j
                moment = load(work, at) * first + natural * (1 - first)
                squares = load(work, at + stride) * second + natural * natural * (1 - second)
                store(work, at, moment)
                store(work, at + stride, squares)
                move = moment * (rate * unbias) / (sqrt(squares * unbias_squares) + 1)
                if p == 0:
                    centre = fma(move, maximum(absolute(centre) / 8, sd), centre)
                else:
                    precision = maximum(fma(move, 0.1, precision), _LEAST_PRECISION)
            store(work, _CENTRE * stride + j, centre)
            store(work, _PRECISION * stride + j, precision)
        ratio = load(work, _RATIO * stride + j) * precision
        shrinkage = ratio / (ratio + 1)
        slab_mean = shrinkage * centre
        slab_variance = shrinkage * residual_variance / precision
        odds_against = odds * sqrt(ratio + 1) * exp(slab_mean * centre * precision * (-0.5 / residual_variance))
        inclusion = fill(1) / (odds_against + 1)
        variance = inclusion * fma(odds_against * inclusion, slab_mean * slab_mean, slab_variance)
        store(work, _MEAN * stride + j, inclusion * slab_mean)
        store(work, _VARIANCE * stride + j, variance)


@kernel
def _copy(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for j in range(count):
        target[j] = source[j]


@kernel
def _step_model(rows: tuple, odds: float, residual_variance: float, rate: float, step: int) -> None:
    work = np.ones((len(rows), _TILE), np.float32)
    for start in range(0, len(rows[0]), _TILE):
        count = min(_TILE, len(rows[0]) - start)
        for r in range(len(rows)):
            _copy(rows[r][start:], work[r], count)
        _step_tile(work, odds, residual_variance, rate, step)
        for r in range(_GRADIENT):
            _copy(work[r], rows[r][start:], count)


@parallel_kernel
def adam_step(
    centre: np.ndarray,
    precision: np.ndarray,
    moments: np.ndarray,
    ratio: np.ndarray,
    prior: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    rate: np.ndarray,
    step: int,
) -> None:
    for k in numba.prange(len(centre)):
        m = moments[k]
        rows = (
            centre[k],
            precision[k],
            m[0],
            m[1],
            m[2],
            m[3],
            ratio[k],
            mean[k],
            variance[k],
            gradient[k],
            curvature[k],
        )
        _step_model(rows, prior[k, 0], prior[k, 1], rate[k], step)
