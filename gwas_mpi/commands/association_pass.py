"""One reading of the genotypes in step 2: every chunk of variants, against the traits of one or more parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gwas_mpi.assoc.results import Associations
from gwas_mpi.commands.pass_part import PassPart, ReadyTest
from gwas_mpi.io.genotypes.pieces import Piece, PieceReader
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results.associations import ResultColumns, TableMetadata
from gwas_mpi.io.results.layouts import Layouts
from gwas_mpi.io.tables.variants import Located
from gwas_mpi.options.gwas import Testing
from gwas_mpi.study.chunks import VariantChunk
from gwas_mpi.study.dataset import Dataset

DROPPED = {
    "too rare": "under --min-mac or --min-maf",
    "under --min-info": "under --min-info",
    "with no result": "with no result",
}
"""Why rows are left out, in the order of a chunk's counts: as the log says it, and as the report does."""
_DOSAGE_CELLS = 2**22
"""Dosages decoded at a time: they then reach the product from the last-level cache."""
_CODE_BYTES = 2**24
"""The same for hard calls."""
_LEAST_CALLS, _LEAST_DOSAGES = 256, 32
"""Variants at a time, however many the samples. With fewer, a product would mostly read its columns."""
_LARGER_FOR_GPUS = 8
"""A GPU has no cache to stay in. It gets 2,048 or more variants of hard calls at a time, which is a whole chunk."""
_ROUNDING = 1e-12
"""Lets a frequency that is exactly `--min-maf` pass."""


class Tested(NamedTuple):
    """One chunk's results."""

    rows: list[tuple[bytes, ...]]
    """Of each trait, in each layout."""
    dropped: np.ndarray
    """[n_traits, n]: the rows left out for each reason of `DROPPED`, and then by each layout but the first."""


class AssociationPass:
    def __init__(self, dataset: Dataset, parts: Sequence[PassPart], options: Testing, layouts: Layouts) -> None:
        self._backend = dataset.session.backend
        self._has_dosages = dataset.files.has_dosages
        self._reader = PieceReader(dataset.files, self._backend.staging)
        self._options = options
        self._layouts = layouts.each
        distinct = {part.is_read.tobytes(): part.is_read for part in parts}
        subsets = {key: SampleSubset(is_read) for key, is_read in distinct.items()}
        self._subset_of = {part: subsets[part.is_read.tobytes()] for part in parts}

    def jobs(
        self, work: Sequence[tuple[VariantChunk, Sequence[PassPart]]]
    ) -> Iterator[Callable[[], dict[PassPart, Tested]]]:
        """For each chunk, a function that tests it for the parts that come with it."""
        tests = {part: part.tests([chunk for chunk, parts in work if part in parts]) for part in self._subset_of}
        for chunk, parts in work:
            yield partial(self._test_chunk, {part: next(tests[part]) for part in parts}, chunk)

    def _test_chunk(self, tests: Mapping[PassPart, ReadyTest], chunk: VariantChunk) -> dict[PassPart, Tested]:
        variants = chunk.read()
        with self._backend.own_stream():
            found = self._test_pieces(tests, variants.places)
        return {
            part: self._rows(variants, part.tables, own, part.columns(own, tests[part], chunk.chromosome))
            for part, own in found.items()
        }

    def _test_pieces(self, tests: Mapping[PassPart, ReadyTest], places: np.ndarray) -> dict[PassPart, Associations]:
        found: dict[PassPart, list[Associations]] = {part: [] for part in tests}

        def run(subset: SampleSubset, genotypes: Piece) -> None:
            for part, test in tests.items():
                if self._subset_of[part] is subset:
                    found[part].append(test.run(genotypes))

        sizes = {subset: self._piece_size(subset) for part, subset in self._subset_of.items() if part in tests}
        self._reader.read(places, sizes, run, self._masks_to_tally(tests))
        return {part: Associations.join(pieces) for part, pieces in found.items()}

    def _piece_size(self, subset: SampleSubset) -> int:
        size = max(_LEAST_CALLS, _CODE_BYTES // subset.row_bytes)
        if self._has_dosages:
            size = max(_LEAST_DOSAGES, _DOSAGE_CELLS // subset.n_samples // 4 * 4)
        return size * _LARGER_FOR_GPUS if self._backend.card else size

    def _masks_to_tally(self, tests: Mapping[PassPart, ReadyTest]) -> np.ndarray | None:
        """Where a single test needs no more of the heterozygotes than their sums, which the reader can make."""
        if len(tests) > 1 or not self._has_dosages or self._options.coding != "additive":
            return None
        [(part, (test, conditioned))] = tests.items()
        return test.sets.masks_as_words if self._subset_of[part].is_everyone and not conditioned else None

    def _rows(
        self, variants: Located, tables: Sequence[TableMetadata], found: Associations, columns: ResultColumns
    ) -> Tested:
        held = [layout.can_hold_results(columns) & layout.can_hold(variants) for layout in self._layouts]
        kept = np.ones(found.beta.shape, bool)
        dropped = []
        for fails in (self._is_rare(found), self._is_poor(found), ~held[0]):
            dropped.append((kept & fails).sum(axis=1))
            kept &= ~fails
        dropped += [(kept & ~own).sum(axis=1) for own in held[1:]]
        rows = (
            layout.encoder(variants, tables)(columns, kept & own)
            for layout, own in zip(self._layouts, held, strict=True)
        )
        return Tested(list(zip(*rows, strict=True)), np.stack(dropped, axis=1))

    def _is_rare(self, found: Associations) -> np.ndarray:
        maf = np.nan_to_num(np.minimum(found.frequency, 1 - found.frequency))
        return (maf < self._options.min_maf - _ROUNDING) | (found.minor_count < self._options.min_mac)

    def _is_poor(self, found: Associations) -> np.ndarray:
        if found.info is None:
            return np.zeros(found.beta.shape, bool)
        return np.nan_to_num(found.info) < self._options.min_info
