"""Each variant's variance ratio and attenuation. They are the trait's constants, except under the exact model."""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.assoc.batch import Batch
from gwas_mpi.assoc.columns import Columns
from gwas_mpi.backend.base import Backend
from gwas_mpi.core.covariates import transformed, whitener
from gwas_mpi.core.null_model import NullModel

_LEAST_SHARE = 1e-3
"""Of the trait's typical attenuation. A variant that keeps less is explained by a major locus, but for rounding."""


class Relatedness:
    def __init__(self, backend: Backend, nulls: Sequence[NullModel], set_of: np.ndarray, dosages: bool) -> None:
        """Each null's `covariates` and `weights` must be those under which the information is computed."""
        self._variance_ratio = np.array([[null.offset.variance_ratio] for null in nulls])
        self._attenuation = np.array([[null.offset.attenuation] for null in nulls])
        self._absorbed: dict[int, tuple[Columns, np.ndarray, float]] = {}
        for t, null in enumerate(nulls):
            if absorption := null.offset.absorption:
                # They are made orthonormal again, since the samples and covariates need not be those of step 1.
                directions = backend.to_device(absorption.directions).astype(float)
                stacked = backend.xp.concatenate([null.covariates, directions])
                transform, kept = whitener(stacked, null.weights)
                kept = kept[len(null.covariates) :]
                rows = transformed(transform[len(transform) - kept.sum() :], stacked)
                if len(rows):
                    columns = Columns(backend, rows * null.weights, set_of[[t] * len(rows)], 3, dosages)
                    self._absorbed[t] = columns, absorption.shares[:-1][kept], absorption.shares[-1]
        self.columns = [columns for columns, _, _ in self._absorbed.values()]
        """For the test's bundle, among the plain ones."""

    def __call__(self, batch: Batch, information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both broadcast to `information` [n_traits, n_variants], which is x'Wx after the covariates.

        They are NaN where the model leaves nothing of a variant.
        """
        if not self._absorbed:
            return self._variance_ratio, self._attenuation
        relative = np.ones(information.shape)
        for t, (columns, shares, rest) in self._absorbed.items():
            along = batch.dot(columns) ** 2 / information[t]
            relative[t] = (shares @ along + rest * np.maximum(1 - along.sum(axis=0), 0)) / self._attenuation[t]
        relative[~(relative > _LEAST_SHARE)] = np.nan
        return self._variance_ratio * relative, self._attenuation * relative
