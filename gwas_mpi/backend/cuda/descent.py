"""CUDA launchers for greedy coordinate descent. Each kernel's header, in kernels/, says what its grid means."""

import numpy as np

from gwas_mpi.backend.base import Int8Rows
from gwas_mpi.backend.cuda.launcher import THREADS, WARPS, Launcher, ceil_div
from gwas_mpi.backend.descent import DescentKernels, Quadratics, Responses, Screened, WorkingSets
from gwas_mpi.backend.layout import Array

_BLOCKS_A_MULTIPROCESSOR = 16
"""Bounds the grid of gradients.cu, whose warps then take several coordinates each."""


class CudaDescent(Launcher, DescentKernels):
    """Part of the CUDA backend."""

    cells_at_a_time = 2**23
    workspace_bytes = 2**29

    def predict(
        self,
        sets: WorkingSets,
        models: Array,
        effects: Array,
        covariates: Array,
        coefficients: Array,
        responses: Responses,
        binary: bool,
    ) -> Array:
        n_covariates, n_padded = covariates.shape
        n_models = len(models)
        n_bytes = n_padded // 4
        n_parts = ceil_div(n_bytes, THREADS)
        parts = self.xp.empty((n_models, n_parts, 2), np.float64)
        totals = self.xp.empty((n_models, 2), np.float64)
        launch = self._kernel("predict", grid=(n_parts, n_models))
        launch(*sets, models, effects, covariates, coefficients, *responses, parts, n_bytes, n_covariates, binary)
        launch = self._kernel("predict", "add_parts", grid=(ceil_div(2 * n_models, THREADS),))
        launch(parts, totals, n_models, n_parts)
        return totals

    def gradients(
        self, sets: WorkingSets, models: Array, covariates: Array, residuals: Array, curvatures: Array
    ) -> tuple[Array, Array]:
        n_covariates, n_padded = covariates.shape
        n_bytes = n_padded // 4
        out = self.xp.zeros((len(sets.row), 2), np.float64)
        covariates_out = self.xp.zeros((len(residuals), n_covariates), np.float64)
        mean_set_size = len(sets.row) // len(residuals)
        n_blocks = ceil_div(mean_set_size + n_covariates + 1, WARPS)
        most_blocks = ceil_div(_BLOCKS_A_MULTIPROCESSOR * self._n_multiprocessors, len(models))
        launch = self._kernel("gradients", grid=(min(n_blocks, most_blocks), len(models)))
        launch(*sets, models, covariates, residuals, curvatures, out, covariates_out, n_bytes, n_covariates)
        return out, covariates_out

    def descend(self, problems: Quadratics, models: Array, settings: Array, state: Array, max_updates: int) -> None:
        n_coordinates = state.shape[1]
        work = self.xp.empty((4, n_coordinates), np.float64)
        first_of = self.xp.empty((n_coordinates,), np.int32)
        launch = self._kernel("greedy", "descend", grid=(len(models),))
        launch(*problems, models, settings, state, work, first_of, n_coordinates, max_updates)

    def screen(
        self, sums: Array, missed: Array, residuals: Int8Rows, variants: Screened, floors: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        xp = self.xp
        n_rows = len(floors)
        n_groups = len(variants.shares)
        cells = xp.empty((n_rows * n_groups,), np.int32)
        scores = xp.empty((n_rows * n_groups,), np.float32)
        found = xp.zeros(1, np.int32)
        _, scale, total = residuals
        n_variants = sums.shape[1]
        n_slices = len(sums) // n_rows
        any_missed = len(missed) > 0
        launch = self._kernel("screen", grid=(ceil_div(n_groups, THREADS), n_rows))
        launch(
            sums,
            missed,
            scale,
            total,
            *variants,
            floors,
            cells,
            scores,
            found,
            n_variants,
            n_groups,
            n_slices,
            any_missed,
        )
        n_found = int(self.to_host(found)[0])
        cells, scores = self.all_to_host([cells[:n_found], scores[:n_found]])
        return cells.astype(np.int64), scores.copy()
