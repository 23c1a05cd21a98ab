"""The coordinate sweep over one block; `Backend.sweep` has the formulas. Each vector lane is one model."""

import numba
import numpy as np

from gwas_mpi.backend.cpu.lanes import N_LANES, exp, fill, fma, load, sqrt, store
from gwas_mpi.backend.cpu.products import aligned_bytes
from gwas_mpi.backend.layout import BLOCK, UNIT
from gwas_mpi.jit import fast_kernel, kernel, parallel_kernel

_ODDS, _SLAB, _EXPONENT, _RESIDUAL_VARIANCE, _STEP_LENGTH = range(5)
"""The columns of `SweepModels.prior`."""
_EFFECTS_ROW, _DESIGN, _LEFT_OUT = range(3)
"""The columns of `SweepModels.index`."""


@kernel
def _ascend(work: np.ndarray, prior: np.ndarray, correlation: np.ndarray, log_variance: np.ndarray, n: int) -> None:
    """`n` sweeps. Reads z and u before any change and norm^2 from work[0:3]; leaves the change in u in work[3]."""
    first_z, first_u, shrinkage, change, odds = work[0], work[1], work[2], work[3], work[4]
    n_variants = len(log_variance)
    residual_variance = load(prior, _RESIDUAL_VARIANCE)
    for j in range(n_variants):
        slab = load(prior, _SLAB) * exp(load(prior, _EXPONENT) * log_variance[j])
        ratio = slab * load(shrinkage, j) / residual_variance
        store(shrinkage, j, ratio / (ratio + 1))
        store(odds, j, load(prior, _ODDS) * sqrt(ratio + 1))
    curvature = -0.5 / residual_variance
    for visit in range(n):
        # Four variants share each load of the changes, and then settle among themselves. a to d are their sums of
        # correlation * change over the even variants, and e to h over the odd ones.
        for j in range(0, n_variants, 4):
            a = b = c = d = e = f = g = h = fill(0)
            row_a, row_b, row_c, row_d = correlation[j], correlation[j + 1], correlation[j + 2], correlation[j + 3]
            for half in range((n_variants + 1 if visit else j) // 2):
                i = np.uint64(2 * half)
                k = i + np.uint64(1)
                x, y = load(change, i), load(change, k)
                a, b, c, d = fma(x, row_a[i], a), fma(x, row_b[i], b), fma(x, row_c[i], c), fma(x, row_d[i], d)
                e, f, g, h = fma(y, row_a[k], e), fma(y, row_b[k], f), fma(y, row_c[k], g), fma(y, row_d[k], h)
            a, b, c, d = a + e, b + f, c + g, d + h
            for v in range(j, min(j + 4, n_variants)):
                before = load(change, v)
                z = load(first_z, v) + load(first_u, v) + before - a
                mean = load(shrinkage, v) * z
                after = mean / fma(load(odds, v), exp(mean * z * curvature), 1) - load(first_u, v)
                store(change, v, after)
                moved = after - before
                row = correlation[v]
                # The sums move up by one, so that `a` is always the next variant's.
                a, b, c = fma(moved, row[(v + 1) % BLOCK], b), fma(moved, row[(v + 2) % BLOCK], c), d
                c = fma(moved, row[(v + 3) % BLOCK], c)


@kernel
def _gradient(
    sums: np.ndarray, scale: float, total: int, mean: np.ndarray, loadings: np.ndarray, start: int, drift: np.ndarray
) -> np.ndarray:
    """x'r - loadings . drift for one model, from its slices' sums."""
    gradient = np.zeros(len(mean), np.float32)
    for s in range(len(sums)):
        weight = scale * 256.0**s / UNIT
        shift = scale * total if s == 0 else 0.0
        row = sums[s]
        for j in range(len(mean)):
            gradient[j] += weight * row[j] - shift * mean[j]
    for c in range(len(drift)):
        drift_c = drift[c]
        loading = loadings[c, start:]
        for j in range(len(mean)):
            gradient[j] -= drift_c * loading[j]
    return gradient


@fast_kernel
def _inner(x: np.ndarray, y: np.ndarray) -> float:
    total = np.float32(0)
    for j in range(len(x)):
        total += x[j] * y[j]
    return float(total)


@kernel
def _sweep_models(inputs: tuple, variants: tuple, models: tuple, update: tuple, low: int, high: int) -> None:
    sums, scale, total, correlation, start, segment, n_sweeps = inputs
    means, log_variance, norms, loadings = variants
    effects, drift, index, prior = models
    digits, digit_scale, offset = update
    n_variants = sums.shape[1]
    n_slices = len(sums) // len(index)
    stop = start + n_variants
    mean = means[start:stop]
    work = aligned_bytes(4 * 5 * BLOCK * N_LANES).view(np.float32).reshape(5, BLOCK, N_LANES)
    work[:] = 0
    lane_prior = np.ones((4, N_LANES), np.float32)
    for model in range(low, high):
        lane = model - low
        design = index[model, _DESIGN]
        own = sums[model * n_slices : (model + 1) * n_slices]
        gradient = _gradient(own, scale[model], total[model], mean, loadings[design], start, drift[model])
        norm = norms[design, start:stop]
        effect = effects[index[model, _EFFECTS_ROW], start:stop]
        for p in range(4):
            lane_prior[p, lane] = prior[model, p]
        if index[model, _LEFT_OUT] == segment:
            lane_prior[_SLAB, lane] = 0
        for j in range(n_variants):
            gradient[j] = gradient[j] / norm[j] if norm[j] > 0 else np.float32(0)
        for j in range(n_variants):
            z = gradient[j]
            u = norm[j] * effect[j]
            square_norm = norm[j] * norm[j]
            work[0, j, lane] = z
            work[1, j, lane] = u
            work[2, j, lane] = square_norm
    _ascend(work, lane_prior, correlation, log_variance[start:stop], n_sweeps)
    change = np.empty(n_variants, np.float32)
    for model in range(low, high):
        lane = model - low
        design = index[model, _DESIGN]
        norm = norms[design, start:stop]
        effect = effects[index[model, _EFFECTS_ROW], start:stop]
        rounded = digits[model]
        step = prior[model, _STEP_LENGTH]
        peak = np.float32(1e-20)  # a change of 0 needs a scale too
        for j in range(n_variants):
            change[j] = step * work[3, j, lane] / norm[j] if norm[j] > 0 else np.float32(0)
        for j in range(n_variants):
            peak = max(peak, abs(change[j]))
        unit = peak / np.float32(127)
        inverse = np.float32(127) / peak
        for j in range(n_variants):
            digit = np.rint(change[j] * inverse)
            rounded[j] = digit
            change[j] = digit * unit
            effect[j] += change[j]
        digit_scale[model] = -unit / UNIT
        offset[model] = _inner(change, mean)
        for c in range(drift.shape[1]):
            drift[model, c] -= _inner(change, loadings[design, c, start:stop])


@parallel_kernel
def sweep(
    sums: np.ndarray,
    scale: np.ndarray,
    total: np.ndarray,
    correlation: np.ndarray,
    start: int,
    segment: int,
    n_sweeps: int,
    mean: np.ndarray,
    log_variance: np.ndarray,
    norm: np.ndarray,
    loadings: np.ndarray,
    effects: np.ndarray,
    drift: np.ndarray,
    index: np.ndarray,
    prior: np.ndarray,
    digits: np.ndarray,
    digit_scale: np.ndarray,
    offset: np.ndarray,
) -> None:
    for task in numba.prange(-(-len(index) // N_LANES)):
        low = np.int64(task) * N_LANES
        _sweep_models(
            (sums, scale, total, correlation, start, segment, n_sweeps),
            (mean, log_variance, norm, loadings),
            (effects, drift, index, prior),
            (digits, digit_scale, offset),
            low,
            min(low + N_LANES, len(index)),
        )
