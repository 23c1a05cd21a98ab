"""One pass of step 2: some traits of one group against every unit of variants."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from gwas_mpi.assoc import logistic
from gwas_mpi.assoc.base import Associations, AssociationTest, NullModel, Reading
from gwas_mpi.assoc.linear import LinearTest
from gwas_mpi.assoc.weighted import WeightedTest
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.errors import GwasError
from gwas_mpi.io import chromosomes
from gwas_mpi.io.associations import LEADING, LEAST_P, About, Columns, NativeLayout
from gwas_mpi.io.catalogue import Unit
from gwas_mpi.io.genotypes import GenotypeFiles
from gwas_mpi.io.model_file import StoredGroup, StoredTrait
from gwas_mpi.io.subset import SampleSubset
from gwas_mpi.options.gwas import Testing
from gwas_mpi.session import Session
from gwas_mpi.traits import Trait

DROPPED = ("too rare for", "under --min-info for", "with no result for")
"""Why rows are left out, in the order of a unit's counts."""
_DOSAGE_CELLS = 2**22
"""Dosages decoded at a time: they then reach the product from the last-level cache."""
_CODE_BYTES = 2**24


@dataclass(frozen=True)
class Setting:
    """What all passes share. Arrays run over the samples of the files."""

    session: Session
    files: GenotypeFiles
    options: Testing
    layout: NativeLayout
    weights: np.ndarray | None
    conditioned: np.ndarray
    """[n, n_samples]: the dosages of the variants of `--condition`."""
    x_names: frozenset[str]
    """The spellings of chromosome X."""
    exact: bool
    """Whether there is no model, so that least squares has its exact t-test."""


class Scan:
    def __init__(self, setting: Setting, group: StoredGroup, stored: Sequence[StoredTrait], place: np.ndarray) -> None:
        """`place` is where each of the group's samples is in the files, or -1."""
        self._setting, self._group, self._stored = setting, group, stored
        order = np.full(len(setting.files.samples), -1)
        order[place[place >= 0]] = np.flatnonzero(place >= 0)
        # Masking a few samples out of the products costs less than copying the rest.
        masked = setting.weights is None and (order >= 0).mean() > (0.6 if setting.files.has_dosages else 0.9)
        self._read = np.ones(len(order), bool) if masked else order >= 0
        self._subset, self._order = SampleSubset(self._read), order[self._read]
        self.traits = [
            Trait(e.trait.name, np.where(self._order >= 0, e.trait.values[self._order], np.nan), e.trait.binary)
            for e in stored
        ]
        least = len(group.test_covariates(0)) + len(setting.conditioned) + 3
        for trait in self.traits:
            values = trait.values[trait.observed]
            if len(values) < least or np.ptp(values) == 0:
                raise GwasError(f"{trait.name}: the {len(values)} samples left to test are too few, or all alike")
        self._device: AbstractContextManager = (
            nullcontext() if setting.session.backend.name == "cpu" else threading.Lock()
        )

    def about(self, trait: Trait) -> About:
        columns = ("n", *["info"] * self._setting.files.has_dosages, *logistic.COLUMNS * trait.binary)
        n_cases = int(np.nansum(trait.values)) if trait.binary else None
        return About(trait.name, columns, int(trait.observed.sum()), n_cases)

    def jobs(self, units: Sequence[Unit]) -> Iterator[Callable[[], list[bytes]]]:
        """For each unit, a function that gives each trait's rows, and then the counts of those `DROPPED`."""
        made_for: tuple | None = None
        current: tuple | None = None
        for unit in units:
            segment, ploidy = self._group.segment(unit.chromosome), self._ploidy(unit.chromosome)
            with self._device:
                if (needed := (ploidy, segment if self._group.loco_components.size else None)) != made_for:
                    made_for, blank = needed, self._make_test(segment, ploidy)
                if (segment, ploidy) != current:
                    current, test = (segment, ploidy), copy.copy(blank)  # threads may still be using the last
                    test.set_nulls([self._null(entry, segment) for entry in self._stored])
            yield partial(self._test_unit, test, unit)

    def _ploidy(self, chromosome: str) -> str:
        """Who may have one copy."""
        if chromosome in self._setting.x_names and self._setting.files.samples.male is not None:
            return "males"
        return "all" if chromosomes.plain(chromosome) in ("Y", "MT", "24", "26") else "none"

    def _null(self, entry: StoredTrait, segment: int) -> NullModel:
        return NullModel(
            entry.predictions[segment, self._order], entry.variance_ratio[segment], entry.response[segment]
        )

    def _make_test(self, segment: int, ploidy: str) -> AssociationTest:
        setting, files = self._setting, self._setting.files
        covariates = [self._group.test_covariates(segment)[:, self._order], setting.conditioned[:, self._read]]
        haploid = np.ones(len(self._order), bool) if ploidy == "all" else None
        if ploidy == "males" and files.samples.male is not None:
            covariates.append(haploid := files.samples.male[self._read])
        about = (setting.session.backend, self.traits, np.vstack(covariates))
        reading = Reading(files.has_dosages, setting.options.coding, haploid)
        if self.traits[0].binary:
            return logistic.LogisticTest(*about, setting.options.correction, reading)
        if setting.weights is not None:
            return WeightedTest(*about, setting.weights[self._read], self._group.kinship.take(self._order), reading)
        return LinearTest(*about, reading, setting.exact)

    def _test_unit(self, test: AssociationTest, unit: Unit) -> list[bytes]:
        files, options, layout, variants = self._setting.files, self._setting.options, self._setting.layout, unit.read()
        read: Callable[..., np.ndarray | Dosages] = files.read
        size = max(256, _CODE_BYTES // self._subset.row_bytes)
        if files.has_dosages:
            masks = test.sets.masks_as_words if self._subset.is_everyone and options.coding == "additive" else None
            read, size = (
                partial(files.read_dosages, masks=masks),
                max(32, _DOSAGE_CELLS // self._subset.n_samples // 4 * 4),
            )
        pieces = []
        for start in range(0, len(variants), size):
            genotypes = read(variants.places[start : start + size], self._subset)
            with self._device:
                pieces.append(test.run(genotypes))
            del genotypes  # so that the next run reuses its memory, which is in the cache
        encode, rows, dropped = layout.encoder(variants), [], []
        for found in map(Associations.join, zip(*pieces, strict=True)):
            columns, kept = _columns(found), np.ones(len(variants), bool)
            rare = np.nan_to_num(np.minimum(found.frequency, 1 - found.frequency)) < options.min_maf - 1e-12
            poor = found.info is not None and np.nan_to_num(found.info) < options.min_info
            for fails in (rare | (found.minor_count < options.min_mac), poor, ~layout.can_hold_results(columns)):
                dropped.append((kept & fails).sum())
                kept &= ~np.asarray(fails)
            rows.append(encode(columns, kept))
        return [*rows, np.array(dropped, "<i8").tobytes()]


def _columns(found: Associations) -> Columns:
    neg_log10_p = found.neg_log10_p
    leading = (found.beta, found.standard_error, found.frequency, np.maximum(10.0**-neg_log10_p, LEAST_P), neg_log10_p)
    info = {} if found.info is None else {"info": found.info}
    return dict(zip(LEADING, leading, strict=True)) | {"n": found.n} | info | found.more
