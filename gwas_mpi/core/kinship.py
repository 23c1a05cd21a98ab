"""A sparse relationship matrix K: twice the kinship coefficient of close relatives, and 0 for the rest."""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array

THIRD_DEGREE = 2**-3.5
"""The least relationship of third-degree relatives."""
_CROWDED = 15
"""Relatives of the average sample. Pairs are measured on markers that the residual was fitted to, which raises the null
mean by about 2% for every ten; and the screen keeps only about 200."""


@dataclass(frozen=True)
class Kinship:
    diagonal: np.ndarray  # [n_samples], about 1
    pairs: np.ndarray  # [n_pairs, 2], each pair once
    values: np.ndarray  # [n_pairs]

    @staticmethod
    def unrelated(n_samples: int) -> "Kinship":
        return Kinship(np.ones(n_samples), np.zeros((0, 2), np.int64), np.zeros(0))

    @property
    def is_crowded(self) -> bool:
        """Whether families are so large that `variance_ratio` cannot be trusted."""
        return 2 * len(self.values) > _CROWDED * len(self.diagonal)

    def take(self, samples: np.ndarray) -> "Kinship":
        """Among `samples`, in their order."""
        place = np.full(len(self.diagonal), -1)
        place[samples] = np.arange(len(samples))
        kept = (place[self.pairs] >= 0).all(axis=1)
        return Kinship(self.diagonal[samples], place[self.pairs[kept]], self.values[kept])

    def on(self, device: Device) -> "Kinship":
        """For `variance_ratio` of residuals on the device."""
        return Kinship(*map(device.to_device, (self.diagonal, self.pairs, self.values)))

    def between(self, row: np.ndarray) -> np.ndarray:
        """row @ K, without the diagonal."""
        first, second = self.pairs.T
        n = len(self.diagonal)
        return np.bincount(first, self.values * row[second], n) + np.bincount(second, self.values * row[first], n)

    def variance_ratio(self, residual: Array, observed: Array) -> Array:
        """r'Kr / r'r: by how much relatives scale the variance of x'r, for a variant x unlinked to the trait.

        `observed` is 0 or 1. The result is a scalar, which stays where the arguments are.
        """
        form = (self.diagonal * residual) @ residual
        if len(self.values):
            ends = residual[self.pairs]
            form += 2 * (self.values @ (ends[:, 0] * ends[:, 1]))
        return form / (residual @ residual) * observed.sum() / (self.diagonal @ observed)
