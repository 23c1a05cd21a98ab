"""The score test of a quantitative trait on its LOCO residual r.

With x the variant adjusted for the covariates on the trait's own samples, and d the degrees of freedom,

    z = x'r / sqrt(x'x * ratio * r'r / d)        beta = x'r / (x'x * attenuation)        standard error = beta / z

That is all for a normal trait with calls that are missing at random. Otherwise `unequal` gives each sample its own
variance, `called` leaves out the samples that lack a call, and `skew` corrects the tail.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from gwas_mpi.assoc.base import AssociationTest
from gwas_mpi.assoc.batch import Batch, batch_of
from gwas_mpi.assoc.called import CallScreen, refit
from gwas_mpi.assoc.columns import Bundle, Columns
from gwas_mpi.assoc.host import SampleNull
from gwas_mpi.assoc.relatedness import Relatedness
from gwas_mpi.assoc.results import Associations
from gwas_mpi.assoc.skew import Permutations, SkewScreen
from gwas_mpi.assoc.unequal import WeightedSquares, Weighting, weighting
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import LEAST_LEFT
from gwas_mpi.core.null_model import LocoOffset, NullModel
from gwas_mpi.core.schema import Kind, Schema
from gwas_mpi.core.variance import relative_variances

_LEAST_SQUARES = 1e-3
"""A variant with a smaller sum of squares is constant, but for the rounding of dosages."""
_LEAST_RESIDUAL = 1e-9
"""Keeps the t-test of a variant that explains everything finite."""


@dataclass(frozen=True)
class _Scores:
    """A batch's, as they stand; [n_traits, n_variants], at a residual variance of 1."""

    scores: np.ndarray
    information: np.ndarray
    variances: np.ndarray
    """Among independent samples."""
    dispersion: np.ndarray
    """Of the samples that a test uses."""
    degrees_of_freedom: np.ndarray
    """Of their null model."""


