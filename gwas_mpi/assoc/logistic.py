"""The score test of a binary trait, with the LOCO prediction as an offset, and corrections where its tail is in doubt.

With p the null model's probabilities, W = p (1 - p), and x the variant adjusted for the covariates under W,

    z = x'(y - p) / sqrt(ratio * x'Wx)        beta = x'(y - p) / x'Wx        standard error = beta / z

Where the tail is corrected, or the effect is clear, beta is Firth's estimate instead. That of `tails` has one
parameter. A variant that moves the null model too far for it gets the full fit of `firth`.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from gwas_mpi.assoc.base import AssociationTest
from gwas_mpi.assoc.batch import Batch, WeightedAdjustment, batch_of
from gwas_mpi.assoc.columns import Bundle, Columns
from gwas_mpi.assoc.firth import FirthFit, fit_firth
from gwas_mpi.assoc.results import Associations
from gwas_mpi.assoc.tails import NullSamples, TailTests, correct_tails
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis, transformed, with_intercept
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.schema import Kind, Schema
from gwas_mpi.core.traits import Trait

_NOMINAL_Z = 1.959964
"""p = 0.05. Nobody acts on a weaker result, so its tail is left as it is."""
_RARE = 0.05
"""Below this share of carriers or of cases, a score is skewed."""
_LITTLE_INFORMATION = 50
"""With x'Wx below this, the score sums too few cases to be normal."""
_FAR_Z = 5
"""This far out, even a slight skew changes the p-value."""
_CLEAR_Z = 4
"""Beyond this, beta is worth a better fit. Only 6 in 100,000 null variants pay for one, however few the cases."""
_MOST_MOVED = 0.04
"""The one-parameter estimate errs by up to about half of `Tails.moved`, and may err by 3%."""
_NO_INFORMATION = 1e-6
"""Carriers that the covariates separate have no weight, and leave only rounding errors."""


