"""Genotypes that come as a plain matrix, put in the forms that kernels take."""

import numba
import numpy as np

from gwas_mpi.backend.layout import CHUNK, HET, HOM_ALT, HOM_REF, LEVEL, MISSING, aligned_empty, padded
from gwas_mpi.errors import GwasError
from gwas_mpi.jit import kernel, parallel_kernel

_PANEL = 256
"""Variants at a time. With 256 samples, their bytes stay in the first-level cache while they are transposed."""
_ROWS_AT_A_TIME = 32
"""Of a row-major matrix, whose columns are read across them. Their levels fill one cache line of a variant."""


def encode(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Packed rows if `matrix` [n_samples, n_variants] holds only 0, 1, 2 and NaN, and else int16 levels.

    Unless all values are dosages, from 0 to 2, each column's range is stretched over that interval. Also returns the
    alleles in one unit of each column.
    """
    n_samples, n_variants = matrix.shape
    n_padded = padded(n_samples)
    if matrix.dtype not in (np.float64, np.float32, np.int8, np.uint8, np.int64):
        matrix = matrix.astype(np.float64)
    codes = aligned_empty((n_variants, n_padded // 4), np.uint8)
    scale = np.ones(n_variants)
    if _pack(matrix, codes) == 0:
        return codes, scale
    # fmin and fmax pass over NaN, so only a column that is all missing gives one.
    low = np.nan_to_num(np.fmin.reduce(matrix).astype(float), posinf=np.inf, neginf=-np.inf)
    high = np.nan_to_num(np.fmax.reduce(matrix).astype(float), posinf=np.inf, neginf=-np.inf)
    is_finite = np.isfinite(low) & np.isfinite(high)
    if not is_finite.all():
        raise GwasError(f"column {is_finite.argmin()} of the genotypes has an infinite value")
    if low.min() < 0 or high.max() > 2 + 1e-6:  # rounding may leave a dosage just above 2
        scale = 2 / np.where(high > low, high - low, 1)
    else:
        low[:] = 0
    levels = aligned_empty((n_variants, n_padded), np.int16)
    levels[:, n_samples:] = 0
    step = n_samples if matrix.flags.f_contiguous else _ROWS_AT_A_TIME
    _round(matrix, low, scale * LEVEL, step, levels)
    return levels, scale


@kernel
def _pack_chunk(matrix: np.ndarray, first: int, out: np.ndarray) -> int:
    """Packs a chunk of samples from `first`, and returns 1 at the first sign of a value that is no call."""
    tile = np.empty((CHUNK // 4, _PANEL), np.uint8)
    for start in range(0, matrix.shape[1], _PANEL):
        width = min(_PANEL, matrix.shape[1] - start)
        n_calls = 0
        n_rows = max(0, min(CHUNK, len(matrix) - first))
        tile[:] = 0
        for i in range(n_rows):
            row = matrix[first + i, start:]
            target = tile[i // 4]
            shift = 2 * (i % 4)
            for j in range(width):
                x = row[j]
                n_calls += (x == 0) | (x == 1) | (x == 2) | (x != x)
                target[j] |= (HOM_REF if x == 0 else HET if x == 1 else HOM_ALT if x == 2 else MISSING) << shift
        if n_calls < n_rows * width:
            return 1
        for j in range(width):
            target = out[start + j, first // 4 :]
            for i in range(CHUNK // 4):
                target[i] = tile[i, j]
    return 0


@parallel_kernel
def _pack(matrix: np.ndarray, out: np.ndarray) -> int:
    n_failed = 0
    for chunk in numba.prange(out.shape[1] // (CHUNK // 4)):
        n_failed += _pack_chunk(matrix, CHUNK * np.int64(chunk), out)
    return n_failed


@kernel
def _round(matrix: np.ndarray, low: np.ndarray, factor: np.ndarray, step: int, out: np.ndarray) -> None:
    """Reads `step` samples at a time."""
    for first in range(0, len(matrix), step):
        for j in range(matrix.shape[1]):
            source = matrix[first : first + step, j]
            target = out[j, first:]
            shift = low[j]
            scale = factor[j]
            for i in range(len(source)):
                x = source[i]
                target[i] = np.int32(-1.0 if x != x else (x - shift) * scale + 0.5)
