"""The CPU's launchers for greedy coordinate descent."""

import numpy as np

from gwas_mpi.backend.base import Int8Rows
from gwas_mpi.backend.cpu import greedy, screen, working
from gwas_mpi.backend.descent import DescentKernels, Quadratics, Responses, Screened, WorkingSets
from gwas_mpi.backend.layout import Array


class CpuDescent(DescentKernels):
    """Part of the CPU backend."""

    cells_at_a_time = 2**17
    workspace_bytes = 2**26
    _n_threads: int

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
        n_spans = -(-covariates.shape[1] // working.SPAN)
        totals = np.empty((len(models), n_spans, 2))
        words = sets.codes.view(np.uint32)
        working.predict(
            words,
            sets.row,
            sets.values,
            sets.edges,
            models,
            effects,
            covariates,
            coefficients,
            *responses,
            binary,
            totals,
        )
        return totals.sum(axis=1)

    def gradients(
        self, sets: WorkingSets, models: Array, covariates: Array, residuals: Array, curvatures: Array
    ) -> tuple[Array, Array]:
        out = np.zeros((len(sets.row), 2))
        covariates_out = np.zeros((len(residuals), len(covariates)))
        # Too few models would leave threads idle, so the threads then share each model's coordinates.
        n_parts = self._n_threads if len(models) < 4 * self._n_threads else 1
        codes, row, values, edges = sets
        words = codes.view(np.uint32)
        working.gradients(
            words, row, values, edges, models, covariates, residuals, curvatures, n_parts, out, covariates_out
        )
        return out, covariates_out

    def descend(self, problems: Quadratics, models: Array, settings: Array, state: Array, max_updates: int) -> None:
        greedy.descend(*problems, models, settings, state, max_updates)

    def screen(
        self, sums: Array, missed: Array, residuals: Int8Rows, variants: Screened, floors: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        terms, edges, shares = variants
        scores = np.empty((len(floors), len(shares)), np.float32)
        screen.screen(sums, missed, residuals.scale, residuals.total, terms.T.copy(), edges, shares, floors, scores)
        cells = np.flatnonzero(scores >= np.maximum(floors, np.finfo(np.float32).tiny)[:, None])
        return cells, scores.ravel()[cells]