class LinearTest(AssociationTest):
    """Traits with the same samples share their covariates' columns."""

    schema: ClassVar[Schema] = {"test": Kind.TEXT}

    def set_covariates(self, covariates: Array) -> None:
        super().set_covariates(covariates)
        sizes = np.array([len(basis) for basis in self._bases])
        self._n_covariates = sizes[self._set_of, None]
        # The intercept's part follows from the counts, exactly.
        self._ends = np.cumsum(sizes - 1)
        masked = [(basis[1:] * mask).astype(np.float32) for basis, mask in zip(self._bases, self._weights, strict=True)]
        rows = self._backend.xp.concatenate(masked)
        self._covariates = None
        if len(rows):
            set_of_row = np.repeat(np.arange(len(sizes)), sizes - 1)
            self._covariates = Columns(self._backend, rows, set_of_row, n_slices=2, dosages=self._dosages)

    def set_offsets(self, offsets: Sequence[LocoOffset]) -> None:
        backend = self._backend
        nulls = self._fit_nulls(offsets)
        weightings = self._weightings(nulls)
        residuals, variances = backend.empty((2, len(nulls), self._weights.shape[1]), np.float32)
        for t, null in enumerate(nulls):
            residuals[t] = weightings[t].residual if t in weightings else null.scaled_residual
            variances[t] = weightings[t].diagonal if t in weightings else null.weights
        self._deviation = np.array([[null.dispersion**0.5] for null in nulls])
        self._relatedness = Relatedness(backend, nulls, self._set_of, self._dosages)
        self._unequal = np.array(list(weightings), np.intp)
        self._is_weighted = np.array([t in weightings and weightings[t].is_weighted for t in range(len(nulls))])
        self._residuals = Columns(backend, residuals, self._set_of, dosages=self._dosages)
        self._needs_refit = CallScreen(backend, residuals, variances, self._set_of, self._dosages)
        self._is_skewed = SkewScreen(residuals, variances)
        plain = [self._covariates, self._residuals] if self._covariates else [self._residuals]
        plain += self._relatedness.columns
        squared = []
        if weightings:
            own = list(weightings.values())
            self._weighted_squares = WeightedSquares(backend, own, self._set_of[self._unequal], self._dosages)
            plain.append(self._weighted_squares.plain)
            squared.append(self._weighted_squares.squared)
        self._bundle = Bundle(backend, self.sets, plain, squared, uncalled=[self._needs_refit.columns])
        self._rows = backend.all_to_host([residuals, variances])
        if backend.card:  # so that no batch waits for it
            self._shared()
        self._host_nulls: dict[int, SampleNull] = {}
        self._permutations: dict[int, Permutations] = {}

    def _weightings(self, nulls: Sequence[NullModel]) -> dict[int, Weighting]:
        """Of the traits whose variance differs between samples."""
        found = {}
        for s in range(len(self._bases)):
            members = np.flatnonzero(self._set_of == s).tolist()
            for t, variances in zip(members, relative_variances([nulls[t] for t in members]), strict=True):
                if variances is not None:
                    found[t] = weighting(nulls[t], variances, self._options.may_weight)
        return found

    def _on_host(self, trait: int) -> SampleNull:
        """Made when it is first needed, as is `_permutations_of`. Two threads that both make it make the same."""
        if trait not in self._host_nulls:
            residual, variances = (rows[trait] for rows in self._rows)
            is_sandwich = trait in self._unequal and not self._is_weighted[trait]
            weights = (variances > 0).astype(np.float32) if is_sandwich else variances
            self._host_nulls[trait] = SampleNull(self._shared(), residual, weights, variances)
        return self._host_nulls[trait]

    def _permutations_of(self, trait: int) -> Permutations:
        if trait not in self._permutations:
            self._permutations[trait] = Permutations.of(self._on_host(trait))
        return self._permutations[trait]

    def run(self, genotypes: np.ndarray | Dosages, is_masked: np.ndarray | bool = False) -> Associations:
        batch = batch_of(self._backend, genotypes, self._bundle)
        stacked = batch.dot(self._covariates) if self._covariates else np.zeros((0, len(batch.genotypes)))
        loadings = np.split(stacked, self._ends[:-1])
        left = batch.squares - [np.einsum("cv,cv->v", own, own) for own in loadings]
        varies = left > LEAST_LEFT * np.maximum(batch.squares, _LEAST_SQUARES)
        squares = np.where(varies, left, np.nan)[self._set_of]
        found = _Scores(
            scores=batch.dot(self._residuals),
            information=squares.copy(),
            variances=squares.copy(),
            dispersion=np.ones(squares.shape),
            degrees_of_freedom=np.zeros(squares.shape) + (self.sets.sizes[self._set_of] - self._n_covariates),
        )
        needs_refit = self._needs_refit(batch, self._residuals) | is_masked
        if len(self._unequal):
            forms, is_rough = self._weighted_squares(batch, loadings)
            found.variances[self._unequal] = np.where(np.isnan(squares[self._unequal]), np.nan, forms)
            found.information[self._is_weighted] = found.variances[self._is_weighted]
            needs_refit[self._unequal] |= is_rough
        needs_refit &= ~np.isnan(squares)
        traits_to_refit = np.flatnonzero(needs_refit.any(axis=1)).tolist()
        refitted = {t: self._refit(batch, found, t, needs_refit[t]) for t in traits_to_refit}

        ratio, attenuation = self._relatedness(batch, squares)
        variances = found.variances * found.dispersion * ratio
        z = found.scores / np.sqrt(variances)
        z[np.isnan(found.information)] = np.nan
        permuted = np.full(z.shape, np.inf)
        is_skewed = self._is_skewed(np.abs(z), squares) & self._options.corrects_tails
        for t in np.flatnonzero(is_skewed.any(axis=1)).tolist():
            own = np.flatnonzero(is_skewed[t])
            s = self._set_of[t]
            values = batch.values(np.full(len(own), s), own)
            intercept = batch.minor_mean[s, own] * np.sqrt(self.sets.sizes[s])
            coefficients = np.vstack([intercept, loadings[s][:, own]]).T @ self._shared().of_set[s]
            if t in refitted:
                is_refitted = needs_refit[t, own]
                values[is_refitted] = batch.values(s, own[is_refitted], missing=np.nan)
                coefficients[is_refitted] = refitted[t][own[is_refitted]]
            deviates = self._permutations_of(t).deviates
            permuted[t, own] = deviates(batch.genotypes, own, values, coefficients, z[t, own], found.variances[t, own])
        results = self._results(batch, found, variances, self._deviation / attenuation, np.abs(z), permuted)
        return replace(results, inflation=found.variances * found.dispersion / squares)

    def _refit(self, batch: Batch, found: _Scores, trait: int, marked: np.ndarray) -> np.ndarray:
        """Scores the `marked` variants in their called samples. Returns their coefficients on the shared basis."""
        null = self._on_host(trait)
        coefficients = np.zeros((len(marked), len(null.basis.rows)))
        for fit in refit(batch, np.flatnonzero(marked), self._set_of[trait], null):
            coefficients[fit.variants] = fit.coefficients
            for name, table in vars(found).items():
                table[trait, fit.variants] = np.where(np.isnan(fit.information), np.nan, getattr(fit, name))
        return coefficients

    def _results(
        self, batch: Batch, found: _Scores, variances: np.ndarray, unit: np.ndarray, z: np.ndarray, permuted: np.ndarray
    ) -> Associations:
        """`z` is the score's size, and `permuted` the size that has its p-value. The weaker of the two counts."""
        is_corrected = permuted < z
        test = np.where(np.isnan(z), b"NA", b"score")
        degrees_of_freedom = None
        if self._options.exact:
            is_t = ~is_corrected & ~np.isnan(z)
            is_t[self._unequal] = False
            null_dof = found.degrees_of_freedom
            full_share = np.maximum(null_dof - z**2, _LEAST_RESIDUAL) / (null_dof - 1)
            variances = np.where(is_t, variances * full_share, variances)
            of_called = np.minimum(batch.called[self._set_of] - self._n_covariates, null_dof)
            degrees_of_freedom = np.where(is_t, of_called - 1, np.inf)
            test[is_t] = b"t"
        test[is_corrected] = b"spa"
        beta = found.scores * unit / found.information
        error = unit * np.sqrt(variances) / found.information
        error[is_corrected] = np.abs(beta[is_corrected]) / permuted[is_corrected]
        return batch.results(self._set_of, beta, error, degrees_of_freedom=degrees_of_freedom, more={"test": test})
