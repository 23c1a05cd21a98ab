"""A trait, as every method takes it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Trait:
    name: str
    values: np.ndarray
    """float64 [n_samples], NaN where missing. A binary trait is 1 for a case and 0 for a control."""
    binary: bool

    @property
    def observed(self) -> np.ndarray:
        return ~np.isnan(self.values)

    def less(self, prediction: np.ndarray) -> np.ndarray:
        """The centred values less `prediction`, and 0 where they are missing."""
        left = np.nan_to_num(self.values - np.nanmean(self.values)) - prediction
        left *= self.observed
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
