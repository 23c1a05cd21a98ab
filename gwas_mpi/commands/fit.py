"""`fit`: runs step 1 for each group of traits, and writes the model."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Arrays, Checkpoints
from gwas_mpi.commands.base import command
from gwas_mpi.core.records import Cause, Count, Failure
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results import model_file, pgs, summaries, writing
from gwas_mpi.io.results.record import counts_of, failures_of
from gwas_mpi.io.tables.lists import read_sample_list
from gwas_mpi.io.tables.relatives import kinship_files, read_kinship
from gwas_mpi.mixed.cavi import CoordinateAscent
from gwas_mpi.mixed.ess import unrelated_samples, without_reference
from gwas_mpi.mixed.fit import GroupFitter, TraitFit
from gwas_mpi.mixed.memory import HOST_BYTES, FitMemory
from gwas_mpi.mixed.models import Optimiser
from gwas_mpi.mixed.population import PopulationStructure, find_structure
from gwas_mpi.mixed.selection import (
    MAX_SEGMENTS,
    NoModelError,
    Selection,
    group_traits,
    in_hla,
    passes_qc,
    select_variants,
)
from gwas_mpi.mixed.svi import StochasticAscent
from gwas_mpi.options.base import each
from gwas_mpi.options.common import Filters, Genotypes, Tables
from gwas_mpi.options.gwas import Fitting
from gwas_mpi.parallel.threads import in_background
from gwas_mpi.runtime.session import Session
from gwas_mpi.runtime.snapshots import StoredCheckpoints
from gwas_mpi.study.dataset import Dataset
from gwas_mpi.study.loading import GenotypeLoader
from gwas_mpi.study.modelled import model_candidates
from gwas_mpi.study.prevalences import match_prevalences

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitResult:
    model: Path
    traits: dict[str, summaries.TraitSummary]
    failed: dict[str, str]
    """Why each of the other traits has no results."""

    def summary(self) -> Any:
        """summary.tsv as a pandas data frame."""
        return pa.Table.from_pylist([vars(row) for row in self.traits.values()]).to_pandas()

    def to_pandas(self) -> Any:
        return self.summary()


@command
def fit(session: Session, source: Genotypes, tables: Tables, filters: Filters, fitting: Fitting) -> FitResult:
    """Step 1: fits each trait's mixed model, and writes model.h5 and the polygenic weights."""
    return FitStep(Dataset(session, GenotypeFiles.of(source), filters), tables, filters, fitting).run()


