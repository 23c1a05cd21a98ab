"""Trains single-effect networks, sixteen variants at a time. `NetworkKernels.train_networks` has the formulas."""

import math
from typing import Any

import numba
import numpy as np

from gwas_mpi.backend.cpu.lanes import exp, fill, fma, load, maximum, sqrt, store
from gwas_mpi.backend.networks import (
    DECAYS,
    DIVERGENCE,
    EPSILON,
    FIRST_MOMENT,
    GRADIENT,
    LOGIT_RATE,
    MEAN,
    MISFIT,
    SECOND_MOMENT,
    TEMPERATURE,
    TILE,
    VALUE,
)
from gwas_mpi.jit import kernel, parallel_kernel
from gwas_mpi.options.finemapping import MAX_LAYERS, MAX_WIDTH
from gwas_mpi.streams import hashed

# Rows of the scratch array: the units' values at x = -1, 0 and 1, the derivatives in their inputs, the drawn weights,
# their standard deviations, and each lane's gradient in the shared parameters.
_UNITS = MAX_LAYERS * MAX_WIDTH
_DELTA, _WEIGHTS, _SPREADS, _SHARED = 3 * _UNITS, 4 * _UNITS, 4 * _UNITS + MAX_WIDTH, 4 * _UNITS + 2 * MAX_WIDTH


def _inlined(function: Any) -> Any:
    return numba.njit(function, error_model="numpy", forceinline=True, _nrt=False)


@_inlined
def _uniform(key: np.uint32, counter: int) -> np.float32:
    return (np.float32(hashed(key, counter) >> 9) + np.float32(0.5)) * np.float32(2.0**-23)


@_inlined
def _tanh(x: Any) -> Any:
    return 2 / (exp(maximum(x, -15) * -2) + 1) - 1


@_inlined
def _forward(widths: np.ndarray, shared: np.ndarray, work: np.ndarray, x: int) -> Any:
    below, at = (x + 1) * _UNITS, np.int64(widths[0])
    for h in range(widths[0]):
        store(work, below + h, _tanh(fma(load(work, _WEIGHTS + h), x, shared[h])))
    for layer in range(1, len(widths)):
        n_below = widths[layer - 1]
        for h in range(widths[layer]):
            total = fill(shared[at + n_below])
            for i in range(n_below):
                total = fma(load(work, below + i), shared[at + i], total)
            store(work, below + MAX_WIDTH + h, _tanh(total))
            at += n_below + 1
        below += MAX_WIDTH
    total = fill(0)
    for h in range(widths[-1]):
        total = fma(load(work, below + h), shared[at + h], total)
    return total


@_inlined
def _backward(widths: np.ndarray, shared: np.ndarray, work: np.ndarray, x: int, slope: Any, chosen: bool) -> None:
    """Carries `slope`, the derivative in f(x), to the first layer's inputs; and if `chosen`, to the shared rows."""
    units, top, at = (x + 1) * _UNITS, (len(widths) - 1) * MAX_WIDTH, len(shared) - widths[-1]
    for h in range(widths[-1]):
        value = load(work, units + top + h)
        store(work, _DELTA + top + h, slope * shared[at + h] * (1 - value * value))
        if chosen:
            store(work, _SHARED + at + h, fma(slope, value, load(work, _SHARED + at + h)))
    for layer in range(len(widths) - 1, 0, -1):
        n_below, top = widths[layer - 1], top - MAX_WIDTH
        at -= widths[layer] * (n_below + 1)
        for i in range(n_below + 1):
            total, value = fill(0), load(work, units + top + i) if i < n_below else fill(1)
            for h in range(widths[layer]):
                place, delta = at + h * (n_below + 1) + i, load(work, _DELTA + top + MAX_WIDTH + h)
                total = fma(delta, shared[place], total)
                if chosen:
                    store(work, _SHARED + place, fma(delta, value, load(work, _SHARED + place)))
            if i < n_below:
                store(work, _DELTA + top + i, total * (1 - value * value))
    for h in range(widths[0] if chosen else 0):
        store(work, _SHARED + h, load(work, _SHARED + h) + load(work, _DELTA + h))


