"""The files of a report: each rank writes its traits' figures and chapters, and the first joins them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results import writing
from gwas_mpi.io.results.associations import LEADING
from gwas_mpi.io.results.findings import Findings, read_findings
from gwas_mpi.options.base import whole_names
from gwas_mpi.options.reporting import FIGURE_KINDS, Reporting
from gwas_mpi.reporting import words
from gwas_mpi.reporting.chapter import Chapter, Note
from gwas_mpi.reporting.diagnosis import HowTested, of_records
from gwas_mpi.reporting.drawing import Drawing
from gwas_mpi.reporting.genotypes import GenotypeLdReference, recorded_genotypes
from gwas_mpi.reporting.page import Page
from gwas_mpi.reporting.sources import Phenotypes, noting
from gwas_mpi.reporting.svg import to_svg
from gwas_mpi.reporting.traits import Context, chapter_of
from gwas_mpi.runtime.session import Session

log = logging.getLogger(__name__)
NAMES = PAGE, LOCI, SUMMARY = ("report.html", "loci.tsv", "report.tsv")
FIGURES = "figures"
_PLOTS_A_TRAIT, _PLOTS_IN_ALL = 20, 2000
"""The most locus plots, unless --locus-plots says. Each trait gets at least one."""
_LOCI_COLUMNS = ("locus", *writing.VARIANT_COLUMNS, *LEADING, "rsid", "start", "end", "n_variants", "clumped_by")


@dataclass(frozen=True)
class TraitReport:
    """A row of report.tsv. None stands for what the results cannot tell."""

    trait: str
    n_variants: int | None
    lambda_gc: float | None
    effective_n_gain: float | None
    n_loci: int | None
    n_warnings: int


def summarise(chapter: Chapter) -> TraitReport:
    tests = chapter.quantiles
    return TraitReport(
        trait=chapter.name,
        n_variants=tests.n if tests else None,
        lambda_gc=tests.lambda_gc if tests else None,
        effective_n_gain=chapter.gain,
        n_loci=len(chapter.loci) if tests else None,
        n_warnings=chapter.n_warnings,
    )


class ReportWriter:
    """Writes in the staging `folder`. No method is collective."""

    def __init__(self, session: Session, options: Reporting, files: GenotypeFiles | None, folder: Path) -> None:
        self._session = session
        self._options = options
        self._folder = folder
        folders = list(dict.fromkeys(map(Path, options.results))) or [session.output.path]
        findings = read_findings(folders, session.record)
        by_name = {trait.name: trait for trait in findings.traits}
        names = whole_names(options.traits, by_name)
        if absent := [name for name in names if name not in by_name]:
            raise GwasError(f"--traits: there are no results for {few(absent)}; there are for {few([*by_name], 20)}")
        self._traits = [by_name[name] for name in dict.fromkeys(names or by_name)]
        self._stems = writing.file_names(list(by_name), "")
        self._notes = list(of_records(findings.records))
        self._context = context = self._find_context(findings, folders, files)
        title = ", ".join(dict.fromkeys(folder.resolve().name for folder in folders[:3]))
        n_ld = context.reference.n_samples if context.reference else 0
        self._page = Page(title, findings.records, len(self._traits), options.hit_p, options.clump_r2, n_ld)
        (folder / "chapters").mkdir(exist_ok=True)

    def _find_context(self, findings: Findings, folders: list[Path], files: GenotypeFiles | None) -> Context:
        options = self._options
        problems: list[str] = []
        phenotypes = reference = None
        sources = [files] if files else []
        if not sources and any({"assoc", "finemap"} & trait.tables.keys() for trait in self._traits):
            with noting(problems):
                sources = recorded_genotypes(findings)
            if problems:
                text = f"Loci are clumped by distance alone, and have no LD colours. Give --geno. ({problems.pop()})"
                self._notes.append(Note("The genotypes were not found.", text, warns=True))
                log.warning("The genotypes were not found. %s", text)
        for samples in [sources[0].samples, None] if sources else [None]:  # a reference panel shares no samples
            with noting(problems):
                phenotypes = phenotypes or Phenotypes(findings, folders, samples)
        if problems:
            log.info("There are no means by genotype: %s", problems[0])  # it may name samples, so not on the page
            text = "They need the analysed samples' traits and genotypes; run.log says what is missing."
            self._notes.append(Note("There are no means by genotype.", text))
        if sources:
            everyone = np.arange(len(sources[0].samples))
            known = phenotypes.analysed if phenotypes and len(phenotypes.analysed) else everyone
            reference = GenotypeLdReference(self._session.backend, sources, known, options.ld_samples)
        n_plots = options.locus_plots
        if n_plots is None:
            n_plots = int(np.clip(_PLOTS_IN_ALL // max(len(self._traits), 1), 1, _PLOTS_A_TRAIT))
        return Context(options, HowTested.of(findings.latest("run", "test")), reference, phenotypes, n_plots)

    def write_chapters(self) -> list[Chapter]:
        chapters = []
        mine = self._session.ranks.share(len(self._traits))
        for t in mine:
            found = self._traits[t]
            chapter = chapter_of(found, self._context)
            stem = self._stems[found.name]
            pictures = {kind: to_svg(drawing) for kind, drawing in chapter.figures.items()}
            for kind, drawing in chapter.figures.items():
                self._save(f"{stem}.{kind}", drawing, pictures[kind])
            self._chapter_file(t).write_text(self._page.chapter(t, stem, chapter, pictures), encoding="utf-8")
            chapters.append(chapter.brief())
            self._session.progress.update(t + 1 - mine.start, len(mine))
        return chapters

    def _chapter_file(self, index: int) -> Path:
        return self._folder / "chapters" / str(index)

    def _save(self, stem: str, drawing: Drawing, picture: str) -> None:
        for kind in set(self._options.figures).intersection(FIGURE_KINDS):
            if kind == "svg":
                data = picture.encode()
            else:
                from gwas_mpi.reporting.paper import render

                data = render(drawing, kind)
            (self._folder / FIGURES / f"{stem}.{kind}").write_bytes(data)

    def write_whole(self, chapters: Sequence[Chapter]) -> None:
        if overview := self._page.overview(chapters):
            self._save("loci", overview, to_svg(overview))
        parts = (self._chapter_file(t).read_text(encoding="utf-8") for t in range(len(chapters)))
        with (self._folder / PAGE).open("w", encoding="utf-8") as file:
            file.writelines(self._page.whole(chapters, parts, overview, self._notes))
        rows: list[dict[str, Any]] = [row | {"trait": chapter.name} for chapter in chapters for row in chapter.loci]
        for row in rows:
            row["p_value"] = "{}e{}".format(*words.scientific(min(row["neg_log_10_p_value"], 300), 4))
        columns = {name: [row[name] for row in rows] for name in ("trait", *_LOCI_COLUMNS)}
        writing.write_plain(self._folder / LOCI, columns)
        rows = [vars(summarise(chapter)) for chapter in chapters]
        columns = {name: [row[name] for row in rows] for name in TraitReport.__dataclass_fields__}
        writing.write_plain(self._folder / SUMMARY, columns)
