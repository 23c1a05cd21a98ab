"""The report's warnings, as lines of the log."""

import logging
from collections.abc import Iterable

from gwas_mpi.io.results.findings import read_findings
from gwas_mpi.options.reporting import Reporting
from gwas_mpi.reporting.chapter import Chapter
from gwas_mpi.reporting.diagnosis import HowTested
from gwas_mpi.reporting.traits import Context, chapter_of
from gwas_mpi.runtime.session import Session

log = logging.getLogger(__name__)


def log_warnings(chapters: Iterable[Chapter]) -> None:
    for chapter in chapters:
        for note in chapter.notes:
            if note.warns:
                log.warning("%s: %s %s", chapter.name, note.heading, note.text)


def warn_without_a_report(session: Session) -> None:
    """Collective: logs what a report would warn of in a run's traits and their associations."""
    findings = read_findings([session.output.path], session.record)
    how_tested = HowTested.of(session.record)
    context = Context(Reporting(), how_tested, reference=None, phenotypes=None, n_plots=0, only_notes=True)
    mine = session.ranks.share(len(findings.traits))
    own = []
    with session.progress.stage("Checking the results"):
        for t in mine:
            own.append(chapter_of(findings.traits[t], context).brief())
            session.progress.update(len(own), len(mine))
    log_warnings(chapter for theirs in session.ranks.allgather(own) for chapter in theirs)
