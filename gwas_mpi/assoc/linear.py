"""The score test of a quantitative trait on its LOCO residual r.

With x the variant adjusted for the covariates on the trait's own samples, and d the degrees of freedom,

    z = x'r / sqrt(x'x * ratio * r'r / d)        beta = x'r / (x'x * response)        standard error = beta / z
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gwas_mpi.assoc.base import Associations, NullModel, Reading
from gwas_mpi.assoc.batch import batch_of
from gwas_mpi.assoc.columns import Bundle, Columns, SampleSets
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.covariates import LEAST_LEFT, orthonormal_basis, project_out, with_intercept
from gwas_mpi.traits import Trait


class LinearTest:
    """An `AssociationTest`. Traits with the same samples share their covariates' columns."""

    def __init__(
        self,
        backend: Backend,
        traits: Sequence[Trait],
        covariates: np.ndarray,
        reading: Reading | None = None,
        exact: bool = False,
    ) -> None:
        """If `exact`, the residual variance is the full model's, and the test is the t-test of least squares."""
        self._backend, self._traits, self._exact = backend, traits, exact
        self.sets = SampleSets(backend, [trait.observed for trait in traits], reading)
        self._bases = [orthonormal_basis(with_intercept(covariates), mask) * mask for mask in self.sets.masks]
        self._dof = self.sets.masks.sum(axis=1) - [len(basis) for basis in self._bases]
        # The intercept's part follows from the counts, exactly.
        set_of_row = np.repeat(np.arange(len(self._bases)), [len(basis) - 1 for basis in self._bases])
        self._edges = np.searchsorted(set_of_row, np.arange(1, len(self._bases)))
        rows = np.concatenate([basis[1:] for basis in self._bases], dtype=np.float32)
        self._covariates = Columns(backend, rows, set_of_row, 2, self.sets.reading.dosages) if len(rows) else None

    def set_nulls(self, nulls: Sequence[NullModel]) -> None:
        set_of = self.sets.index
        residuals = np.array([trait.less(null.prediction) for trait, null in zip(self._traits, nulls, strict=True)])
        for s, basis in enumerate(self._bases):
            residuals[set_of == s] = project_out(residuals[set_of == s], basis)
        spread = np.sqrt((residuals**2).sum(axis=1) / self._dof[set_of])
        self._residuals = Columns(self._backend, residuals / spread[:, None], set_of, None, self.sets.reading.dosages)
        others = [*filter(None, [self._covariates]), self._residuals]
        self._bundle = Bundle(self._backend, self.sets, others) if self.sets.reading.dosages else None
        self._unit = spread / [null.response for null in nulls]
        self._ratio: list[Any] = [null.variance_ratio for null in nulls]

    def run(self, genotypes: np.ndarray | Dosages) -> list[Associations]:
        batch, found = batch_of(self._backend, genotypes, self.sets, self._bundle), []
        left = batch.squares.copy()
        if self._covariates:
            for s, loadings in enumerate(np.split(batch.dot(self._covariates), self._edges)):
                left[s] -= np.einsum("ij,ij->j", loadings, loadings)
        left[left <= LEAST_LEFT * np.maximum(batch.squares, 1e-3)] = np.nan
        scores = batch.dot(self._residuals)
        for score, unit, ratio, s in zip(scores, self._unit, self._ratio, self.sets.index, strict=True):
            dof = None
            if self._exact:
                ratio = np.maximum(self._dof[s] - score**2 / left[s], 1e-9) / (self._dof[s] - 1)
                dof = batch.called[s] - len(self._bases[s]) - 1
            found.append(
                batch.results(s, score * unit / left[s], unit * np.sqrt(ratio / left[s]), degrees_of_freedom=dof)
            )
        return found
