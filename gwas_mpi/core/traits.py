"""A trait, as every method takes it."""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.arrays import namespace
from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array


@dataclass(frozen=True)
class Trait:
    name: str
    values: Array
    """float64 [n_samples], NaN where missing. A binary trait is 1 for a case and 0 for a control."""
    binary: bool

    @property
    def observed(self) -> Array:
        return ~namespace(self.values).isnan(self.values)

    @property
    def filled(self) -> Array:
        """The values, with 0 where they are missing."""
        return namespace(self.values).where(self.observed, self.values, 0)

    def on(self, device: Device) -> "Trait":
        return Trait(self.name, device.to_device(self.values), self.binary)

    def less(self, prediction: Array) -> Array:
        """The centred values less `prediction`, and 0 where they are missing."""
        observed, filled = self.observed, self.filled
        left = filled - filled.sum() / observed.sum() - prediction
        left *= observed
        return left

    def normal_scores(self) -> "Trait":
        """The rank-based inverse normal transform, with Blom's offset; ties share their mean rank."""
        from scipy.special import ndtri

        _, level, counts = np.unique(self.values[self.observed], return_inverse=True, return_counts=True)
        ranks, values = np.cumsum(counts) - (counts - 1) / 2, self.values.copy()
        values[self.observed] = ndtri((ranks - 0.375) / (len(level) + 0.25))[level]
        return Trait(self.name, values, self.binary)

    def take(self, samples: np.ndarray) -> "Trait":
        return Trait(self.name, self.values[samples], self.binary)
