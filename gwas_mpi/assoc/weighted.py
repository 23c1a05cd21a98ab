"""Weighted least squares on the LOCO residual r, for participation bias, with the Huber-White variance.

With W the samples' weights, and x and r adjusted for the covariates under them,

    beta = x'Wr / (x'Wx * response)        z = x'Wr / sqrt(ratio * sum of (w x r)^2)

The variance takes its residuals from the null model, as a score test does. Those of the full model would make a
variant with few carriers look far more precise than it is.
"""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.assoc.base import Associations, NullModel, Reading
from gwas_mpi.assoc.batch import WeightedAdjustment, batch_of
from gwas_mpi.assoc.columns import Columns, SampleSets
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.covariates import orthonormal_basis, project_out, with_intercept
from gwas_mpi.kinship import Kinship
from gwas_mpi.traits import Trait


class WeightedTest:
    """An `AssociationTest`. `weights` are positive for every sample that has a trait."""

    def __init__(
        self,
        backend: Backend,
        traits: Sequence[Trait],
        covariates: np.ndarray,
        weights: np.ndarray,
        kinship: Kinship,
        reading: Reading | None = None,
    ) -> None:
        self._backend, self._traits, self._kinship = backend, traits, kinship
        self.sets = SampleSets(backend, [trait.observed for trait in traits], reading)
        self._dosages = self.sets.reading.dosages
        self._weights = self.sets.masks * weights / weights.max()
        self._bases = [orthonormal_basis(with_intercept(covariates), row) for row in self._weights]
        self._adjust = WeightedAdjustment(
            backend, self._bases, self._weights, np.arange(len(self._bases)), self._dosages
        )

    def set_nulls(self, nulls: Sequence[NullModel]) -> None:
        set_of, scores, self._meats, self._units, self._ratios = self.sets.index, [], [], [], []
        for trait, null, s in zip(self._traits, nulls, set_of, strict=True):
            basis, weights, observed = self._bases[s], self._weights[s], trait.observed
            residual = project_out(trait.less(null.prediction), basis, weights) * observed
            spread = np.sqrt(np.average(residual**2, weights=weights))
            scores.append(weights * residual / spread)
            self._meats.append(basis * scores[-1] ** 2)
            self._units.append(spread / null.response)
            # Weights change how much relatives count, and step 1 measured that without them.
            change = self._kinship.variance_ratio(scores[-1], observed) / self._kinship.variance_ratio(
                residual, observed
            )
            self._ratios.append(null.variance_ratio * change)
        sizes = [len(meat) for meat in self._meats]
        self._scores, self._squares = (
            Columns(self._backend, np.array(scores) ** power, set_of, None, self._dosages) for power in (1, 2)
        )
        self._crosses = Columns(self._backend, np.concatenate(self._meats), set_of.repeat(sizes), 3, self._dosages)
        self._meats = [meat @ self._bases[s].T for meat, s in zip(self._meats, set_of, strict=True)]

    def run(self, genotypes: np.ndarray | Dosages) -> list[Associations]:
        batch = batch_of(self._backend, genotypes, self.sets)
        (loadings, left), found = self._adjust(batch), []
        scores, squares = batch.dot(self._scores), batch.dot(self._squares, power=2)
        crosses = np.split(batch.dot(self._crosses), np.cumsum([len(meat) for meat in self._meats])[:-1])
        for t, s in enumerate(self.sets.index):
            variance = squares[t] + (loadings[s] * (self._meats[t] @ loadings[s] - 2 * crosses[t])).sum(axis=0)
            unit = np.where(variance > 0, self._units[t] / left[s], np.nan)
            error = unit * np.sqrt(self._ratios[t] * np.abs(variance))
            found.append(batch.results(s, scores[t] * unit, error))
        return found
