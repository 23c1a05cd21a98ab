"""The score test of a binary trait, with the LOCO prediction as an offset, and corrections where its tail is in doubt.

With p the null model's probabilities, W = p (1 - p), and x the variant adjusted for the covariates under W,

    z = x'(y - p) / sqrt(ratio * x'Wx)        beta = x'(y - p) / x'Wx        standard error = beta / z
"""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.assoc.base import Associations, NullModel, Reading
from gwas_mpi.assoc.batch import WeightedAdjustment, batch_of
from gwas_mpi.assoc.columns import Columns, SampleSets
from gwas_mpi.assoc.tails import NullSamples, correct_tails
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.covariates import orthonormal_basis, with_intercept
from gwas_mpi.logistic import expit, fit_logistic
from gwas_mpi.parallel.threads import map_on_host
from gwas_mpi.traits import Trait

COLUMNS = ("n_cases", "n_controls", "test")
_NOMINAL_Z = 1.959964
_RARE = 0.05
_LITTLE_INFORMATION = 50
_FAR_Z = 5


class LogisticTest:
    """An `AssociationTest`. `correction` is "firth" or "spa"."""

    def __init__(
        self,
        backend: Backend,
        traits: Sequence[Trait],
        covariates: np.ndarray,
        correction: str,
        reading: Reading | None = None,
    ) -> None:
        self._backend, self._traits, self._correction = backend, traits, correction
        self._covariates = with_intercept(covariates)
        self.sets = SampleSets(
            backend, [trait.observed for trait in traits] + [trait.values == 1 for trait in traits], reading
        )
        self._set_of, self._cases_of = self.sets.index.reshape(2, -1)
        self._plain_bases = {s: orthonormal_basis(self._covariates, self.sets.masks[s]) for s in set(self._set_of)}

    def set_nulls(self, nulls: Sequence[NullModel]) -> None:
        def fit(t: int) -> tuple[np.ndarray, np.ndarray, NullSamples]:
            trait, plain = self._traits[t], self._plain_bases[self._set_of[t]]
            p = expit(fit_logistic(trait.values, nulls[t].prediction, plain, trait.observed)) * trait.observed
            weights = p * (1 - p)
            return np.nan_to_num(trait.values - p), weights, NullSamples.of(p, orthonormal_basis(plain, weights))

        residuals, weights, self._nulls = zip(*map_on_host(fit, range(len(nulls))), strict=True)
        self._ratios, bases = [null.variance_ratio for null in nulls], [null.basis for null in self._nulls]
        self._adjust = WeightedAdjustment(
            self._backend, bases, np.array(weights, np.float32), self._set_of, self.sets.reading.dosages
        )
        self._residuals = Columns(self._backend, np.array(residuals), self._set_of, 3, self.sets.reading.dosages)

    def run(self, genotypes: np.ndarray | Dosages) -> list[Associations]:
        batch = batch_of(self._backend, genotypes, self.sets)
        (loadings, information), scores, found = self._adjust(batch), batch.dot(self._residuals), []
        for t, (s, cases) in enumerate(zip(self._set_of, self._cases_of, strict=True)):
            spread, n, n_cases = np.sqrt(self._ratios[t]), batch.called[s], batch.called[cases]
            # Carriers that the covariates separate have no weight, and leave only rounding errors.
            variance = np.where(information[t] > 1e-6, information[t], np.nan)
            beta, error = scores[t] / variance, spread / np.sqrt(variance)
            z, test = np.abs(beta / error), np.where(np.isnan(beta), b"NA", b"score")
            rarest = np.minimum(
                *(
                    np.minimum(share, 1 - share)
                    for share in (batch.minor_mean[s] / batch.top, n_cases / np.maximum(n, 1))
                )
            )
            doubtful = (rarest < _RARE) | (variance < _LITTLE_INFORMATION) | (z > _FAR_Z)
            if len(index := np.flatnonzero(doubtful & (z > _NOMINAL_Z))):
                about = (*batch.on_host(index, s), loadings[t][:, index], scores[t, index] / spread, variance[index])
                estimate, z, test[index] = correct_tails(*about, self._nulls[t], self._correction)
                beta[index], error[index] = spread * estimate, spread * np.abs(estimate) / z
            more = dict(zip(COLUMNS, (n_cases, n - n_cases, test), strict=True))
            found.append(batch.results(s, beta, error, more=more))
        return found
