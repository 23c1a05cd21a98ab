"""What variants under test are multiplied by: sets of samples, and rows over samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gwas_mpi.backend.base import Backend, Int8Rows, slices_for
from gwas_mpi.backend.cpu.missing import by_sample
from gwas_mpi.backend.dosages import Int16Rows, to_words
from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, MISSING, Array, pack, pad_samples

_PRECISION = 1e-5
"""The rounding step of a row that enters a test statistic, relative to its typical entry."""
CODED_VALUES = {"additive": (2, 1), "dominant": (1, 1), "recessive": (1, 0)}
"""Of two ALT alleles, and of one."""


@dataclass(frozen=True)
class GenotypeCoding:
    """How a test takes genotypes."""

    dosages: bool = False
    """Whether they come as `Dosages`, and not as packed rows."""
    mode: str = "additive"
    """Or "dominant" or "recessive", in ALT."""
    haploid: np.ndarray | None = None
    """Samples that may have one copy, although coded 0 or 2. Allele counts and frequencies then count it once."""


class SampleSets:
    """The distinct ones among several masks of samples, and how their genotypes are read."""

    def __init__(self, backend: Backend, masks: Sequence[np.ndarray], coding: GenotypeCoding) -> None:
        place: dict[bytes, int] = {}
        self.coding = coding
        self.index = np.array([place.setdefault(mask.tobytes(), len(place)) for mask in masks])
        self.masks = np.array([np.frombuffer(key, bool) for key in place])
        haploid = self.coding.haploid
        self.tallied = self.masks if haploid is None else np.vstack([self.masks, self.masks & haploid])
        """The masks, and then perhaps those of their samples that may have one copy."""
        self.sizes = np.count_nonzero(self.tallied, axis=1, keepdims=True)
        if self.coding.dosages:
            n_masks = len(self.tallied)
            self.masks_as_words = pad_samples(self.tallied, np.int16)
            rows = backend.to_device(self.tallied, np.int8)
            self.columns = Columns(backend, rows, np.arange(n_masks), n_slices=1, dosages=True)
            # A scale of 1 makes the products exact counts.
            self.columns.words = Int16Rows(backend.to_device(self.masks_as_words), np.ones(n_masks), self.columns.total)
        else:
            self.packed = backend.to_device(pack(self.tallied))
            self.tables = _coded_tables(*CODED_VALUES[self.coding.mode])
            self.tables_on_device = backend.to_device(self.tables)


def _coded_tables(top: int, middle: int) -> np.ndarray:
    """[3, 4]: the value of each code in the coded variant, in its mirror image, and in the mark of a missing call."""
    tables = np.zeros((3, 4), np.uint8)
    tables[0, [HOM_ALT, HET]] = top, middle
    tables[1, [HOM_REF, HET]] = top, top - middle
    tables[2, MISSING] = 1
    return tables


class Columns:
    """Rows over samples, ready for products with one form of genotypes. Each is 0 outside its set of samples."""

    def __init__(
        self, backend: Backend, rows: Array, set_of_row: np.ndarray, n_slices: int | None = None, dosages: bool = False
    ) -> None:
        """`rows` are on the device. By default, there are as many slices as a test statistic needs."""
        self.set_of_row = set_of_row
        n_slices = n_slices or slices_for(rows, _PRECISION)
        self.by_sample = by_sample(backend.to_host(rows) if backend.sparse_share else np.zeros((0, 0)))
        self.digits: Int8Rows
        self.words: Int16Rows
        if dosages:
            self.words = to_words(rows, 1 if n_slices <= 2 else 2)
            self.total = backend.to_host(rows.sum(axis=1, dtype=float))
        else:
            self.digits = backend.to_digits(backend.to_padded(rows), n_slices)


class Bundle:
    """All the `Columns` of a test, so that a batch can start every product before it waits for any.

    For dosages their words are stacked under the masks of `sets`, and one pass over the levels serves all.
    """

    def __init__(
        self,
        backend: Backend,
        sets: SampleSets,
        plain: Sequence[Columns],
        squared: Sequence[Columns] = (),
        uncalled: Sequence[Columns] = (),
    ) -> None:
        """`plain` are multiplied by the variants, and `squared` by their squares.

        `uncalled` are only summed over the missing calls, and cost nothing where there are none.
        """
        self.sets = sets
        self.powers = dict.fromkeys(squared, 2) | dict.fromkeys(plain, 1)
        self.all = [*self.powers, *uncalled]
        if sets.coding.dosages:
            members = [sets.columns, *self.all]
            edges = np.cumsum([0, *(len(columns.words.words) for columns in members)]).tolist()
            self.rows = {columns: slice(*run) for columns, run in zip(members, pairwise(edges), strict=True)}
            self.n_squared = edges[1 + len(squared)]
            self.n_multiplied = edges[1 + len(self.powers)]
            self.words = backend.empty((edges[-1], sets.masks_as_words.shape[1]), np.int16)
            for columns, rows in self.rows.items():
                self.words[rows] = columns.words.words
