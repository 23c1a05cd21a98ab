"""`run`: both steps, and the report."""

from dataclasses import dataclass, replace
from pathlib import Path

from gwas_mpi.commands.base import command
from gwas_mpi.commands.fit import FitResult, FitStep
from gwas_mpi.commands.test import TestResult, TestStep
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.options.common import Filters, Genotypes, Tables
from gwas_mpi.options.gwas import Fitting, Running, TestedModel, Testing
from gwas_mpi.reporting.warnings import warn_without_a_report
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.dataset import Dataset


@dataclass(frozen=True)
class RunResult(TestResult, FitResult):
    """The results of both steps."""

    report: Path | None = None
    """The page, unless `no_report` was given or it could not be made."""


@command
def run(
    session: Session,
    source: Genotypes,
    tables: Tables,
    filters: Filters,
    fitting: Fitting,
    testing: Testing,
    running: Running,
) -> RunResult:
    """Fits the mixed model, tests every variant, and writes a report: `fit`, `test` and `report` in one."""
    files = tested_files = GenotypeFiles.of(source)
    if running.test_geno:
        tested_files = GenotypeFiles(running.test_geno, source)
        files.samples.find_in(tested_files.samples)
    modelled = Dataset(session, files, filters)
    first = FitStep(modelled, tables, filters, fitting)
    tested = Dataset(session, tested_files, filters, testing.weights, is_counted=False)
    second = TestStep(tested, filters, testing, first.identity, modelled.families, list(modelled.families))
    fitted = first.run()
    model = ModelReader(fitted.model)
    tables_written: dict[str, Path] = {}
    if model.families:  # or else no fit converged
        tested.choose_traits(TestedModel(model=fitted.model), model)
        tables_written = second.run().tables
    result = RunResult(model=fitted.model, traits=fitted.traits, tables=tables_written, failed=session.failed)
    if running.no_report:
        warn_without_a_report(session)
        return result
    from gwas_mpi.commands.report import report_on_run  # the page's modules take long to load

    return replace(result, report=report_on_run(session, tested_files))
