"""What the lasso and the Monte Carlo commands share: one job a trait, on genotypes that are loaded once for all."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.backend import descent
from gwas_mpi.backend.device import Device
from gwas_mpi.backend.selfcheck import verify
from gwas_mpi.checkpoints import Checkpoints
from gwas_mpi.commands.base import Call
from gwas_mpi.commands.frames import TraitTables
from gwas_mpi.commands.rescoring import with_fair_penalties
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.records import Cause, Count, Failure
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results import writing
from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.io.tables.relatives import kinship_files, read_kinship
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.montecarlo.driver import Result, Routine, TraitData, run_replicates
from gwas_mpi.options.base import Options, each
from gwas_mpi.options.common import Filters, Genotypes, Tables
from gwas_mpi.options.penalised import Candidates, Relatives
from gwas_mpi.penalised.problem import Regression, TraitError
from gwas_mpi.runtime.session import Session
from gwas_mpi.runtime.snapshots import StoredCheckpoints
from gwas_mpi.study.dataset import Dataset
from gwas_mpi.study.genomes import GenomeSource, Loaded
from gwas_mpi.study.relatedness import find_relatedness
from gwas_mpi.study.view import GroupView, Stratum

log = logging.getLogger(__name__)
_ROWS = 2**16
"""Formatted at a time, so that a table of millions of variants is never whole in memory."""


class _ShareDone(Exception):
    """An array task has done its replicates of one trait."""


@dataclass(frozen=True)
class ResamplingResult(TraitTables):
    tables: dict[str, Path]
    """One row a variant."""
    summaries: dict[str, Path]
    failed: dict[str, str]
    """Why a trait has no tables, or has tables in which some replicates did not converge."""


@dataclass(frozen=True)
class TraitJob:
    """One trait, ready to analyse. Only the first rank's writes have any effect."""

    subject: TraitData
    dataset: Dataset
    view: GroupView
    """Over the trait's samples."""
    components: np.ndarray
    """Of ancestry: covariates besides the dataset's."""
    index: np.ndarray
    """Where each variant of the genome is among `variants`."""
    paths: dict[str, Path] | None
    """By suffix."""
    checkpoints: Checkpoints

    @property
    def session(self) -> Session:
        return self.dataset.session

    @property
    def variants(self) -> Variants:
        """Of the files."""
        return self.dataset.files.variants

    def with_fair_penalties(self, corrects_tails: bool = False) -> "TraitJob":
        """Collective; see `rescoring`."""
        null = self.view.null_model(self.subject.trait, Stratum(), self.components)
        regression = with_fair_penalties(self.subject.regression, null, corrects_tails)
        return replace(self, subject=replace(self.subject, regression=regression))

    def replicates(self, routine: Routine, count: int, batch: int | None, width: int = 1) -> list[Result]:
        """The results of all. An array task does its share, and then leaves the rest of the analysis to `merge`."""
        task = self.session.task
        own = range((task.number - 1) * count // task.count, task.number * count // task.count)
        found = run_replicates(self.subject, routine, own, self.session.progress, batch, width, self.checkpoints)
        if task.count > 1:
            raise _ShareDone
        return found

    def write_plain(self, suffix: str, columns: Mapping[str, Any]) -> None:
        if self.paths:
            writing.write_plain(self.paths[suffix], columns)

    def write_variants(
        self, suffix: str, variants: np.ndarray, columns: Mapping[str, np.ndarray], part: np.ndarray | None = None
    ) -> None:
        """A row for each of the genome's `variants`, in the files' order within each `part`."""
        if not self.paths:
            return
        index = self.index[variants]
        order = np.argsort(index, kind="stable") if part is None else np.lexsort((index, part))
        with self.paths[suffix].open("wb") as file:
            file.write(writing.header(["rsid", *columns]))
            for start in range(0, len(order), _ROWS):
                rows = order[start : start + _ROWS]
                writer = writing.RowWriter(self.variants.take(index[rows]))
                file.write(writer.rows([], [column[rows] for column in columns.values()]))
            file.write(writing.END_OF_FILE)

    def write_summary(self, suffix: str, summary: Mapping[str, Any], results: Sequence[Result]) -> Failure | None:
        """One row, which ends with how many of the replicates' `results` did not converge."""
        n_unconverged = sum(not result["converged"] for result in results)
        row = {**summary, "n_unconverged": n_unconverged}
        self.write_plain(suffix, {name: [value] for name, value in row.items()})
        if n_unconverged:
            return Failure(Cause.NOT_CONVERGED, f"{n_unconverged} of its {len(results)} replicates did not converge")
        return None


class PerTrait:
    """Reads and checks the inputs when it is made. Traits with the same samples share one reading of the genotypes."""

    def __init__(self, session: Session, call: Call, *own: Options, model: Path | None = None) -> None:
        """`own` are the command's other options that its results depend on. A `model` stands in for the tables."""
        self._session = session
        self._relatives = relatives = call.group(Relatives)
        filters = call.group(Filters)
        candidates = call.group(Candidates)
        tables = call.group(Tables)
        files = GenotypeFiles.of(call.group(Genotypes))
        self._dataset = dataset = Dataset(session, files, filters)
        self._genomes = GenomeSource(dataset, candidates)
        self._kinship = read_kinship(relatives.kinship, files.samples) if relatives.kinship else None
        verify(session.backend, descent.exercise)
        dataset.choose_traits(tables, ModelReader(model) if model else None)
        of_traits = [dataset.model.path] if dataset.model else tables.paths
        self._inputs = [*dataset.paths, *each(candidates.groups), *kinship_files(relatives.kinship), *of_traits]
        traits = tables.traits if model else tables
        self._settings = [filters, candidates, relatives, session.seed, *files.settings, traits, *own]

    def run(
        self,
        suffixes: Sequence[str],
        analyse: Callable[[TraitJob], Failure | None],
        relatives: bool = True,
        ancestry: bool = False,
    ) -> dict[str, dict[str, Path]]:
        """Calls `analyse` for each trait. Returns each suffix's files, by trait.

        `relatives` and `ancestry` say whether the analysis needs them.
        """
        session = self._session
        stems = writing.file_names(self._dataset.asked, "")
        trait_of = {stem + suffix: name for name, stem in stems.items() for suffix in suffixes}
        step = session.claim(trait_of, self._inputs, self._settings)
        checkpoints = StoredCheckpoints(session.checkpoints(step), session.ranks)
        written: list[str] = []

        def analyse_together(traits: list[Trait], folder: Path | None) -> None:
            keep = traits[0].observed
            heading = f"samples of {traits[0].name}"
            loaded = self._genomes.load(keep, heading)
            components, kinship = self._relatedness(loaded, keep, relatives, ancestry, heading)
            covariates = np.vstack([self._dataset.covariates[:, keep], components])
            for trait in traits:
                view = GroupView(self._dataset, self._dataset.group_of(trait.name), keep, Device())
                regression = Regression(loaded.genome, trait.take(keep), covariates)
                subject = TraitData(regression, view.kinship() if self._dataset.model else kinship, session.seed)
                paths = {suffix: folder / (stems[trait.name] + suffix) for suffix in suffixes} if folder else None
                own_checkpoints = checkpoints.within(trait.name)
                job = TraitJob(subject, self._dataset, view, components, loaded.index, paths, own_checkpoints)
                try:
                    self._fail([trait], analyse(job))
                    written.append(trait.name)
                except _ShareDone:
                    continue
                except TraitError as error:
                    self._fail([trait], error.failure)

        is_whole = session.task.count == 1
        with session.output.staging(step, trait_of) if is_whole else nullcontext() as folder:
            for traits in _by_samples(self._dataset.traits()):
                try:
                    analyse_together(traits, folder if session.ranks.rank == 0 else None)
                except TraitError as error:
                    self._fail(traits, error.failure)
            if is_whole and not written:
                reasons = [f"{name}: {message}" for name, message in session.failed.items()]
                raise GwasError(f"no trait has results; {few(reasons, 2)}")
        return {
            suffix: {name: session.output.path / (stem + suffix) for name, stem in stems.items() if name in written}
            for suffix in suffixes
        }

    def _fail(self, traits: Sequence[Trait], failure: Failure | None) -> None:
        if failure:
            for trait in traits:
                log.warning("%s: %s", trait.name, failure.message)
                self._session.fail({trait.name: failure})

    def _relatedness(
        self, loaded: Loaded, keep: np.ndarray, relatives: bool, ancestry: bool, heading: str
    ) -> tuple[np.ndarray, Kinship]:
        """The components of ancestry and the relatives, as far as they are needed. A model has its own relatives."""
        relatives = relatives and not self._dataset.model
        kinship = self._kinship.take(np.flatnonzero(keep)) if self._kinship else None
        if self._relatives.no_relatives or not relatives:
            kinship = Kinship.unrelated(int(keep.sum()))
        covariates = self._dataset.covariates[:, keep]
        if kinship is not None and not ancestry:
            return covariates[:0], kinship
        variants = self._dataset.files.variants
        components, kinship = find_relatedness(self._session, variants, loaded, covariates, kinship)
        counts = [Count("principal components added", len(components))] if ancestry else []
        if relatives:
            counts.append(Count("pairs of relatives", len(kinship.values)))
        self._session.count(*counts, group=f"relatedness in {heading}")
        return components if ancestry else components[:0], kinship


def _by_samples(traits: Sequence[Trait]) -> list[list[Trait]]:
    alike: dict[bytes, list[Trait]] = {}
    for trait in traits:
        alike.setdefault(np.packbits(trait.observed).tobytes(), []).append(trait)
    return list(alike.values())
