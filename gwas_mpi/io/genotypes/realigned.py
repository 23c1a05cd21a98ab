"""A genotype file whose samples are not the cohort's, in the cohort's order."""

from collections.abc import Iterator

import numpy as np

from gwas_mpi.backend.layout import MISSING
from gwas_mpi.io.genotypes.cohort import SexedSamples
from gwas_mpi.io.genotypes.source import GenotypeFile
from gwas_mpi.io.tables.variants import Located
from gwas_mpi.jit import kernel


class RealignedFile(GenotypeFile):
    """A sample that the file lacks has missing calls."""

    def __init__(self, file: GenotypeFile, cohort: SexedSamples, place: np.ndarray) -> None:
        """`place` says where each of the file's samples is in the `cohort`."""
        self._file = file
        self.paths = file.paths
        self.samples = cohort
        self.chromosome_set = file.chromosome_set
        self.has_dosages = file.has_dosages
        self.has_probabilities = file.has_probabilities
        self._n_own = len(place)
        self._source = np.full(4 * self.row_bytes, self._n_own, np.uint32)
        """Each sample's place in the file. One past the last stands for a missing call."""
        self._source[place] = np.arange(self._n_own)

    def listing(self) -> Iterator[Located]:
        return self._file.listing()

    def read_codes(self, places: np.ndarray, out: np.ndarray) -> None:
        for run in self._runs(len(places)):
            rows = np.empty((len(places[run]), self._file.row_bytes), np.uint8)
            self._file.read_codes(places[run], rows)
            _gather_codes(rows, self._n_own, self._source, out[run])

    def read_dosages(self, places: np.ndarray, levels: np.ndarray, hets: np.ndarray) -> bool:
        n_samples = len(self.samples)
        any_missing = self._n_own < n_samples
        for run in self._runs(len(places)):
            own = np.empty((2, len(places[run]), self._n_own + 1), np.int16)
            any_missing |= self._file.read_dosages(places[run], own[0], own[1])
            for plane, if_missing, target in zip(own, (-1, 0), (levels, hets), strict=True):
                plane[:, -1] = if_missing
                target[run, :n_samples] = plane.take(self._source[:n_samples], axis=1)
        return any_missing


@kernel
def _gather_codes(rows: np.ndarray, n_own: int, source: np.ndarray, out: np.ndarray) -> None:
    own = np.empty(4 * rows.shape[1] + 1, np.uint8)
    for j in range(len(rows)):
        row = rows[j]
        target = out[j]
        words = own[:-1].view(np.uint32)
        for i in range(len(row)):
            words[i] = (row[i] | row[i] << 6 | row[i] << 12 | row[i] << 18) & 0x03030303
        own[n_own] = MISSING
        for i in range(len(source) // 4):
            low = own[source[4 * i]] | own[source[4 * i + 1]] << 2
            target[i] = low | own[source[4 * i + 2]] << 4 | own[source[4 * i + 3]] << 6
