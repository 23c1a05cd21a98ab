"""Variant descriptions, and where their genotypes lie."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.io.tables.chromosomes import ChromosomeSet

PLACE = np.dtype([(name, np.int64) for name in ("file", "record", "size", "allele", "position")])
"""The columns of `Located` that a reader needs. With the position, it can check that it found the right record."""


@dataclass(frozen=True)
class Variants:
    """One entry for each ALT allele, which is the effect allele. Text is `large_string`."""

    chromosome: pa.Array
    position: pa.Array
    rsid: pa.Array
    alt: pa.Array
    ref: pa.Array
    chromosome_set: ChromosomeSet | None = field(default=None, kw_only=True)
    """The species' own, if more is known of it than these variants' names tell."""

    @classmethod
    def column_names(cls) -> list[str]:
        return [own.name for own in fields(cls) if not own.kw_only]

    def __len__(self) -> int:
        return len(self.rsid)

    @property
    def columns(self) -> dict[str, pa.Array]:
        return {name: getattr(self, name) for name in self.column_names()}

    def take(self, index: np.ndarray | slice) -> Self:
        if isinstance(index, slice):
            return replace(self, **{name: column[index] for name, column in self.columns.items()})
        return replace(self, **{name: column.take(index) for name, column in self.columns.items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = {name: pa.concat_arrays([getattr(part, name) for part in parts]) for name in cls.column_names()}
        return replace(parts[0], **columns)

    @cached_property
    def spellings(self) -> tuple[list[str], np.ndarray]:
        """The chromosomes as the files spell them, in order of appearance, and each variant's place in that list."""
        encoded = pc.dictionary_encode(self.chromosome)
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    @cached_property
    def chromosomes(self) -> tuple[list[str], np.ndarray]:
        """The same for their canonical names."""
        spellings, spelling_of_variant = self.spellings
        names = list(map((self.chromosome_set or ChromosomeSet.guess(spellings)).canonical, spellings))
        place = {name: i for i, name in enumerate(dict.fromkeys(names))}
        place_of_spelling = np.array([place[name] for name in names], np.int32)
        return list(place), place_of_spelling[spelling_of_variant]


@dataclass(frozen=True)
class Located(Variants):
    """Variants of genotype files. The added columns are int64."""

    record: pa.Array
    """The variant's row in its file, or its first byte in a BGEN."""
    size: pa.Array
    """Its bytes in a BGEN, and otherwise its number of alleles."""
    allele: pa.Array
    """Which of the record's alleles is counted, from 0."""
    file: pa.Array
    failed: pa.Array
    """1 if the FILTER column of its .pvar names a filter that it failed."""

    @classmethod
    def of(
        cls,
        variants: Variants,
        record: np.ndarray,
        size: np.ndarray | int = 2,
        allele: np.ndarray | int = 1,
        failed: np.ndarray | int = 0,
    ) -> Self:
        numbers = (pa.array(np.full(len(variants), column, np.int64)) for column in (record, size, allele, 0, failed))
        return cls(*variants.columns.values(), *numbers)

    @cached_property
    def places(self) -> np.ndarray:
        """What a reader needs of each variant, as PLACE."""
        places = np.empty(len(self), PLACE)
        for name in PLACE.names or ():
            places[name] = getattr(self, name).to_numpy()
        return places


def one_for_each_alt(variants: Variants, alts: pa.Array) -> tuple[Variants, np.ndarray, np.ndarray]:
    """`variants` repeated for each of their lists `alts`; with each entry's variant, and its place in that list."""
    parent = pc.list_parent_indices(alts).to_numpy()
    repeated = variants.take(parent)
    split = Variants(repeated.chromosome, repeated.position, repeated.rsid, alts.flatten(), repeated.ref)
    place = np.arange(len(parent)) - np.searchsorted(parent, parent)
    return split, parent, place
