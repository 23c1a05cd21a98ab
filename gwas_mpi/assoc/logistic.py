"""The score test of a binary trait, with the LOCO prediction as an offset, and corrections where its tail is in doubt.

With p the null model's probabilities, W = p (1 - p), and x the variant adjusted for the covariates under W,

    z = x'(y - p) / sqrt(ratio * x'Wx)        beta = x'(y - p) / x'Wx        standard error = beta / z
"""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.assoc.base import Associations, GenotypeCoding, LocoOffset
from gwas_mpi.assoc.batch import WeightedAdjustment, batch_of
from gwas_mpi.assoc.columns import Bundle, Columns, SampleSets
from gwas_mpi.assoc.tails import Doubtful, NullSamples, correct_tails
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis, with_intercept
from gwas_mpi.core.logistic import expit, fit_logistic
from gwas_mpi.core.traits import Trait

COLUMNS = ("n_cases", "n_controls", "test")
_NOMINAL_Z = 1.959964
_RARE = 0.05
_LITTLE_INFORMATION = 50
_FAR_Z = 5


class LogisticTest:
    """An `AssociationTest`. `correction` is "firth" or "spa"."""

    def __init__(
        self, backend: Backend, traits: Sequence[Trait], correction: str, reading: GenotypeCoding | None = None
    ) -> None:
        self._backend, self._traits, self._correction = backend, [trait.on(backend) for trait in traits], correction
        self.sets = SampleSets(
            backend, [trait.observed for trait in traits] + [trait.values == 1 for trait in traits], reading
        )
        self._set_of, self._cases_of = self.sets.index.reshape(2, -1)
        self._masks = backend.to_device(self.sets.masks[: self._set_of.max() + 1])

    def set_covariates(self, covariates: Array) -> None:
        backend, covariates = self._backend, with_intercept(self._backend.to_device(covariates))
        self._plain_bases = backend.map(lambda mask: orthonormal_basis(covariates, mask), list(self._masks))
        # The host corrects the tails, with one basis for all traits.
        self._shared_basis = orthonormal_basis(covariates, self._masks.any(axis=0))
        self._shared = NullSamples.of(backend.to_host(self._shared_basis.astype(np.float32)))

    def set_nulls(self, nulls: Sequence[LocoOffset]) -> None:
        backend, xp, dosages = self._backend, self._backend.xp, self.sets.reading.dosages
        size, n_samples = max(map(len, self._plain_bases)), self._masks.shape[1]
        probabilities, weights, residuals = backend.empty((3, len(nulls), n_samples), np.float32)
        rows = xp.zeros((len(nulls), size, n_samples), np.float32)
        to_shared = xp.zeros((len(nulls), size, len(self._shared_basis)))
        dual = self._shared_basis * self._masks.any(axis=0)

        def fit(t: int) -> None:
            trait, plain = self._traits[t], self._plain_bases[self._set_of[t]]
            offset, observed = backend.to_device(nulls[t].prediction), self._masks[self._set_of[t]]
            probabilities[t] = p = expit(fit_logistic(trait.values, offset, plain, observed)) * observed
            weights[t] = variance = p * (1 - p)
            residuals[t] = trait.filled - p
            basis = orthonormal_basis(plain, variance)
            to_shared[t, : len(basis)] = basis @ dual.T
            basis *= variance
            rows[t, : len(basis)] = basis

        backend.map(fit, range(len(nulls)))
        self._null = self._shared._replace(probabilities=backend.to_host(probabilities))
        self._to_shared, self._spread = backend.to_host(to_shared), np.sqrt([[null.variance_ratio] for null in nulls])
        self._adjust = WeightedAdjustment(backend, rows, weights, self._set_of, dosages)
        self._residuals = Columns(backend, residuals, self._set_of, 3, dosages)
        self._bundle = Bundle(backend, self.sets, [self._adjust.covariates, self._residuals], [self._adjust.weights])

    def run(self, genotypes: np.ndarray | Dosages) -> Associations:
        batch, set_of = batch_of(self._backend, genotypes, self._bundle), self._set_of
        (loadings, information), scores = self._adjust(batch), batch.dot(self._residuals)
        n, n_cases = batch.called[set_of], batch.called[self._cases_of]
        # Carriers that the covariates separate have no weight, and leave only rounding errors.
        variance = np.where(information > 1e-6, information, np.nan)
        beta, error = scores / variance, self._spread / np.sqrt(variance)
        z, test = np.abs(beta / error), np.where(np.isnan(beta), b"NA", b"score")
        shares = (batch.minor_mean[set_of] / batch.top, n_cases / np.maximum(n, 1))
        rarest = np.minimum(*(np.minimum(share, 1 - share) for share in shares))
        doubtful = (rarest < _RARE) | (variance < _LITTLE_INFORMATION) | (z > _FAR_Z)
        # By variant, so that a row of genotypes is read once for all its traits.
        variant, trait = np.nonzero((doubtful & (z > _NOMINAL_Z)).T)
        if len(trait):
            cells, spread = (trait, variant), self._spread[trait, 0]
            on_shared = (self._to_shared.swapaxes(1, 2) @ loadings)[trait, :, variant]
            values = batch.values(set_of[trait], variant)
            tests = Doubtful(variant, trait, values, on_shared, scores[cells] / spread, variance[cells])
            estimate, corrected, test[cells] = correct_tails(batch.genotypes, tests, self._null, self._correction)
            beta[cells], error[cells] = spread * estimate, spread * np.abs(estimate) / corrected
        return batch.results(set_of, beta, error, more=dict(zip(COLUMNS, (n_cases, n - n_cases, test), strict=True)))
