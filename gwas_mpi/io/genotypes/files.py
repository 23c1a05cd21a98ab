"""One reader for a cohort's genotype files, whatever their format."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Allocator, aligned_empty, pack, padded
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.bed import BedFile
from gwas_mpi.io.genotypes.bgen import BgenFile
from gwas_mpi.io.genotypes.cohort import Cohort
from gwas_mpi.io.genotypes.naming import genotype_paths
from gwas_mpi.io.genotypes.overlaps import refuse_overlaps
from gwas_mpi.io.genotypes.pgen import PgenFile
from gwas_mpi.io.genotypes.ploidy import DoubledMales
from gwas_mpi.io.genotypes.realigned import RealignedFile
from gwas_mpi.io.genotypes.source import LISTED, MAX_SAMPLES, GenotypeFile
from gwas_mpi.io.genotypes.store import StoreFile
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.genotypes.survey import Genome, Survey, note
from gwas_mpi.io.tables.chromosomes import HUMAN, ChromosomeSet
from gwas_mpi.io.tables.variants import Located
from gwas_mpi.options.common import Genotypes
from gwas_mpi.parallel import Ranks

_READ_BYTES = 2**21
"""Of whole rows that are read before samples are dropped from them, so that they are still in the cache."""
_BATCH_BYTES = 2**24
"""Of packed rows in one of `batches`. More take more memory, and fewer calls."""
_DOSAGE_RUN = 1024
"""Variants in one call of a reader, which may hold all their stored records at once."""


class GenotypeFiles:
    """A cohort's files, read as one. Each of `names` is a file, its prefix, or a glob of either.

    Variants are named by their index in `variants`, or else by their `Located.places`, which needs no list of all.
    """

    def __init__(self, names: Sequence[str], options: Genotypes | None = None) -> None:
        """`options` says how to read a BGEN."""
        sample_file, ref_last = (options.sample, options.ref_last) if options else (None, False)
        self.files: list[GenotypeFile] = []
        places = []
        for path in genotype_paths(names):
            file = _open(path, sample_file, ref_last)
            if len(file.samples) > MAX_SAMPLES:
                raise GwasError(f"{file.samples.source}: {len(file.samples):,} samples; the limit is {MAX_SAMPLES:,}")
            if not self.files:
                first = file.samples
                cohort = Cohort(first)
            places.append(cohort.add(file.samples))
            if len(file.samples) == len(first):
                file.samples = first  # a reader needs only their number, and each list of IDs is large
            self.files.append(file)
        has_bgen = any(isinstance(file, BgenFile) for file in self.files)
        self.samples = cohort.samples(places)
        self.partial: dict[int, np.ndarray] = {}
        """For the number of each file that lacks some of the `samples`, those that it has."""
        for number, place in enumerate(places):
            if len(place) < len(self.samples):
                self.partial[number] = np.bincount(place, minlength=len(self.samples)) > 0
            if not isinstance(place, range) or number in self.partial:
                self.files[number] = RealignedFile(self.files[number], self.samples, np.asarray(place))
        self.paths = list(dict.fromkeys(path for file in self.files for path in file.paths))
        self.declared = _declared_set(self.files)
        self._surveys: dict[int, Survey] = {}
        self.has_dosages = any(file.has_dosages for file in self.files)
        self.settings = ["ref-last"] if ref_last and has_bgen else []
        """What decides the genotypes besides `paths`."""

    @classmethod
    def of(cls, options: Genotypes) -> "GenotypeFiles":
        return cls(options.geno, options)

    def listing(self, number: int) -> Iterator[Located]:
        """The variants of one of the files, a bounded number at a time.

        Until the `genome` is known, chromosomes are as this file spells them.
        """
        if "variants" in vars(self):
            low, high = np.searchsorted(self.variants.file.to_numpy(), [number, number + 1]).tolist()
            yield from (self.variants.take(slice(i, min(i + LISTED, high))) for i in range(low, high, LISTED))
            return
        survey: Survey = {}
        for run in self.files[number].listing():
            run = replace(run, file=pa.array(np.full(len(run), number)))
            if number not in self._surveys:
                note(survey, run, self.declared or HUMAN)
            yield self._respelt(run) if "genome" in vars(self) else run
        self._surveys.setdefault(number, survey)

    def on_chromosomes(self, spellings: Collection[str]) -> Iterator[Located]:
        """The variants of some chromosomes, as results spell them, a bounded number at a time."""
        for number, survey in enumerate(self.genome.surveys):
            if any(self.genome.spelt(name) in spellings for name in survey):
                for run in self.listing(number):
                    names, chromosome = run.spellings
                    yield run.take(np.flatnonzero(np.array([name in spellings for name in names])[chromosome]))

    @cached_property
    def variants(self) -> Located:
        runs = [run for number in range(len(self.files)) for run in self.listing(number)]
        self.refuse_overlaps(Ranks())
        return self._respelt(Located.join(runs))

    @cached_property
    def genome(self) -> Genome:
        """Lists any file that has not been listed yet."""
        for number in set(range(len(self.files))) - self._surveys.keys():
            for _ in self.listing(number):
                pass
        surveys = [self._surveys[number] for number in range(len(self.files))]
        return Genome(surveys, self.declared, self.samples.male, self._count_as_stored)

    def refuse_overlaps(self, ranks: Ranks) -> None:
        """Collective, once each file has been listed on some rank. Stops if a variant is in two files."""
        for theirs in ranks.allgather(dict(self._surveys)):
            self._surveys |= theirs
        genome = self.genome
        ranks.on_first(lambda: refuse_overlaps(genome, self.listing, [file.paths[0] for file in self.files]))

    def _respelt(self, run: Located) -> Located:
        column = run.chromosome
        if self.genome.is_respelt:
            names, chromosome = run.spellings
            column = pa.array(map(self.genome.spelt, names), pa.large_string()).take(chromosome)
        return replace(run, chromosome=column, chromosome_set=self.genome.chromosome_set)

    def _count_as_stored(self, places: np.ndarray, masks: np.ndarray) -> np.ndarray:
        n_samples = len(self.samples)
        codes = aligned_empty((len(places), padded(n_samples) // 4), np.uint8)
        for file, own, run in self._runs(places, len(places), as_stored=True):
            file.read_codes(own, codes[run])
        return CpuBackend().count_codes(codes, pack(np.broadcast_to(masks, (len(masks), n_samples))))

    def batches(
        self, index: np.ndarray, subset: SampleSubset, ranks: Ranks | None = None
    ) -> Iterator[tuple[float, np.ndarray]]:
        """The variants `index`, or this rank's share, in runs worth one read, each with the share done after it."""
        mine = (ranks or Ranks()).share(len(index))
        size = int(np.clip(_BATCH_BYTES // subset.row_bytes, 256, 8192))
        for start in range(mine.start, mine.stop, size):
            stop = min(start + size, mine.stop)
            yield (stop - mine.start) / len(mine), index[start:stop]

    def _runs(
        self, variants: np.ndarray, most: int, as_stored: bool = False
    ) -> Iterator[tuple[GenotypeFile, np.ndarray, slice]]:
        """Runs of at most `most` variants of one reader: the reader, their places, and where they are in `variants`."""
        places = variants if variants.dtype.names else self.variants.places[variants]
        is_halved = np.zeros(len(places), bool) if as_stored else self.genome.is_halved(places)
        reader_starts = np.flatnonzero(np.diff(places["file"]) | np.diff(is_halved)) + 1
        edges = {*range(0, len(places), max(most, 1)), *reader_starts, len(places)}
        for start, stop in pairwise(sorted(edges)):
            file = self.files[places["file"][start]]
            if is_halved[start] and self.samples.male is not None:
                file = DoubledMales(file, self.samples.male)
            yield file, places[start:stop], slice(start, stop)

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


def _declared_set(files: Sequence[GenotypeFile]) -> ChromosomeSet | None:
    path_of = {file.chromosome_set: file.paths[0] for file in files if file.chromosome_set}
    if len(path_of) > 1:
        shown = " and ".join(f"{own.n_autosomes} in {path}" for own, path in path_of.items())
        raise GwasError(f"the genotypes' ##chrSet lines give different numbers of autosomes: {shown}; correct one")
    return next(iter(path_of), None)
