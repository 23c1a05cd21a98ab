"""How many copies of a chromosome some samples' genotypes show, and reading males that are coded 0/1 on X as 0/2."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, LEVEL
from gwas_mpi.io.genotypes.source import GenotypeFile
from gwas_mpi.io.tables.variants import Located

_ENOUGH = 16
"""Genotypes of one kind that must be expected before their absence means anything. Half is two standard deviations."""
_HAPLOID_SHARE = 0.2
"""Of the variants that can tell. The rest may be pseudoautosomal, but chance leaves an autosome far below this."""
_HALVED_SHARE = 0.25
"""Of the rarer homozygotes that diploids would have. It leaves room for some wrong sexes."""
_LEAST_HOMOZYGOTES = 5
"""Of the rarer kind, to show two copies."""


class Ploidy(Enum):
    UNKNOWN = auto()
    DIPLOID = auto()
    HAPLOID = auto()
    """One copy, coded 0 or 2."""
    HALVED = auto()
    """One copy, coded as one allele: 0 or 1, or 1 or 2 where REF was the allele counted."""


class _Genotypes(NamedTuple):
    """At each variant: those seen, and those expected of diploids under Hardy-Weinberg equilibrium."""

    hets: np.ndarray
    expected_hets: np.ndarray
    rarer: np.ndarray
    """The rarer homozygotes."""
    expected_rarer: np.ndarray

    @staticmethod
    def of(hom_ref: np.ndarray, hets: np.ndarray, hom_alt: np.ndarray) -> "_Genotypes":
        n_called = hom_ref + hets + hom_alt
        rarer = np.minimum(hom_ref, hom_alt)
        maf = (rarer + hets / 2) / np.maximum(n_called, 1)
        return _Genotypes(hets, 2 * n_called * maf * (1 - maf), rarer, n_called * maf**2)

    @property
    def has_hets(self) -> np.ndarray:
        return self.hets > self.expected_hets / 2

    @property
    def has_both_homozygotes(self) -> np.ndarray:
        return self.rarer > self.expected_rarer / 2


def _genotypes(counts: np.ndarray) -> _Genotypes:
    return _Genotypes.of(*counts[:, [HOM_REF, HET, HOM_ALT]].T)


def is_diploid(counts: np.ndarray) -> np.ndarray:
    """Which variants show two copies beyond doubt, from counts [n_variants, 4] of each code."""
    found = _genotypes(counts)
    return found.has_hets & found.has_both_homozygotes & (found.rarer >= _LEAST_HOMOZYGOTES)


def ploidy_of(counts: np.ndarray, counts_of_others: np.ndarray) -> Ploidy:
    """From some samples' counts [n_variants, 4] of each code.

    The other samples show how many homozygotes to expect, since a backcross or poor imputation has few in either sex.
    """
    own, others = _genotypes(counts), _genotypes(counts_of_others)
    rarer = own.rarer[own.has_hets]
    expected = own.expected_rarer[own.has_hets]
    if (usual := others.expected_rarer[own.has_hets].sum()) >= _ENOUGH:
        expected *= min(1, others.rarer[own.has_hets].sum() / usual)
    is_halved_overall = expected.sum() >= _ENOUGH and rarer.sum() <= _HALVED_SHARE * expected.sum()
    if is_halved_overall or _is_common((rarer <= _HALVED_SHARE * expected)[expected >= _ENOUGH]):
        return Ploidy.HALVED
    can_tell = own.expected_hets >= _ENOUGH
    if _is_common(~own.has_hets[can_tell]):
        return Ploidy.HAPLOID
    return Ploidy.DIPLOID if can_tell.any() and rarer.sum() >= _LEAST_HOMOZYGOTES else Ploidy.UNKNOWN


def _is_common(has_one_copy: np.ndarray) -> bool:
    return bool(has_one_copy.sum() > _HAPLOID_SHARE * len(has_one_copy))


class DoubledMales(GenotypeFile):
    """Reads variants of X whose males are `HALVED`. One at which they have both homozygotes is left as it is."""

    def __init__(self, file: GenotypeFile, male: np.ndarray) -> None:
        self._file = file
        self._males = np.flatnonzero(male)
        self.paths = file.paths
        self.samples = file.samples
        self.has_dosages = file.has_dosages
        self.has_probabilities = file.has_probabilities

    def listing(self) -> Iterator[Located]:
        return self._file.listing()

    def read_dosages(self, places: np.ndarray, levels: np.ndarray, hets: np.ndarray) -> bool:
        any_missing = self._file.read_dosages(places, levels, hets)
        for row, row_of_hets in zip(levels, hets, strict=True):
            self._double(row[: len(self.samples)], row_of_hets)
        return any_missing

    def _double(self, levels: np.ndarray, hets: np.ndarray) -> None:
        called = self._males[levels[self._males] >= 0]
        own = levels[called]
        hom_ref = np.count_nonzero(own < LEVEL // 2)
        hom_alt = np.count_nonzero(own > 3 * LEVEL // 2)
        found = _Genotypes.of(*np.array([hom_ref, len(own) - hom_ref - hom_alt, hom_alt]))
        if not len(own) or found.has_both_homozygotes:
            return
        # Where every male is 1, the females tell which allele that is.
        counts_alt = hom_ref > hom_alt if hom_ref != hom_alt else levels[levels >= 0].mean() >= LEVEL
        levels[called] = np.clip(2 * own if counts_alt else 2 * (own - LEVEL), 0, 2 * LEVEL)
        hets[called] = 0
