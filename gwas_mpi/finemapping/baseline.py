"""A trait's fit to its covariates and its LOCO prediction, which all loci of a chromosome share."""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.base import slices_for
from gwas_mpi.core.covariates import orthonormal_basis, project_out, with_intercept
from gwas_mpi.core.logistic import expit, fit_logistic
from gwas_mpi.core.traits import Trait

_PRECISION = 1e-3


@dataclass(frozen=True)
class Baseline:
    """Arrays run over samples, and are 0 where the trait is missing."""

    binary: bool
    observed: np.ndarray
    values: np.ndarray
    """0 or 1; or the residual of a quantitative trait, with variance 1."""
    predictor: np.ndarray
    """Of a binary trait."""
    weights: np.ndarray
    basis: np.ndarray
    """The covariates, orthonormal under `weights`."""
    variance_ratio: float
    """How much relatives inflate the variance of a score."""
    unit: float
    """Turns an effect on `values` into the trait's units."""
    n_slices: int

    @property
    def residual(self) -> np.ndarray:
        return (self.values - expit(self.predictor)) * self.observed if self.binary else self.values

    @staticmethod
    def of(
        trait: Trait,
        covariates: np.ndarray,
        prediction: np.ndarray | None = None,
        variance_ratio: float = 1.0,
        response: float = 1.0,
    ) -> "Baseline":
        """`covariates` have no intercept. The last three are those of a `LocoOffset`."""
        observed, weights = trait.observed, trait.observed.astype(float)
        predictor = np.zeros(len(observed)) if prediction is None else prediction * weights
        basis = orthonormal_basis(with_intercept(covariates), weights) * weights
        if trait.binary:
            values, unit = np.nan_to_num(trait.values), 1.0
            predictor = fit_logistic(values, predictor, basis, observed)
            weights = expit(predictor) * expit(-predictor) * observed
            basis = orthonormal_basis(with_intercept(covariates), weights) * observed
            residual = values - expit(predictor)
        else:
            residual = project_out(trait.less(predictor), basis)
            spread = np.sqrt(residual @ residual / (observed.sum() - len(basis)))
            values, unit = residual / spread, spread / response
        n_slices = max(2, slices_for((residual * observed)[None], _PRECISION))
        return Baseline(trait.binary, observed, values, predictor, weights, basis, variance_ratio, unit, n_slices)
