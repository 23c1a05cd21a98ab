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
_ALLELE = 2
"""The table entry of one allele, so that a missing call rounds to half an allele."""
_LEVELS = 31
"""The highest weight. Two alleles at that weight fit in a signed byte."""
_HEAVIEST = 6
"""Weights are cut off at this many times their mean, so that the levels can tell the usual ones apart."""
_MAX_DRIFT = 0.2
"""The relative distance from the curvature at which old weights, and so a remembered Gram matrix, are given up."""
_TILE = 512
"""Columns that are transposed at a time, so that a cache can hold them."""
_NO_GRAM = (np.zeros(0, np.int64), None)


@dataclass(frozen=True)
class Profile:
    """How the covariates' coefficients follow the variants'."""

    slopes: np.ndarray  # [n_covariates, n_variants]: each variant regressed on the covariates
    inverse: np.ndarray  # [n_covariates, n_covariates]: of the covariates' own Hessian, times the total curvature
    squares: np.ndarray  # [n_variants]: x^2 . curvature, as the Hessian has it


class Hessians:
    """Makes one model's Hessians. Whether it may remember a Gram matrix changes no bit of them."""

    def __init__(self, regression: Regression) -> None:
        self._regression = regression
        self._backend = regression.genome.backend
        self._levels = np.zeros(0, np.uint8)
        self._unit = 0.0
        """The curvature of each sample is about its level times this."""
        self._remembered: tuple[np.ndarray, Array] = _NO_GRAM
        self.may_remember = False

    def make(self, variants: np.ndarray, codes: Array, curvature: np.ndarray, afresh: bool, out: Array) -> Profile:
        """Writes the Hessian of `variants`, whose rows are `codes`, to float32 `out` [n, n].

        Unless `afresh`, a large one keeps the weights of the last while they are near the `curvature`.
        """
        genome = self._regression.genome
        basis = self._regression.basis
        backend = self._backend
        put = backend.to_device
        n_variants = len(variants)
        inverse = _inverse(basis, curvature) * curvature.sum()
        if not n_variants:
            return Profile(np.zeros((len(basis), 0)), inverse, np.zeros(0))
        if afresh or n_variants <= LARGE or self._drift(curvature) > _MAX_DRIFT:
            self._unit = min(curvature.max(), _HEAVIEST * curvature.sum() / np.count_nonzero(curvature)) / _LEVELS
            levels = np.rint(curvature / self._unit)
            self._levels = np.where(curvature > 0, np.clip(levels, 1, _LEVELS), 0).astype(np.uint8)
            self._remembered = _NO_GRAM
        total = float(self._levels.sum())
        weights = pad_samples(self._levels[None])
        mask = put(weights[0], np.uint8)

        # Counting the minor allele keeps the means small, and with them what cancels in centring.
        flipped = genome.mean[variants] > 1
        mean = _ALLELE * np.where(flipped, 2 - genome.mean[variants], genome.mean[variants])
        scale = np.where(flipped, -1, 1) * genome.scale[variants] / _ALLELE
        tables = np.full((n_variants, 4), _ALLELE, np.uint8)
        tables[:, HOM_ALT] = np.where(flipped, 0, 2 * _ALLELE)
        tables[:, HOM_REF] = np.where(flipped, 2 * _ALLELE, 0)
        tables[:, MISSING] = np.rint(mean)
        tables = put(tables)
        self._gram(variants, codes, tables, mask, out)

        # Each variant's weighted mean, and its weighted regression on the covariates.
        weight_digits = backend.expand(codes[:1], put(np.ones((1, 4), np.uint8)), mask)
        centre = backend.dot_digits(codes, tables, weight_digits)[0] / total
        weight_of_row = backend.xp.zeros(len(basis), np.int32)
        digits = backend.quantize(self._regression.basis_on_device, 2, put(weights), weight_of_row)
        loadings = backend.dot(codes, tables, digits, centre)
        centre, diagonal, loadings = backend.all_to_host([centre, out.diagonal(), loadings])
        squares = (diagonal + total * mean * (mean - 2 * centre)) * scale**2 * self._unit
        loadings[0] = 0
        is_rounded = np.abs(self._levels * self._unit - curvature).max() > 1e-9 * self._unit
        slopes = (_inverse(basis, self._levels.astype(float)) if is_rounded else inverse / total) @ loadings

        # The Gram matrix loses what those explain, and is scaled to standardised variants.
        left = put(np.vstack([centre, loadings]).T, np.float32)
        right = put(np.vstack([total * centre, slopes]), np.float32)
        row_scale = put(self._unit * scale[:, None], np.float32)
        column_scale = put(scale, np.float32)
        for rows in _runs(n_variants, max(1, backend.cells_at_a_time // n_variants)):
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
        """The weighted Gram matrix. If most of `variants` are remembered, only the others' rows are computed."""
        backend = self._backend
        n_variants = len(variants)
        known, gram = self._remembered
        new = np.flatnonzero(~np.isin(variants, known))
        step = 2 * backend.gram_panel if n_variants > 2000 else backend.gram_panel
        if 2 * len(new) < n_variants:
            place = backend.to_device(np.minimum(np.searchsorted(known, variants), len(known) - 1))
            for rows in _runs(n_variants, step):
                out[rows] = gram[place[rows]][:, place]
            for rows in _runs(len(new), step):
                own = backend.to_device(new[rows])
                panel = _products(backend, codes, tables, backend.expand(codes[own], tables[own], mask))
                out[own], out[:, own] = panel, panel.T
        else:
            for rows in _runs(n_variants, step):
                digits = backend.expand(codes[rows], tables[rows], mask)
                out[rows, : rows.stop] = panel = _products(backend, codes[: rows.stop], tables[: rows.stop], digits)
                for columns in _runs(rows.start, _TILE):
                    out[columns, rows] = panel[:, columns].T
        self._remembered = (variants, out.copy()) if self.may_remember else _NO_GRAM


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
