"""Kernels that count bits. `Backend` states each contract."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from gwas_mpi.backend.cpu import tiles
from gwas_mpi.backend.cpu.products import aligned_bytes
from gwas_mpi.backend.cpu.tiles import PAIR_COLUMNS, PAIR_ROWS
from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, MISSING
from gwas_mpi.jit import kernel, parallel_kernel

_N_PAIRS = PAIR_ROWS * PAIR_COLUMNS


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, b, signature, values: b.ctpop(values[0])


@kernel
def _count_row(words: np.ndarray, mask: np.ndarray, n_kept: int, out: np.ndarray) -> None:
    n_low = n_high = n_both = 0
    for i in range(len(words)):
        low, high = words[i] & mask[i], (words[i] >> np.uint64(1)) & mask[i]
        n_low, n_high, n_both = n_low + popcount(low), n_high + popcount(high), n_both + popcount(low & high)
    out[HOM_ALT], out[MISSING] = n_kept - n_low - n_high + n_both, n_low - n_both
    out[HET], out[HOM_REF] = n_high - n_both, n_both


@parallel_kernel
def count_codes(words: np.ndarray, masks: np.ndarray, n_kept: np.ndarray, out: np.ndarray) -> None:
    for j in numba.prange(len(words)):
        for m in range(len(masks)):
            _count_row(words[j], masks[m], n_kept[m], out[m, j])


@kernel
def _scan(bits: np.ndarray, start: int, stop: int, limit: int, task: int, n_tasks: int, out: np.ndarray) -> int:
    (n_words, n_samples), found = bits.shape, 0
    others = aligned_bytes(8 * n_words * PAIR_COLUMNS).view(np.uint64).reshape(n_words, PAIR_COLUMNS)
    own, distance = np.zeros((stop - start + PAIR_ROWS, n_words), np.uint64), np.empty(_N_PAIRS + 1, np.int64)
    for w in range(n_words):
        for i in range(start, stop):
            own[i - start, w] = bits[w, i]
    for first in range(start + task * PAIR_COLUMNS, n_samples, n_tasks * PAIR_COLUMNS):
        for w in range(n_words):
            for j in range(PAIR_COLUMNS):
                others[w, j] = bits[w, min(first + j, n_samples - 1)]
        for low in range(start, min(stop, first + PAIR_COLUMNS), PAIR_ROWS):
            rows = np.int64(own.ctypes.data) + 8 * n_words * (low - start)
            tiles.distances((rows, others.ctypes.data, n_words, distance.ctypes.data))
            for cell in range(_N_PAIRS if distance[_N_PAIRS] < limit else 0):
                i, j = low + cell // PAIR_COLUMNS, first + cell % PAIR_COLUMNS
                if distance[cell] < limit and i < min(j, stop) and j < n_samples:
                    if found < len(out):
                        out[found, 0], out[found, 1] = i, j
                    found += 1
    return found


@parallel_kernel
def close_pairs(bits: np.ndarray, start: int, stop: int, limit: int, out: np.ndarray, found: np.ndarray) -> None:
    """Thread t counts its pairs in found[t], and writes those that fit to out[t]."""
    for task in numba.prange(len(out)):
        found[task] = _scan(bits, start, stop, limit, np.int64(task), len(out), out[task])
