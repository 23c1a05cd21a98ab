"""The score test of a quantitative trait on its LOCO residual r.

With x the variant adjusted for the covariates on the trait's own samples, and d the degrees of freedom,

    z = x'r / sqrt(x'x * ratio * r'r / d)        beta = x'r / (x'x * response)        standard error = beta / z
"""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.assoc.base import Associations, GenotypeCoding, LocoOffset
from gwas_mpi.assoc.batch import batch_of
from gwas_mpi.assoc.columns import Bundle, Columns, SampleSets
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import LEAST_LEFT, orthonormal_basis, project_out, with_intercept
from gwas_mpi.core.traits import Trait


class LinearTest:
    """An `AssociationTest`. Traits with the same samples share their covariates' columns."""

    def __init__(
        self, backend: Backend, traits: Sequence[Trait], reading: GenotypeCoding | None = None, exact: bool = False
    ) -> None:
        """If `exact`, the residual variance is the full model's, and the test is the t-test of least squares."""
        self._backend, self._traits, self._exact = backend, [trait.on(backend) for trait in traits], exact
        self.sets = SampleSets(backend, [trait.observed for trait in traits], reading)
        self._masks = backend.to_device(self.sets.masks)

    def set_covariates(self, covariates: Array) -> None:
        backend, covariates = self._backend, with_intercept(self._backend.to_device(covariates))
        self._bases = backend.map(lambda mask: orthonormal_basis(covariates, mask) * mask, list(self._masks))
        self._sizes = np.array([len(basis) for basis in self._bases])
        self._dof = self.sets.sizes[: len(self._sizes), 0] - self._sizes
        # The intercept's part follows from the counts, exactly.
        set_of_row = np.repeat(np.arange(len(self._bases)), self._sizes - 1)
        self._is_of_set = (set_of_row == np.arange(len(self._bases))[:, None]).astype(float)
        rows = backend.xp.concatenate([basis[1:].astype(np.float32) for basis in self._bases])
        self._covariates = Columns(backend, rows, set_of_row, 2, self.sets.reading.dosages) if len(rows) else None

    def set_nulls(self, nulls: Sequence[LocoOffset]) -> None:
        backend, xp, set_of = self._backend, self._backend.xp, self.sets.index
        predictions = (backend.to_device(null.prediction) for null in nulls)
        residuals = xp.stack([trait.less(row) for trait, row in zip(self._traits, predictions, strict=True)])
        for s, basis in enumerate(self._bases):
            own = np.flatnonzero(set_of == s)
            residuals[own] = project_out(residuals[own], basis)
        spread = np.sqrt(backend.to_host((residuals**2).sum(axis=1)) / self._dof[set_of])
        residuals /= backend.to_device(spread[:, None])
        self._residuals = Columns(backend, residuals, set_of, None, self.sets.reading.dosages)
        self._bundle = Bundle(backend, self.sets, [*filter(None, [self._covariates]), self._residuals])
        self._unit = (spread / [null.response for null in nulls])[:, None]
        self._ratio = np.array([[null.variance_ratio] for null in nulls])

    def run(self, genotypes: np.ndarray | Dosages) -> Associations:
        batch, set_of = batch_of(self._backend, genotypes, self._bundle), self.sets.index
        explained = self._is_of_set @ batch.dot(self._covariates) ** 2 if self._covariates else 0
        left = batch.squares - explained
        left = np.where(left > LEAST_LEFT * np.maximum(batch.squares, 1e-3), left, np.nan)[set_of]
        scores, ratio, dof = batch.dot(self._residuals), self._ratio, None
        if self._exact:
            null_dof = self._dof[set_of, None]
            ratio = np.maximum(null_dof - scores**2 / left, 1e-9) / (null_dof - 1)
            dof = batch.called[set_of] - self._sizes[set_of, None] - 1
        beta, error = scores * self._unit / left, self._unit * np.sqrt(ratio / left)
        return batch.results(set_of, beta, error, degrees_of_freedom=dof)
