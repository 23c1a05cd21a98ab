"""Trains single-effect networks, sixteen variants at a time. `NetworkKernels.train_networks` has the formulas."""

import math
from typing import Any

import numba
import numpy as np

from gwas_mpi.backend.cpu.lanes import exp, fill, fma, load, maximum, sqrt, store
from gwas_mpi.backend.cpu.layers import DELTA, SHARED, SPREADS, WEIGHTS, backward, forward, inlined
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
from gwas_mpi.streams import hashed

_LEAST_LOG_ODDS = -30
"""Against the best variant. Odds this low count for nothing in a float32 sum."""


@inlined
def _uniform(key: np.uint32, counter: int) -> np.float32:
    """From 23 random bits, and never 0 or 1."""
    return (np.float32(hashed(key, counter) >> 9) + np.float32(0.5)) * np.float32(2.0**-23)


@inlined
def _tile_gradients(network: tuple, tile: tuple, noise: np.ndarray, centre: Any, chosen: bool) -> None:
    widths, shared, work = network
    evidence, local, fit = tile
    width = widths[0]
    gradient = local[GRADIENT]
    share = 1 / len(noise)
    divergence = fill(0)
    misfit = fill(0)
    mean_a = fill(0)
    mean_d = fill(0)
    for h in range(width):
        mean = load(local, h)
        log_spread = load(local, width + h)
        spread = exp(log_spread)
        divergence = fma(spread * spread + mean * mean - 1, 0.5, divergence - log_spread)
        store(work, SPREADS + h, spread)
        store(gradient, h, 0 - mean)
        store(gradient, width + h, 1 - spread * spread)
    for draw in range(len(noise)):
        for h in range(width):
            store(work, WEIGHTS + h, fma(load(work, SPREADS + h), noise[draw, h], load(local, h)))
        a, d = fill(0), fill(0)
        for side in range(2):
            effect = forward(widths, shared, work, 2 * side - 1) - centre
            a, d = fma(effect, load(evidence, 2 + side), a), fma(effect, load(evidence, 4 + side), d)
        left_a, left_d = load(evidence, 0) - a, load(evidence, 1) - d
        misfit = misfit + left_a * left_a + left_d * left_d
        mean_a = mean_a + a
        mean_d = mean_d + d
        low = (left_a * load(evidence, 2) + left_d * load(evidence, 4)) * share
        high = (left_a * load(evidence, 3) + left_d * load(evidence, 5)) * share
        for x in range(-1, 2, 1 if chosen else 2):
            slope_at_x = low if x < 0 else high if x > 0 else 0 - low - high
            backward(widths, shared, work, x, slope_at_x, chosen)
            for h in range(width):
                slope = load(work, DELTA + h) * x
                store(gradient, h, load(gradient, h) + slope)
                moved = load(work, SPREADS + h) * noise[draw, h]
                store(gradient, width + h, fma(slope, moved, load(gradient, width + h)))
    store(fit, MISFIT, misfit * (share / 2))
    store(fit, MEAN, mean_a * share)
    store(fit, MEAN + 1, mean_d * share)
    store(fit, DIVERGENCE, divergence)


@inlined
def _adam(state: np.ndarray, row: int, n_rows: int, rate: float, unbias: float) -> None:
    gradient = load(state, GRADIENT * n_rows + row)
    first = load(state, FIRST_MOMENT * n_rows + row) * DECAYS[0] + gradient * (1 - DECAYS[0])
    second = load(state, SECOND_MOMENT * n_rows + row) * DECAYS[1] + gradient * gradient * (1 - DECAYS[1])
    store(state, FIRST_MOMENT * n_rows + row, first)
    store(state, SECOND_MOMENT * n_rows + row, second)
    store(state, row, load(state, row) + first * rate / (sqrt(second * unbias) + EPSILON))


