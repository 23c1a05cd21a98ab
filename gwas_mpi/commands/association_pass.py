"""One reading of the genotypes in step 2: some traits of one group and family, against every chunk of variants."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gwas_mpi.assoc import tally
from gwas_mpi.assoc.base import AssociationOptions, AssociationTest
from gwas_mpi.assoc.choice import TEST_OF
from gwas_mpi.assoc.columns import GenotypeCoding
from gwas_mpi.assoc.conditioning import ConditionedCalls
from gwas_mpi.assoc.results import Associations
from gwas_mpi.assoc.weighted import WeightedTest
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.core.schema import Kind
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results import htp
from gwas_mpi.io.results.associations import LEAST_P, ResultColumns, TableMetadata
from gwas_mpi.io.results.layouts import Layouts
from gwas_mpi.options.gwas import Testing
from gwas_mpi.study.chunks import VariantChunk
from gwas_mpi.study.coverage import Coverage, Holders
from gwas_mpi.study.dataset import Dataset
from gwas_mpi.study.view import GroupView, Stratum

DROPPED = {
    "too rare": "under --min-mac or --min-maf",
    "under --min-info": "under --min-info",
    "with no result": "with no result",
}
"""Why rows are left out, in the order of a chunk's counts: as the log says it, and as the report does."""
_DOSAGE_CELLS = 2**22
"""Dosages decoded at a time: they then reach the product from the last-level cache."""
_CODE_BYTES = 2**24
"""The same for hard calls."""
_LEAST_CALLS, _LEAST_DOSAGES = 256, 32
"""Variants at a time, however many the samples. With fewer, a product would mostly read its columns."""
_LARGER_FOR_GPUS = 8
"""A GPU has no cache to stay in. It gets 2,048 or more variants of hard calls at a time, which is a whole chunk."""
_ROUNDING = 1e-12
"""Lets a frequency that is exactly `--min-maf` pass."""


class Tested(NamedTuple):
    """One chunk's results."""

    rows: list[tuple[bytes, ...]]
    """Of each trait, in each layout."""
    dropped: np.ndarray
    """[n_traits, n]: the rows left out for each reason of `DROPPED`, and then by each layout but the first."""


