"""One scan of step 2: some traits of one group against every unit of variants."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gwas_mpi.assoc import logistic
from gwas_mpi.assoc.base import Associations, AssociationTest, GenotypeCoding
from gwas_mpi.assoc.linear import LinearTest
from gwas_mpi.assoc.weighted import WeightedTest
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results.associations import LEADING, LEAST_P, NativeLayout, ResultColumns, TableMetadata
from gwas_mpi.io.results.model_file import ModelReader, StoredGroup
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.options.gwas import Testing
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.chunks import VariantChunk
from gwas_mpi.study.plain import PlainModel

DROPPED = ("too rare for", "under --min-info for", "with no result for")
"""Why rows are left out, in the order of a unit's counts."""
_DOSAGE_CELLS = 2**22
"""Dosages decoded at a time: they then reach the product from the last-level cache."""
_CODE_BYTES = 2**24
_LARGER_FOR_GPUS = 8
"""A GPU has no cache to stay in. It gets 2,048 or more variants of hard calls at a time, which is a whole unit."""


@dataclass(frozen=True)
class PassInputs:
    """What all scans share. Arrays run over the samples of the files."""

    session: Session
    files: GenotypeFiles
    options: Testing
    layout: NativeLayout
    weights: np.ndarray | None
    conditioned: np.ndarray
    """[n, n_samples]: the dosages of the variants of `--condition`."""
    x_names: frozenset[str]
    """The spellings of chromosome X."""
    model: ModelReader | PlainModel


class Tested(NamedTuple):
    """One unit's results."""

    rows: list[bytes]
    """Of each trait."""
    dropped: np.ndarray
    """[n_traits, len(DROPPED)]: how many rows were left out."""


