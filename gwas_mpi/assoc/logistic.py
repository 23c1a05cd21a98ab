"""The score test of a binary trait, with the LOCO prediction as an offset, and corrections where its tail is in doubt.

With p the null model's probabilities, W = p (1 - p), and x the variant adjusted for the covariates under W,

    z = x'(y - p) / sqrt(ratio * x'Wx)        beta = x'(y - p) / x'Wx        standard error = beta / z

Where the tail is corrected, or the effect is clear or large, beta is Firth's estimate instead. That of `tails` has one
parameter. A variant that moves the null model too far for it gets the full fit of `firth`. Where calls are not missing
at random, p and W are those of `called`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gwas_mpi.assoc.base import AssociationTest
from gwas_mpi.assoc.batch import Batch, WeightedAdjustment, batch_of
from gwas_mpi.assoc.called import CallScreen, refit
from gwas_mpi.assoc.columns import Bundle, Columns
from gwas_mpi.assoc.firth import FirthFit, fit_firth
from gwas_mpi.assoc.host import SampleNull
from gwas_mpi.assoc.relatedness import Relatedness
from gwas_mpi.assoc.results import Associations
from gwas_mpi.assoc.tails import TailTests, correct_tails
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.core.covariates import transformed
from gwas_mpi.core.distributions import NOMINAL_Z
from gwas_mpi.core.null_model import LocoOffset, NullModel
from gwas_mpi.core.schema import Kind, Schema
from gwas_mpi.core.traits import Trait

_RARE = 0.05
"""Below this share of carriers or of cases, a score is skewed."""
_LITTLE_INFORMATION = 50
"""With x'Wx below this, the score sums too few cases to be normal."""
_FAR_Z = 5
"""This far out, even a slight skew changes the p-value."""
_CLEAR_Z = 4
"""Beyond this, beta is worth a better fit. Only 6 in 100,000 null variants pay for one, however few the cases."""
_MOST_ERROR = 0.02
"""Of the score's estimate, as a share of it, by a rough rule that must keep it within 3% of Firth's."""
_MOST_MOVED = 0.04
"""The one-parameter estimate errs by up to about half of `Tails.moved`, and may err by 3%."""
_NO_INFORMATION = 1e-6
"""Carriers that the covariates separate have no weight, and leave only rounding errors."""


@dataclass(frozen=True)
class _Table:
    """A batch's tests as they stand; [n_traits, n_variants]."""

    sd_ratio: np.ndarray
    rarest: np.ndarray
    """The least of the shares of carriers, others, cases and controls."""
    imbalance: np.ndarray
    """|1 - 2 frequency| times |1 - 2 prevalence|."""
    information: np.ndarray
    beta: np.ndarray
    error: np.ndarray
    test: np.ndarray
    is_skewed: np.ndarray
    """Whether the normal tail is in doubt."""

    def set_scores(self, cells: tuple, scores: np.ndarray, information: np.ndarray) -> np.ndarray:
        """Enters the score test of these cells, and marks those that need Firth's fit."""
        information = np.where(information > _NO_INFORMATION, information, np.nan)
        self.information[cells] = information
        self.beta[cells] = scores / information
        self.error[cells] = self.sd_ratio[cells] / np.sqrt(information)
        self.test[cells] = np.where(np.isnan(information), b"NA", b"score")
        z = np.abs(self.beta[cells] / self.error[cells])
        is_skewed = (self.rarest[cells] < _RARE) | (information < _LITTLE_INFORMATION) | (z > _FAR_Z)
        self.is_skewed[cells] = is_skewed & (z > NOMINAL_Z)
        size = np.abs(self.beta[cells])
        # The likelihood's third and fourth derivatives, which the score's estimate ignores.
        is_large = (z > NOMINAL_Z) & (size * self.imbalance[cells] / 2 + size**2 / 8 > _MOST_ERROR)
        return self.is_skewed[cells] | is_large | (z > _CLEAR_Z)


