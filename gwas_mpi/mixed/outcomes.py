"""Traits as the optimisers take them, with their likelihood: Gaussian, or logistic for binary ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis, project_out
from gwas_mpi.core.logistic import expit, fit_logistic, log_loss
from gwas_mpi.core.traits import Trait

_LEAST_CURVATURE = 0.02
"""Of the mean. It keeps the working residual of an unexpected case within reach of float32."""


@dataclass(frozen=True)
class Outcomes:
    """Arrays are float32 [n_outcomes, n_samples], on the device; `values` and `curvature` are 0 where missing."""

    binary: bool
    values: Array
    """0 or 1; or a quantitative trait, adjusted for the covariates and with variance 1."""
    baseline: Array
    """The linear predictor of the covariates alone."""
    curvature: Array
    """Of the log-likelihood at the baseline, times the residual variance: the weights of a design."""
    scale: np.ndarray
    """[n_outcomes], on the host: one unit of the predictor, in the trait's units or in log odds."""

    @staticmethod
    def of(device: Device, traits: Sequence[Trait], covariates: Array, binary: bool) -> "Outcomes":
        """The first of `covariates` is constant."""
        xp, scale = device.xp, np.ones(len(traits))
        values, baseline, curvature = xp.zeros((3, len(traits), covariates.shape[1]), np.float32)

        def fill(t: int) -> None:
            trait = traits[t].on(device)
            curvature[t] = observed = trait.observed
            basis = orthonormal_basis(covariates, observed)
            if binary:
                values[t] = trait.filled
                baseline[t] = fit_logistic(values[t], baseline[t], basis, observed)
                variance = expit(baseline[t]) * expit(-baseline[t])
                curvature[t] *= xp.maximum(variance, _LEAST_CURVATURE * variance[observed].mean())
            else:
                residual = project_out(trait.less(baseline[t]), basis, observed) * observed
                scale[t] = float(residual @ residual / (observed.sum() - len(basis))) ** 0.5
                values[t] = residual / scale[t]

        device.map(fill, range(len(traits)))
        return Outcomes(binary, values, baseline, curvature, scale)

    def mean(self, predictor: Array) -> Array:
        return expit(predictor) if self.binary else predictor

    def loss(self, outcome: int, predictors: Array, cells: Array) -> Array:
        """[n, len(cells)]: squared errors or log losses. `cells` index `predictors` [n, n_folds * n_samples]."""
        values, predictor = self.values[outcome][cells % self.values.shape[1]].astype(float), predictors[:, cells]
        return log_loss(values, predictor) if self.binary else (values - predictor) ** 2

    def refit(self, outcome: int, predictor: Array, basis: Array, weights: Array) -> Array:
        """`predictor` with the best further part from the covariates' `basis`, orthonormal under `weights`."""
        values = self.values[outcome].astype(np.float64)
        if self.binary:
            return fit_logistic(values, predictor, basis, weights > 0)
        return values - project_out(values - predictor, basis, weights)

    def genetic_variance(self, h2: float) -> float:
        """Of the predictor. A binary trait's h2 is on the scale of a logistic liability, of variance pi^2 / 3."""
        return np.pi**2 / 3 * h2 / (1 - h2) if self.binary else h2

    def noise(self, h2: float) -> float:
        """The residual variance."""
        return 1.0 if self.binary else 1 - h2
