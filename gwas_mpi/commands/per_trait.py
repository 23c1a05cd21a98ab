"""What the lasso and the Monte Carlo commands share: inputs to one `TraitData` a trait, and each trait's files."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.backend import descent
from gwas_mpi.backend.selfcheck import verify
from gwas_mpi.checkpoints import Checkpoints
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.screening import report_unusable, unusable_traits
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results import writing
from gwas_mpi.io.tables.relatives import read_kinship
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.montecarlo.driver import Result, Routine, TraitData, run_replicates
from gwas_mpi.options.common import Filters, Genotypes, Tables
from gwas_mpi.options.penalised import Candidates, Relatives
from gwas_mpi.penalised.problem import Regression, TraitError
from gwas_mpi.runtime.output import fingerprint
from gwas_mpi.runtime.session import Session
from gwas_mpi.runtime.snapshots import StoredCheckpoints
from gwas_mpi.study.filters import filter_samples
from gwas_mpi.study.genomes import GenomeSource, Loaded
from gwas_mpi.study.relatedness import find_relatedness
from gwas_mpi.study.tables import Study, read_study

log = logging.getLogger(__name__)
_ROWS = 2**16


class _ShareDone(Exception):
    """An array task has done its replicates of one trait."""


@dataclass(frozen=True)
class TraitJob:
    """One trait, ready to analyse. Only the first rank's writes have any effect."""

    subject: TraitData
    covariate_names: list[str]
    variants: Variants
    """Of the files."""
    index: np.ndarray
    """Where each variant of the genome is among `variants`."""
    paths: dict[str, Path] | None
    """By suffix."""
    session: Session
    checkpoints: Checkpoints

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
            for rows in (order[start : start + _ROWS] for start in range(0, len(order), _ROWS)):
                writer = writing.RowWriter(self.variants.take(index[rows]))
                file.write(writer.rows([], [column[rows] for column in columns.values()]))
            file.write(writing.END_OF_FILE)


class Analysis:
    """Reads and checks the inputs when it is made. Traits with the same samples share one reading of the genotypes."""

    def __init__(
        self, session: Session, source: Genotypes, filters: Filters, candidates: Candidates, relatives: Relatives
    ) -> None:
        self.session, self.files, self._relatives = session, GenotypeFiles.of(source), relatives
        self.samples, counts = filter_samples(self.files.samples, filters)
        session.count({"samples genotyped": len(self.files.samples)} | counts)
        self._genomes = GenomeSource(session, self.files, filters, candidates)
        self._kinship = read_kinship(relatives.kinship, self.files.samples) if relatives.kinship else None
        self._inputs = [*self.files.paths, *filters.paths, *filter(None, (candidates.groups, relatives.kinship))]
        self._settings: list[object] = [filters, candidates, relatives, session.seed, *self.files.settings]
        self.failed: dict[str, str] = {}
        """Why a trait has no results, or results that did not converge."""
        verify(session.backend, descent.exercise)

    def read_study(self, tables: Tables) -> Study:
        study = read_study(self.files.samples, tables, self.samples)
        self.session.count(study.counts)
        self.use([tables.pheno, tables.covar], tables)
        return study

    def use(self, paths: Sequence[Path | None], *settings: object) -> None:
        """Notes more that the results depend on."""
        self._inputs += filter(None, paths)
        self._settings += settings

    def run(
        self,
        study: Study,
        suffixes: Sequence[str],
        analyse: Callable[[TraitJob], str | None],
        relatives: bool = True,
        ancestry: bool = False,
        kinship_of: Callable[[str], Kinship] | None = None,
    ) -> dict[str, dict[str, Path]]:
        """Calls `analyse` for each trait, which may name a fault. Returns each suffix's files, by trait.

        `relatives` and `ancestry` say whether the subjects need them. `kinship_of` gives a trait's own, if it is known.
        """
        session = self.session
        self.failed = unusable_traits(session.backend, study.traits, study.covariates, study.covariate_names)
        report_unusable(self.failed, len(study.traits), study.source)
        screened_out = set(self.failed)
        by_samples: dict[bytes, list[int]] = {}
        for t, trait in enumerate(study.traits):
            if trait.name not in self.failed:
                by_samples.setdefault(np.packbits(trait.observed).tobytes(), []).append(t)
        stems = writing.file_names([trait.name for trait in study.traits], "")
        step = fingerprint(self._inputs, self._settings)
        session.note_inputs(self._inputs)
        session.output.claim([stem + suffix for stem in stems.values() for suffix in suffixes], step)

        checkpoints = StoredCheckpoints(session.checkpoints(step), session.ranks)

        def analyse_together(members: list[int], folder: Path | None) -> None:
            keep, heading = study.traits[members[0]].observed, f"samples of {study.traits[members[0]].name}"
            loaded, samples = self._genomes.load(keep, heading), np.flatnonzero(keep)
            covariates, sought = study.covariates[:, keep], relatives and not kinship_of
            components, kinship = self._relatedness(loaded, samples, covariates, sought, ancestry, heading)
            covariates = np.vstack([covariates, components])
            for trait in (study.traits[t] for t in members):
                kinship = kinship_of(trait.name) if kinship_of else kinship
                subject = TraitData(Regression(loaded.genome, trait.take(samples), covariates), kinship, session.seed)
                paths = {end: folder / (stems[trait.name] + end) for end in suffixes} if folder else None
                job = TraitJob(
                    subject,
                    study.covariate_names,
                    self.files.variants,
                    loaded.index,
                    paths,
                    session,
                    checkpoints.within(trait.name),
                )
                try:
                    fault = analyse(job)
                    written.append(trait.name)
                except _ShareDone:
                    continue
                except TraitError as error:
                    fault = str(error)
                if fault:
                    self.failed[trait.name] = fault

        written: list[str] = []
        trait_of = {stem + suffix: name for name, stem in stems.items() for suffix in suffixes}
        is_whole = session.task.count == 1
        with session.output.staging(step, trait_of) if is_whole else nullcontext() as folder:
            for members in by_samples.values():
                try:
                    analyse_together(members, None if session.ranks.rank else folder)
                except TraitError as error:
                    self.failed |= {study.traits[t].name: str(error) for t in members}
            if is_whole and not written:
                raise GwasError(f"no trait has results; {few([f'{k}: {why}' for k, why in self.failed.items()], 2)}")
        for name in (name for name in self.failed if name not in screened_out):
            log.warning("%s: %s", name, self.failed[name])
        session.record["failed"] = self.failed
        return {
            suffix: {name: session.output.path / (stem + suffix) for name, stem in stems.items() if name in written}
            for suffix in suffixes
        }

    def _relatedness(
        self, loaded: Loaded, samples: np.ndarray, covariates: np.ndarray, relatives: bool, ancestry: bool, heading: str
    ) -> tuple[np.ndarray, Kinship]:
        kinship = self._kinship.take(samples) if self._kinship else None
        if self._relatives.no_relatives or not relatives:
            kinship = Kinship.unrelated(len(samples))
        components = covariates[:0]
        if ancestry or kinship is None:
            components, kinship = find_relatedness(self.session, self.files.variants, loaded, covariates, kinship)
            components = components if ancestry else components[:0]
            found = {"principal components added": len(components)} if ancestry else {}
            found |= {"pairs of relatives": len(kinship.values)} if relatives else {}
            self.session.count(found, f"relatedness in {heading}")
        return components, kinship