@_inlined
def _tile_gradients(network: tuple, tile: tuple, noise: np.ndarray, centre: Any, chosen: bool) -> None:
    (widths, shared, work), (evidence, local, fit) = network, tile
    width, gradient, share = widths[0], local[GRADIENT], 1 / len(noise)
    divergence, misfit, mean_a, mean_d = fill(0), fill(0), fill(0), fill(0)
    for h in range(width):
        mean, log_spread = load(local, h), load(local, width + h)
        spread = exp(log_spread)
        divergence = fma(spread * spread + mean * mean - 1, 0.5, divergence - log_spread)
        store(work, _SPREADS + h, spread)
        store(gradient, h, 0 - mean)
        store(gradient, width + h, 1 - spread * spread)
    for draw in range(len(noise)):
        for h in range(width):
            store(work, _WEIGHTS + h, fma(load(work, _SPREADS + h), noise[draw, h], load(local, h)))
        a, d = fill(0), fill(0)
        for side in range(2):
            effect = _forward(widths, shared, work, 2 * side - 1) - centre
            a, d = fma(effect, load(evidence, 2 + side), a), fma(effect, load(evidence, 4 + side), d)
        left_a, left_d = load(evidence, 0) - a, load(evidence, 1) - d
        misfit, mean_a, mean_d = misfit + left_a * left_a + left_d * left_d, mean_a + a, mean_d + d
        low = (left_a * load(evidence, 2) + left_d * load(evidence, 4)) * share
        high = (left_a * load(evidence, 3) + left_d * load(evidence, 5)) * share
        for x in range(-1, 2, 1 if chosen else 2):
            _backward(widths, shared, work, x, low if x < 0 else high if x > 0 else 0 - low - high, chosen)
            for h in range(width):
                slope = load(work, _DELTA + h) * x
                store(gradient, h, load(gradient, h) + slope)
                moved = load(work, _SPREADS + h) * noise[draw, h]
                store(gradient, width + h, fma(slope, moved, load(gradient, width + h)))
    store(fit, MISFIT, misfit * (share / 2))
    store(fit, MEAN, mean_a * share)
    store(fit, MEAN + 1, mean_d * share)
    store(fit, DIVERGENCE, divergence)


@_inlined
def _adam(state: np.ndarray, row: int, n_rows: int, rate: float, unbias: float) -> None:
    gradient = load(state, GRADIENT * n_rows + row)
    first = load(state, FIRST_MOMENT * n_rows + row) * DECAYS[0] + gradient * (1 - DECAYS[0])
    second = load(state, SECOND_MOMENT * n_rows + row) * DECAYS[1] + gradient * gradient * (1 - DECAYS[1])
    store(state, FIRST_MOMENT * n_rows + row, first)
    store(state, SECOND_MOMENT * n_rows + row, second)
    store(state, row, load(state, row) + first * rate / (sqrt(second * unbias) + EPSILON))


