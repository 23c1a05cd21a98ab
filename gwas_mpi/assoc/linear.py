"""The score test of a quantitative trait on its LOCO residual r.

With x the variant adjusted for the covariates on the trait's own samples, and d the degrees of freedom,

    z = x'r / sqrt(x'x * ratio * r'r / d)        beta = x'r / (x'x * attenuation)        standard error = beta / z
"""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.assoc.base import AssociationOptions, AssociationTest
from gwas_mpi.assoc.batch import batch_of
from gwas_mpi.assoc.columns import Bundle, Columns
from gwas_mpi.assoc.results import Associations
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import LEAST_LEFT
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.traits import Trait

_LEAST_SQUARES = 1e-3
"""A variant with a smaller sum of squares is constant, but for the rounding of dosages."""
_LEAST_RESIDUAL = 1e-9
"""Keeps the t-test of a variant that explains everything finite."""


class LinearTest(AssociationTest):
    """Traits with the same samples share their covariates' columns."""

    def __init__(self, backend: Backend, traits: Sequence[Trait], options: AssociationOptions) -> None:
        super().__init__(backend, traits, options)
        self._n_samples = self.sets.sizes[self._set_of]

    def set_covariates(self, covariates: Array) -> None:
        super().set_covariates(covariates)
        sizes = np.array([len(basis) for basis in self._bases])
        self._n_covariates = sizes[self._set_of, None]
        # The intercept's part follows from the counts, exactly.
        set_of_row = np.repeat(np.arange(len(sizes)), sizes - 1)
        self._is_of_set = (set_of_row == np.arange(len(sizes))[:, None]).astype(float)
        masked = [(basis[1:] * mask).astype(np.float32) for basis, mask in zip(self._bases, self._weights, strict=True)]
        rows = self._backend.xp.concatenate(masked)
        self._covariates = None
        if len(rows):
            self._covariates = Columns(self._backend, rows, set_of_row, n_slices=2, dosages=self._dosages)

    def set_offsets(self, offsets: Sequence[LocoOffset]) -> None:
        nulls = self._fit_nulls(offsets)
        residuals = self._backend.xp.stack([null.scaled_residual for null in nulls])
        self._residuals = Columns(self._backend, residuals, self._set_of, dosages=self._dosages)
        columns = [self._covariates, self._residuals] if self._covariates else [self._residuals]
        self._bundle = Bundle(self._backend, self.sets, columns)
        self._unit = np.array([[null.unit] for null in nulls])
        self._variance_ratio = np.array([[offset.variance_ratio] for offset in offsets])

    def run(self, genotypes: np.ndarray | Dosages) -> Associations:
        batch = batch_of(self._backend, genotypes, self._bundle)
        explained = self._is_of_set @ batch.dot(self._covariates) ** 2 if self._covariates else 0
        left = batch.squares - explained
        varies = left > LEAST_LEFT * np.maximum(batch.squares, _LEAST_SQUARES)
        information = np.where(varies, left, np.nan)[self._set_of]
        scores = batch.dot(self._residuals)
        variance = self._variance_ratio
        degrees_of_freedom = None
        if self._options.exact:
            null_dof = self._n_samples - self._n_covariates
            variance = np.maximum(null_dof - scores**2 / information, _LEAST_RESIDUAL) / (null_dof - 1)
            degrees_of_freedom = batch.called[self._set_of] - self._n_covariates - 1
        beta = scores * self._unit / information
        error = self._unit * np.sqrt(variance / information)
        return batch.results(self._set_of, beta, error, degrees_of_freedom=degrees_of_freedom)