class LogisticTest(AssociationTest):
    schema: ClassVar[Schema] = {"n_cases": Kind.COUNT, "n_controls": Kind.COUNT, "test": Kind.TEXT}

    @staticmethod
    def _further_masks(traits: Sequence[Trait]) -> list[np.ndarray]:
        return [trait.values == 1 for trait in traits]

    @property
    def _cases_of(self) -> np.ndarray:
        """The set of each trait's cases."""
        return self.sets.index[len(self._set_of) :]

    def set_covariates(self, covariates: Array) -> None:
        super().set_covariates(covariates)
        backend = self._backend
        # The host corrects the tails, with one basis for all traits.
        anyone = self._weights.any(axis=0)
        shared = orthonormal_basis(with_intercept(backend.to_device(covariates)), anyone)
        self._shared = NullSamples.of(backend.to_host(shared.astype(np.float32)))
        shared *= anyone
        self._bases_on_shared = [backend.to_host(basis @ shared.T) for basis in self._bases]

    def set_offsets(self, offsets: Sequence[LocoOffset]) -> None:
        backend = self._backend
        n_traits = len(offsets)
        size = max(map(len, self._bases))
        n_samples = self._weights.shape[1]
        risks, predictions = for_host = backend.empty((2, n_traits, n_samples), np.float32)
        weights, residuals = backend.empty((2, n_traits, n_samples), np.float32)
        rows = backend.xp.zeros((n_traits, size, n_samples), np.float32)
        self._to_shared = np.zeros((n_traits, size, len(self._shared.basis)))

        def fit(t: int) -> None:
            [null] = self._fit_some([t], offsets)
            risks[t] = null.trait.filled - null.residual
            predictions[t] = null.offset.prediction
            weights[t] = null.weights
            residuals[t] = null.residual
            basis = transformed(null.whitener, null.covariates)
            basis *= null.weights
            rows[t, : len(basis)] = basis
            self._to_shared[t, : len(basis)] = null.whitener @ self._bases_on_shared[self._set_of[t]]

        backend.map(fit, range(n_traits))
        probabilities, self._predictions = backend.to_host(for_host)
        self._null_samples = self._shared._replace(probabilities=probabilities)
        self._total_weights = np.array([(p * (1 - p)).sum(dtype=float) for p in probabilities])
        self._sd_ratio = np.sqrt([[offset.variance_ratio] for offset in offsets])
        self._adjust = WeightedAdjustment(backend, rows, weights, self._set_of, self._dosages)
        self._residuals = Columns(backend, residuals, self._set_of, n_slices=3, dosages=self._dosages)
        self._bundle = Bundle(
            backend, self.sets, plain=[self._adjust.covariates, self._residuals], squared=[self._adjust.weights]
        )

    def run(self, genotypes: np.ndarray | Dosages) -> Associations:
        batch = batch_of(self._backend, genotypes, self._bundle)
        loadings, information = self._adjust(batch)
        information = np.where(information > _NO_INFORMATION, information, np.nan)
        scores = batch.dot(self._residuals)
        beta = scores / information
        error = self._sd_ratio / np.sqrt(information)
        test = np.where(np.isnan(beta), b"NA", b"score")
        n_called = batch.called[self._set_of]
        n_cases = batch.called[self._cases_of]
        case_share = n_cases / np.maximum(n_called, 1)
        z = np.abs(beta / error)
        needs_correction = self._needs_correction(batch, z, information, case_share)
        # By variant, so that a row of genotypes is read once for all its traits.
        variant, trait = np.nonzero((needs_correction | (z > _CLEAR_Z)).T)
        if len(trait):
            cells = (trait, variant)
            tests = TailTests(
                variant=variant,
                trait=trait,
                values=batch.values(self._set_of[trait], variant),
                coefficients=(self._to_shared.swapaxes(1, 2) @ loadings)[trait, :, variant],
                scores=scores[cells] / self._sd_ratio[trait, 0],
                variances=information[cells],
            )
            beta[cells], z[cells], test[cells] = self._correct(batch, tests, z[cells], needs_correction[cells])
            error[cells] = np.abs(beta[cells]) / z[cells]
        more = {"n_cases": n_cases, "n_controls": n_called - n_cases, "test": test}
        return batch.results(self._set_of, beta, error, more=more)

    def _needs_correction(
        self, batch: Batch, z: np.ndarray, information: np.ndarray, case_share: np.ndarray
    ) -> np.ndarray:
        frequency = batch.minor_mean[self._set_of] / batch.top
        rarest = np.minimum(np.minimum(frequency, 1 - frequency), np.minimum(case_share, 1 - case_share))
        is_skewed = (rarest < _RARE) | (information < _LITTLE_INFORMATION) | (z > _FAR_Z)
        return is_skewed & (z > _NOMINAL_Z)

    def _correct(
        self, batch: Batch, tests: TailTests, score_z: np.ndarray, needs_correction: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Firth's estimate for each test, the |z| that has its p-value, and the name of that test."""
        correction = self._options.correction
        tails = correct_tails(batch.genotypes, tests, self._null_samples, correction)
        sd_ratio = self._sd_ratio[tests.trait, 0]
        beta = sd_ratio * tails.estimate
        is_clear = np.where(needs_correction, tails.chosen(correction)[0], score_z) > _CLEAR_Z
        moves_null = tails.moved(tests, self._total_weights[tests.trait]) > _MOST_MOVED
        for j in np.flatnonzero(is_clear & moves_null):
            fit = self._fit_fully(batch, tests.variant[j], tests.trait[j], tests.values[j])
            if not fit.converged:
                continue
            beta[j] = fit.estimate
            if tails.firth[j] > _FAR_Z:  # so a null variant's p-value does not depend on which fit it gets
                tails.firth[j] = np.sqrt(fit.statistic) / sd_ratio[j]
        z, name = tails.chosen(correction)
        return beta, np.where(needs_correction, z, score_z), np.where(needs_correction, name, b"score")

    def _fit_fully(self, batch: Batch, variant: int, trait: int, values: np.ndarray) -> FirthFit:
        observed = self.sets.masks[self._set_of[trait]]
        return fit_firth(
            x=batch.row(variant, values, len(observed))[observed],
            cases=self.sets.masks[self._cases_of[trait], observed],
            covariates=self._null_samples.basis[:, observed],
            offset=self._predictions[trait, observed],
            risks=self._null_samples.probabilities[trait, observed],
        )
