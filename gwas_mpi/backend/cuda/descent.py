"""CUDA launchers for greedy coordinate descent. Each kernel's header, in kernels/, says what its grid means."""

import numpy as np

from gwas_mpi.backend.base import Int8Rows
from gwas_mpi.backend.cuda.launcher import THREADS, Launcher, groups
from gwas_mpi.backend.descent import DescentKernels, Quadratics, Responses, Screened, WorkingSets
from gwas_mpi.backend.layout import Array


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
        grid = (groups(n_padded // 4, THREADS), len(models))
        parts, totals = self.xp.empty((*grid[::-1], 2), np.float64), self.xp.empty((len(models), 2), np.float64)
        arrays = (*sets, models, effects, covariates, coefficients, *responses, parts)
        self._launch("predict", "predict", grid, *arrays, n_padded // 4, n_covariates, binary)
        self._launch("predict", "add_parts", (groups(2 * len(models), THREADS),), parts, totals, len(models), grid[0])
        return totals

    def gradients(
        self, sets: WorkingSets, models: Array, covariates: Array, residuals: Array, curvatures: Array
    ) -> tuple[Array, Array]:
        xp, (n_covariates, n_padded) = self.xp, covariates.shape
        out = xp.zeros((len(sets.row), 2), np.float64), xp.zeros((len(residuals), n_covariates), np.float64)
        n_blocks = groups(len(sets.row) // len(residuals) + n_covariates + 1, THREADS // 32)
        grid = (min(n_blocks, groups(16 * self._n_multiprocessors, len(models))), len(models))
        arrays = (*sets, models, covariates, residuals, curvatures, *out)
        self._launch("gradients", "gradients", grid, *arrays, n_padded // 4, n_covariates)
        return out

    def descend(self, problems: Quadratics, models: Array, settings: Array, state: Array, max_updates: int) -> None:
        n_coordinates = state.shape[1]
        work, first_of = self.xp.empty((4, n_coordinates), np.float64), self.xp.empty((n_coordinates,), np.int32)
        arrays = (*problems, models, settings, state, work, first_of)
        self._launch("greedy", "descend", (len(models),), *arrays, n_coordinates, max_updates)

    def screen(
        self, sums: Array, missed: Array, residuals: Int8Rows, variants: Screened, floors: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        xp, n_rows, n_groups = self.xp, len(floors), len(variants.shares)
        cells, scores = xp.empty((n_rows * n_groups,), np.int32), xp.empty((n_rows * n_groups,), np.float32)
        found = xp.zeros(1, np.int32)
        arrays = (sums, missed, residuals.scale, residuals.total, *variants, floors, cells, scores, found)
        sizes = (sums.shape[1], n_groups, len(sums) // n_rows, len(missed) > 0)
        self._launch("screen", "screen", (groups(n_groups, THREADS), n_rows), *arrays, *sizes)
        n_found = int(self.to_host(found)[0])
        cells, scores = self.all_to_host([cells[:n_found], scores[:n_found]])
        return cells.astype(np.int64), scores.copy()
