"""Genotypes that come as a plain matrix, put in the forms that kernels take."""

import numba
import numpy as np

from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, LEVEL, MISSING, aligned_empty, padded
from gwas_mpi.errors import GwasError
from gwas_mpi.jit import kernel, parallel_kernel

_PANEL = 256
"""Variants at a time. With 256 samples, their bytes stay in the first-level cache while they are transposed."""


def encode(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Packed rows if `matrix` [n_samples, n_variants] holds only 0, 1, 2 and NaN, and else int16 levels.

    Unless all values are dosages, from 0 to 2, each column's range is stretched over that interval. Also returns the
    alleles in one unit of each column.
    """
    (n_samples, n_variants), n_padded = matrix.shape, padded(len(matrix))
    if matrix.dtype not in (np.float64, np.float32, np.int8, np.uint8, np.int64):
        matrix = matrix.astype(np.float64)
    codes, scale = aligned_empty((n_variants, n_padded // 4), np.uint8), np.ones(n_variants)
    if _pack(matrix, codes) == 0:
        return codes, scale
    low, high = (
        np.nan_to_num(f.reduce(matrix).astype(float), posinf=np.inf, neginf=-np.inf) for f in (np.fmin, np.fmax)
    )
    if not np.isfinite([low, high]).all():
        raise GwasError(
            f"column {np.isfinite([low, high]).all(axis=0).argmin()} of the genotypes has an infinite value"
        )
    if low.min() < 0 or high.max() > 2 + 1e-6:
        scale = 2 / np.where(high > low, high - low, 1)
    else:
        low[:] = 0
    levels = aligned_empty((n_variants, n_padded), np.int16)
    levels[:, n_samples:] = 0
    _round(matrix, low, scale * LEVEL, n_samples if matrix.flags.f_contiguous else 32, levels)
    return levels, scale


@kernel
def _pack_chunk(matrix: np.ndarray, first: int, out: np.ndarray) -> int:
    """Packs 256 samples from `first`, and returns 1 at the first sign of a value that is no call."""
    tile = np.empty((64, _PANEL), np.uint8)
    for start in range(0, matrix.shape[1], _PANEL):
        width, n_calls, n_rows = min(_PANEL, matrix.shape[1] - start), 0, max(0, min(256, len(matrix) - first))
        tile[:] = 0
        for i in range(n_rows):
            row, target, shift = matrix[first + i, start:], tile[i // 4], 2 * (i % 4)
            for j in range(width):
                x = row[j]
                n_calls += (x == 0) | (x == 1) | (x == 2) | (x != x)
                target[j] |= (HOM_REF if x == 0 else HET if x == 1 else HOM_ALT if x == 2 else MISSING) << shift
        if n_calls < n_rows * width:
            return 1
        for j in range(width):
            target = out[start + j, first // 4 :]
            for i in range(64):
                target[i] = tile[i, j]
    return 0


@parallel_kernel
def _pack(matrix: np.ndarray, out: np.ndarray) -> int:
    n_failed = 0
    for chunk in numba.prange(out.shape[1] // 64):
        n_failed += _pack_chunk(matrix, 256 * np.int64(chunk), out)
    return n_failed


@kernel
def _round(matrix: np.ndarray, low: np.ndarray, factor: np.ndarray, step: int, out: np.ndarray) -> None:
    """Reads `step` samples at a time."""
    for first in range(0, len(matrix), step):
        for j in range(matrix.shape[1]):
            source, target, shift, scale = matrix[first : first + step, j], out[j, first:], low[j], factor[j]
            for i in range(len(source)):
                x = source[i]
                target[i] = np.int32(-1.0 if x != x else (x - shift) * scale + 0.5)
