"""Traits of one family, as the optimisers take them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis
from gwas_mpi.core.families import Family
from gwas_mpi.core.traits import Trait

_LEAST_CURVATURE = 0.02
"""Of the mean. It keeps the working residual of an unexpected case within reach of float32."""


@dataclass(frozen=True)
class Outcomes:
    """Arrays are float32 [n_outcomes, n_samples], on the device; `values` and `curvature` are 0 where missing."""

    family: Family
    values: Array
    """0 or 1; or a quantitative trait, adjusted for the covariates and with variance 1."""
    baseline: Array
    """The linear predictor of the covariates alone."""
    curvature: Array
    """Of the log-likelihood at the baseline, times the residual variance: the weights of a design."""
    scale: np.ndarray
    """[n_outcomes], on the host: one unit of the predictor, in the trait's units or in log odds."""

    @staticmethod
    def of(device: Device, traits: Sequence[Trait], covariates: Array) -> "Outcomes":
        """The first of `covariates` is constant."""
        xp = device.xp
        family = traits[0].family
        values, baseline, curvature = xp.zeros((3, len(traits), covariates.shape[1]), np.float32)
        scale = np.ones(len(traits))

        def fill(t: int) -> None:
            trait = traits[t].on(device)
            null = family.fit_one(trait, orthonormal_basis(covariates, trait.observed))
            scale[t] = null.unit
            if family.is_logistic:
                least = _LEAST_CURVATURE * null.weights.sum() / trait.observed.sum()
                values[t] = trait.filled
                baseline[t] = null.predictor
                curvature[t] = xp.maximum(null.weights, least) * trait.observed
            else:
                values[t] = null.scaled_residual
                curvature[t] = null.weights

        device.map(fill, range(len(traits)))
        return Outcomes(family, values, baseline, curvature, scale)

    def loss(self, outcome: int, predictors: Array, cells: Array) -> Array:
        """[n, len(cells)], where `cells` index `predictors` [n, n_folds * n_samples]."""
        values = self.values[outcome][cells % self.values.shape[1]]
        return self.family.loss(values.astype(float), predictors[:, cells])

    def refit(self, outcome: int, predictor: Array, basis: Array, weights: Array) -> Array:
        """See `Family.refit`."""
        return self.family.refit(self.values[outcome].astype(np.float64), predictor, basis, weights)
