"""CUDA launchers for fine-mapping's single-effect models."""

from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.cuda.launcher import THREADS, WARPS, Launcher, ceil_div
from gwas_mpi.backend.layout import LEVEL, Array
from gwas_mpi.backend.networks import DECAYS, EPSILON, LOGIT_RATE, TEMPERATURE, NetworkKernels, Networks


class _Training(NamedTuple):
    """The last parameters of train_networks.cu, which takes them as float32."""

    rate: float
    logit_rate: float
    first_decay: float
    second_decay: float
    epsilon: float
    temperature: float


class CudaNetworks(Launcher, NetworkKernels):
    """Part of the CUDA backend."""

    def train_networks(self, networks: Networks, n_steps: int, n_pairs: int, rate: float, key: int) -> None:
        n_layers = len(networks.widths)
        size = networks.shared.shape[2]
        training = _Training(rate, LOGIT_RATE, DECAYS[0], DECAYS[1], EPSILON, TEMPERATURE)
        launch = self._kernel("train_networks", grid=(len(networks.spans),))
        launch(*networks, n_layers, size, n_steps, n_pairs, key, *map(np.float32, training))

    def feature_sums(self, levels: Array, centre: Array, rows: Array, moments: bool) -> Array:
        n_variants, n_padded = levels.shape
        sums = self.xp.empty((6, len(rows), n_variants), np.float64)
        launch = self._kernel("features", "feature_sums", grid=(ceil_div(n_variants, WARPS), len(rows)))
        launch(levels, centre, rows, sums, n_variants, n_padded, LEVEL)
        return sums if moments else sums[:2]  # memory bounds the kernel, so the rest cost nothing

    def combine_features(self, levels: Array, centre: Array, index: Array, effects: Array) -> Array:
        n_padded = levels.shape[1]
        out = self.xp.empty((n_padded,), np.float32)
        launch = self._kernel("features", "combine_features", grid=(n_padded // THREADS,))
        launch(levels, centre, index, effects, out, len(index), n_padded, LEVEL)
        return out
