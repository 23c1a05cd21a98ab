"""A trait's fit to its covariates and its LOCO prediction, against which variants are tested."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import transformed, whitener
from gwas_mpi.core.traits import Trait


@dataclass(frozen=True)
class Absorption:
    """How much of a variant's effect an exact mixed model leaves in the residual, by where the variant points."""

    directions: np.ndarray  # float16 [n, n_samples], on the host: orthogonal under the null model's weights
    shares: np.ndarray  # [n + 1]: what stays of each direction, and lastly of all others


@dataclass(frozen=True)
class LocoOffset:
    """What step 1 found for one trait and the chromosome under test. By default there was no step 1."""

    prediction: Array = 0.0
    """In the trait's units, or in log odds."""
    variance_ratio: float = 1.0
    """How much relatives inflate the variance of a score."""
    attenuation: float = 1.0
    """The share of a variant's effect that the prediction leaves in the residual."""
    absorption: Absorption | None = None
    """If there is one, it gives each variant its own attenuation, and a variance ratio in proportion. The two
    constants are then their means."""


@dataclass(frozen=True)
class NullModel:
    """From `Family.fit`. Arrays run over samples, and are on the device of its arguments.

    With x a variant adjusted for the covariates under `weights`, its score is x'residual, and the score's variance is
    dispersion * variance_ratio * x'(weights * x).
    """

    trait: Trait
    offset: LocoOffset
    covariates: Array
    """The basis that the fit was given."""
    residual: Array
    """The trait less its fitted mean, and 0 where it is missing."""
    weights: Array
    """The log-likelihood's curvature in each sample, times the dispersion; 0 where the trait is missing."""
    dispersion: float
    """The residual variance, or 1 if the mean determines the variance."""
    predictor: Array | None = None
    """The fitted log odds, for a logistic likelihood."""

    @property
    def unit(self) -> float:
        """Turns an effect on `scaled_residual` into the trait's units."""
        return self.dispersion**0.5 / self.offset.attenuation

    @cached_property
    def scaled_residual(self) -> Array:
        return self.residual / self.dispersion**0.5

    @cached_property
    def whitener(self) -> np.ndarray:
        """Takes `covariates` to `basis`."""
        if not self.trait.family.is_logistic:
            return np.eye(len(self.covariates))
        return whitener(self.covariates, self.weights)[0]

    @cached_property
    def basis(self) -> Array:
        """The covariates, orthonormal under `weights`, and 0 where the trait is missing."""
        basis = transformed(self.whitener, self.covariates)
        basis *= self.trait.observed
        return basis

    @property
    def expected_squares(self) -> Array:
        """The residual's sum of squares that the tests take for granted; a scalar on the device."""
        share_free = 1 - len(self.covariates) / self.trait.observed.sum()
        return self.dispersion * self.weights.sum() * share_free