@_inlined
def _select(local: np.ndarray, n_variants: int, key: np.uint32, odds: np.ndarray) -> int:
    """Returns the variant drawn. odds[tile] gets softmax(theta) and the relaxed draw, each up to a factor."""
    chosen, best, peak = 0, np.float32(-np.inf), np.float32(-np.inf)
    for j in range(n_variants):
        logit = local[j // TILE, VALUE, -1, j % TILE]
        drawn = logit - math.log(-math.log(_uniform(key, j)))
        odds[j // TILE, 0, j % TILE], odds[j // TILE, 1, j % TILE], peak = logit, drawn, max(peak, logit)
        if drawn > best:
            chosen, best = j, drawn
    for t in range(len(odds)):
        store(odds, 2 * t, exp(maximum(load(odds, 2 * t) - peak, -30)))
        store(odds, 2 * t + 1, exp(maximum((load(odds, 2 * t + 1) - best) * (1 / TEMPERATURE), -30)))
    for j in range(n_variants, TILE * len(odds)):
        odds[-1, 0, j % TILE] = odds[-1, 1, j % TILE] = 0
    return chosen


@_inlined
def _logit_gradients(local: np.ndarray, fit: np.ndarray, odds: np.ndarray) -> None:
    last, total, relaxed_total, mean_logit, mean_loss = local.shape[2] - 1, 0.0, 0.0, 0.0, 0.0
    for t in range(len(odds)):
        for i in range(TILE):
            total, mean_logit = total + odds[t, 0, i], mean_logit + odds[t, 0, i] * local[t, VALUE, last, i]
            relaxed_total += odds[t, 1, i]
            mean_loss += odds[t, 1, i] * (fit[t, MISFIT, i] + fit[t, DIVERGENCE, i])
    for t in range(len(odds)):
        gain = mean_loss / relaxed_total - load(fit[t], MISFIT) - load(fit[t], DIVERGENCE)
        entropy = load(odds[t], 0) * (mean_logit / total - load(local[t], last)) * (1 / total)
        store(local[t, GRADIENT], last, fma(load(odds[t], 1) * gain, 1 / (relaxed_total * TEMPERATURE), entropy))


@kernel
def _train_one(widths: np.ndarray, arrays: tuple, n_variants: int, decay: float, settings: tuple) -> None:
    (evidence, local, shared, fit), (n_steps, n_pairs, rate, key) = arrays, settings
    size, n_rows = shared.shape[1], local.shape[2]
    work, odds = np.zeros((_SHARED + size, TILE), np.float32), np.zeros((len(local), 2, TILE), np.float32)
    noise, whole = np.empty((2 * n_pairs, widths[0]), np.float32), np.zeros((4, -(-size // TILE) * TILE), np.float32)
    for i in range(4 * size):
        whole[i // size, i % size] = shared[i // size, i % size]
    network = (widths, whole[VALUE, :size], work)
    for step in range(n_steps):
        noise_key = hashed(np.uint32(key), 2 * step)
        for i in range(n_pairs * widths[0]):
            radius = math.sqrt(np.float32(-2) * math.log(_uniform(noise_key, 2 * i)))
            value = radius * math.cos(np.float32(2 * math.pi) * _uniform(noise_key, 2 * i + 1))
            noise[i // widths[0] * 2, i % widths[0]], noise[i // widths[0] * 2 + 1, i % widths[0]] = value, -value
        chosen = _select(local, n_variants, hashed(np.uint32(key), 2 * step + 1), odds)
        centre = _forward(*network, np.int64(0))
        for t in range(len(local)):
            _tile_gradients(network, (evidence[t], local[t], fit[t]), noise, centre, t == chosen // TILE)
        _logit_gradients(local, fit, odds)
        for i in range(size):
            whole[GRADIENT, i] = work[_SHARED + i, chosen % TILE]
            store(work, _SHARED + i, fill(0))
        length, unbias = rate * decay**step / (1 - DECAYS[0] ** (step + 1)), 1 / (1 - DECAYS[1] ** (step + 1))
        for t in range(len(local)):
            for row in range(n_rows):
                _adam(local[t], row, n_rows, length * (LOGIT_RATE if row == n_rows - 1 else 1), unbias)
        for row in range(whole.shape[1] // TILE):
            _adam(whole, row, whole.shape[1] // TILE, length, unbias)
    for i in range(4 * size):
        shared[i // size, i % size] = whole[i // size, i % size]


@parallel_kernel
def train(
    widths: np.ndarray,
    spans: np.ndarray,
    decay: np.ndarray,
    evidence: np.ndarray,
    local: np.ndarray,
    shared: np.ndarray,
    fit: np.ndarray,
    n_steps: int,
    n_pairs: int,
    rate: float,
    key: int,
) -> None:
    for k in numba.prange(len(spans)):
        low, high = spans[k, 0], spans[k, 0] + -(-spans[k, 1] // TILE)
        arrays = (evidence[low:high], local[low:high], shared[k], fit[low:high])
        _train_one(widths, arrays, spans[k, 1], np.float64(decay[k]), (n_steps, n_pairs, rate, key))