class LogisticTest(AssociationTest):
    schema: ClassVar[Schema] = {"n_cases": Kind.COUNT, "n_controls": Kind.COUNT, "test": Kind.TEXT}

    @staticmethod
    def _further_masks(traits: Sequence[Trait]) -> list[np.ndarray]:
        return [trait.values == 1 for trait in traits]

    @property
    def _cases_of(self) -> np.ndarray:
        """The set of each trait's cases."""
        return self.sets.index[len(self._set_of) :]

    def set_offsets(self, offsets: Sequence[LocoOffset]) -> None:
        backend = self._backend
        n_traits = len(offsets)
        size = max(map(len, self._bases))
        n_samples = self._weights.shape[1]
        risks, predictions = for_host = backend.empty((2, n_traits, n_samples), np.float32)
        weights, residuals = backend.empty((2, n_traits, n_samples), np.float32)
        rows = backend.xp.zeros((n_traits, size, n_samples), np.float32)
        shared = self._shared()
        self._to_shared = np.zeros((n_traits, size, len(shared.rows)))

        def fit(t: int) -> NullModel:
            [null] = self._fit_some([t], offsets)
            risks[t] = null.trait.filled - null.residual
            predictions[t] = null.offset.prediction
            weights[t] = null.weights
            residuals[t] = null.residual
            basis = transformed(null.whitener, null.covariates)
            basis *= null.weights
            rows[t, : len(basis)] = basis
            self._to_shared[t, : len(basis)] = null.whitener @ shared.of_set[self._set_of[t]]
            return null

        self._relatedness = Relatedness(backend, backend.map(fit, range(n_traits)), self._set_of, self._dosages)
        self._probabilities, self._predictions = backend.to_host(for_host)
        self._host_nulls: dict[int, SampleNull] = {}
        self._adjust = WeightedAdjustment(backend, rows, weights, self._set_of, self._dosages)
        self._residuals = Columns(backend, residuals, self._set_of, n_slices=3, dosages=self._dosages)
        self._needs_refit = CallScreen(backend, residuals, weights, self._set_of, self._dosages)
        self._bundle = Bundle(
            backend,
            self.sets,
            plain=[self._adjust.covariates, self._residuals, *self._relatedness.columns],
            squared=[self._adjust.weights],
            uncalled=[self._needs_refit.columns],
        )

    def run(self, genotypes: np.ndarray | Dosages, is_masked: np.ndarray | bool = False) -> Associations:
        batch = batch_of(self._backend, genotypes, self._bundle)
        loadings, information = self._adjust(batch)
        scores = batch.dot(self._residuals)
        n_called = batch.called[self._set_of]
        n_cases = batch.called[self._cases_of]
        shares = np.stack([batch.minor_mean[self._set_of] / batch.top, n_cases / np.maximum(n_called, 1)])
        information[(n_cases == 0) | (n_cases == n_called)] = np.nan
        ratio, attenuation = self._relatedness(batch, information)
        information[np.broadcast_to(np.isnan(ratio), information.shape)] = np.nan
        table = _Table(
            sd_ratio=np.broadcast_to(np.sqrt(ratio), scores.shape),
            rarest=np.minimum(shares, 1 - shares).min(axis=0),
            imbalance=np.abs(1 - 2 * shares).prod(axis=0),
            information=np.empty(scores.shape),
            beta=np.empty(scores.shape),
            error=np.empty(scores.shape),
            test=np.empty(scores.shape, "S5"),
            is_skewed=np.empty(scores.shape, bool),
        )
        needs_refit = (self._needs_refit(batch, self._residuals) | is_masked) & ~np.isnan(information)
        needs_firth = table.set_scores(np.s_[:, :], scores, information) & ~needs_refit & self._options.corrects_tails
        # By variant, so that a row of genotypes is read once for all its traits.
        variant, trait = np.nonzero(needs_firth.T)
        if len(trait):
            tests = TailTests(
                probabilities=self._probabilities,
                null=trait,
                variant=variant,
                values=batch.values(self._set_of[trait], variant),
                coefficients=(self._to_shared.swapaxes(1, 2) @ loadings)[trait, :, variant],
                scores=(scores / table.sd_ratio)[trait, variant],
                variances=information[trait, variant],
            )
            self._correct(batch, table, trait, tests)
        for t in np.flatnonzero(needs_refit.any(axis=1)).tolist():
            self._test_in_called(batch, table, t, np.flatnonzero(needs_refit[t]))
        more = {"n_cases": n_cases, "n_controls": n_called - n_cases, "test": table.test}
        return batch.results(
            self._set_of,
            table.beta / attenuation,
            table.error / attenuation,
            inflation=table.information / information,
            more=more,
        )

    def _test_in_called(self, batch: Batch, table: _Table, trait: int, variants: np.ndarray) -> None:
        if trait not in self._host_nulls:  # two threads that both make it make the same
            cases = self.sets.masks[self._cases_of[trait]]
            self._host_nulls[trait] = SampleNull.of_risks(self._shared(), cases, self._probabilities[trait])
        for fit in refit(batch, variants, self._set_of[trait], self._host_nulls[trait]):
            own = table.set_scores((trait, fit.variants), fit.scores, fit.information) & self._options.corrects_tails
            if n_own := int(own.sum()):
                tests = TailTests(
                    probabilities=np.array([fit.null.probabilities]),
                    null=np.zeros(n_own, np.intp),
                    variant=fit.variants[own],
                    values=fit.values[own],
                    coefficients=fit.coefficients[own],
                    scores=(fit.scores / table.sd_ratio[trait, fit.variants])[own],
                    variances=fit.information[own],
                )
                self._correct(batch, table, np.full(n_own, trait), tests)

    def _correct(self, batch: Batch, table: _Table, trait: np.ndarray, tests: TailTests) -> None:
        """Gives each test Firth's estimate, and the corrected p-value if its score is skewed."""
        cells = (trait, tests.variant)
        correction = self._options.correction
        tails = correct_tails(batch.genotypes, tests, self._shared(), correction)
        sd_ratio = table.sd_ratio[cells]
        is_skewed = table.is_skewed[cells]
        score_z = np.abs(table.beta[cells] / table.error[cells])
        beta = sd_ratio * tails.estimate
        moved = tails.moved(tests)
        for j in np.flatnonzero(np.where(is_skewed, tails.chosen(correction)[0], score_z) > _CLEAR_Z).tolist():
            risks = tests.probabilities[tests.null[j]]
            total_weight = risks @ (1 - risks) * batch.called_share[self._set_of[trait[j]], tests.variant[j]]
            if moved[j] <= _MOST_MOVED * total_weight:
                continue
            [x] = batch.rows(tests.variant[j : j + 1], tests.values[j : j + 1], len(risks))
            fit = self._fit_fully(x, trait[j], risks)
            if not fit.converged:
                continue
            beta[j] = fit.estimate
            if tails.firth[j] > _FAR_Z:  # so a null variant's p-value does not depend on which fit it gets
                tails.firth[j] = np.sqrt(fit.statistic) / sd_ratio[j]
        z, name = tails.chosen(correction)
        table.beta[cells] = beta
        table.error[cells] = np.abs(beta) / np.where(is_skewed, z, score_z)
        table.test[cells] = np.where(is_skewed, name, b"score")

    def _fit_fully(self, x: np.ndarray, trait: int, risks: np.ndarray) -> FirthFit:
        used = self.sets.masks[self._set_of[trait]] & ~np.isnan(x)
        return fit_firth(
            x=x[used].astype(float),
            cases=self.sets.masks[self._cases_of[trait], used],
            covariates=self._shared().rows[:, used],
            offset=self._predictions[trait, used],
            risks=risks[used],
        )
