"""The launcher of the dosage product."""

import numpy as np

from gwas_mpi.backend.cuda.launcher import Launcher, groups
from gwas_mpi.backend.dosages import DosageKernels, Plane, rows_taken
from gwas_mpi.backend.layout import CHUNK, Array

_MAX_SPAN = 256


class CudaDosages(Launcher, DosageKernels):
    def dot_words(self, levels: Array, planes: tuple[Plane, ...], words: Array, n_squared: int | None = None) -> Array:
        n_variants, n_chunks = len(levels), levels.shape[1] // CHUNK
        sums = self.xp.zeros((len(planes), len(words), n_variants), np.int64)
        for p, n_rows in enumerate(rows_taken(planes, len(words), n_squared)):
            tile = 8 if n_rows <= 8 else 32
            grid = (groups(n_variants, 128), groups(n_rows, tile))
            span = self._span(grid, n_chunks, _MAX_SPAN)
            arguments = (levels, words, sums[p], n_variants, n_rows, n_chunks, span, int(planes[p]))
            self._launch("dot_words", f"dot_words_{tile}", (*grid, groups(n_chunks, span)), *arguments)
        return sums