@inlined
def _select(local: np.ndarray, n_variants: int, key: np.uint32, odds: np.ndarray) -> int:
    """Returns the variant drawn. odds[tile] gets softmax(theta) and the relaxed draw, each up to a factor."""
    chosen = 0
    best = np.float32(-np.inf)
    peak = np.float32(-np.inf)
    for j in range(n_variants):
        logit = local[j // TILE, VALUE, -1, j % TILE]
        drawn = logit - math.log(-math.log(_uniform(key, j)))
        odds[j // TILE, 0, j % TILE] = logit
        odds[j // TILE, 1, j % TILE] = drawn
        peak = max(peak, logit)
        if drawn > best:
            chosen = j
            best = drawn
    for t in range(len(odds)):
        store(odds, 2 * t, exp(maximum(load(odds, 2 * t) - peak, _LEAST_LOG_ODDS)))
        store(odds, 2 * t + 1, exp(maximum((load(odds, 2 * t + 1) - best) * (1 / TEMPERATURE), _LEAST_LOG_ODDS)))
    for j in range(n_variants, TILE * len(odds)):
        odds[-1, 0, j % TILE] = odds[-1, 1, j % TILE] = 0
    return chosen


@inlined
def _logit_gradients(local: np.ndarray, fit: np.ndarray, odds: np.ndarray) -> None:
    last = local.shape[2] - 1
    total = 0.0
    relaxed_total = 0.0
    mean_logit = 0.0
    mean_loss = 0.0
    for t in range(len(odds)):
        for i in range(TILE):
            total += odds[t, 0, i]
            mean_logit += odds[t, 0, i] * local[t, VALUE, last, i]
            relaxed_total += odds[t, 1, i]
            mean_loss += odds[t, 1, i] * (fit[t, MISFIT, i] + fit[t, DIVERGENCE, i])
    for t in range(len(odds)):
        gain = mean_loss / relaxed_total - load(fit[t], MISFIT) - load(fit[t], DIVERGENCE)
        entropy = load(odds[t], 0) * (mean_logit / total - load(local[t], last)) * (1 / total)
        store(local[t, GRADIENT], last, fma(load(odds[t], 1) * gain, 1 / (relaxed_total * TEMPERATURE), entropy))


@kernel
def _train_one(widths: np.ndarray, arrays: tuple, n_variants: int, decay: float, settings: tuple) -> None:
    evidence, local, shared, fit = arrays
    n_steps, n_pairs, rate, key = settings
    size = shared.shape[1]
    n_rows = local.shape[2]
    work = np.zeros((SHARED + size, TILE), np.float32)
    odds = np.zeros((len(local), 2, TILE), np.float32)
    noise = np.empty((2 * n_pairs, widths[0]), np.float32)
    padded_shared = np.zeros((4, -(-size // TILE) * TILE), np.float32)
    for i in range(4 * size):
        padded_shared[i // size, i % size] = shared[i // size, i % size]
    shared_values = padded_shared[VALUE, :size]
    network = (widths, shared_values, work)
    for step in range(n_steps):
        noise_key = hashed(np.uint32(key), 2 * step)
        for i in range(n_pairs * widths[0]):
            radius = math.sqrt(np.float32(-2) * math.log(_uniform(noise_key, 2 * i)))
            value = radius * math.cos(np.float32(2 * math.pi) * _uniform(noise_key, 2 * i + 1))
            pair = i // widths[0]
            unit = i % widths[0]
            noise[2 * pair, unit] = value
            noise[2 * pair + 1, unit] = -value
        chosen = _select(local, n_variants, hashed(np.uint32(key), 2 * step + 1), odds)
        centre = forward(widths, shared_values, work, np.int64(0))  # f(0), which is the same for every variant
        for t in range(len(local)):
            _tile_gradients(network, (evidence[t], local[t], fit[t]), noise, centre, t == chosen // TILE)
        _logit_gradients(local, fit, odds)
        for i in range(size):
            padded_shared[GRADIENT, i] = work[SHARED + i, chosen % TILE]
            store(work, SHARED + i, fill(0))
        length = rate * decay**step / (1 - DECAYS[0] ** (step + 1))
        unbias = 1 / (1 - DECAYS[1] ** (step + 1))
        for t in range(len(local)):
            for row in range(n_rows):
                _adam(local[t], row, n_rows, length * (LOGIT_RATE if row == n_rows - 1 else 1), unbias)
        for row in range(padded_shared.shape[1] // TILE):
            _adam(padded_shared, row, padded_shared.shape[1] // TILE, length, unbias)
    for i in range(4 * size):
        shared[i // size, i % size] = padded_shared[i // size, i % size]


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
        n_tiles = -(-spans[k, 1] // TILE)
        low, high = spans[k, 0], spans[k, 0] + n_tiles
        arrays = (evidence[low:high], local[low:high], shared[k], fit[low:high])
        _train_one(widths, arrays, spans[k, 1], np.float64(decay[k]), (n_steps, n_pairs, rate, key))
