"""`fit`: reads the study, runs step 1 for each group of traits, and writes the model."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Checkpoints
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results import model_file, pgs, summaries, writing
from gwas_mpi.io.tables.relatives import read_kinship
from gwas_mpi.mixed.cavi import CoordinateAscent
from gwas_mpi.mixed.ess import unrelated_samples
from gwas_mpi.mixed.fit import GroupFitter, TraitFit
from gwas_mpi.mixed.memory import HOST_BYTES, FitMemory
from gwas_mpi.mixed.models import Optimiser
from gwas_mpi.mixed.population import PopulationStructure, find_structure
from gwas_mpi.mixed.selection import MAX_SEGMENTS, group_traits, in_hla, modelled_variants, passes_qc, select_variants
from gwas_mpi.mixed.svi import StochasticAscent
from gwas_mpi.options.common import Filters, Tables
from gwas_mpi.options.gwas import Fitting
from gwas_mpi.parallel.threads import in_background
from gwas_mpi.runtime.output import fingerprint
from gwas_mpi.runtime.session import Session
from gwas_mpi.runtime.snapshots import StoredCheckpoints
from gwas_mpi.study.filters import filter_variants, read_sample_list
from gwas_mpi.study.loading import GenotypeLoader, read_usable_study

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


class FitStep:
    """Reads and checks the inputs when it is made, so that `run` does nothing expensive on bad ones."""

    def __init__(
        self, session: Session, files: GenotypeFiles, tables: Tables, filters: Filters, options: Fitting
    ) -> None:
        self._session, self._files, self._options = session, files, options
        variants, variant_counts = filter_variants(files.variants, filters)
        self._candidates = modelled_variants(*files.variants.chromosomes, variants)
        self._study, self._failed = read_usable_study(session, files, tables, filters)
        self.traits = self._study.traits
        self._kinship = read_kinship(options.kinship, files.samples) if options.kinship else None
        self._unrelated = read_sample_list(options.unrelated, files.samples) if options.unrelated else None
        session.count({"variants genotyped": len(files.variants)} | variant_counts)
        if files.has_dosages:
            log.info("The model takes each dosage at its nearest hard call")
        inputs = [
            *files.paths,
            *filters.paths,
            *filter(None, (tables.pheno, tables.covar, options.kinship, options.unrelated)),
        ]
        session.note_inputs(inputs)
        self.identity = fingerprint(inputs, tables, filters, options, session.seed, *files.settings)
        self._weight_files = writing.file_names([trait.name for trait in self.traits], pgs.SUFFIX)
        session.output.claim([model_file.NAME, *summaries.NAMES, *self._weight_files.values()], self.identity)

    def run(self) -> FitResult:
        session = self._session
        checkpoints = StoredCheckpoints(session.checkpoints(self.identity), session.ranks)
        # `run` may have been killed in its second step.
        saved, path = checkpoints.load("result"), session.output.path / model_file.NAME
        if not (
            saved and session.ranks.broadcast(path.exists() and session.output.made_by(path.name) == self.identity)
        ):
            learned = [vars(summary) for summary in self._fit(checkpoints)]
            checkpoints.save("result", saved := {"json": json.dumps([learned, self._failed, session.record["counts"]])})
        learned, session.record["failed"], counts = json.loads(str(saved["json"]))
        session.record["counts"] |= counts
        traits = {row["trait"]: summaries.TraitSummary(**row) for row in learned}
        return FitResult(path, traits, session.record["failed"])

    def _fit(self, checkpoints: Checkpoints) -> list[summaries.TraitSummary]:
        session, study, learned = self._session, self._study, {}
        analysed = np.flatnonzero(np.any([trait.observed for trait in self.traits], axis=0))
        names = [trait.name for trait in self.traits]
        with session.output.staging(self.identity) as folder:
            writer = None
            if session.ranks.rank == 0:
                about = (self._files.samples, analysed, study.covariates, study.covariate_names, names)
                writer = model_file.ModelWriter(folder / model_file.NAME, self.identity, *about)
            for number, (keep, traits) in enumerate(group_traits(self.traits)):
                for fit in self._fit_group(keep, traits, writer, folder, checkpoints.within(f"group {number}")):
                    learned[fit.trait.name] = summaries.summarise(fit), fit.heritability
                    if not fit.converged:
                        self._failed[fit.trait.name] = "its fit did not converge"
            if writer:
                summaries.write_summaries(folder, [learned[name] for name in names])
        return [learned[name][0] for name in names]

    def _fit_group(
        self,
        keep: np.ndarray,
        traits: Sequence[Trait],
        writer: model_file.ModelWriter | None,
        folder: Path,
        checkpoints: Checkpoints,
    ) -> Iterator[TraitFit]:
        """Fits the traits of the samples that `keep` marks, and stores those that converge."""
        session, files, subset, samples = self._session, self._files, SampleSubset(keep), np.flatnonzero(keep)
        log.info("Fitting %s on %s samples", few([trait.name for trait in traits]), f"{len(samples):,}")
        names, chromosome = files.variants.chromosomes
        options, n_segments = self._options, min(len(np.unique(chromosome[self._candidates])), MAX_SEGMENTS)
        memory = self._memory(len(samples), min(len(self._candidates), options.model_variants), n_segments)
        reserve = memory.reserve(len(traits), session.usable_memory()) + (0 if session.backend.card else HOST_BYTES)
        loader = GenotypeLoader(session, files, subset, reserve)
        is_wanted = partial(passes_qc, options=options) if len(self._candidates) <= options.model_variants else None
        with session.progress.stage("Checking variants"):
            counts = checkpoints.kept("counts", lambda: {"codes": loader.count(self._candidates, is_wanted)})["codes"]
            selection = select_variants(counts, names, chromosome[self._candidates], options)
        index = self._candidates[selection.index]
        with session.progress.stage("Reading genotypes"):
            genotypes = loader.load(index, selection.plan, minibatches=options.engine == "svi")
        excluded = in_hla(names, chromosome[index], files.variants.position.to_numpy()[index])
        covariates, kinship = self._study.covariates[:, keep], self._kinship.take(samples) if self._kinship else None
        structure = find_structure(
            genotypes, covariates, excluded, kinship, session.seed, session.progress, checkpoints
        )
        session.count(selection.counts | _findings(session, structure), f"group of {traits[0].name}")
        density = "dense" if structure.is_dense else "negligible"
        log.info("Other relatedness is %s (%.3f a sample)", density, structure.moments.relatedness)

        unrelated = None
        if self._options.calibration == "ess":
            unrelated = unrelated_samples(structure.kinship) if self._unrelated is None else self._unrelated[keep]
            log.info("Matching the effective sample size of %s unrelated samples", f"{unrelated.sum():,}")
        if writer:
            writer.add_group(samples, structure, selection.segment_of)
        memory = self._memory(len(samples), len(index), selection.plan.n_segments)
        size = min(session.ranks.allgather(memory.traits_at_a_time(session.usable_memory(), structure.is_dense)))
        if size < len(traits):
            log.info("Fitting up to %d trait(s) at a time", size)
        optimiser, variants = self._optimiser(genotypes, structure), writing.RowWriter(files.variants.take(index))
        with (
            in_background(in_order=True) as to_checkpoints,
            in_background(in_order=True) as to_model,
            in_background(in_order=False) as to_weights,
        ):
            fitter = GroupFitter(
                optimiser, structure, unrelated, session.seed, session.progress, checkpoints, to_checkpoints
            )
            for fit in fitter.fit([trait.take(samples) for trait in traits], size):
                if writer and fit.converged:
                    to_model(partial(writer.add_trait, fit))
                    path = folder / self._weight_files[fit.trait.name]
                    to_weights(partial(pgs.write_weights, path, variants, fit.effects))
                yield fit

    def _memory(self, n_samples: int, n_variants: int, n_segments: int) -> FitMemory:
        backend, n_ranks = self._session.backend, self._session.ranks.size
        sizes = (n_samples, n_variants, n_ranks, len(self._study.covariates), n_segments)
        return FitMemory(*sizes, self._options.engine, backend.max_models, backend.cells_at_a_time)

    def _optimiser(self, genotypes: GenotypeOperator, structure: PopulationStructure) -> Optimiser:
        # `auto` is coordinate ascent: at equal power it is the faster on every shape in docs/benchmarks.md.
        if self._options.engine == "svi":
            return StochasticAscent(genotypes, self._session.seed, self._session.progress)
        return CoordinateAscent(genotypes, structure.correlations, self._session.progress)


def _findings(session: Session, structure: PopulationStructure) -> dict[str, int]:
    n_collinear = sum(session.ranks.allgather(int((structure.everyone.norm == 0).sum())))
    return {
        "of those explained by the covariates, and dropped": n_collinear,
        "principal components": len(structure.components),
        "pairs of relatives": len(structure.kinship.values),
    }
