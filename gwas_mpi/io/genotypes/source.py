"""What a genotype format provides. One that holds hard calls or dosages alone gets the other form from here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, LEVEL, MISSING, padded
from gwas_mpi.io.genotypes.cohort import SexedSamples
from gwas_mpi.io.genotypes.rows import RowFile
from gwas_mpi.io.tables.chromosomes import ChromosomeSet
from gwas_mpi.io.tables.variants import Located
from gwas_mpi.jit import kernel

MAX_SAMPLES = 100_000_000
"""Far above any cohort. A header that claims more is refused before anything is allocated for it."""
LISTED = 2**15
"""Variants listed at a time."""
_CELLS = 2**19
"""Genotypes converted at a time, so that they stay in the cache."""
_SUMMED = 2**18
"""Levels that 32 bits can sum, since each is under 2^13."""


class GenotypeFile(ABC):
    """A format overrides `read_codes`, `read_dosages` or both. Several threads may read at once."""

    paths: list[Path]
    samples: SexedSamples
    chromosome_set: ChromosomeSet | None = None
    """If the file declares its species'."""
    has_dosages = False
    has_probabilities = True
    """Whether the chance of a heterozygote is known, as it is for a hard call."""

    @abstractmethod
    def listing(self) -> Iterator[Located]:
        """The variants in file order, a bounded number at a time. Checks that the file holds just these."""

    @property
    def row_bytes(self) -> int:
        return padded(len(self.samples)) // 4

    def _runs(self, n_variants: int) -> Iterator[slice]:
        step = max(1, _CELLS // len(self.samples))
        return (slice(start, min(start + step, n_variants)) for start in range(0, n_variants, step))

    def read_codes(self, places: np.ndarray, out: np.ndarray) -> None:
        """Fills `out` [n, at least row_bytes] with packed hard calls: the whole dosages nearest to the file's."""
        for run in self._runs(len(places)):
            levels, hets = np.zeros((2, run.stop - run.start, 4 * self.row_bytes), np.int16)
            self.read_dosages(places[run], levels, hets)
            _nearest_codes(levels, out[run])

    def read_dosages(self, places: np.ndarray, levels: np.ndarray, hets: np.ndarray) -> bool:
        """Fills the planes of `Dosages` up to the padding, and says whether any sample may be missing."""
        codes = np.empty((len(places), self.row_bytes), np.uint8)
        self.read_codes(places, codes)
        _levels_of_codes(codes, len(self.samples), levels, hets)
        return True

    def tally_dosages(self, places: np.ndarray, levels: np.ndarray, masks: np.ndarray, sums: np.ndarray) -> bool:
        """`read_dosages` that keeps of `hets` only their `sums` [n, n_masks], which halves the traffic to memory."""
        any_missing = False
        for run in self._runs(len(places)):
            hets = np.zeros_like(levels[run])
            any_missing |= self.read_dosages(places[run], levels[run], hets)
            for row, out in zip(hets, sums[run], strict=True):
                masked_sums(row, masks, out)
        return any_missing


class PackedFile(GenotypeFile):
    """Rows of hard calls, laid out as the kernels take them."""

    rows: RowFile

    @property
    def row_bytes(self) -> int:
        return self.rows.row_bytes

    def read_codes(self, places: np.ndarray, out: np.ndarray) -> None:
        self.rows.read(places["record"], out)


@kernel
def masked_sums(values: np.ndarray, masks: np.ndarray, out: np.ndarray) -> None:
    """`masks` is int16, 0 or 1."""
    for m in range(len(masks)):
        out[m] = 0
        for start in range(0, len(values), _SUMMED):
            part = values[start : start + _SUMMED]
            mask = masks[m, start : start + _SUMMED]
            total = np.int32(0)
            for i in range(len(part)):
                total = np.int32(total + part[i] * mask[i])
            out[m] += total


@kernel
def _nearest_codes(levels: np.ndarray, out: np.ndarray) -> None:
    codes = np.empty(levels.shape[1], np.uint8)
    for j in range(len(levels)):
        row = levels[j]
        words = codes.view(np.uint32)
        target = out[j]
        for i in range(len(row)):
            called = HOM_REF if row[i] < LEVEL // 2 else HET if row[i] <= 3 * LEVEL // 2 else HOM_ALT
            codes[i] = MISSING if row[i] < 0 else called
        for i in range(len(words)):
            target[i] = words[i] | words[i] >> 6 | words[i] >> 12 | words[i] >> 18


@kernel
def _levels_of_codes(codes: np.ndarray, n_samples: int, levels: np.ndarray, hets: np.ndarray) -> None:
    words = np.empty(codes.shape[1], np.uint32)
    for j in range(len(codes)):
        row = codes[j]
        wide = words.view(np.uint8)
        level = levels[j]
        het = hets[j]
        for i in range(len(row)):
            words[i] = (row[i] | row[i] << 6 | row[i] << 12 | row[i] << 18) & 0x03030303
        for i in range(n_samples):
            het[i] = LEVEL if wide[i] == HET else 0
            level[i] = 2 * LEVEL if wide[i] == HOM_ALT else -1 if wide[i] == MISSING else het[i]
