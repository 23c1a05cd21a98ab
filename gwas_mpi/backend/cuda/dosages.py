"""The launcher of the dosage product."""

import numpy as np

from gwas_mpi.backend.cuda.launcher import Launcher, groups
from gwas_mpi.backend.dosages import DosageKernels, Plane
from gwas_mpi.backend.layout import CHUNK, Array

_MAX_SPAN = 256


class CudaDosages(Launcher, DosageKernels):
    def dot_words(self, levels: Array, planes: tuple[Plane, ...], words: Array) -> Array:
        n_variants, n_rows, n_chunks = len(levels), len(words), levels.shape[1] // CHUNK
        sums, tile = self.xp.zeros((len(planes), n_rows, n_variants), np.int64), 8 if n_rows <= 8 else 32
        grid = (groups(n_variants, 128), groups(n_rows, tile))
        span = self._span(grid, n_chunks, _MAX_SPAN)
        for p, plane in enumerate(planes):
            arguments = (levels, words, sums[p], n_variants, n_rows, n_chunks, span, int(plane))
            self._launch("dot_words", f"dot_words_{tile}", (*grid, groups(n_chunks, span)), *arguments)
        return sums
