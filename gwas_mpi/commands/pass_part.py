"""A part of one of step 2's passes: some traits of one group and family, with their test for each chromosome."""

import copy
from collections.abc import Iterator, Sequence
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
from gwas_mpi.core.schema import Kind
from gwas_mpi.io.genotypes.pieces import Piece
from gwas_mpi.io.results import htp
from gwas_mpi.io.results.associations import LEAST_P, ResultColumns, TableMetadata
from gwas_mpi.options.gwas import Testing
from gwas_mpi.study.chunks import VariantChunk
from gwas_mpi.study.coverage import Coverage, Holders
from gwas_mpi.study.dataset import Dataset
from gwas_mpi.study.view import GroupView, Stratum


class ReadyTest(NamedTuple):
    """For the variants of one chromosome."""

    test: AssociationTest
    conditioned: ConditionedCalls | None

    def run(self, genotypes: Piece) -> Associations:
        return self.test.run(*self.conditioned.mask(genotypes)) if self.conditioned else self.test.run(genotypes)


class PassPart:
    def __init__(
        self, dataset: Dataset, view: GroupView, is_read: np.ndarray, names: Sequence[str], options: Testing
    ) -> None:
        """The `view` is over the samples that `is_read` marks."""
        self._dataset = dataset
        self._backend = dataset.session.backend
        self._view = view
        self._names = names
        self._options = options
        self.is_read = is_read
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

    def tests(self, chunks: Sequence[VariantChunk]) -> Iterator[ReadyTest]:
        """One for each chunk.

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
            yield from (ReadyTest(test, conditioned) for _ in own)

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
        missing = self._dataset.conditioned_missing[:, self.is_read] & used
        if not missing.any():
            return None
        dosages = self._dataset.conditioned[:, self.is_read]
        others = self._view.covariates(stratum, is_conditioned=False)
        coding = GenotypeCoding(self._dataset.files.has_dosages, self._options.coding)
        return ConditionedCalls(self._backend, dosages, missing, others, used, coding)

    def columns(self, found: Associations, ready: ReadyTest, chromosome: str) -> ResultColumns:
        """Of the tables, from what one of `tests` found."""
        return _columns(found) | self._described(found, ready.test.sets.index, chromosome)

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
