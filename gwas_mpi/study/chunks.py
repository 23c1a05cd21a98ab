"""The variants to test, in genome order. They wait in a scratch file, so that memory does not grow with them."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.tables.chromosomes import genome_order
from gwas_mpi.io.tables.variants import Located
from gwas_mpi.parallel import Ranks

_TEXT = ("chromosome", "rsid", "alt", "ref")
_SCHEMA = pa.schema([(name, pa.large_string() if name in _TEXT else pa.int64()) for name in Located.column_names()])
_GENOTYPES_A_CHUNK = 2**27
_LEAST_VARIANTS, _MOST_VARIANTS = 1024, 4096
"""These size a chunk. Checkpoints are keyed by chunk number, so a change needs a new fingerprint for step 2."""


class VariantChunk(NamedTuple):
    """A piece of work: variants of one chromosome, by position. Chunks do not depend on ranks or threads."""

    chromosome: str
    n_variants: int
    first: int
    last: int
    """The positions of its ends."""
    path: Path
    offset: int
    size: int
    """Its bytes in the scratch file."""

    def read(self) -> Located:
        with self.path.open("rb", buffering=0) as file:
            data = pa.py_buffer(os.pread(file.fileno(), self.size, self.offset))
        return Located(*pa.ipc.read_record_batch(data, _SCHEMA).columns)


def list_chunks(
    files: GenotypeFiles,
    choose: Callable[[Located], np.ndarray],
    label: Callable[[str], str],
    folder: Path,
    ranks: Ranks,
) -> list[VariantChunk]:
    """Collective: the variants that `choose` marks, sorted by the `label` of their chromosome, and then by position.

    Ranks share the files. Only a chromosome that is out of order is ever whole in memory.
    """
    size = int(np.clip(_GENOTYPES_A_CHUNK // len(files.samples), _LEAST_VARIANTS, _MOST_VARIANTS))
    path = folder / f"variants-{ranks.rank}"

    def chosen() -> Iterator[Located]:
        for number in ranks.share(len(files.files)):
            for run in files.listing(number):
                index = np.flatnonzero(choose(run))
                _, chromosome = run.spellings
                order = np.lexsort((run.position.to_numpy()[index], chromosome[index]))
                yield run.take(index[order])

    chunks = [chunk for own in ranks.allgather(_spill(chosen(), size, path)) for chunk in own]
    files.refuse_overlaps(ranks)
    chunks.sort(key=lambda chunk: genome_order(label(chunk.chromosome)))

    def in_order() -> list[VariantChunk]:
        ordered = []
        for _, group in groupby(chunks, lambda chunk: label(chunk.chromosome)):
            own = list(group)
            if any(before.last > after.first for before, after in pairwise(own)):
                whole = Located.join([chunk.read() for chunk in own])
                own = _spill([whole.take(np.argsort(whole.position.to_numpy(), kind="stable"))], size, path)
            ordered += own
        return ordered

    return ranks.on_first(in_order)


def _spill(runs: Iterable[Located], size: int, path: Path) -> list[VariantChunk]:
    """Appends the runs to `path`, each chromosome of each run in even chunks of at most `size` variants."""
    chunks = []
    with path.open("ab") as file:
        for run in filter(len, runs):
            names, chromosome = run.spellings
            position = run.position.to_numpy()
            for low, high in pairwise([0, *(np.flatnonzero(np.diff(chromosome)) + 1).tolist(), len(run)]):
                n_chunks = math.ceil((high - low) / size)
                for start, stop in pairwise(np.linspace(low, high, n_chunks + 1).astype(int).tolist()):
                    data = pa.record_batch(list(run.take(slice(start, stop)).columns.values()), _SCHEMA).serialize()
                    name = names[chromosome[start]]
                    first, last = int(position[start]), int(position[stop - 1])
                    chunks.append(VariantChunk(name, stop - start, first, last, path, file.tell(), len(data)))
                    file.write(data)
    return chunks
