"""A single-effect network's forward and backward passes, for sixteen variants at a time. `Networks` has the layout."""

from typing import Any

import numba
import numpy as np

from gwas_mpi.backend.cpu.lanes import exp, fill, fma, load, maximum, store
from gwas_mpi.limits import MAX_LAYERS, MAX_WIDTH

_UNITS = MAX_LAYERS * MAX_WIDTH
"""The scratch array begins with this many rows of the units' values, at each of x = -1, 0 and 1. Then come:"""
DELTA = 3 * _UNITS
"""The derivatives in the units' inputs."""
WEIGHTS = DELTA + _UNITS
"""The drawn weights."""
SPREADS = WEIGHTS + MAX_WIDTH
"""Their standard deviations."""
SHARED = SPREADS + MAX_WIDTH
"""Each lane's gradient in the shared parameters."""


def inlined(function: Any) -> Any:
    return numba.njit(function, error_model="numpy", forceinline=True, _nrt=False)


@inlined
def _tanh(x: Any) -> Any:
    return 2 / (exp(maximum(x, -15) * -2) + 1) - 1  # tanh(-15) is -1 in float32, and exp must not overflow


@inlined
def forward(widths: np.ndarray, shared: np.ndarray, work: np.ndarray, x: int) -> Any:
    below = (x + 1) * _UNITS
    at = np.int64(widths[0])
    for h in range(widths[0]):
        store(work, below + h, _tanh(fma(load(work, WEIGHTS + h), x, shared[h])))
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


@inlined
def backward(widths: np.ndarray, shared: np.ndarray, work: np.ndarray, x: int, slope: Any, chosen: bool) -> None:
    """Carries `slope`, the derivative in f(x), to the first layer's inputs; and if `chosen`, to the shared rows."""
    units = (x + 1) * _UNITS
    top = (len(widths) - 1) * MAX_WIDTH
    at = len(shared) - widths[-1]
    for h in range(widths[-1]):
        value = load(work, units + top + h)
        store(work, DELTA + top + h, slope * shared[at + h] * (1 - value * value))
        if chosen:
            store(work, SHARED + at + h, fma(slope, value, load(work, SHARED + at + h)))
    for layer in range(len(widths) - 1, 0, -1):
        n_below = widths[layer - 1]
        top -= MAX_WIDTH
        at -= widths[layer] * (n_below + 1)
        for i in range(n_below + 1):
            total = fill(0)
            value = load(work, units + top + i) if i < n_below else fill(1)
            for h in range(widths[layer]):
                place = at + h * (n_below + 1) + i
                delta = load(work, DELTA + top + MAX_WIDTH + h)
                total = fma(delta, shared[place], total)
                if chosen:
                    store(work, SHARED + place, fma(delta, value, load(work, SHARED + place)))
            if i < n_below:
                store(work, DELTA + top + i, total * (1 - value * value))
    if chosen:
        for h in range(widths[0]):
            store(work, SHARED + h, load(work, SHARED + h) + load(work, DELTA + h))
