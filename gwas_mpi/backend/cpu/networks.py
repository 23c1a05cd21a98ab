"""Numba kernels for fine-mapping's single-effect models."""

import numpy as np

from gwas_mpi.backend.cpu import features, training
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.networks import NetworkKernels, Networks


class CpuNetworks(NetworkKernels):
    """Part of the CPU backend."""

    def train_networks(self, networks: Networks, n_steps: int, n_pairs: int, rate: float, key: int) -> None:
        training.train(*networks, n_steps, n_pairs, float(rate), key)

    def feature_sums(self, levels: Array, centre: Array, rows: Array, moments: bool) -> Array:
        sums = np.zeros((6 if moments else 2, len(rows), len(levels)))
        features.sums(levels, centre, rows, sums)
        return sums

    def combine_features(self, levels: Array, centre: Array, index: Array, effects: Array) -> Array:
        out = np.zeros(levels.shape[1], np.float32)
        features.combine(levels, centre, index, effects, out)
        return out