class AssociationPass:
    def __init__(
        self,
        dataset: Dataset,
        view: GroupView,
        is_read: np.ndarray,
        names: Sequence[str],
        options: Testing,
        layouts: Layouts,
    ) -> None:
        """The `view` is over the samples that `is_read` marks."""
        self._dataset = dataset
        self._backend = dataset.session.backend
        self._view = view
        self._names = names
        self._options = options
        self._layouts = layouts.each
        self._is_read = is_read
        self._subset = SampleSubset(is_read)
        self._coverage = Coverage(dataset.files, is_read)
        self._weights = None if dataset.weights is None else dataset.weights[is_read]
        self._traits = view.traits(names)
        self._test_class = TEST_OF[self._traits[0].family]
        info = {"info": Kind.REAL} if dataset.files.has_dosages else {}
        self._is_binary = self._traits[0].n_cases is not None
        described = tally.OF_DISEASE if self._is_binary else tally.OF_ANY_TRAIT
        schema = {"n": Kind.COUNT} | info | self._test_class.schema | described
        self.tables = [
            TableMetadata(trait.name, schema, int(trait.observed.sum()), trait.n_cases, dataset.model is not None)
            for trait in self._traits
        ]

    def jobs(self, chunks: Sequence[VariantChunk]) -> Iterator[Callable[[], Tested]]:
        """For each chunk, a function that tests it.

        The thread that draws these readies each chromosome's test, while others still work on the last chromosome.
        """
        view = self._view
        last = None
        for (stratum, holders), own in groupby(chunks, self._setting):
            is_new = (stratum.haploid, holders) != last
            if is_new:
                last = stratum.haploid, holders
                blank = self._make_test(stratum, holders)
            if is_new or view.n_components:
                blank.set_covariates(view.covariates(stratum))
                conditioned = self._conditioned_calls(stratum)
            test = copy.copy(blank)  # other threads may still be using the last
            test.set_offsets(view.offsets(self._names, stratum))
            self._backend.wait()
            yield from (partial(self._test_chunk, test, conditioned, chunk) for chunk in own)

    def _setting(self, chunk: VariantChunk) -> tuple[Stratum, Holders]:
        return self._view.stratum(chunk.chromosome), self._coverage.holders(chunk.chromosome)

    def _make_test(self, stratum: Stratum, holders: Holders) -> AssociationTest:
        traits = self._traits
        if holders:
            traits = self._coverage.restrict(self._backend, traits, self._view.covariates(stratum), holders)
        coding = GenotypeCoding(
            dosages=self._dataset.files.has_dosages,
            mode=self._options.coding,
            haploid=self._view.haploid_samples(stratum.haploid),
        )
        options = AssociationOptions(coding, self._options.correction, exact=self._dataset.model is None)
        if self._weights is not None:
            return WeightedTest(self._backend, traits, options, self._weights, self._view.kinship())
        return self._test_class(self._backend, traits, options)

    def _conditioned_calls(self, stratum: Stratum) -> ConditionedCalls | None:
        """If any variant of `--condition` lacks a call."""
        used = np.any([trait.observed for trait in self._traits], axis=0)
        missing = self._dataset.conditioned_missing[:, self._is_read] & used
        if not missing.any():
            return None
        dosages = self._dataset.conditioned[:, self._is_read]
        others = self._view.covariates(stratum, is_conditioned=False)
        coding = GenotypeCoding(self._dataset.files.has_dosages, self._options.coding)
        return ConditionedCalls(self._backend, dosages, missing, others, used, coding)

    def _test_chunk(self, test: AssociationTest, conditioned: ConditionedCalls | None, chunk: VariantChunk) -> Tested:
        variants = chunk.read()
        with self._backend.own_stream():
            found = Associations.join(list(self._test_pieces(test, conditioned, variants.places)))
        columns = _columns(found) | self._described(found, test.sets.index, chunk.chromosome)
        held = [layout.can_hold_results(columns) & layout.can_hold(variants) for layout in self._layouts]
        kept = np.ones(found.beta.shape, bool)
        dropped = []
        for fails in (self._is_rare(found), self._is_poor(found), ~held[0]):
            dropped.append((kept & fails).sum(axis=1))
            kept &= ~fails
        dropped += [(kept & ~own).sum(axis=1) for own in held[1:]]
        rows = (
            layout.encoder(variants, self.tables)(columns, kept & own)
            for layout, own in zip(self._layouts, held, strict=True)
        )
        return Tested(list(zip(*rows, strict=True)), np.stack(dropped, axis=1))

    def _described(self, found: Associations, sets: np.ndarray, chromosome: str) -> ResultColumns:
        """`sets` are those of the traits' samples, and then of any cases."""
        assert found.tally
        n_traits = len(self._traits)
        samples = sets[:n_traits], sets[n_traits:] if self._is_binary else None
        columns = found.tally.columns(*samples)
        columns["hwe_p_value"] = np.maximum(columns["hwe_p_value"], LEAST_P)
        listed = self._dataset.files.samples
        if self._dataset.is_x(chromosome) and listed.male is None and listed.female is None:
            columns["hwe_p_value"][:] = np.nan  # males would pass for homozygous females
        if "htp" in self._options.format:
            columns[htp.GENOTYPE_COUNTS] = found.tally.genotype_counts(*samples)
        return columns

    def _is_rare(self, found: Associations) -> np.ndarray:
        maf = np.nan_to_num(np.minimum(found.frequency, 1 - found.frequency))
        return (maf < self._options.min_maf - _ROUNDING) | (found.minor_count < self._options.min_mac)

    def _is_poor(self, found: Associations) -> np.ndarray:
        if found.info is None:
            return np.zeros(found.beta.shape, bool)
        return np.nan_to_num(found.info) < self._options.min_info

    def _test_pieces(
        self, test: AssociationTest, conditioned: ConditionedCalls | None, places: np.ndarray
    ) -> Iterator[Associations]:
        files = self._dataset.files
        read: Callable[..., np.ndarray | Dosages] = files.read
        size = max(_LEAST_CALLS, _CODE_BYTES // self._subset.row_bytes)
        if files.has_dosages:
            is_tallied = self._subset.is_everyone and self._options.coding == "additive" and not conditioned
            read = partial(files.read_dosages, masks=test.sets.masks_as_words if is_tallied else None)
            size = max(_LEAST_DOSAGES, _DOSAGE_CELLS // self._subset.n_samples // 4 * 4)
        if self._backend.card:
            size *= _LARGER_FOR_GPUS

        def run(genotypes: np.ndarray | Dosages) -> Associations:
            return test.run(*conditioned.mask(genotypes)) if conditioned else test.run(genotypes)

        for start in range(0, len(places), size):
            # The genotypes have no name here, so the next piece reuses their memory, which is in the cache.
            yield run(read(places[start : start + size], self._subset, self._backend.staging))


def _columns(found: Associations) -> ResultColumns:
    neg_log10_p = found.neg_log10_p
    columns = {
        "beta": found.beta,
        "standard_error": found.standard_error,
        "effect_allele_frequency": found.frequency,
        "p_value": np.maximum(10.0**-neg_log10_p, LEAST_P),
        "neg_log_10_p_value": neg_log10_p,
        "n": found.n,
    }
    if found.info is not None:
        columns["info"] = found.info
    return columns | found.more
