"""Traits as the optimisers take them, with their likelihood: Gaussian, or logistic for binary ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gwas_mpi.backend.layout import Array
from gwas_mpi.covariates import orthonormal_basis, project_out
from gwas_mpi.logistic import expit, fit_logistic, log_loss
from gwas_mpi.parallel.threads import map_on_host
from gwas_mpi.traits import Trait

_LEAST_CURVATURE = 0.02
"""Of the mean. It keeps the working residual of an unexpected case within reach of float32."""


@dataclass(frozen=True)
class Outcomes:
    """Arrays are [n_outcomes, n_samples], and `values` and `curvature` are 0 where a trait is missing."""

    binary: bool
    values: np.ndarray
    """0 or 1; or a quantitative trait, adjusted for the covariates and with variance 1."""
    baseline: np.ndarray
    """The linear predictor of the covariates alone."""
    curvature: np.ndarray
    """Of the log-likelihood at the baseline, times the residual variance: the weights of a design."""
    scale: np.ndarray
    """[n_outcomes]: one unit of the predictor, in the trait's units or in log odds."""

    @staticmethod
    def of(traits: Sequence[Trait], covariates: np.ndarray, binary: bool) -> "Outcomes":
        """The first of `covariates` is constant."""
        values, baseline = np.zeros((2, len(traits), covariates.shape[1]), np.float32)
        curvature, scale = np.array([trait.observed for trait in traits], np.float32), np.ones(len(traits))

        def fill(t: int) -> None:
            trait = traits[t]
            observed, basis = trait.observed, orthonormal_basis(covariates, trait.observed)
            if binary:
                values[t] = np.nan_to_num(trait.values)
                baseline[t] = fit_logistic(values[t], baseline[t], basis, observed)
                variance = expit(baseline[t]) * expit(-baseline[t])
                curvature[t] *= np.maximum(variance, _LEAST_CURVATURE * variance[observed].mean())
            else:
                residual = project_out(trait.less(baseline[t]), basis, observed) * observed
                scale[t] = np.sqrt(residual @ residual / (observed.sum() - len(basis)))
                values[t] = residual / scale[t]

        map_on_host(fill, range(len(traits)))
        return Outcomes(binary, values, baseline, curvature, scale)

    def mean(self, predictor: Array, xp: Any = np) -> Array:
        return expit(predictor, xp) if self.binary else predictor

    def loss(self, outcome: int, predictors: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """The squared error or log loss of each of `predictors` [n, n_samples] that is `chosen`."""
        values, predictor = (
            np.broadcast_to(self.values[outcome], chosen.shape)[chosen].astype(float),
            predictors[chosen],
        )
        return log_loss(values, predictor) if self.binary else (values - predictor) ** 2

    def refit(self, outcome: int, predictor: np.ndarray, basis: np.ndarray, weights: np.ndarray) -> np.ndarray:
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
