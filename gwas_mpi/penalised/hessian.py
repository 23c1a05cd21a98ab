"""An approximate Hessian of a working set, with the covariates profiled out.

It only chooses steps: gradients are exact, and so the solution is. Rounding the weights and the missing calls to small
integers lets the packed kernels compute it, and it stays the exact Gram matrix of something, so never indefinite.
"""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.layout import HOM_ALT, HOM_REF, MISSING, Array, pad_samples
from gwas_mpi.penalised.problem import Regression

_ALLELE, _LEVELS = 2, 31
"""The table entry of one allele, and the highest weight. Two alleles at that weight fit in a signed byte."""
_HEAVIEST = 6
"""Weights are cut off at this many times their mean, so that the levels can tell the usual ones apart."""
_ONES = np.ones((1, 4), np.uint8)
_TILE = 8


@dataclass(frozen=True)
class Profile:
    """How the covariates' coefficients follow the variants'."""

    slopes: np.ndarray  # [n_covariates, n_variants]: each variant regressed on the covariates
    inverse: np.ndarray  # [n_covariates, n_covariates]: of the covariates' own Hessian, times the total curvature
    squares: np.ndarray  # [n_variants]: x^2 . curvature, as the Hessian has it


def approximate_hessian(
    regression: Regression, variants: np.ndarray, codes: Array, curvature: np.ndarray, out: Array
) -> Profile:
    """Writes the Hessian of `variants` to float32 `out` [n, n]. `codes` has their rows."""
    genome, basis, n = regression.genome, regression.basis, len(variants)
    backend, put, get = genome.backend, genome.backend.to_device, genome.backend.to_host
    inverse = _inverse(basis, curvature) * curvature.sum()
    if not n:
        return Profile(np.zeros((len(basis), 0)), inverse, np.zeros(0))
    unit = min(curvature.max(), _HEAVIEST * curvature.sum() / np.count_nonzero(curvature)) / _LEVELS
    levels = np.clip(np.rint(curvature / unit), curvature > 0, _LEVELS)
    total = levels.sum()

    # Counting the minor allele keeps the means small, and with them what cancels in centring.
    flipped = genome.mean[variants] > 1
    mean = _ALLELE * np.where(flipped, 2 - genome.mean[variants], genome.mean[variants])
    scale = np.where(flipped, -1, 1) * genome.scale[variants] / _ALLELE
    tables = np.full((n, 4), _ALLELE, np.uint8)
    tables[:, HOM_ALT], tables[:, HOM_REF] = 2 * _ALLELE * ~flipped, 2 * _ALLELE * flipped
    tables[:, MISSING] = np.rint(mean)
    tables, weights = put(tables), pad_samples(levels[None])
    mask = put(weights[0], np.uint8)
    centre = get(backend.dot_digits(codes, tables, backend.expand(codes[:1], put(_ONES), mask)))[0] / total

    digits = backend.quantize(regression.basis_on_device, 2, put(weights), put(np.zeros(len(basis), np.int32)))
    loadings = get(backend.dot(codes, tables, digits, put(centre)))
    loadings[0] = 0
    rounded = np.abs(levels * unit - curvature).max() > 1e-9 * unit
    slopes = (_inverse(basis, levels) if rounded else inverse / total) @ loadings
    left, right = put(np.vstack([centre, loadings]).T), put(np.vstack([total * centre, slopes]))
    row_scale, column_scale, diagonal = put(unit * scale[:, None]), put(scale), backend.empty((n,), np.float64)
    step = backend.gram_panel * min(2 + n // 1000, 4)
    for start in range(0, n, step):
        rows, earlier = slice(start, start + step), slice(0, start + step)
        gram = backend.dot_digits(codes[earlier], tables[earlier], backend.expand(codes[rows], tables[rows], mask))
        diagonal[rows] = gram[:, rows].diagonal()
        panel = left[rows] @ right[:, earlier]
        panel -= gram
        panel *= -row_scale[rows]
        panel *= column_scale[earlier]
        out[rows, earlier] = panel
        for low in range(0, start, _TILE * step):  # in tiles, which a cache can hold
            columns = slice(low, min(low + _TILE * step, start))
            out[columns, rows] = panel[:, columns].T
    squares = (get(diagonal) + total * mean * (mean - 2 * centre)) * scale**2 * unit
    slopes[0] += centre - mean
    return Profile(slopes * scale, inverse, squares)


def _inverse(basis: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of basis diag(weights) basis', leaving out directions that the weighted samples do not span."""
    scaled = basis * np.sqrt(weights)
    values, vectors = np.linalg.eigh(scaled @ scaled.T)
    kept = values > 1e-10 * values[-1]
    return vectors[:, kept] / values[kept] @ vectors[:, kept].T
