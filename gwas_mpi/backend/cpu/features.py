"""Products with the two features of dosages. `NetworkKernels` states the contracts."""

import numba
import numpy as np

from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.jit import fast_kernel, parallel_kernel

_RUN = 2048
"""Samples that are summed in float32."""


@fast_kernel
def _features(level: np.int16, mean: np.float32, share: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    one, dosage = np.float32(1), np.float32(level) * np.float32(1 / LEVEL)
    called = one if level >= 0 else np.float32(0)
    return called * (dosage - mean), called * (one - share - abs(dosage - one)), called


@fast_kernel
def _sum_variant(levels: np.ndarray, centre: np.ndarray, rows: np.ndarray, out: np.ndarray, j: int) -> None:
    mean, share = centre[j, 0], centre[j, 1]
    for start in range(0, levels.shape[1], _RUN):
        own = levels[j, start : start + _RUN]
        for k in range(len(rows)):
            row = rows[k, start:]
            s0 = s1 = s2 = s3 = s4 = s5 = np.float32(0)
            for i in range(len(own)):
                a, d, called = _features(own[i], mean, share)
                ra, rd = row[i] * a, row[i] * d
                s0, s1, s2, s3, s4, s5 = s0 + ra, s1 + rd, s2 + ra * a, s3 + ra * d, s4 + rd * d, s5 + row[i] * called
            for place, value in enumerate((s0, s1, s2, s3, s4, s5)):
                out[place, k, j] += value


@parallel_kernel
def sums(levels: np.ndarray, centre: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for j in numba.prange(len(levels)):
        _sum_variant(levels, centre, rows, out, np.int64(j))


@fast_kernel
def _combine_run(
    levels: np.ndarray, centre: np.ndarray, index: np.ndarray, effects: np.ndarray, out: np.ndarray, start: int
) -> None:
    target = out[start : start + _RUN]
    for k in range(len(index)):
        own, mean, share = levels[index[k], start:], centre[index[k], 0], centre[index[k], 1]
        additive, dominance = effects[k, 0], effects[k, 1]
        for i in range(len(target)):
            a, d, _ = _features(own[i], mean, share)
            target[i] += additive * a + dominance * d


@parallel_kernel
def combine(levels: np.ndarray, centre: np.ndarray, index: np.ndarray, effects: np.ndarray, out: np.ndarray) -> None:
    for run in numba.prange(-(-len(out) // _RUN)):
        _combine_run(levels, centre, index, effects, out, np.int64(run) * _RUN)
