"""Plots of a whole genome: Manhattan, QQ, and the loci of many traits."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gwas_mpi.io.tables.chromosomes import genome_order, plain
from gwas_mpi.reporting import words
from gwas_mpi.reporting.axes import P_LABEL, Axes
from gwas_mpi.reporting.drawing import (
    AXIS,
    BLUE,
    GRID,
    INK,
    ORANGE,
    PALE_BLUE,
    PALE_ORANGE,
    RED,
    SERIES,
    WHITE,
    WIDTH,
    Drawing,
    Text,
    short,
)
from gwas_mpi.reporting.loci import Loci
from gwas_mpi.reporting.statistics import Quantiles, null_band
from gwas_mpi.reporting.track import Row, Track

MAF_COLOURS = (SERIES[3], SERIES[1], SERIES[4], SERIES[2], SERIES[0])
_MOST_LABELS, _MOST_TIPS = 15, 300
_SHADE = "#f0f2f6"
_RUN = 2**16
"""Variants are turned into pixels this many at a time, which bounds the temporary arrays."""
Spans = dict[str, tuple[int, int]]
"""The first and last position on each chromosome."""


def spans_of(track: Track) -> Spans:
    placed = {plain(name): track.between(c) for c, name in enumerate(track.names)}
    return {
        name: (int(track.position(rows.start)), int(track.position(rows.stop - 1)))
        for name, rows in placed.items()
        if rows.stop > rows.start
    }


class GenomeAxis:
    """Chromosomes end to end, and then a column for any unplaced variants."""

    def __init__(self, spans: Spans, unplaced: bool = False) -> None:
        names = sorted(spans, key=genome_order)
        lengths = np.array([spans[name][1] - spans[name][0] + 1 for name in names], float)
        gap = max(lengths.sum(), 1) * min(0.005, 0.15 / max(len(names), 1))
        starts = np.concatenate([[0], np.cumsum(lengths + gap)])
        self.offset = {name: start - spans[name][0] for name, start in zip(names, starts, strict=False)}
        self._ticks = [(s + n / 2, short(name, 10)) for name, s, n in zip(names, starts, lengths, strict=False)]
        self._end = starts[-1]
        self._unplaced_width = 0.0
        self.limits = (-gap, self._end)
        if unplaced:
            self._unplaced_width = 0.025 * max(self._end, 1)
            self.limits = (-gap, self._end + self._unplaced_width + gap)
            self._ticks.append((self._end + self._unplaced_width / 2, "?"))

    @classmethod
    def of(cls, track: Track) -> "GenomeAxis":
        return cls(spans_of(track), bool((track.position(track.edges[:-1]) <= 0).any()))

    def x(self, track: Track, rows: np.ndarray) -> np.ndarray:
        offset = np.array([self.offset.get(plain(name), 0) for name in track.names])
        position, chromosome = track.position(rows), track.chromosome(rows)
        aside = self._end + self._unplaced_width * (chromosome + 0.5) / len(track.names)
        return np.where(position > 0, offset[chromosome] + position, aside)

    def axis(self, axes: Axes) -> None:
        if len(self._ticks) == 1 and self.offset:
            ((name, offset),) = self.offset.items()
            box = (axes.left, axes.top, axes.right, axes.bottom)
            in_mb = Axes(axes.drawing, box, [(limit - offset) / 1e6 for limit in self.limits], (0, 1))
            in_mb.x_axis(f"Chromosome {short(name)} (Mb)")
        else:
            label = "Chromosome (? holds variants without a position)" if self._unplaced_width else "Chromosome"
            axes.x_axis(label, self._ticks)

    def scatter(self, axes: Axes, track: Track, size: float = 4) -> None:
        """Every variant, in a colour that changes with the chromosome."""

        def runs(chromosomes: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for c in chromosomes:
                placed = track.between(c)
                unplaced = np.arange(track.edges[c], placed.start)
                if len(unplaced):
                    yield self.x(track, unplaced[:1]), track.value[unplaced]
                for start in range(placed.start, placed.stop, _RUN):
                    run = slice(start, min(start + _RUN, placed.stop))
                    yield track.position(run) + self.offset[plain(track.names[c])], track.value[run]

        if self._unplaced_width:
            axes.fill(np.repeat([self._end, self.limits[1]], 2), [*axes.y_limits, *axes.y_limits[::-1]], _SHADE)
        for first, colour in ((1, PALE_BLUE), (0, BLUE)):
            axes.cloud(runs(range(first, len(track.names), 2)), colour, size)


def manhattan(trait: str, track: Track, loci: Loci, threshold: float, plot_of: Mapping[int, int]) -> Drawing:
    """`plot_of` gives the number of the locus plot that shows a lead."""
    drawing = Drawing(f"Manhattan plot of {trait}", WIDTH, 360)
    genome = GenomeAxis.of(track)
    drawing.heading(trait, f"{words.counted(len(track), 'variant')}, {words.counted(len(loci), 'locus', 'loci')}")
    most = max(float(track.value.max()), threshold + 0.5)
    axes = Axes.of_p_values(drawing, (62, 36, WIDTH - 14, 312), genome.limits, most, knee=20)
    genome.scatter(axes, track)
    axes.horizontal_line(threshold, RED, f"p = {words.p_value(threshold)}")
    members = (genome.x(track, loci.members), track.value[loci.members])
    axes.cloud([members], PALE_ORANGE, 4.5)
    leads = loci.leads[:_MOST_TIPS] if len(loci) else track.strongest(track.described)[:1]
    x, y = genome.x(track, leads), track.value[leads]
    if len(loci):
        axes.dots(x, y, ORANGE, 6.5, WHITE)
    for i, variant in enumerate(track.describe(leads)):
        axes.tip(x[i], y[i], words.association(variant), plot_of.get(int(leads[i]), 0))
        if i < _MOST_LABELS and len(loci) and (abs(axes.x(x[:i]) - axes.x(x[i])) > 20).all():
            axes.label(x[i], y[i], words.name(variant), members)
    genome.axis(axes)
    return drawing


def qq(trait: str, everything: Quantiles, classes: Mapping[int, Quantiles]) -> Drawing:
    drawing = Drawing(f"QQ plot of {trait}", 500, 400)
    drawing.heading(trait, f"λ GC = {everything.lambda_gc:.3f}")
    expected, low, high = null_band(max(2, *(part.n for part in classes.values())))
    most = max(float(everything.observed[0]), high[0])
    axes = Axes.of_p_values(drawing, (62, 36, 486, 352), (0, 1.04 * expected[0]), most, knee=8)
    axes.band(expected, low, high, "#e3e7ee")
    axes.lines(expected, expected, AXIS, 1)
    for c, part in sorted(classes.items(), key=lambda item: -item[1].n):
        axes.cloud([(part.expected, part.observed)], MAF_COLOURS[c], 4.5)
    drawing.marks.append(Text(74, 52, "Minor allele frequency", size=11, colour=INK))
    entries = [
        (MAF_COLOURS[c], f"{part.label} (λ {part.lambda_gc:.2f})" if part.has_lambda else part.label)
        for c, part in classes.items()
    ]
    drawing.legend(74, 69, entries[::-1], stacked=True)
    axes.x_axis(f"Expected {P_LABEL}")
    return drawing


def loci_of_traits(traits: Sequence[tuple[str, Sequence[Row]]], spans: Sequence[Spans]) -> Drawing:
    """A row of leads for each trait, larger as p is smaller."""
    whole: Spans = {}
    for name, (first, last) in (item for own in spans for item in own.items()):
        low, high = whole.get(name, (first, last))
        whole[name] = min(first, low), max(last, high)
    drawing = Drawing("The loci of each trait", WIDTH, 84 + 22 * len(traits))
    genome = GenomeAxis(whole)
    left = 30 + 6.6 * max(len(short(name)) for name, _ in traits)
    axes = Axes(drawing, (left, 36, WIDTH - 14, drawing.height - 48), genome.limits, (len(traits) - 0.5, -0.5))
    for name in list(genome.offset)[::2]:
        first, last = np.add(whole[name], genome.offset[name])
        axes.fill([first, last, last, first], np.repeat(axes.y_limits, 2), _SHADE)
    edges = (12, 30)
    labels = ("significant", "p < 10⁻¹²", "p < 10⁻³⁰")
    colours = (PALE_ORANGE, ORANGE, RED)
    sizes = (5, 8, 12)
    for row, (trait, leads) in enumerate(traits):
        axes.lines(genome.limits, row, GRID, 1)
        drawing.marks.append(Text(left - 8, float(axes.y(row)) + 4, short(trait), "end", 11, INK))
        placed = [lead for lead in leads if lead["base_pair_location"] > 0]
        x = np.array([genome.offset[plain(lead["chromosome"])] + lead["base_pair_location"] for lead in placed])
        strength = np.digitize([lead["neg_log_10_p_value"] for lead in placed], edges)
        for k, (colour, size) in enumerate(zip(colours, sizes, strict=True)):
            axes.dots(x[strength == k], row, colour, size, WHITE)
        for at, lead in zip(x[:50], placed, strict=False):
            axes.tip(at, row, f"{trait}\n{words.association(lead)}")
    drawing.legend(left, 22, list(zip(colours, labels, strict=True)))
    genome.axis(axes)
    return drawing
