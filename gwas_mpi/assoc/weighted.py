"""Weighted least squares on the LOCO residual r, for participation bias, with the Huber-White variance.

With W the samples' weights, and x and r adjusted for the covariates under them,

    beta = x'Wr / (x'Wx * attenuation)        z = x'Wr / sqrt(ratio * sum of (w x r)^2)

The variance takes its residuals from the null model, as a score test does. Those of the full model would make a
variant with few carriers look far more precise than it is. For a skewed trait it is still too small where no
carrier is in the long tail, so there it is at least what the trait's own variance would give.
"""

import copy
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from gwas_mpi.assoc.base import AssociationOptions, AssociationTest
from gwas_mpi.assoc.batch import Batch, WeightedAdjustment, batch_of
from gwas_mpi.assoc.columns import Bundle, Columns
from gwas_mpi.assoc.results import Associations
from gwas_mpi.assoc.skew import SkewScreen
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.schema import Kind, Schema
from gwas_mpi.core.traits import Trait


class WeightedTest(AssociationTest):
    schema: ClassVar[Schema] = {"test": Kind.TEXT}

    def __init__(
        self,
        backend: Backend,
        traits: Sequence[Trait],
        options: AssociationOptions,
        weights: np.ndarray,
        kinship: Kinship,
    ) -> None:
        """`weights` are positive for every sample that has a trait."""
        super().__init__(backend, traits, options)
        self._weights *= backend.to_device(weights / weights.max())
        self._kinship = kinship.on(backend)
        every_set = np.arange(len(self._weights))
        self._squared_weights = Columns(backend, self._weights**2, every_set, dosages=self._dosages)
        self._squared_weights_on_squares = copy.copy(self._squared_weights)
        self._totals = backend.to_host(backend.xp.stack([(self._weights**power).sum(axis=1) for power in (1, 2)]))

    def set_covariates(self, covariates: Array) -> None:
        super().set_covariates(covariates)
        self._size = max(map(len, self._bases))
        rows = self._backend.xp.zeros((len(self._bases), self._size, self._weights.shape[1]), np.float32)
        for s, basis in enumerate(self._bases):
            rows[s, : len(basis)] = basis * self._weights[s]
        self._adjust = WeightedAdjustment(self._backend, rows, self._weights, np.arange(len(rows)), self._dosages)

    def set_offsets(self, offsets: Sequence[LocoOffset]) -> None:
        backend = self._backend
        nulls = self._fit_nulls(offsets)
        scores = backend.xp.stack([null.weights * null.scaled_residual for null in nulls])
        crosses = backend.xp.zeros((len(nulls), self._size, scores.shape[1]), np.float32)
        self._meats = np.zeros((len(nulls), self._size, self._size))  # the middle of the covariates' sandwich
        self._variance_ratio = np.zeros((len(nulls), 1))
        self._unit = np.array([[null.unit] for null in nulls])
        for t, null in enumerate(nulls):
            size = len(null.covariates)
            cross = null.covariates * scores[t] ** 2
            crosses[t, :size] = cross
            self._meats[t, :size, :size] = backend.to_host(cross @ null.covariates.T)
            # Weights change how much relatives count, and step 1 measured that without them.
            observed = null.trait.observed.astype(float)
            weighted = self._kinship.variance_ratio(scores[t], observed)
            plain = self._kinship.variance_ratio(null.residual, observed)
            self._variance_ratio[t] = null.offset.variance_ratio * float(weighted / plain)
        residuals = backend.xp.stack([null.scaled_residual for null in nulls])
        self._is_normal = SkewScreen(residuals, (self._weights > 0)[backend.to_device(self._set_of)] * 1.0).is_normal
        self._mean_squares = backend.to_host((scores**2).sum(axis=1))[:, None] / self._totals[1, self._set_of, None]
        self._scores = Columns(backend, scores, self._set_of, dosages=self._dosages)
        self._squares = Columns(backend, scores**2, self._set_of, dosages=self._dosages)
        crosses = crosses.reshape(-1, scores.shape[1])
        self._crosses = Columns(backend, crosses, self._set_of.repeat(self._size), n_slices=3, dosages=self._dosages)
        self._bundle = Bundle(
            backend,
            self.sets,
            plain=[self._adjust.covariates, self._scores, self._crosses, self._squared_weights],
            squared=[self._adjust.weights, self._squares, self._squared_weights_on_squares],
        )

    def run(self, genotypes: np.ndarray | Dosages, is_masked: np.ndarray | bool = False) -> Associations:
        batch = batch_of(self._backend, genotypes, self._bundle)
        loadings, information = (by_set[self._set_of] for by_set in self._adjust(batch))
        crosses = batch.dot(self._crosses).reshape(loadings.shape)
        variance = batch.dot(self._squares) + (loadings * (self._meats @ loadings - 2 * crosses)).sum(axis=1)
        if not self._is_normal.all():
            variance = np.where(
                self._is_normal, variance, np.maximum(variance, self._pooled(batch, loadings, information))
            )
        unit = np.where(variance > 0, self._unit / information, np.nan)
        beta = batch.dot(self._scores) * unit
        error = unit * np.sqrt(self._variance_ratio * np.abs(variance))
        return batch.results(self._set_of, beta, error, more={"test": np.where(np.isnan(beta), b"NA", b"robust")})

    def _pooled(self, batch: Batch, loadings: np.ndarray, information: np.ndarray) -> np.ndarray:
        """The score's variance if every sample's residual varied alike."""
        total, total_of_squares = self._totals[:, self._set_of, None]
        mean = loadings[:, 0] / np.sqrt(total)
        first = batch.dot(self._squared_weights)[self._set_of]
        second = batch.dot(self._squared_weights_on_squares)[self._set_of]
        share_left = information / (information + (loadings[:, 1:] ** 2).sum(axis=1))
        return self._mean_squares * share_left * (second - 2 * mean * first + mean**2 * total_of_squares)
