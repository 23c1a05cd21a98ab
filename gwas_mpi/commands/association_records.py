"""Step 2's rows wait in the checkpoints, until they are joined into each trait's tables.

A record is of one chunk and one batch of traits. It has a part for each layout of each trait, and a last one with the
counts of the rows that were left out.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from gwas_mpi.commands.association_pass import DROPPED, Tested
from gwas_mpi.core.records import Count, Counted
from gwas_mpi.io.results.associations import TableMetadata
from gwas_mpi.io.results.layouts import Layouts
from gwas_mpi.runtime.checkpoint_log import CheckpointLog
from gwas_mpi.study.chunks import VariantChunk


class AssociationRecords:
    def __init__(self, log: CheckpointLog, layouts: Layouts, chunks: Sequence[VariantChunk]) -> None:
        self.log = log
        self._layouts = layouts
        self._n_layouts = len(layouts.each)
        chromosomes = [chunk.chromosome for chunk in chunks]
        self._orders = [layouts.order(layout, chromosomes) for layout in range(self._n_layouts)]
        self._batches: list[Sequence[TableMetadata]] = []
        self.places: list[tuple[int, int, int]] = []
        """Of each table: its batch, its trait's place there, and its layout."""
        self.trait_of: dict[str, str] = {}
        """By file."""

    def add_batch(self, traits: Sequence[TableMetadata]) -> int:
        """Returns its number."""
        batch = len(self._batches)
        self._batches.append([_as_in_0_3(about) for about in traits] if self.log.other_release == "0.3.0" else traits)
        self.places += [(batch, t, layout) for t in range(len(traits)) for layout in range(self._n_layouts)]
        self.trait_of |= {name: about.trait for about in traits for name in self._layouts.files(about.trait)}
        return batch

    def has(self, batch: int, chunk: int) -> bool:
        return _key(batch, chunk) in self.log

    def put(self, batch: int, chunk: int, tested: Tested, traits: slice) -> None:
        """`traits` are the batch's, among those `tested`."""
        counts = tested.dropped[traits].astype("<i8").tobytes()
        self.log.put(_key(batch, chunk), [*chain.from_iterable(tested.rows[traits]), counts])

    def write(self, folder: Path, table: int) -> None:
        """One of `places`."""
        batch, t, layout = self.places[table]
        about = self._batches[batch][t]
        runs = self._parts(batch, t * self._n_layouts + layout, self._orders[layout])
        self._layouts.each[layout].write(folder / self._layouts.files(about.trait)[layout], about, runs)

    def counts(self) -> Iterator[list[Count]]:
        """Of the rows that were left out: for each trait, and then of all traits for each further layout."""
        unsuited = np.zeros(self._n_layouts - 1, int)
        for batch, traits in enumerate(self._batches):
            parts = self._parts(batch, len(traits) * self._n_layouts, self._orders[0])
            totals = np.reshape(sum(np.frombuffer(part, "<i8") for part in parts), (len(traits), -1))
            unsuited += totals[:, len(DROPPED) :].sum(axis=0)
            for about, row in zip(traits, totals[:, : len(DROPPED)].tolist(), strict=True):
                yield [
                    Count(f"variants {words} for {about.trait}", n, Counted.VARIANTS, reason, trait=about.trait)
                    for (words, reason), n in zip(DROPPED.items(), row, strict=True)
                    if n
                ]
        further = zip(self._layouts.each[1:], unsuited.tolist(), strict=True)
        yield [Count(f"rows that the {layout.suffix} tables cannot hold", n) for layout, n in further if n]

    def _parts(self, batch: int, part: int, chunks: Iterable[int]) -> Iterator[bytes]:
        n_parts = len(self._batches[batch]) * self._n_layouts + 1
        return (self.log.get(_key(batch, chunk), part, n_parts) for chunk in chunks)


def _as_in_0_3(about: TableMetadata) -> TableMetadata:
    """Release 0.3.0's stored rows have fewer columns."""
    names = ("n", "info") if about.n_cases is None else ("n", "info", "n_cases", "n_controls", "test")
    return replace(about, schema={name: kind for name, kind in about.schema.items() if name in names})


def _key(batch: int, chunk: int) -> str:
    return f"{batch} {chunk}"
