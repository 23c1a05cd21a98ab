"""Greedy coordinate descent: score every step, reduce to the best, update. `DescentKernels` has the formulas."""

import numba
import numpy as np

from gwas_mpi.backend.descent import NEWCOMER, PLACE_BITS
from gwas_mpi.jit import fast_kernel, kernel, parallel_kernel

_WHOLE = 1 << PLACE_BITS
"""Marks the key of a whole group's step."""
_PLACES = _WHOLE - 1
"""The bits of a key that hold its place."""
_TINY = 1e-300
"""Stands in for a curvature of 0, as a divisor."""


@kernel
def _key(gain: float, place: int) -> int:
    """Orders as positive gains do, and then by the lowest place. An integer maximum vectorises."""
    high_bits = int(np.float64(gain).view(np.int64)) & ~(_WHOLE | _PLACES)
    return high_bits | (_PLACES - place)


@kernel
def _soft(value: float, threshold: float) -> float:
    return value - min(max(value, -threshold), threshold)


@kernel
def _lone_step(b: float, g: float, h: float, inverse: float, l1: float) -> tuple[float, float]:
    """The new effect, and the gain."""
    new = _soft(b + g * inverse, l1 * inverse)
    gain = (new - b) * (g - 0.5 * h * (new - b)) - l1 * (abs(new) - abs(b))
    return new, gain * (NEWCOMER if b == 0 else 1.0)


@kernel
def _member_step(b: float, g: float, h: float, l1: float, l2: float, radius: float) -> tuple[float, float]:
    """The same for one coordinate of an open group."""
    inverse = 1 / radius
    pull = _soft(g, l1) if b == 0 else g - (l1 if b > 0 else -l1) - l2 * b * inverse
    curvature = h + l2 * inverse * max(1 - (b * inverse) ** 2, 0.0)
    new = b + pull / max(curvature, _TINY)
    new = b if h == 0 else 0.0 if new * b < 0 else new
    growth = (new - b) * (new + b)  # of R^2, and then of R, without cancellation
    growth /= np.sqrt(max(radius**2 + growth, 0.0)) + radius
    return new, (new - b) * (g - 0.5 * h * (new - b)) - l1 * (abs(new) - abs(b)) - l2 * growth


@fast_kernel
def _measure(b: np.ndarray, g: np.ndarray, first: int, stop: int, bound: float, l1: float) -> tuple[float, float]:
    """R and |u| of a group."""
    squares = pull = 0.0
    for j in range(np.uint64(first), np.uint64(stop)):
        squares += b[j] ** 2
        pull += _soft(bound * b[j] + g[j], l1) ** 2
    return np.sqrt(squares), np.sqrt(pull)


@kernel
def _best_alone(b: np.ndarray, g: np.ndarray, h: np.ndarray, inverse: np.ndarray, l1: np.ndarray) -> int:
    best = 0
    for j in range(len(b)):
        _, gain = _lone_step(b[j], g[j], h[j], inverse[j], l1[j])
        best = max(best, _key(gain, j))
    return best


@fast_kernel
def _best_in_groups(b: np.ndarray, g: np.ndarray, work: np.ndarray, size: np.ndarray, groups: np.ndarray) -> int:
    best = 0
    h = work[0]
    l1s = work[2]
    l2s = work[3]
    bounds = work[4]
    for first in groups:
        stop = first + size[first]
        l1 = l1s[first]
        l2 = l2s[first]
        bound = bounds[first]
        radius, pull = _measure(b, g, first, stop, bound, l1)
        gain = max(pull - l2, 0.0) ** 2 / (2 * bound)
        if radius > 0:
            factor = (1 - l2 / pull) / bound if pull > l2 else 0.0
            new_radius = max(pull - l2, 0.0) / bound
            gain = l2 * (radius - new_radius)
            for j in range(np.uint64(first), np.uint64(stop)):
                new = factor * _soft(bound * b[j] + g[j], l1)
                gain += (new - b[j]) * (g[j] - 0.5 * bound * (new - b[j])) - l1 * (abs(new) - abs(b[j]))
                _, member_gain = _member_step(b[j], g[j], h[j], l1, l2, radius)
                best = max(best, _key(member_gain, np.int64(j)))
        best = max(best, _key(gain, first) | _WHOLE)
    return best


@kernel
def _descend(
    hessian: np.ndarray, size: np.ndarray, shares: np.ndarray, state: tuple, settings: np.ndarray, max_updates: int
) -> None:
    b, g, stretch = state
    n = len(size)
    work = np.zeros((6, n))
    first_of = np.empty(n, np.int64)
    groups = np.empty(n, np.int64)
    n_groups = 0
    h, inverse, l1, l2, bounds, new = work[0], work[1], work[2], work[3], work[4], work[5]
    first = 0
    largest = _TINY
    for j in range(n):
        first = j if size[j] else first
        first_of[j] = first
        h[j] = hessian[j * n + j] * stretch[j] ** 2
        l1[j], l2[j] = settings[0] * shares[j, 0], settings[0] * shares[j, 1]
        inverse[j] = 1 / h[j] if size[j] == 1 and h[j] > 0 else 0.0
        row_sum = 0.0
        for k in range(first, first + size[first]):
            row_sum += abs(hessian[j * n + k]) * stretch[k] * stretch[j]
        bounds[first] = max(bounds[first], row_sum)
        largest = max(largest, row_sum)
        if size[first] > 1 and j == first + size[first] - 1 and bounds[first] > 0:
            groups[n_groups] = first
            n_groups += 1
    tolerance = settings[1]
    least = _key(tolerance**2 / (2 * largest), np.int64(0)) | _WHOLE
    groups = groups[:n_groups]

    for _ in range(max_updates):
        best = _best_alone(b, g, h, inverse, l1)
        if n_groups:
            best = max(best, _best_in_groups(b, g, work, size, groups))
        if best <= least:
            break
        low = _PLACES - (best & _PLACES)
        first = first_of[low]
        high = low + 1
        if size[first] == 1:
            new[low] = _lone_step(b[low], g[low], h[low], inverse[low], l1[low])[0]
        else:
            radius, pull = _measure(b, g, first, first + size[first], bounds[first], l1[low])
            if best & _WHOLE:
                high = first + size[first]
                factor = (1 - l2[low] / pull) / bounds[low] if pull > l2[low] else 0.0
                for j in range(low, high):
                    new[j] = factor * _soft(bounds[low] * b[j] + g[j], l1[j])
            else:
                new[low] = _member_step(b[low], g[low], h[low], l1[low], l2[low], radius)[0]
        for j in range(low, high):
            if new[j] != b[j]:
                row = hessian[j * n :]
                moved = (new[j] - b[j]) * stretch[j]
                b[j] = new[j]
                for k in range(n):
                    g[k] -= moved * stretch[k] * row[k]


@parallel_kernel
def descend(
    hessians: np.ndarray,
    offsets: np.ndarray,
    edges: np.ndarray,
    size: np.ndarray,
    shares: np.ndarray,
    models: np.ndarray,
    settings: np.ndarray,
    state: np.ndarray,
    max_updates: int,
) -> None:
    for task in numba.prange(len(models)):
        model = models[task]
        low, high = edges[model], edges[model + 1]
        _descend(
            hessians[offsets[model] :],
            size[low:high],
            shares[low:high],
            (state[0, low:high], state[1, low:high], state[2, low:high]),
            settings[model],
            max_updates,
        )