class FitStep:
    """Reads and checks the inputs when it is made, so that `run` does nothing expensive on bad ones."""

    def __init__(self, dataset: Dataset, tables: Tables, filters: Filters, options: Fitting) -> None:
        self._dataset = dataset
        self._session = session = dataset.session
        self._files = files = dataset.files
        self._options = options
        self._candidates = model_candidates(session, files.variants, dataset.choose_variants())
        dataset.choose_traits(tables)
        self._prevalences = match_prevalences(options.prevalence, dataset.families, dataset.asked)
        self._kinship = read_kinship(options.kinship, files.samples) if options.kinship else None
        self._unrelated = read_sample_list(options.unrelated, files.samples) if options.unrelated else None
        if files.has_dosages:
            log.info("The model takes each dosage at its nearest hard call")
        self._weight_files = writing.file_names(list(dataset.families), pgs.SUFFIX)
        outputs = [model_file.NAME, *summaries.NAMES, *self._weight_files.values()]
        inputs = [*dataset.paths, *tables.paths, *kinship_files(options.kinship), *each(options.unrelated)]
        self.identity = session.claim(outputs, inputs, tables, filters, options, session.seed, *files.settings)

    def run(self) -> FitResult:
        session = self._session
        checkpoints = StoredCheckpoints(session.checkpoints(self.identity, of_any_release=True), session.ranks)
        path = session.output.path / model_file.NAME
        # `run` may have been killed in its second step.
        saved = checkpoints.load("result")
        is_written = path.exists() and session.output.made_by(path.name) == self.identity
        if not (saved and session.ranks.broadcast(is_written)):
            saved = _as_checkpoint(self._fit(checkpoints), session.record)
            checkpoints.save("result", saved)
        learned, failed, counts = json.loads(str(saved["json"]))
        record = {"failed": failed, "counts": counts} | json.loads(str(saved.get("records", "{}")))
        session.keep_counts(counts_of(record))
        session.fail(failures_of(record))
        return FitResult(path, {row["trait"]: summaries.TraitSummary(**row) for row in learned}, session.failed)

    def _fit(self, checkpoints: Checkpoints) -> list[summaries.TraitSummary]:
        session = self._session
        dataset = self._dataset
        names = list(dataset.families)
        learned = {}
        with session.output.staging(self.identity) as folder:
            writer = None
            if session.ranks.rank == 0:
                writer = model_file.ModelWriter(
                    folder / model_file.NAME,
                    self.identity,
                    self._files.samples,
                    analysed=np.flatnonzero(dataset.groups[0].has_sample),
                    covariates=dataset.covariates,
                    covariate_names=dataset.covariate_names,
                    traits=names,
                )
            for fitted in self._fit_groups(writer, folder, checkpoints):
                summary = summaries.summarise(fitted, self._prevalences.get(fitted.trait.name))
                learned[fitted.trait.name] = summary, fitted.heritability
                if fitted.failure:
                    session.fail({fitted.trait.name: fitted.failure})
            if not learned:
                reasons = [f"{name}: {session.failed[name]}" for name in names]
                raise GwasError(f"no trait can be fitted; {few(reasons)}")
            in_order = [learned[name] for name in names if name in learned]
            if writer:
                summaries.write_summaries(folder, in_order)
        return [summary for summary, _ in in_order]

    def _fit_groups(
        self, writer: model_file.ModelWriter | None, folder: Path, checkpoints: Checkpoints
    ) -> Iterator[TraitFit]:
        """A group whose samples allow no model fails alone."""
        for number, (keep, traits) in enumerate(group_traits(self._dataset.traits())):
            try:
                yield from self._fit_group(keep, traits, writer, folder, checkpoints.within(f"group {number}"))
            except NoModelError as error:
                failure = Failure(Cause.UNUSABLE, f"in the {keep.sum():,} samples of its group, {error}")
                self._refuse({trait.name: failure for trait in traits})

    def _refuse(self, failures: Mapping[str, Failure]) -> None:
        for name, failure in failures.items():
            log.warning("%s cannot be fitted: %s", name, failure.message)
        self._session.fail(failures)

    def _fittable(
        self, traits: Sequence[Trait], structure: PopulationStructure, unrelated: np.ndarray | None
    ) -> list[Trait]:
        """Collective. Refuses the traits that passed the first screening, but that the group's structure rules out."""
        failures = structure.unusable_traits(self._session.backend, traits)
        if unrelated is not None:
            failures |= without_reference(traits, unrelated, len(structure.everyone.covariates))
        failures = self._session.ranks.broadcast(failures)
        self._refuse(failures)
        return [trait for trait in traits if trait.name not in failures]

    def _fit_group(
        self,
        keep: np.ndarray,
        traits: Sequence[Trait],
        writer: model_file.ModelWriter | None,
        folder: Path,
        checkpoints: Checkpoints,
    ) -> Iterator[TraitFit]:
        """Fits the traits of the samples that `keep` marks, and stores those that can be tested."""
        session = self._session
        samples = np.flatnonzero(keep)
        log.info("Fitting %s on %s samples", few([trait.name for trait in traits]), f"{len(samples):,}")
        genotypes, selection = self._load(keep, len(traits), checkpoints)
        variants = self._files.variants.take(self._candidates[selection.index])
        structure = self._find_structure(genotypes, selection, samples, checkpoints)
        session.count(*selection.counts, *_findings(session, structure), group=f"group of {traits[0].name}")
        density = "dense" if structure.is_dense else "negligible"
        log.info("Other relatedness is %s (%.3f a sample)", density, structure.moments.relatedness)
        if structure.is_exact:
            log.info("The samples are so related that the tests get an exact mixed model")
        unrelated = self._reference_samples(structure, keep)
        traits = self._fittable([trait.take(samples) for trait in traits], structure, unrelated)
        if not traits:
            return
        if writer:
            writer.add_group(samples, structure, selection.segment_of)
        memory = self._memory(len(samples), len(variants), selection.plan.n_segments)
        batch_size = memory.traits_at_a_time(session.usable_memory(), structure.is_dense, structure.is_exact)
        batch_size = min(session.ranks.allgather(batch_size))
        if batch_size < len(traits):
            log.info("Fitting up to %d trait(s) at a time", batch_size)
        optimiser = self._optimiser(genotypes, structure)
        rows = writing.RowWriter(variants)
        with (
            in_background(in_order=True) as to_checkpoints,
            in_background(in_order=True) as to_model,
            in_background(in_order=False) as to_weights,
        ):
            fitter = GroupFitter(
                optimiser, structure, unrelated, session.seed, session.progress, checkpoints, to_checkpoints
            )
            for fitted in fitter.fit(traits, batch_size):
                if writer and not fitted.failure:
                    to_model(partial(writer.add_trait, fitted))
                    path = folder / self._weight_files[fitted.trait.name]
                    to_weights(partial(pgs.write_weights, path, rows, fitted.effects))
                yield fitted

    def _load(self, keep: np.ndarray, n_traits: int, checkpoints: Checkpoints) -> tuple[GenotypeOperator, Selection]:
        """The variants that pass QC in these samples."""
        session = self._session
        options = self._options
        names, chromosome = self._files.variants.chromosomes
        chromosome = chromosome[self._candidates]
        is_thinned = len(self._candidates) > options.model_variants
        n_segments = min(len(np.unique(chromosome)), MAX_SEGMENTS)
        memory = self._memory(int(keep.sum()), min(len(self._candidates), options.model_variants), n_segments)
        reserve = memory.reserve(n_traits, session.usable_memory())
        if not session.backend.card:
            reserve += HOST_BYTES
        loader = GenotypeLoader(session, self._files, SampleSubset(keep), reserve)
        is_wanted = None if is_thinned else partial(passes_qc, options=options)
        with session.progress.stage("Checking variants"):
            saved = checkpoints.kept("counts", lambda: {"codes": loader.count(self._candidates, is_wanted)})
            selection = select_variants(saved["codes"], names, chromosome, options)
        with session.progress.stage("Reading genotypes"):
            index = self._candidates[selection.index]
            return loader.load(index, selection.plan, minibatches=options.engine == "svi"), selection

    def _find_structure(
        self, genotypes: GenotypeOperator, selection: Selection, samples: np.ndarray, checkpoints: Checkpoints
    ) -> PopulationStructure:
        variants = self._files.variants
        index = self._candidates[selection.index]
        names, chromosome = variants.chromosomes
        return find_structure(
            genotypes,
            covariates=self._dataset.covariates[:, samples],
            excluded=in_hla(names, chromosome[index], variants.position.to_numpy()[index]),
            kinship=self._kinship.take(samples) if self._kinship else None,
            seed=self._session.seed,
            progress=self._session.progress,
            checkpoints=checkpoints,
            allow_exact=self._options.calibration != "ess",
        )

    def _reference_samples(self, structure: PopulationStructure, keep: np.ndarray) -> np.ndarray | None:
        """Of `--calibration ess`."""
        if self._options.calibration != "ess":
            return None
        unrelated = unrelated_samples(structure.kinship) if self._unrelated is None else self._unrelated[keep]
        log.info("Matching the effective sample size of %s unrelated samples", f"{unrelated.sum():,}")
        return unrelated

    def _memory(self, n_samples: int, n_variants: int, n_segments: int) -> FitMemory:
        return FitMemory(
            n_samples=n_samples,
            n_all_variants=n_variants,
            n_ranks=self._session.ranks.size,
            n_covariates=len(self._dataset.covariates),
            n_segments=n_segments,
            engine=self._options.engine,
            max_models=self._session.backend.max_models,
            cells_at_a_time=self._session.backend.cells_at_a_time,
        )

    def _optimiser(self, genotypes: GenotypeOperator, structure: PopulationStructure) -> Optimiser:
        # `auto` is coordinate ascent: at equal power it is the faster on every shape in docs/benchmarks.md.
        if self._options.engine == "svi":
            return StochasticAscent(genotypes, self._session.seed, self._session.progress)
        return CoordinateAscent(genotypes, structure.correlations, self._session.progress)


def _as_checkpoint(learned: Sequence[summaries.TraitSummary], record: dict[str, Any]) -> Arrays:
    """Version 1 requires `json` alone."""
    return {
        "json": json.dumps([[vars(summary) for summary in learned], record["failed"], record["counts"]]),
        "records": json.dumps({"tallies": record["tallies"], "causes": record["causes"]}),
    }


def _findings(session: Session, structure: PopulationStructure) -> list[Count]:
    n_collinear = sum(session.ranks.allgather(int((structure.everyone.norm == 0).sum())))
    return [
        Count("of those explained by the covariates, and dropped", n_collinear),
        Count("principal components", len(structure.components)),
        Count("pairs of relatives", len(structure.kinship.values)),
    ]