class AssociationPass:
    def __init__(self, setting: PassInputs, group: StoredGroup, names: Sequence[str], place: np.ndarray) -> None:
        """`place` is where each of the group's samples is in the files, or -1."""
        self._setting, self._group, self._names = setting, group, names
        order = np.full(len(setting.files.samples), -1)
        order[place[place >= 0]] = np.flatnonzero(place >= 0)
        # Masking a few samples out of the products costs less than copying the rest.
        masked = setting.weights is None and (order >= 0).mean() > (0.6 if setting.files.has_dosages else 0.9)
        self._read = np.ones(len(order), bool) if masked else order >= 0
        self._subset, self._order = SampleSubset(self._read), order[self._read]
        self.traits = [
            Trait(trait.name, np.where(self._order >= 0, trait.values[self._order], np.nan), trait.binary)
            for trait in setting.model.traits(names)
        ]
        least = group.n_test_covariates + len(setting.conditioned) + 3
        for trait in self.traits:
            values = trait.values[trait.observed]
            if len(values) < least or np.ptp(values) == 0:
                raise GwasError(f"{trait.name}: the {len(values)} samples left to test are too few, or all alike")

    def about(self, trait: Trait) -> TableMetadata:
        columns = ("n", *["info"] * self._setting.files.has_dosages, *logistic.COLUMNS * trait.binary)
        n_cases = int(np.nansum(trait.values)) if trait.binary else None
        return TableMetadata(trait.name, columns, int(trait.observed.sum()), n_cases)

    def jobs(self, chunks: Sequence[VariantChunk]) -> Iterator[Callable[[], Tested]]:
        """For each unit, a function that tests it.

        The thread that draws these readies each chromosome's test, while others still work on the last chromosome.
        """
        if not chunks:
            return
        backend, group = self._setting.session.backend, self._group
        order = backend.to_device(self._order)
        shared = backend.to_device(group.covariates)[:, order]
        for ploidy, alike in groupby(chunks, lambda chunk: self._ploidy(chunk.chromosome)):
            blank = self._make_test(ploidy)
            for n_made, (segment, own) in enumerate(groupby(alike, lambda chunk: group.segment(chunk.chromosome))):
                if group.loco_components.size or not n_made:
                    components = backend.to_device(group.loco_components[segment])[:, order]
                    blank.set_covariates(backend.xp.concatenate([shared, components, self._further_covariates(ploidy)]))
                test, nulls = copy.copy(blank), self._setting.model.nulls(self._names, segment)
                test.set_nulls([replace(null, prediction=backend.to_device(null.prediction)[order]) for null in nulls])
                backend.wait()
                yield from (partial(self._test_chunk, test, chunk) for chunk in own)

    def _ploidy(self, chromosome: str) -> str:
        """Who may have one copy."""
        if chromosome in self._setting.x_names and self._setting.files.samples.male is not None:
            return "males"
        return "all" if chromosomes.plain(chromosome) in ("Y", "MT", "24", "26") else "none"

    def _haploid(self, ploidy: str) -> np.ndarray | None:
        male = self._setting.files.samples.male
        if ploidy == "males" and male is not None:
            return male[self._read]
        return np.ones(len(self._order), bool) if ploidy == "all" else None

    def _further_covariates(self, ploidy: str) -> Array:
        """The variants of `--condition`, and on X the sex."""
        rows = self._setting.conditioned[:, self._read]
        if ploidy == "males":
            rows = np.vstack([rows, np.asarray(self._haploid(ploidy))])
        return self._setting.session.backend.to_device(rows)

    def _make_test(self, ploidy: str) -> AssociationTest:
        setting, backend = self._setting, self._setting.session.backend
        reading = GenotypeCoding(setting.files.has_dosages, setting.options.coding, self._haploid(ploidy))
        if self.traits[0].binary:
            return logistic.LogisticTest(backend, self.traits, setting.options.correction, reading)
        if setting.weights is not None:
            kinship = self._group.kinship.take(self._order)
            return WeightedTest(backend, self.traits, setting.weights[self._read], kinship, reading)
        # Without a model, least squares has its exact t-test.
        return LinearTest(backend, self.traits, reading, exact=isinstance(setting.model, PlainModel))

    def _test_chunk(self, test: AssociationTest, chunk: VariantChunk) -> Tested:
        options, layout, variants = self._setting.options, self._setting.layout, chunk.read()
        with self._setting.session.backend.own_stream():
            found = Associations.join(list(self._test_pieces(test, variants.places)))
        columns, kept, dropped = _columns(found), np.ones(found.beta.shape, bool), []
        rare = np.nan_to_num(np.minimum(found.frequency, 1 - found.frequency)) < options.min_maf - 1e-12
        poor = found.info is not None and np.nan_to_num(found.info) < options.min_info
        for fails in (rare | (found.minor_count < options.min_mac), poor, ~layout.can_hold_results(columns)):
            dropped.append((kept & fails).sum(axis=1))
            kept &= ~np.asarray(fails)
        return Tested(layout.encoder(variants)(columns, kept), np.stack(dropped, axis=1))

    def _test_pieces(self, test: AssociationTest, places: np.ndarray) -> Iterator[Associations]:
        files, backend = self._setting.files, self._setting.session.backend
        read: Callable[..., np.ndarray | Dosages] = files.read
        size = max(256, _CODE_BYTES // self._subset.row_bytes)
        if files.has_dosages:
            is_tallied = self._subset.is_everyone and self._setting.options.coding == "additive"
            read = partial(files.read_dosages, masks=test.sets.masks_as_words if is_tallied else None)
            size = max(32, _DOSAGE_CELLS // self._subset.n_samples // 4 * 4)
        size *= _LARGER_FOR_GPUS if backend.card else 1
        for start in range(0, len(places), size):
            # The genotypes have no name here, so the next piece reuses their memory, which is in the cache.
            yield test.run(read(places[start : start + size], self._subset, backend.staging))


def _columns(found: Associations) -> ResultColumns:
    neg_log10_p = found.neg_log10_p
    leading = (found.beta, found.standard_error, found.frequency, np.maximum(10.0**-neg_log10_p, LEAST_P), neg_log10_p)
    info = {} if found.info is None else {"info": found.info}
    return dict(zip(LEADING, leading, strict=True)) | {"n": found.n} | info | found.more
