"""One reader for a cohort's genotype files, whatever their format."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Allocator, aligned_empty
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.bed import BedFile
from gwas_mpi.io.genotypes.bgen import BgenFile
from gwas_mpi.io.genotypes.pgen import PgenFile
from gwas_mpi.io.genotypes.source import LISTED, MAX_SAMPLES, GenotypeFile
from gwas_mpi.io.genotypes.store import NAME as STORE_NAME
from gwas_mpi.io.genotypes.store import StoreFile
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.tables.chromosomes import natural_order
from gwas_mpi.io.tables.variants import Located
from gwas_mpi.options.common import Genotypes
from gwas_mpi.parallel import Ranks

_READ_BYTES = 2**21
"""Of whole rows that are read before samples are dropped from them, so that they are still in the cache."""
_BATCH_BYTES = 2**24
"""Of packed rows in one of `batches`. More take more memory, and fewer calls."""
_DOSAGE_RUN = 1024
"""Variants in one call of a reader, which may hold all their stored records at once."""
_SUFFIXES = (".bed", ".h5", ".pgen", ".bgen")
"""A prefix names the first of these that exists."""


class GenotypeFiles:
    """Files with the same samples, read as one. Each of `names` is a file, its prefix, or a glob of either.

    Variants are named by their index in `variants`, or else by their `Located.places`, which needs no list of all.
    """

    def __init__(self, names: Sequence[str], options: Genotypes | None = None) -> None:
        """`options` says how to read a BGEN."""
        sample_file, ref_last = (options.sample, options.ref_last) if options else (None, False)
        self.files: list[GenotypeFile] = []
        for path in dict.fromkeys(path for name in names for path in _resolve(name)):
            file = _open(path, sample_file, ref_last)
            other = file.samples
            first = self.files[0].samples if self.files else other
            if (other.iid, other.fid) != (first.iid, first.fid):
                raise GwasError(f"{other.source} and {first.source} must list the same samples in one order")
            if len(other) > MAX_SAMPLES:
                raise GwasError(f"{other.source}: {len(other):,} samples, but the limit is {MAX_SAMPLES:,}")
            file.samples = first
            self.files.append(file)
        self.paths = list(dict.fromkeys(path for file in self.files for path in file.paths))
        self.samples = self.files[0].samples
        self.has_dosages = any(file.has_dosages for file in self.files)
        has_bgen = any(isinstance(file, BgenFile) for file in self.files)
        self.settings = ["ref-last"] if ref_last and has_bgen else []
        """What decides the genotypes besides `paths`."""

    @classmethod
    def of(cls, options: Genotypes) -> "GenotypeFiles":
        return cls(options.geno, options)

    def listing(self, number: int) -> Iterator[Located]:
        """The variants of one of the files, a bounded number at a time."""
        if "variants" in vars(self):
            low, high = np.searchsorted(self.variants.file.to_numpy(), [number, number + 1]).tolist()
            yield from (self.variants.take(slice(i, min(i + LISTED, high))) for i in range(low, high, LISTED))
            return
        for run in self.files[number].listing():
            yield replace(run, file=pa.array(np.full(len(run), number)))

    @cached_property
    def variants(self) -> Located:
        return Located.join([run for number in range(len(self.files)) for run in self.listing(number)])

    def batches(
        self, index: np.ndarray, subset: SampleSubset, ranks: Ranks | None = None
    ) -> Iterator[tuple[float, np.ndarray]]:
        """The variants `index`, or this rank's share, in runs worth one read, each with the share done after it."""
        mine = (ranks or Ranks()).share(len(index))
        size = int(np.clip(_BATCH_BYTES // subset.row_bytes, 256, 8192))
        for start in range(mine.start, mine.stop, size):
            stop = min(start + size, mine.stop)
            yield (stop - mine.start) / len(mine), index[start:stop]

    def _runs(self, variants: np.ndarray, most: int) -> Iterator[tuple[GenotypeFile, np.ndarray, slice]]:
        """Runs of at most `most` variants of one file: the file, their places, and where they are in `variants`."""
        places = variants if variants.dtype.names else self.variants.places[variants]
        file_starts = np.flatnonzero(np.diff(places["file"])) + 1
        edges = {*range(0, len(places), max(most, 1)), *file_starts, len(places)}
        for start, stop in pairwise(sorted(edges)):
            yield self.files[places["file"][start]], places[start:stop], slice(start, stop)

    def read(self, variants: np.ndarray, subset: SampleSubset, empty: Allocator = aligned_empty) -> np.ndarray:
        """Packed rows [n_variants, subset.row_bytes]. A dosage becomes the nearest hard call."""
        out = empty((len(variants), subset.row_bytes), np.uint8)
        most = len(variants) if subset.is_everyone else max(16, _READ_BYTES // self.files[0].row_bytes)
        for file, places, run in self._runs(variants, most):
            if subset.is_everyone:
                file.read_codes(places, out[run])
                out[run, file.row_bytes :] = 0
            else:
                rows = np.empty((len(places), file.row_bytes), np.uint8)
                file.read_codes(places, rows)
                subset.copy(rows, out[run])
        return out

    def read_dosages(
        self,
        variants: np.ndarray,
        subset: SampleSubset,
        empty: Allocator = aligned_empty,
        masks: np.ndarray | None = None,
    ) -> Dosages:
        """`masks` [n, n_padded] are int16, 0 or 1, and may be given only if `subset` is everyone."""
        if masks is not None:
            return self._tally_dosages(variants, empty, masks)
        planes = empty((2, len(variants), 4 * subset.row_bytes), np.int16)
        planes[..., subset.n_samples :] = 0
        has_probabilities = np.empty(len(variants), bool)
        any_missing = False
        n_samples = len(self.samples)
        most = _DOSAGE_RUN if subset.is_everyone else _READ_BYTES // (4 * n_samples)
        for file, places, run in self._runs(variants, most):
            whole = planes[:, run] if subset.is_everyone else np.empty((2, len(places), n_samples), np.int16)
            any_missing |= file.read_dosages(places, whole[0], whole[1])
            has_probabilities[run] = file.has_probabilities
            if not subset.is_everyone:
                for source, target in zip(whole, planes[:, run], strict=True):
                    subset.copy_levels(source, target)
        return Dosages(planes[0], planes[1], has_probabilities, any_missing)

    def _tally_dosages(self, variants: np.ndarray, empty: Allocator, masks: np.ndarray) -> Dosages:
        levels = empty((len(variants), masks.shape[1]), np.int16)
        levels[:, len(self.samples) :] = 0
        sums = np.empty((len(variants), len(masks)), int)
        has_probabilities = np.empty(len(variants), bool)
        any_missing = False
        for file, places, run in self._runs(variants, _DOSAGE_RUN):
            any_missing |= file.tally_dosages(places, levels[run], masks, sums[run])
            has_probabilities[run] = file.has_probabilities
        return Dosages(levels, sums.T, has_probabilities, any_missing)


def _open(path: Path, sample_file: Path | None, ref_last: bool) -> GenotypeFile:
    if path.suffix == ".bgen":
        return BgenFile(path, sample_file, ref_last)
    if path.suffix == ".pgen":
        return PgenFile(path)
    if path.suffix == ".bed":
        return BedFile(path)
    return StoreFile(path)


def _resolve(name: str) -> list[Path]:
    """The genotype files that `name` means: a file or its companion, a prefix, a glob, or a folder with a store."""
    stem = name
    companion = ""
    if re.search(r"\.(bim|fam|pvar|psam|sample)$", name):
        stem, _, companion = name.rpartition(".")
    suffixes = {"pvar": [".pgen"], "psam": [".pgen"], "sample": [".bgen"]}.get(companion, _SUFFIXES)
    candidates = [name] if Path(name).suffix in _SUFFIXES else []
    candidates += [stem + suffix for suffix in suffixes]
    for candidate in candidates:
        if Path(candidate).is_file():
            return [Path(candidate)]
    for pattern in (name, *candidates):
        matches = [Path(match) for match in sorted(glob.glob(pattern), key=natural_order)]  # noqa: PTH207
        if found := [path for path in matches if path.suffix in _SUFFIXES]:
            # The same genotypes in two formats are read once, as for a prefix.
            preferred_last = sorted(found, key=lambda path: -_SUFFIXES.index(path.suffix))
            chosen = {path.with_suffix(""): path for path in preferred_last}
            return [path for path in found if chosen[path.with_suffix("")] == path]
    if (Path(name) / STORE_NAME).is_file():
        return [Path(name) / STORE_NAME]
    for packed in (f"{stem}.bed.gz", name):
        if packed.endswith(".bed.gz") and Path(packed).is_file():
            raise GwasError(f"{packed}: a .bed must not be compressed; gunzip it, with its .bim and .fam")
    raise GwasError(f"{name}: no genotype file found; give a file ending in {few(_SUFFIXES)}, or its prefix")
