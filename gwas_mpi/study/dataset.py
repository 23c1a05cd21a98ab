"""A command's samples, traits and variants: the one place where inputs are filtered, aligned and checked."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gwas_mpi.core.families import Family
from gwas_mpi.core.records import Count, Failure, samples_left, variants_left
from gwas_mpi.core.screening import unusable_traits
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results.associations import NativeLayout
from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.options.base import each, whole_names
from gwas_mpi.options.common import Filters, Tables
from gwas_mpi.options.gwas import Testing
from gwas_mpi.parallel import Ranks
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.chunks import VariantChunk
from gwas_mpi.study.filters import VariantFilter, filter_samples
from gwas_mpi.study.groups import TraitGroup, align_model
from gwas_mpi.study.listing import list_tested
from gwas_mpi.study.modelled import refuse_renamed
from gwas_mpi.study.tables import read_sample_weights, read_study
from gwas_mpi.study.view import GroupView, Stratum

log = logging.getLogger(__name__)
_SCREENED_AT_ONCE = 64
"""A model's traits are read this many at a time, since it may hold thousands."""
_SAME_SCORES = 0.98
"""The least correlation of the normal scores of one trait's residuals, when they are made in two sets of samples."""


class Dataset:
    """Arrays run over the genotyped samples. Each method records what it leaves in the session's counts.

    It is made from the genotypes. Traits and variants are then chosen in either order, since `run` lists the variants
    to test before it has the model to test them against.
    """

    def __init__(
        self,
        session: Session,
        files: GenotypeFiles,
        filters: Filters,
        weights: Path | None = None,
        is_counted: bool = True,
    ) -> None:
        """Unless it `is_counted`, the session has counted the same filters on other files."""
        self.session = session
        self.files = files
        self._filters = filters
        self.paths = [*files.paths, *filters.paths]
        """The inputs that every result depends on."""
        self.allowed, counts = filter_samples(files.samples, filters)
        if is_counted:
            session.count(samples_left("samples genotyped", len(files.samples)), *counts)
        self.weights = read_sample_weights(weights, files.samples) if weights else None
        self.model: ModelReader | None = None
        self.groups: list[TraitGroup] = []
        self.asked: list[str] = []
        """The traits that were asked for, whether they can be analysed or not."""
        self.families: dict[str, Family] = {}
        """Of those that can."""
        self.covariates = np.zeros((0, len(files.samples)))
        """Of the table. A model has its own besides."""
        self.covariate_names: list[str] = []
        self.conditioned = self.covariates
        """The dosages of the variants of `--condition`."""
        self.conditioned_missing = np.zeros(self.conditioned.shape, bool)
        self._tabled: dict[str, Trait] = {}
        self._ranked: set[str] = set()
        self._chromosomes: Collection[str] = ()

    def choose_variants(self, options: Testing | None = None) -> np.ndarray:
        """Marks those of `files.variants` that the filters leave. `options` add `--chr` and `--region`."""
        variants = self.files.variants
        choose = VariantFilter(self._filters, options)
        choose.restart(self.files.genome.chromosome_set)
        kept = choose(variants)
        self.session.count(variants_left("variants genotyped", len(variants)), *choose.counts(Ranks()))
        self._note_chromosomes(variants.chromosome.filter(kept).unique().to_pylist())
        return kept

    def chunks(self, options: Testing, layout: NativeLayout) -> tuple[list[VariantChunk], list[Count]]:
        """Collective: the variants to test, in order, without ever holding them all; and the counts on the way."""
        listing = list_tested(self.session, self.files, VariantFilter(self._filters, options), options, layout)
        self._note_chromosomes(dict.fromkeys(chunk.chromosome for chunk in listing.chunks))
        self.conditioned, self.conditioned_missing = listing.conditioned_dosages(self.files, self.allowed)
        return listing.chunks, listing.counts

    def _note_chromosomes(self, tested: Collection[str]) -> None:
        self._chromosomes = tested
        if self.model and tested:
            refuse_renamed(self.model, self.files, tested)

    def is_x(self, chromosome: str) -> bool:
        return self.files.genome.chromosome_set.canonical(chromosome) == "X"

    def choose_traits(
        self, options: Tables, model: ModelReader | None = None, among_hits: Collection[str] | None = None
    ) -> None:
        """Takes the traits of the tables, of the model, or of both, and leaves out those that cannot be analysed.

        With both, a trait keeps the samples that both have. Given the traits that have results `among_hits`, only
        those are taken.
        """
        self.model = model
        self._note_chromosomes(self._chromosomes)
        if options.pheno:
            study = read_study(self.files.samples, options, self.allowed)
            self.session.count(*study.counts)
            self._tabled = {trait.name: trait for trait in study.traits}
            self._ranked = study.ranked
            self.covariates = study.covariates
            self.covariate_names = study.covariate_names
        modelled = model.families if model else {}
        names = list(self._tabled or dict.fromkeys(whole_names(options.traits, modelled)) or modelled)
        is_explicit = bool(options.traits) and not options.by
        self.asked = names if among_hits is None else _with_hits(names, among_hits, is_explicit)
        if model:
            self._align(model, options)
        self._leave_out_unweighted()
        if not model:
            self._group_tabled(self.asked)
        failures = self._screen()
        if len(failures) == len(self.asked):
            reasons = [f"{name}: {failure.message}" for name, failure in failures.items()]
            source = model.path if model else few(each(options.pheno))
            raise GwasError(f"{source}: no trait can be analysed; {few(reasons, 2)}")
        for name, failure in failures.items():
            log.warning("%s is left out: %s", name, failure.message)
        self.session.fail(failures)
        usable = [name for name in self.asked if name not in failures]
        self.families = {name: model.families[name] if model else self._tabled[name].family for name in usable}
        if not model:
            self._group_tabled(usable)
        groups = (replace(group, traits=[t for t in group.traits if t in self.families]) for group in self.groups)
        self.groups = [group for group in groups if group.traits]

    def _align(self, model: ModelReader, options: Tables) -> None:
        if absent := [name for name in self.asked if name not in model.families]:
            known = few(list(model.families), 20)
            raise GwasError(f"{model.path} has no trait {few(absent)}; it has {known}, so choose with --traits")
        groups = align_model(model, self.files.samples)
        is_found = np.any([group.has_sample for group in groups], axis=0)
        if n_absent := len(model.samples) - int(is_found.sum()):
            log.warning(
                "%d of the model's samples are not in %s, and are left out", n_absent, self.files.samples.source
            )
        self.groups = groups
        self._leave_out(~self.allowed)
        for name in self.asked if self._tabled else ():
            if not _is_same(self._tabled[name], self._stored([name])[0], name in self._ranked, options):
                raise GwasError(
                    f"{name} in {few(each(options.pheno))} is not the trait that {model.path} was fitted to; "
                    "leave out --pheno to take the model's, or do without the model"
                )

    def _group_tabled(self, names: list[str]) -> None:
        has_any = np.any([self._tabled[name].observed for name in names], axis=0)
        rows = np.where(has_any & self.allowed, np.cumsum(has_any) - 1, -1)
        self.groups = [TraitGroup(0, names, rows, int(has_any.sum()))]

    def _leave_out(self, samples: np.ndarray) -> None:
        self.allowed = self.allowed & ~samples
        self.groups = [replace(group, rows=np.where(samples, -1, group.rows)) for group in self.groups]

    def _leave_out_unweighted(self) -> None:
        if self.weights is None:
            return
        masks = [group.has_sample for group in self.groups] or [trait.observed for trait in self._tabled.values()]
        if n_unweighted := int((np.any(masks, axis=0) & (self.weights == 0)).sum()):
            log.warning("%d samples have no positive weight, and are left out", n_unweighted)
        self._leave_out(self.weights == 0)

    def _screen(self) -> dict[str, Failure]:
        """A model's trait passed when it was fitted, and is checked again only if its samples or covariates differ."""
        backend = self.session.backend
        if not self.model:
            return unusable_traits(backend, self.traits(self.asked), self.covariates, self.covariate_names)
        failures: dict[str, Failure] = {}
        for group in self.groups:
            names = [name for name in group.traits if name in self.asked]
            if not names or (group.is_whole and not self._tabled):
                continue
            view = GroupView(self, group, group.has_sample, backend)
            covariates = view.covariates(Stratum())
            for start in range(0, len(names), _SCREENED_AT_ONCE):
                failures |= unusable_traits(backend, view.traits(names[start : start + _SCREENED_AT_ONCE]), covariates)
        return failures

    def group_of(self, name: str) -> TraitGroup:
        return next(group for group in self.groups if name in group.traits)

    def _stored(self, names: Sequence[str]) -> list[Trait]:
        assert self.model
        aligned = []
        for trait in self.model.traits(names):
            group = self.group_of(trait.name)
            aligned.append(trait.take(group.rows).only_in(group.has_sample))
        return aligned

    def traits(self, names: Sequence[str] | None = None) -> list[Trait]:
        """These, or all that can be analysed. A model's are read each time."""
        names = list(self.families) if names is None else names
        if not self.model:
            tabled = [self._tabled[name] for name in names]
            return tabled if self.weights is None else [trait.only_in(self.allowed) for trait in tabled]
        stored = self._stored(names)
        return [trait.only_in(self._tabled[trait.name].observed) for trait in stored] if self._tabled else stored


def _with_hits(names: list[str], with_results: Collection[str], is_explicit: bool) -> list[str]:
    if absent := [name for name in names if name not in with_results]:
        if is_explicit or len(absent) == len(names):
            raise GwasError(f"--hits has no results for {few(absent)}; it has {few(list(with_results), 20)}")
        log.info("--hits has no results for %s", few(absent))
    return [name for name in names if name in with_results]


def _is_same(tabled: Trait, stored: Trait, is_ranked: bool, options: Tables) -> bool:
    """In the samples that both have."""
    both = tabled.observed & stored.observed
    ours = tabled.values[both]
    theirs = stored.values[both]
    if tabled.family is not stored.family:
        return False
    if is_ranked and options.inverse_normal_residuals:  # the covariates' effects depend on the samples too
        return bool(np.corrcoef(ours, theirs)[0, 1] > _SAME_SCORES)
    if is_ranked:  # normal scores depend on which samples were ranked, so only their order can be compared
        return bool((np.diff(theirs[np.argsort(ours)]) >= 0).all())
    return np.allclose(ours, theirs)
