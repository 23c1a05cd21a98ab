"""Kernels that count bits. `Backend` states each contract."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, MISSING
from gwas_mpi.jit import kernel, parallel_kernel


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, b, signature, values: b.ctpop(values[0])


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """Of a word that is not 0."""

    def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return b.cttz(values[0], context.get_constant(numba.boolean, True))

    return numba.int64(numba.uint64), lower


@kernel
def _count_row(words: np.ndarray, mask: np.ndarray, n_kept: int, out: np.ndarray) -> None:
    n_low = n_high = n_both = 0
    for i in range(len(words)):
        low, high = words[i] & mask[i], (words[i] >> np.uint64(1)) & mask[i]
        n_low += popcount(low)
        n_high += popcount(high)
        n_both += popcount(low & high)
    out[HOM_ALT] = n_kept - n_low - n_high + n_both
    out[MISSING] = n_low - n_both
    out[HET] = n_high - n_both
    out[HOM_REF] = n_both


@parallel_kernel
def count_codes(words: np.ndarray, masks: np.ndarray, n_kept: np.ndarray, out: np.ndarray) -> None:
    for j in numba.prange(len(words)):
        for m in range(len(masks)):
            _count_row(words[j], masks[m], n_kept[m], out[m, j])
