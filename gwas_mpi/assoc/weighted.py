"""Weighted least squares on the LOCO residual r, for participation bias, with the Huber-White variance.

With W the samples' weights, and x and r adjusted for the covariates under them,

    beta = x'Wr / (x'Wx * response)        z = x'Wr / sqrt(ratio * sum of (w x r)^2)

The variance takes its residuals from the null model, as a score test does. Those of the full model would make a
variant with few carriers look far more precise than it is.
"""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.assoc.base import Associations, GenotypeCoding, LocoOffset
from gwas_mpi.assoc.batch import WeightedAdjustment, batch_of
from gwas_mpi.assoc.columns import Bundle, Columns, SampleSets
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis, project_out, with_intercept
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.traits import Trait


class WeightedTest:
    """An `AssociationTest`. `weights` are positive for every sample that has a trait."""

    def __init__(
        self,
        backend: Backend,
        traits: Sequence[Trait],
        weights: np.ndarray,
        kinship: Kinship,
        reading: GenotypeCoding | None = None,
    ) -> None:
        self._backend, self._traits, self._kinship = backend, [t.on(backend) for t in traits], kinship.on(backend)
        self.sets = SampleSets(backend, [trait.observed for trait in traits], reading)
        self._dosages = self.sets.reading.dosages
        self._weights = backend.to_device(self.sets.masks * weights / weights.max())

    def set_covariates(self, covariates: Array) -> None:
        backend, covariates = self._backend, with_intercept(self._backend.to_device(covariates))
        self._bases = backend.xp.zeros((len(self._weights), *covariates.shape))
        """A dropped covariate leaves a last row of zeros."""
        for padded, weights in zip(self._bases, self._weights, strict=True):
            basis = orthonormal_basis(covariates, weights)
            padded[: len(basis)] = basis
        rows = (self._bases * self._weights[:, None]).astype(np.float32)
        self._adjust = WeightedAdjustment(backend, rows, self._weights, np.arange(len(rows)), self._dosages)

    def set_nulls(self, nulls: Sequence[LocoOffset]) -> None:
        backend, xp, set_of = self._backend, self._backend.xp, self.sets.index
        size, n_samples = self._bases.shape[1:]
        scores, crosses = xp.zeros((len(nulls), n_samples)), xp.zeros((len(nulls), size, n_samples), np.float32)
        self._meats, (self._units, self._ratios) = np.zeros((len(nulls), size, size)), np.zeros((2, len(nulls), 1))
        for t, (trait, null) in enumerate(zip(self._traits, nulls, strict=True)):
            basis, weights, observed = self._bases[set_of[t]], self._weights[set_of[t]], trait.observed.astype(float)
            residual = project_out(trait.less(backend.to_device(null.prediction)), basis, weights) * observed
            spread = float(residual**2 @ weights / weights.sum()) ** 0.5
            scores[t] = weights * residual / spread
            crosses[t] = meat = basis * scores[t] ** 2
            self._meats[t], self._units[t] = backend.to_host(meat @ basis.T), spread / null.response
            # Weights change how much relatives count, and step 1 measured that without them.
            weighted, plain = (self._kinship.variance_ratio(row, observed) for row in (scores[t], residual))
            self._ratios[t] = null.variance_ratio * float(weighted / plain)
        self._scores, self._squares = (Columns(backend, scores**p, set_of, None, self._dosages) for p in (1, 2))
        self._crosses = Columns(backend, crosses.reshape(-1, n_samples), set_of.repeat(size), 3, self._dosages)
        plain_columns = [self._adjust.covariates, self._scores, self._crosses]
        self._bundle = Bundle(backend, self.sets, plain_columns, [self._adjust.weights, self._squares])

    def run(self, genotypes: np.ndarray | Dosages) -> Associations:
        batch, set_of = batch_of(self._backend, genotypes, self._bundle), self.sets.index
        loadings, left = (array[set_of] for array in self._adjust(batch))
        crosses = batch.dot(self._crosses).reshape(loadings.shape)
        variance = batch.dot(self._squares) + (loadings * (self._meats @ loadings - 2 * crosses)).sum(axis=1)
        unit = np.where(variance > 0, self._units / left, np.nan)
        return batch.results(set_of, batch.dot(self._scores) * unit, unit * np.sqrt(self._ratios * np.abs(variance)))
