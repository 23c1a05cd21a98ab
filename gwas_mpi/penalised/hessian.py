"""An approximate Hessian of a working set, with the covariates profiled out.

It only chooses steps: gradients are exact, and so the solution is. Rounding the weights and the missing calls to small
integers lets the packed kernels compute it, and it stays the exact Gram matrix of something, so never indefinite.
"""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import HOM_ALT, HOM_REF, MISSING, Array, pad_samples
from gwas_mpi.penalised.problem import Regression

LARGE = 700
"""A Gram matrix of more variants than this is worth updating, rather than making afresh."""
_ALLELE, _LEVELS = 2, 31
"""The table entry of one allele, and the highest weight. Two alleles at that weight fit in a signed byte."""
_HEAVIEST = 6
"""Weights are cut off at this many times their mean, so that the levels can tell the usual ones apart."""
_MOST_DRIFT = 0.2
_ONES = np.ones((1, 4), np.uint8)
_TILE = 512
_NOTHING = (np.zeros(0, np.int64), None)


@dataclass(frozen=True)
class Profile:
    """How the covariates' coefficients follow the variants'."""

    slopes: np.ndarray  # [n_covariates, n_variants]: each variant regressed on the covariates
    inverse: np.ndarray  # [n_covariates, n_covariates]: of the covariates' own Hessian, times the total curvature
    squares: np.ndarray  # [n_variants]: x^2 . curvature, as the Hessian has it


class Hessians:
    """Makes one model's Hessians. Whether it may remember a Gram matrix changes no bit of them."""

    def __init__(self, regression: Regression) -> None:
        self._regression, self._backend = regression, regression.genome.backend
        self._levels, self._unit = np.zeros(0, np.uint8), 0.0
        self._remembered: tuple[np.ndarray, Array] = _NOTHING
        self.may_remember = False

    def make(self, variants: np.ndarray, codes: Array, curvature: np.ndarray, afresh: bool, out: Array) -> Profile:
        """Writes the Hessian of `variants`, whose rows are `codes`, to float32 `out` [n, n].

        Unless `afresh`, a large one keeps the weights of the last while they are near the `curvature`.
        """
        genome, basis, backend, n = self._regression.genome, self._regression.basis, self._backend, len(variants)
        put, inverse = backend.to_device, _inverse(basis, curvature) * curvature.sum()
        if not n:
            return Profile(np.zeros((len(basis), 0)), inverse, np.zeros(0))
        if afresh or n <= LARGE or self._drift(curvature) > _MOST_DRIFT:
            self._unit = min(curvature.max(), _HEAVIEST * curvature.sum() / np.count_nonzero(curvature)) / _LEVELS
            self._levels = np.clip(np.rint(curvature / self._unit), curvature > 0, _LEVELS).astype(np.uint8)
            self._remembered = _NOTHING
        levels, unit, total = self._levels, self._unit, float(self._levels.sum())

        # Counting the minor allele keeps the means small, and with them what cancels in centring.
        flipped = genome.mean[variants] > 1
        mean = _ALLELE * np.where(flipped, 2 - genome.mean[variants], genome.mean[variants])
        scale = np.where(flipped, -1, 1) * genome.scale[variants] / _ALLELE
        tables = np.full((n, 4), _ALLELE, np.uint8)
        tables[:, HOM_ALT], tables[:, HOM_REF] = 2 * _ALLELE * ~flipped, 2 * _ALLELE * flipped
        tables[:, MISSING] = np.rint(mean)
        tables, weights = put(tables), pad_samples(levels[None])
        mask = put(weights[0], np.uint8)
        self._gram(variants, codes, tables, mask, out)
        centre = backend.dot_digits(codes, tables, backend.expand(codes[:1], put(_ONES), mask))[0] / total
        first_row = backend.xp.zeros(len(basis), np.int32)
        digits = backend.quantize(self._regression.basis_on_device, 2, put(weights), first_row)
        loadings = backend.dot(codes, tables, digits, centre)
        centre, diagonal, loadings = backend.all_to_host([centre, out.diagonal(), loadings])
        squares = (diagonal + total * mean * (mean - 2 * centre)) * scale**2 * unit
        loadings[0] = 0
        rounded = np.abs(levels * unit - curvature).max() > 1e-9 * unit
        slopes = (_inverse(basis, levels.astype(float)) if rounded else inverse / total) @ loadings
        factors = (np.vstack([centre, loadings]).T, np.vstack([total * centre, slopes]), unit * scale[:, None], scale)
        left, right, row_scale, column_scale = (put(factor, np.float32) for factor in factors)
        for rows in _runs(n, max(1, backend.cells_at_a_time // n)):
            panel = out[rows]
            panel -= left[rows] @ right
            panel *= row_scale[rows]
            panel *= column_scale
        slopes[0] += centre - mean
        return Profile(slopes * scale, inverse, squares)

    def _drift(self, curvature: np.ndarray) -> float:
        if not self._unit:
            return np.inf
        return float(np.linalg.norm(self._levels * self._unit - curvature) / np.linalg.norm(curvature))

    def _gram(self, variants: np.ndarray, codes: Array, tables: Array, mask: Array, out: Array) -> None:
        backend, n, (known, gram) = self._backend, len(variants), self._remembered
        step, new = backend.gram_panel * (1 + (n > 2000)), np.flatnonzero(~np.isin(variants, known))
        if 2 * len(new) < n:
            place = backend.to_device(np.minimum(np.searchsorted(known, variants), len(known) - 1))
            for rows in _runs(n, step):
                out[rows] = gram[place[rows]][:, place]
            for rows in _runs(len(new), step):
                own = backend.to_device(new[rows])
                panel = _products(backend, codes, tables, backend.expand(codes[own], tables[own], mask))
                out[own], out[:, own] = panel, panel.T
        else:
            for rows in _runs(n, step):
                digits = backend.expand(codes[rows], tables[rows], mask)
                out[rows, : rows.stop] = panel = _products(backend, codes[: rows.stop], tables[: rows.stop], digits)
                for columns in _runs(rows.start, _TILE):  # a tile at a time, which a cache can hold
                    out[columns, rows] = panel[:, columns].T
        self._remembered = (variants, out.copy()) if self.may_remember else _NOTHING


def _products(backend: Backend, codes: Array, tables: Array, digits: Array) -> Array:
    return backend.dot_digits(codes, tables, digits).astype(np.float32)


def _runs(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _inverse(basis: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of basis diag(weights) basis', leaving out directions that the weighted samples do not span."""
    scaled = basis * np.sqrt(weights)
    values, vectors = np.linalg.eigh(scaled @ scaled.T)
    kept = values > 1e-10 * values[-1]
    return vectors[:, kept] / values[kept] @ vectors[:, kept].T
