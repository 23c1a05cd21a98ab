"""What variants under test are multiplied by: sets of samples, and rows over samples."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from gwas_mpi.assoc.base import Reading
from gwas_mpi.backend.base import Backend, Digits, slices_for
from gwas_mpi.backend.cpu.missing import by_sample
from gwas_mpi.backend.dosages import Words, to_words
from gwas_mpi.backend.layout import Array, pack, pad_samples

_PRECISION = 1e-5


class SampleSets:
    """The distinct ones among several masks of samples, and how their genotypes are read."""

    def __init__(self, backend: Backend, masks: Sequence[np.ndarray], reading: Reading | None = None) -> None:
        place: dict[bytes, int] = {}
        self._backend, self.reading = backend, reading or Reading()
        self.index = np.array([place.setdefault(mask.tobytes(), len(place)) for mask in masks])
        self.masks = np.array([np.frombuffer(key, bool) for key in place])
        haploid = self.reading.haploid
        self.tallied = self.masks if haploid is None else np.vstack([self.masks, self.masks & haploid])
        """The masks, and then perhaps those of their samples that may have one copy."""

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.tallied.sum(axis=1, keepdims=True)

    @cached_property
    def packed(self) -> Array:
        return self._backend.to_device(pack(self.tallied))

    @cached_property
    def masks_as_words(self) -> np.ndarray:
        return pad_samples(self.tallied, np.int16)

    @cached_property
    def columns(self) -> "Columns":
        """`tallied`, for dosages."""
        ones, words = np.ones(len(self.tallied)), self._backend.to_device(self.masks_as_words)
        columns = Columns(self._backend, self.tallied, np.arange(len(ones)), 1, dosages=True)
        columns.words = Words(words, ones, columns.total)
        return columns


class Columns:
    """Rows over samples, ready for products with one form of genotypes. Each is 0 outside its set of samples."""

    def __init__(
        self,
        backend: Backend,
        rows: np.ndarray,
        set_of_row: np.ndarray,
        n_slices: int | None = None,
        dosages: bool = False,
    ) -> None:
        """By default, there are as many slices as a test statistic needs."""
        self.set_of_row, n_slices = set_of_row, n_slices or slices_for(rows, _PRECISION)
        self.by_sample = by_sample(rows if backend.sparse_share else rows[:, :0])
        self.digits: Digits
        self.words: Words
        if dosages:
            words = to_words(rows, 1 if n_slices <= 2 else 2)
            self.words = words._replace(words=backend.to_device(words.words))
            self.total = rows.sum(axis=1, dtype=float)
        else:
            self.digits = backend.to_digits(backend.to_device(pad_samples(rows)), n_slices)


class Bundle:
    """Several `Columns` for dosages, with the masks of `sets` first, so that one pass over the levels serves all."""

    def __init__(self, backend: Backend, sets: SampleSets, others: Sequence[Columns]) -> None:
        members = [sets.columns, *others]
        edges = np.cumsum([0, *(len(columns.words.words) for columns in members)]).tolist()
        self.rows = {columns: slice(*run) for columns, run in zip(members, pairwise(edges), strict=True)}
        self.words = backend.empty((edges[-1], sets.masks_as_words.shape[1]), np.int16)
        for columns, rows in self.rows.items():
            self.words[rows] = columns.words.words
