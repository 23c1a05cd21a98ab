"""`report`: one page, its figures as files, and the loci, from whatever the output folders hold."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gwas_mpi.commands.base import Call, command
from gwas_mpi.errors import GwasError, StoppedError
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results.findings import holds_results
from gwas_mpi.io.results.reading import read_table
from gwas_mpi.options.common import Common
from gwas_mpi.options.reporting import LdGenotypes, Reporting
from gwas_mpi.parallel import Ranks
from gwas_mpi.reporting.traits import reason_for
from gwas_mpi.reporting.warnings import log_warnings
from gwas_mpi.reporting.writer import FIGURES, LOCI, NAMES, PAGE, ReportWriter, TraitReport, summarise
from gwas_mpi.runtime.full_disk import naming_the_file
from gwas_mpi.runtime.lineage import REPORT
from gwas_mpi.runtime.session import Session

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class ReportResult:
    page: Path
    loci: Path
    figures: list[Path]
    traits: dict[str, TraitReport]
    failed: dict[str, str]
    """Why a trait's part of the page is not whole."""

    def to_pandas(self) -> Any:
        """The loci of all traits."""
        return read_table(self.loci).to_pandas()


@command
def report(call: Call, own: Reporting, source: LdGenotypes, common: Common) -> ReportResult:
    """Reports on the folders of `results`, or else on `out`, and writes to `out`."""
    for folder in map(Path, own.results or [common.out]):
        if not holds_results(folder):
            raise GwasError(f"{folder} holds no results; give the output folder of `run` or of another command")
    files = GenotypeFiles.of(source) if source.geno else None
    with call.open_session() as session:
        return _write_report(session, own, files)


def report_on_run(session: Session, files: GenotypeFiles) -> Path | None:
    """Collective: the default report on a command's output folder. A failure is a warning, and gives None."""
    try:
        return _write_report(session, Reporting(), files).page
    except (GwasError, OSError) as error:
        # Any other failure than a GwasError may be this rank's alone, with the rest waiting for it.
        if isinstance(error, StoppedError) or (isinstance(error, OSError) and session.ranks.size > 1):
            raise
        log.warning("The tables are whole, but there is no report: %s", error, exc_info=True)
        return None


def _all_or_none(ranks: Ranks, work: Callable[[], T]) -> T:
    """Collective: each rank does `work`, which is not collective, and all stop if it fails on any."""
    cause = None
    try:
        done = work()
    except StoppedError:
        raise
    except Exception as error:
        cause = error
    reasons = [reason for reason in ranks.allgather(reason_for(cause) if cause else None) if reason]
    if reasons:
        raise GwasError(reasons[0]) from cause
    return done


def _write_report(session: Session, options: Reporting, files: GenotypeFiles | None) -> ReportResult:
    ranks, output = session.ranks, session.output

    def all_or_none(work: Callable[[], T]) -> T:
        return _all_or_none(ranks, naming_the_file(folder, shown_in=output.path)(work))

    output.claim(NAMES, REPORT)
    with session.progress.stage("Making the report"), output.staging(REPORT, subfolder=FIGURES) as folder:
        writer = all_or_none(lambda: ReportWriter(session, options, files, folder))
        own = all_or_none(writer.write_chapters)
        chapters = [chapter for theirs in ranks.allgather(own) for chapter in theirs]
        log_warnings(chapters)
        all_or_none(lambda: writer.write_whole(chapters) if ranks.rank == 0 else None)
        names = ranks.on_first(lambda: sorted(f"{FIGURES}/{path.name}" for path in (folder / FIGURES).iterdir()))
    log.info("The report is %s", output.path / PAGE)
    failed = {chapter.name: chapter.problems[0] for chapter in chapters if chapter.problems}
    traits = {chapter.name: summarise(chapter) for chapter in chapters}
    return ReportResult(output.path / PAGE, output.path / LOCI, [output.path / name for name in names], traits, failed)
