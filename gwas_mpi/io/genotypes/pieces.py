"""Reading and decoding variants once for several subsets of the samples, each in pieces of its own size."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np

from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Allocator
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset

Piece = np.ndarray | Dosages
"""A run of variants: `Dosages` if the files have them, and else packed rows."""
_RUN_BYTES = 2**21
"""Of whole rows at a time, so that they are still in the cache for the last subset."""
_LEAST_RUN = 4
"""Variants at a time, however many the samples, since each call of a reader has a cost."""


class PieceReader:
    def __init__(self, files: GenotypeFiles, empty: Allocator) -> None:
        self._files = files
        self._empty = empty
        self._everyone = SampleSubset(np.ones(len(files.samples), bool))

    def read(
        self,
        places: np.ndarray,
        sizes: Mapping[SampleSubset, int],
        use: Callable[[SampleSubset, Piece], None],
        masks: np.ndarray | None = None,
    ) -> None:
        """Gives `use` each subset's pieces in order, which are the same in any company. `sizes` are in variants.

        `masks` are those of `read_dosages`, for a subset that is alone.
        """
        if len(sizes) > 1:
            return self._read_shared(places, sizes, use)
        [(subset, size)] = sizes.items()
        for start in range(0, len(places), size):
            # The genotypes have no name here, so the next piece reuses their memory, which is in the cache.
            use(subset, self._read(places[start : start + size], subset, masks))

    def _read(self, places: np.ndarray, subset: SampleSubset, masks: np.ndarray | None = None) -> Piece:
        if self._files.has_dosages:
            return self._files.read_dosages(places, subset, self._empty, masks)
        return self._files.read(places, subset, self._empty)

    def _read_shared(
        self, places: np.ndarray, sizes: Mapping[SampleSubset, int], use: Callable[[SampleSubset, Piece], None]
    ) -> None:
        n_variants = len(places)
        row_bytes = 4 * self._everyone.n_samples if self._files.has_dosages else self._everyone.row_bytes
        steps = (max(_LEAST_RUN, _RUN_BYTES // row_bytes), *sizes.values())
        edges = {n_variants}.union(*(range(0, n_variants, step) for step in steps))
        filling: dict[SampleSubset, Piece] = {}
        for start, stop in pairwise(sorted(edges)):
            whole = self._read(places[start:stop], self._everyone)
            for subset, size in sizes.items():
                first = start % size
                if not first:
                    filling[subset] = self._blank(min(size, n_variants - start), subset)
                filling[subset] = _filled(filling[subset], slice(first, first + stop - start), whole, subset)
                if stop % size == 0 or stop == n_variants:
                    use(subset, filling.pop(subset))

    def _blank(self, n_variants: int, subset: SampleSubset) -> Piece:
        if not self._files.has_dosages:
            return self._empty((n_variants, subset.row_bytes), np.uint8)
        planes = self._empty((2, n_variants, 4 * subset.row_bytes), np.int16)
        planes[..., subset.n_samples :] = 0
        return Dosages(planes[0], planes[1], np.empty(n_variants, bool), any_missing=False)


def _filled(piece: Piece, rows: slice, whole: Piece, subset: SampleSubset) -> Piece:
    """The `piece`, with the subset's samples of `whole` in these of its rows."""
    if isinstance(piece, Dosages):
        assert isinstance(whole, Dosages)
        subset.copy_levels(whole.levels, piece.levels[rows])
        subset.copy_levels(whole.hets, piece.hets[rows])
        piece.has_probabilities[rows] = whole.has_probabilities
        return piece._replace(any_missing=piece.any_missing or whole.any_missing)
    assert isinstance(whole, np.ndarray)
    subset.copy(whole, piece[rows])
    return piece
