"""An approximate Hessian of a working set, with the covariates profiled out.

It only chooses steps: gradients are exact, and so the solution is. Rounding the weights and the missing calls to small
integers lets the packed kernels compute it, and it stays the exact Gram matrix of something, so never indefinite.
"""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, MISSING, Array, pad_samples
from gwas_mpi.penalised.problem import Regression

_ALLELE, _LEVELS = 2, 31
"""The table entry of one allele, and the highest weight. Two alleles at that weight fit in a signed byte."""
_HEAVIEST = 6
"""Weights are cut off at this many times their mean, so that the levels can tell the usual ones apart."""
_PANEL = 128


@dataclass(frozen=True)
class Profile:
    """How the covariates' coefficients follow the variants'."""

    slopes: np.ndarray  # [n_covariates, n_variants]: each variant regressed on the covariates
    inverse: np.ndarray  # [n_covariates, n_covariates]: of the covariates' own Hessian, times the total curvature
    squares: np.ndarray  # [n_variants]: x^2 . curvature, as the Hessian has it


def approximate_hessian(
    regression: Regression, variants: np.ndarray, codes: Array, curvature: np.ndarray, out: Array
) -> Profile:
    """Writes the Hessian of `variants` to float32 `out` [n, n]. `codes` has their rows, and then any one more."""
    genome, basis, n = regression.genome, regression.basis, len(variants)
    backend, put, get = genome.backend, genome.backend.to_device, genome.backend.to_host
    inverse = _inverse(basis, curvature) * curvature.sum()
    if not n:
        return Profile(np.zeros((len(basis), 0)), inverse, np.zeros(0))
    unit = min(curvature.max(), _HEAVIEST * curvature.sum() / np.count_nonzero(curvature)) / _LEVELS
    levels = np.clip(np.rint(curvature / unit), curvature > 0, _LEVELS)
    total = levels.sum()

    # Counting the minor allele keeps the means small, and a constant last variant gives them exactly.
    flipped = genome.mean[variants] > 1
    mean = _ALLELE * np.where(flipped, 2 - genome.mean[variants], genome.mean[variants])
    scale = np.where(flipped, -1, 1) * genome.scale[variants] / _ALLELE
    tables = np.ones((n + 1, 4), np.uint8)
    tables[:n, HOM_ALT], tables[:n, HOM_REF] = 2 * _ALLELE * ~flipped, 2 * _ALLELE * flipped
    tables[:n, HET], tables[:n, MISSING] = _ALLELE, np.rint(mean)
    tables, weights = put(tables), pad_samples(levels[None])
    gram = backend.gram(codes, tables, put(weights[0], np.uint8))
    centre = get(gram[n, :n]) / total
    squares = (get(gram.diagonal())[:n] + total * mean * (mean - 2 * centre)) * scale**2 * unit

    digits = backend.quantize(regression.basis_on_device, 2, put(weights), put(np.zeros(len(basis), np.int32)))
    loadings = get(backend.dot(codes[:n], tables[:n], digits, put(centre)))
    loadings[0] = 0
    rounded = np.abs(levels * unit - curvature).max() > 1e-9 * unit
    slopes = (_inverse(basis, levels) if rounded else inverse / total) @ loadings
    left, right = put(np.vstack([centre, loadings]).T), put(np.vstack([total * centre, slopes]))
    row_scale, column_scale = put(unit * scale[:, None]), put(scale)
    step = max(_PANEL, backend.screen_cells // n)
    for start in range(0, n, step):
        rows = slice(start, min(start + step, n))
        out[rows] = (gram[rows, :n] - left[rows] @ right) * row_scale[rows] * column_scale
    slopes[0] += centre - mean
    return Profile(slopes * scale, inverse, squares)


def _inverse(basis: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of basis diag(weights) basis', leaving out directions that the weighted samples do not span."""
    scaled = basis * np.sqrt(weights)
    values, vectors = np.linalg.eigh(scaled @ scaled.T)
    kept = values > 1e-10 * values[-1]
    return vectors[:, kept] / values[kept] @ vectors[:, kept].T
