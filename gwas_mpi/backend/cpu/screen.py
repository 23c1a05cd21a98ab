"""Entry lambdas from a pass over the genotypes; `DescentKernels.screen` has the formulas."""

import numba
import numpy as np

from gwas_mpi.backend.layout import UNIT
from gwas_mpi.jit import kernel, parallel_kernel

_NEWTON_TOLERANCE = 1e-10
"""Of a step, relative to the entry lambda: far finer than the float32 that is returned."""
_FLOOR_MARGIN = 1e-6
"""A group is tried just below the floor, so that one whose lambda rounds up to it in float32 is not lost."""


@kernel
def _newton_step(a: np.ndarray, first: int, stop: int, l1: float, l2: float, entry: float) -> float:
    """Towards the root of |S(a, l1 entry)| - l2 entry, which is convex and falls; 0 at or beyond the root."""
    total = squares = 0.0
    for j in range(first, stop):
        excess = max(a[j] - l1 * entry, 0.0)
        total += excess
        squares += excess**2
    length = np.sqrt(squares)
    return (length - l2 * entry) / (l1 * total / length + l2) if length > l2 * entry else 0.0


@kernel
def _screen_row(products: tuple, unit: float, total: int, variants: tuple, floor: float, out: np.ndarray) -> None:
    sums, missed = products
    terms, edges, shares = variants
    a = np.empty(sums.shape[1])
    low = sums[0]
    high = sums[-1]
    mean, scale, gap, slack = terms[0], terms[1], terms[2], terms[3]
    precise = len(sums) - 1  # 1 with two slices, and 0 with one
    for j in range(len(a)):
        a[j] = (low[j] + 256 * precise * high[j]) * (1 / UNIT) - mean[j] * total
    for counted in missed:
        for j in range(len(a)):
            a[j] += 256 * gap[j] * counted[j]
    for j in range(len(a)):
        a[j] = unit * scale[j] * (abs(a[j]) + precise * slack[j])
    if len(out) == len(a):
        for j in range(len(a)):
            out[j] = a[j]
        return
    for group in range(len(out)):
        first, stop = edges[group] - edges[0], edges[group + 1] - edges[0]
        l1, l2 = shares[group, 0], shares[group, 1]
        entry = a[first] if stop == first + 1 else 0.0
        if stop > first + 1 and _newton_step(a, first, stop, l1, l2, floor * (1 - _FLOOR_MARGIN)) > 0:
            step = 1.0
            while step > _NEWTON_TOLERANCE * entry:
                step = _newton_step(a, first, stop, l1, l2, entry)
                entry += step
        out[group] = entry


@parallel_kernel
def screen(
    sums: np.ndarray,
    missed: np.ndarray,
    scale: np.ndarray,
    total: np.ndarray,
    terms: np.ndarray,
    edges: np.ndarray,
    shares: np.ndarray,
    floors: np.ndarray,
    out: np.ndarray,
) -> None:
    """`terms` is the first array of `Screened`, transposed. A group below the floor may be given 0."""
    n_slices = len(sums) // len(out)
    for task in numba.prange(len(out)):
        k = np.int64(task)
        products = (sums[k * n_slices : (k + 1) * n_slices], missed[k : k + 1])
        _screen_row(products, scale[k], total[k], (terms, edges, shares), floors[k], out[k])
