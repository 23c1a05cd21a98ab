"""Products with the two features of dosages. `NetworkKernels` states the contracts."""

import numba
import numpy as np

from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.jit import fast_kernel, parallel_kernel

_RUN = 2048
"""Samples that are summed in float32."""
_PANEL = 16
"""Variants that het_mean a run of the rows while it is in the cache."""


@fast_kernel
def _features(level: np.int16, mean: np.float32, het_mean: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    one = np.float32(1)
    dosage = np.float32(level) * np.float32(1 / LEVEL)
    called = one if level >= 0 else np.float32(0)
    return called * (dosage - mean), called * (one - het_mean - abs(dosage - one)), called


@fast_kernel
def _dot(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> tuple[np.float32, np.float32]:
    with_y = with_z = np.float32(0)
    for i in range(len(x)):
        with_y += x[i] * y[i]
        with_z += x[i] * z[i]
    return with_y, with_z


@fast_kernel
def _sum_panel(levels: np.ndarray, centre: np.ndarray, rows: np.ndarray, out: np.ndarray, first: int) -> None:
    decoded = np.empty((6, _RUN), np.float32)
    a, d, aa, ad, dd, called = decoded[0], decoded[1], decoded[2], decoded[3], decoded[4], decoded[5]
    for start in range(0, levels.shape[1], _RUN):
        for j in range(first, min(first + _PANEL, len(levels))):
            variant = levels[j, start : start + _RUN]
            mean = centre[j, 0]
            het_mean = centre[j, 1]
            for i in range(len(variant)):
                a[i], d[i], called[i] = _features(variant[i], mean, het_mean)
            if len(out) > 2:
                for i in range(len(variant)):
                    aa[i], ad[i], dd[i] = a[i] * a[i], a[i] * d[i], d[i] * d[i]
            for k in range(len(rows)):
                for place in range(0, len(out), 2):
                    one, other = _dot(rows[k, start : start + _RUN], decoded[place], decoded[place + 1])
                    out[place, k, j] += one
                    out[place + 1, k, j] += other


@parallel_kernel
def sums(levels: np.ndarray, centre: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for panel in numba.prange(-(-len(levels) // _PANEL)):
        _sum_panel(levels, centre, rows, out, np.int64(panel) * _PANEL)


@fast_kernel
def _combine_run(
    levels: np.ndarray, centre: np.ndarray, index: np.ndarray, effects: np.ndarray, out: np.ndarray, start: int
) -> None:
    target = out[start : start + _RUN]
    for k in range(len(index)):
        variant = levels[index[k], start:]
        mean = centre[index[k], 0]
        het_mean = centre[index[k], 1]
        additive = effects[k, 0]
        dominance = effects[k, 1]
        for i in range(len(target)):
            a, d, _ = _features(variant[i], mean, het_mean)
            target[i] += additive * a + dominance * d


@parallel_kernel
def combine(levels: np.ndarray, centre: np.ndarray, index: np.ndarray, effects: np.ndarray, out: np.ndarray) -> None:
    for run in numba.prange(-(-len(out) // _RUN)):
        _combine_run(levels, centre, index, effects, out, np.int64(run) * _RUN)
