"""One trait's part of a report: its tables are read, and become figures, loci and notes."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError, StoppedError, few
from gwas_mpi.io.results.findings import TraitFindings
from gwas_mpi.io.results.reading import read_columns, read_rows
from gwas_mpi.options.reporting import Reporting
from gwas_mpi.reporting import diagnosis, genome_plots, selection_plots
from gwas_mpi.reporting.chapter import Chapter, Note
from gwas_mpi.reporting.diagnosis import HowTested
from gwas_mpi.reporting.genotypes import GenotypeLdReference
from gwas_mpi.reporting.loci import Loci, default_window, find_loci
from gwas_mpi.reporting.locus_plots import locus_plot
from gwas_mpi.reporting.regions import CredibleSet, choose_regions, credible_sets, genotype_means, region_r2
from gwas_mpi.reporting.sources import Phenotype, Phenotypes, noting
from gwas_mpi.reporting.statistics import TAIL, Quantiles, by_frequency
from gwas_mpi.reporting.track import Track
from gwas_mpi.reporting.track_files import FREQUENCY, VARIANT, read_track, table_keys

log = logging.getLogger(__name__)
_P = "neg_log_10_p_value"
_NUMBER = pa.float32()
_LEAST_PLOT_WINDOW = 30_000
"""In base pairs, so that a locus plot shows some neighbours even with a --clump-kb of 0."""


def _numbers(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, _NUMBER)


@dataclass(frozen=True)
class Context:
    """What all traits share."""

    options: Reporting
    how_tested: HowTested
    reference: GenotypeLdReference | None
    phenotypes: Phenotypes | None
    n_plots: int
    only_notes: bool = False
    """For the log of a run that makes no page: nothing is clumped or drawn."""


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, GwasError | OSError) else f"unexpected {type(error).__name__}: {error}"


def chapter_of(found: TraitFindings, context: Context) -> Chapter:
    """A trait that cannot be shown costs only its own chapter."""
    try:
        return TraitReporter(found, context).chapter
    except StoppedError:
        raise
    except Exception as error:
        log.info("%s could not be shown", found.name, exc_info=True)
        note = Note("This trait could not be shown.", reason_for(error), warns=True)
        return Chapter(found.name, found.summary, notes=[note], problems=[note.text])


class TraitReporter:
    """A table that cannot be read costs its own section alone, and is named in `chapter.problems`."""

    def __init__(self, found: TraitFindings, context: Context) -> None:
        self._found = found
        self._context = context
        self._name = found.name
        self._threshold = float(np.float32(-np.log10(context.options.hit_p)))
        self.chapter = chapter = Chapter(found.name, dict(found.summary))
        self._phenotype: Phenotype | None = None
        self._track: Track | None = None
        self._loci: Loci | None = None
        self._pips: Track | None = None
        self._sets: list[CredibleSet] = []
        self._window = 0
        self._reference = context.reference
        steps = [self._measure, self._associations]
        if not context.only_notes:
            steps += [self._clump, self._finemapping, self._regions]
            steps += [self._lasso, self._stability, self._permutations, self._bootstrap]
        for step in steps:
            with noting(chapter.problems):
                step()
        notes = [
            *diagnosis.of_failures(found.failed, chapter.problems),
            *diagnosis.of_chapter(chapter, context.how_tested),
        ]
        chapter.notes = sorted([*notes, *chapter.notes], key=lambda note: not note.warns)

    def _measure(self) -> None:
        if phenotypes := self._context.phenotypes:
            self._phenotype = phenotypes.measure(self._name)
        if found := self._phenotype:
            self.chapter.summary = {"n": found.n, "n_cases": found.n_cases} | self.chapter.summary
            self.chapter.gain = found.gain

    def _read_p_values(self, paths: list[Path], others: dict[str, pa.DataType]) -> Track | None:
        least = min(TAIL, self._threshold)
        track, repeating = read_track(paths, _P, others, lambda run: run[_P].to_numpy() >= least)
        if repeating:
            text = f"Each chromosome comes from the first folder with it, so rows of {few(repeating)} are not shown."
            self.chapter.notes.append(Note("Some results are in more than one folder.", text))
        kb = self._context.options.clump_kb
        self._window = default_window(track) if kb is None else int(1000 * kb)
        return track if len(track) else None

    def _associations(self) -> None:
        if "assoc" not in self._found.tables:
            return
        chapter = self.chapter
        self._track = track = self._read_p_values(
            self._found.tables["assoc"], _numbers("beta", "standard_error", FREQUENCY)
        )
        if track is None:
            chapter.notes.append(
                Note("No variant has a result.", "Each is constant, or left out by a filter.", warns=True)
            )
            return
        chapter.quantiles = Quantiles.of("All", track.value)
        chapter.classes = by_frequency(track)
        chapter.n_missing = track.n_missing

    def _clump(self) -> None:
        track = self._track
        chapter = self.chapter
        if track is None or chapter.quantiles is None:
            return
        r2 = self._context.options.clump_r2
        chapter.spans = genome_plots.spans_of(track)
        chapter.window = self._window
        chapter.best = track.describe(track.strongest(track.described)[:1])[0]
        chapter.figures["qq"] = genome_plots.qq(self._name, chapter.quantiles, chapter.classes)
        problems: list[str] = []
        with noting(problems):
            loci = find_loci(track, self._threshold, r2, self._window, self._reference)
        if problems:
            self._reference = None
            loci = find_loci(track, self._threshold, r2, self._window, reference=None)
        if self._context.reference and not loci.by_ld.all():
            chapter.notes.append(diagnosis.of_clumping(int((~loci.by_ld).sum()), len(loci.members), problems))
        self._loci = loci
        chapter.loci = track.describe(loci.leads)
        sizes = np.bincount(loci.locus, minlength=len(loci))
        by_distance = np.bincount(loci.locus[~loci.by_ld], minlength=len(loci))
        for k, row in enumerate(chapter.loci):
            row.update(locus=k + 1, start=int(loci.start[k]), end=int(loci.end[k]), n_variants=int(sizes[k]))
            row.update(clumped_by="distance" if by_distance[k] else "ld")

    def _finemapping(self) -> None:
        table, sets = self._found.table("finemap"), self._found.table("credible_sets")
        if not (table and sets):
            return
        self.chapter.sets = read_rows(sets, ("region", "lead", "variants"))
        others = _numbers("heterozygote_effect", "homozygote_effect", _P) | {"region": pa.string()}
        others["credible_set"] = pa.int32()
        self._pips, _ = read_track([table], "pip", others, lambda run: pc.is_valid(run["credible_set"]).to_numpy())
        self._sets = credible_sets(self._pips, self.chapter.sets)
        self.chapter.sets.sort(key=lambda row: -row["log_10_bayes_factor"])
        if self._track is None:
            self._track = self._read_p_values([table], {})

    def _regions(self) -> None:
        track = self._track
        if track is None:
            return
        chapter = self.chapter
        reference = self._reference
        loci = self._loci
        binary = chapter.summary.get("n_cases") is not None
        window = max(self._window, _LEAST_PLOT_WINDOW)
        regions = choose_regions(track, loci, self._sets, window, self._context.n_plots)
        plot_of: dict[int, int] = {}
        for number, region in enumerate(regions, 1):
            r2 = region_r2(track, region, reference, most=reference.budget // len(regions) if reference else 0)
            means = None
            if reference and self._phenotype:
                centre = reference.find(track, np.array([region.centre]))
                if centre[0] >= 0:
                    means = genotype_means(reference.read(centre, reference.everyone)[0], self._phenotype.values)
            figure = locus_plot(self._name, track, region, r2, self._threshold, self._pips, means, binary)
            chapter.figures[f"locus-{number}"] = figure
            chapter.regions.append(region.variant)
            plot_of |= dict.fromkeys(region.leads, number)
            for one in region.sets:
                one.summary["plot"] = number
        if loci is not None:
            for row, lead in zip(chapter.loci, loci.leads.tolist(), strict=True):
                row["plot"] = plot_of.get(lead)
            chapter.figures["manhattan"] = genome_plots.manhattan(self._name, track, loci, self._threshold, plot_of)

    def _lasso(self) -> None:
        table, path = self._found.table("lasso"), self._found.table("lasso.path")
        if table and path:
            steps = read_rows(path)
            effects = read_columns(table, VARIANT | {"beta": _NUMBER, "step": pa.int32()})
            chromosome = effects["chromosome"].combine_chunks().indices.to_numpy().astype(np.int64)
            key = table_keys(effects) ^ (chromosome << 54)  # above the position's bits
            self.chapter.lasso = steps
            self.chapter.figures["lasso"] = selection_plots.lasso_path(self._name, steps, effects, key)

    def _stability(self) -> None:
        table, summary = self._found.table("stability"), self._found.table("stability.summary")
        if table and summary:
            value = "selection_probability"
            others = _numbers("clump_probability", "stable") | {"clump": pa.string()}
            track, _ = read_track([table], value, others, lambda run: run[value].to_numpy() >= 0.1)
            self.chapter.stability = read_rows(summary)[0]
            self.chapter.stable = [row for row in track.describe(track.strongest(track.described)) if row["stable"]]
            self.chapter.figures["stability"] = selection_plots.selection(self._name, track, self.chapter.stability)

    def _permutations(self) -> None:
        null, table = self._found.table("permute.null"), self._found.table("permute.thresholds")
        if null and table:
            maxima = read_columns(null, _numbers("maximum"))["maximum"].to_numpy()
            levels = read_rows(table)
            self.chapter.thresholds = levels
            self.chapter.figures["permute"] = selection_plots.permutation_null(self._name, maxima, levels)

    def _bootstrap(self) -> None:
        table, summary = self._found.table("bootstrap"), self._found.table("bootstrap.summary")
        if table and summary:
            rows = read_columns(table, VARIANT | _numbers("beta", "selection_frequency", "ci_lower", "ci_upper"))
            self.chapter.bootstrap = read_rows(summary)[0]
            if len(rows):
                figure = selection_plots.bootstrap_intervals(self._name, rows.to_pylist(), self.chapter.bootstrap)
                self.chapter.figures["bootstrap"] = figure
