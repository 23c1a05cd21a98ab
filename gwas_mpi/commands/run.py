"""The commands of the mixed model, and those that convert and simulate its inputs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gwas_mpi.commands.convert import convert_genotypes
from gwas_mpi.commands.fit import FitResult, FitStep
from gwas_mpi.commands.score import ScoreResult, score_samples
from gwas_mpi.commands.simulate import Simulation, simulate_study
from gwas_mpi.commands.test import TestResult, TestStep
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.options import parse
from gwas_mpi.runtime.session import open_session
from gwas_mpi.study.plain import PlainModel


@dataclass(frozen=True)
class RunResult(TestResult, FitResult):
    """The results of both steps."""

    report: Path | None = None
    """The page, unless `no_report` was given or it could not be made."""


def run(**options: Any) -> RunResult:
    """`fit`, `test` and `report`. Needs `geno`, `pheno` and `out`."""
    source, tables, filters, fitting, testing, running, common = parse("run", options)
    with open_session("run", common, source, tables, filters, fitting, testing, running) as session:
        files = GenotypeFiles.of(source)
        tested = GenotypeFiles(running.test_geno, source) if running.test_geno else files
        if tested is not files:
            files.samples.find_in(tested.samples)
        first = FitStep(session, files, tables, filters, fitting)
        second = TestStep(
            session, tested, filters, testing, first.identity, {trait.name: trait.binary for trait in first.traits}
        )
        fitted = first.run()
        done = RunResult(**vars(second.run(ModelReader(fitted.model))) | vars(fitted))
        if running.no_report:
            return done
        from gwas_mpi.commands.report import report_on_run

        return replace(done, report=report_on_run(session, tested))


def fit(**options: Any) -> FitResult:
    """Step 1: fits each trait's mixed model, and writes model.h5 and its weights. Needs `geno`, `pheno` and `out`."""
    source, tables, filters, fitting, common = parse("fit", options)
    with open_session("fit", common, source, tables, filters, fitting) as session:
        return FitStep(session, GenotypeFiles.of(source), tables, filters, fitting).run()


def test(**options: Any) -> TestResult:
    """Step 2: tests every variant of `geno` against a stored `model`, or with `no_model` on `pheno`. Needs `out`."""
    source, given, filters, testing, splitting, common = parse("test", options)
    with open_session("test", common, source, given, filters, testing, splitting) as session:
        files = GenotypeFiles.of(source)
        if given.no_model:
            plain = PlainModel(session, files, given, filters)
            return TestStep(session, files, filters, testing, plain.identity, plain.is_binary).run(plain)
        model = ModelReader(given.model)
        session.note_inputs([model.path])
        return TestStep(session, files, filters, testing, model.identity, model.is_binary, given.traits).run(model)


def score(**options: Any) -> ScoreResult:
    """Applies the weights of a `model`, or of `pgs` files, to the samples of `geno`. Needs `out` too."""
    source, scoring, common = parse("score", options)
    with open_session("score", common, source, scoring) as session:
        return score_samples(session, GenotypeFiles.of(source), scoring)


def convert(**options: Any) -> Path:
    """Writes the files of `geno` as one genotype store in `out`, and returns its path."""
    source, converting, common = parse("convert", options)
    with open_session("convert", common, source, converting) as session:
        return convert_genotypes(session, GenotypeFiles.of(source), converting.hard_calls)


def simulate(**options: Any) -> Simulation:
    """Simulates a cohort, or takes the one in `geno`, and writes traits for it with their truth. Needs `out`."""
    cohort, design, common = parse("simulate", options)
    with open_session("simulate", common, cohort, design) as session:
        return simulate_study(session, cohort, design)
