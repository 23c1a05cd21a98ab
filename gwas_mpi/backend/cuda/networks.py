"""CUDA launchers for fine-mapping's single-effect models."""

import numpy as np

from gwas_mpi.backend.cuda.launcher import THREADS, Launcher, groups
from gwas_mpi.backend.layout import LEVEL, Array
from gwas_mpi.backend.networks import DECAYS, EPSILON, LOGIT_RATE, TEMPERATURE, NetworkKernels, Networks


class CudaNetworks(Launcher, NetworkKernels):
    """Part of the CUDA backend."""

    def train_networks(self, networks: Networks, n_steps: int, n_pairs: int, rate: float, key: int) -> None:
        sizes = (len(networks.widths), networks.shared.shape[2], n_steps, n_pairs, key)
        settings = map(np.float32, (rate, LOGIT_RATE, *DECAYS, EPSILON, TEMPERATURE))
        self._launch("train_networks", "train_networks", (len(networks.spans),), *networks, *sizes, *settings)

    def feature_sums(self, levels: Array, centre: Array, rows: Array, moments: bool) -> Array:
        sums = self.xp.empty((6, len(rows), len(levels)), np.float64)
        grid = (groups(len(levels), THREADS // 32), len(rows))
        self._launch("features", "feature_sums", grid, levels, centre, rows, sums, *levels.shape, LEVEL)
        return sums if moments else sums[:2]  # memory bounds the kernel, so the rest cost nothing

    def combine_features(self, levels: Array, centre: Array, index: Array, effects: Array) -> Array:
        n_padded = levels.shape[1]
        out = self.xp.empty((n_padded,), np.float32)
        arguments = (levels, centre, index, effects, out, len(index), n_padded, LEVEL)
        self._launch("features", "combine_features", (n_padded // THREADS,), *arguments)
        return out
