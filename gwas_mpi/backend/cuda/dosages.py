"""The launcher of the dosage product."""

import numpy as np

from gwas_mpi.backend.cuda.launcher import Launcher, ceil_div
from gwas_mpi.backend.dosages import DosageKernels, Plane, rows_taken
from gwas_mpi.backend.layout import CHUNK, Array

_MAX_SPAN = 256
"""The most chunks that a block of dot_words.cu may sum in 32 bits."""
_BLOCK_VARIANTS = 128
"""Variants that a block of dot_words.cu owns."""


class CudaDosages(Launcher, DosageKernels):
    def dot_words(self, levels: Array, planes: tuple[Plane, ...], words: Array, n_squared: int | None = None) -> Array:
        n_variants = len(levels)
        n_chunks = levels.shape[1] // CHUNK
        sums = self.xp.zeros((len(planes), len(words), n_variants), np.int64)
        for p, n_rows in enumerate(rows_taken(planes, len(words), n_squared)):
            tile = 8 if n_rows <= 8 else 32  # the two that are compiled
            grid = (ceil_div(n_variants, _BLOCK_VARIANTS), ceil_div(n_rows, tile))
            span = self._span(grid, n_chunks, _MAX_SPAN)
            launch = self._kernel("dot_words", f"dot_words_{tile}", grid=(*grid, ceil_div(n_chunks, span)))
            launch(levels, words, sums[p], n_variants, n_rows, n_chunks, span, int(planes[p]))
        return sums
