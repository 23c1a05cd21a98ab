"""A trait, as every method takes it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from gwas_mpi.backend.arrays import namespace
from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis, project_out, with_intercept

if TYPE_CHECKING:
    from gwas_mpi.core.families import Family

_BLOM = 3 / 8
"""The offset of ranks that comes nearest to the normal distribution's order statistics."""
_RESIDUAL_DECIMALS = 8
"""Of a standardised trait. The rest is rounding, which must not break ties or be ranked."""


@dataclass(frozen=True)
class Trait:
    name: str
    values: Array
    """float64 [n_samples], NaN where missing."""
    family: "Family"

    @property
    def observed(self) -> Array:
        return ~namespace(self.values).isnan(self.values)

    @property
    def filled(self) -> Array:
        """The values, with 0 where they are missing."""
        return namespace(self.values).where(self.observed, self.values, 0)

    @property
    def n_cases(self) -> int | None:
        return self.family.n_cases(self)

    def on(self, device: Device) -> "Trait":
        return replace(self, values=device.to_device(self.values))

    def take(self, samples: np.ndarray) -> "Trait":
        return replace(self, values=self.values[samples])

    def only_in(self, kept: np.ndarray) -> "Trait":
        """Missing in the samples that are not `kept`."""
        return replace(self, values=np.where(kept, self.values, np.nan))

    def less(self, prediction: Array) -> Array:
        """The centred values less `prediction`, and 0 where they are missing."""
        observed = self.observed
        filled = self.filled
        left = filled - filled.sum() / observed.sum() - prediction
        left *= observed
        return left

    def residual(self, covariates: np.ndarray) -> "Trait":
        """What the `covariates`, which have no intercept, leave of the standardised values. On the host."""
        observed = self.observed
        if not observed.any() or not (spread := self.values[observed].std()):
            return self
        basis = orthonormal_basis(with_intercept(covariates), observed)
        left = project_out(self.less(0.0) / spread, basis, observed)
        return replace(self, values=left.round(_RESIDUAL_DECIMALS)).only_in(observed)

    def normal_scores(self) -> "Trait":
        """The rank-based inverse normal transform; ties share their mean rank."""
        from scipy.special import ndtri

        _, level, counts = np.unique(self.values[self.observed], return_inverse=True, return_counts=True)
        ranks = np.cumsum(counts) - (counts - 1) / 2
        values = self.values.copy()
        values[self.observed] = ndtri((ranks - _BLOM) / (len(level) + 1 - 2 * _BLOM))[level]
        return replace(self, values=values)
