"""One region: p-values coloured by LD, PIPs with their credible sets, and the effect of each genotype."""

import numpy as np

from gwas_mpi.io.tables import chromosomes
from gwas_mpi.reporting import words
from gwas_mpi.reporting.axes import Axes, padded, ticks
from gwas_mpi.reporting.drawing import BLUE, GREY, INK, PALE_BLUE, RED, SERIES, WHITE, WIDTH, Drawing, Text, short
from gwas_mpi.reporting.regions import Region
from gwas_mpi.reporting.track import Row, Track

_LD_EDGES = (0.2, 0.4, 0.6, 0.8)
_LD_COLOURS = ("#3b4f8f", "#5db7de", "#4fae68", "#f5a623", "#d7301f")
_LD_LABELS = ("< 0.2", "0.2 to 0.4", "0.4 to 0.6", "0.6 to 0.8", "> 0.8")
_CENTRE = "#7b2fbf"
_MOST_TIPS = 25


def locus_plot(
    trait: str,
    track: Track,
    region: Region,
    r2: np.ndarray,
    threshold: float,
    pips: Track | None,
    means: np.ndarray | None,
    binary: bool,
) -> Drawing:
    """`r2` is from `region_r2`, and `means` from `genotype_means`."""
    name = track.names[region.chromosome]
    mapped = slice(0, 0)
    if pips:
        known = list(map(chromosomes.plain, pips.names))
        if found := chromosomes.find(name, known):
            mapped = pips.between(known.index(found), region.start, region.end)
    has_pips = mapped.stop > mapped.start
    centre = words.name(region.variant)
    drawing = Drawing(f"Locus plot of {trait} around {centre}", WIDTH, 500 if has_pips else 340)
    drawing.heading(trait, f"around {short(centre, 30)}")
    rows = track.between(region.chromosome, region.start, region.end)
    right = 740 if region.sets or means is not None else WIDTH - 14
    x, y = track.position(rows) / 1e6, track.value[rows]
    limits = padded([x[0], x[-1]] if len(x) > 1 else [region.start / 1e6, region.end / 1e6], 0.02)
    axes = Axes.of_p_values(drawing, (62, 56, right, 292), limits, max(float(y.max()), threshold))
    axes.horizontal_line(threshold, RED)
    ld_class = np.where(np.isnan(r2), -1, np.digitize(r2, _LD_EDGES))
    size = 7 if len(x) < 400 else 5
    axes.cloud([(x[ld_class < 0], y[ld_class < 0])], GREY if (ld_class >= 0).any() else PALE_BLUE, size)
    axes.cloud([(x[ld_class == 0], y[ld_class == 0])], _LD_COLOURS[0], size - 1)
    for k, colour in enumerate(_LD_COLOURS[1:], 1):
        axes.dots(x[ld_class == k], y[ld_class == k], colour, size, WHITE)
    if (ld_class >= 0).any():
        drawing.marks.append(Text(62, 44, "r² with ◆", size=11, colour=INK))
        entries = list(zip(_LD_COLOURS, _LD_LABELS, strict=True))
        if ld_class.min() < 0:
            entries.append((GREY, "unknown"))
        drawing.legend(122, 44, entries)
    i = region.centre - rows.start
    axes.diamond(x[i], y[i], _CENTRE)
    axes.label(x[i], y[i], centre)
    named = track.described[slice(*np.searchsorted(track.described, [rows.start, rows.stop]))]
    named = np.union1d(track.strongest(named)[:_MOST_TIPS], region.leads[:_MOST_TIPS]).astype(int)
    for row, variant in zip(named.tolist(), track.describe(named), strict=True):
        i = row - rows.start
        axes.tip(x[i], y[i], words.association(variant) + (f"\nr² = {r2[i]:.2f}" if ld_class[i] >= 0 else ""))
        if row in region.leads[:4] and row != region.centre:
            axes.label(x[i], y[i], words.name(variant), (x, y))
    if pips and has_pips:
        axes.x_axis("", [])
        axes = _pips(drawing, (62, 336, right, 452), limits, pips, mapped, region)
    axes.x_axis(f"Chromosome {short(name)} (Mb)")
    if means is not None:
        _means(drawing, (830, 56, WIDTH - 14, 292 if not region.sets else 260), means, region.variant, binary)
    if region.sets:
        _posterior(drawing, (830, 336 if means is not None else 56, WIDTH - 14, 452), region, binary)
    return drawing


def _pips(
    drawing: Drawing, box: tuple[int, ...], limits: tuple[float, float], pips: Track, rows: slice, region: Region
) -> Axes:
    axes = Axes(drawing, box, limits, (0, 1.05))
    axes.y_axis("PIP", ticks(0, 1, 2))
    x = pips.position(rows) / 1e6
    inside = (limits[0] <= x) & (x <= limits[1])
    axes.cloud([(x[inside], pips.value[rows][inside])], GREY, 5)
    entries = []
    for k, one in enumerate(region.sets):
        colour = SERIES[k % len(SERIES)]
        x, y = np.array([(member["base_pair_location"] / 1e6, member["pip"]) for member in one.members]).T
        shown = np.flatnonzero((limits[0] <= x) & (x <= limits[1]))
        axes.lines(x[shown, None], y[shown, None] * [0, 1], colour, 1.2)
        axes.dots(x[shown], y[shown], colour, 7, WHITE)
        size = f"{one.summary['size']:,}"
        if x.max() <= 0:
            size += ", no position"
        entries.append((colour, f"{short(words.name(one.members[0]), 16)} ({size})"))
        for i in shown[:_MOST_TIPS]:
            axes.tip(x[i], y[i], f"{words.name(one.members[i])}\n{words.place(one.members[i])}\nPIP = {y[i]:.3f}")
    heading = "Credible sets (size)" if entries else "No credible set"
    drawing.marks.append(Text(box[0], box[1] - 12, heading, size=11, colour=INK))
    if len(entries) > 3:
        entries[3:] = [(GREY, f"{len(entries) - 3} more")]
    drawing.legend(box[0] + 116, box[1] - 12, entries)
    return axes


def _means(drawing: Drawing, box: tuple[int, ...], means: np.ndarray, variant: Row, binary: bool) -> None:
    counts, mean, standard_error = means
    scale = 100 if binary else 1
    mean = mean * scale
    half = 1.96 * standard_error * scale
    axes = Axes(drawing, box, (-0.5, 2.5), padded(np.concatenate([mean - half, mean + half])))
    axes.y_axis("Cases (%), adjusted" if binary else "Mean of the trait, adjusted")
    x = np.arange(3)
    known = ~np.isnan(mean)
    if known.sum() > 1:
        axes.lines(x[known], mean[known], PALE_BLUE)
    axes.lines(x[:, None], np.stack([mean - half, mean + half], axis=1), BLUE, 2)
    axes.dots(x, mean, _CENTRE, 9, WHITE)
    ref, alt = short(variant["other_allele"], 4), short(variant["effect_allele"], 4)
    axes.x_axis("", list(enumerate((f"{ref}/{ref}", f"{ref}/{alt}", f"{alt}/{alt}"))))
    drawing.marks.append(Text(box[0], box[1] - 12, "By genotype at ◆ (95% CI)", size=11, colour=INK))
    drawing.marks += [Text(float(axes.x(k)), box[3] + 36, f"n = {counts[k]:,.0f}", "middle", 10) for k in range(3)]


def _posterior(drawing: Drawing, box: tuple[int, ...], region: Region, binary: bool) -> None:
    leads = [one.members[0] for one in region.sets]
    effects = np.array([(0, lead["heterozygote_effect"], lead["homozygote_effect"]) for lead in leads], float)
    axes = Axes(drawing, box, (-0.5, 2.5), padded(effects.ravel(), 0.12))
    axes.y_axis("Log odds" if binary else "Effect")
    for k, effect in enumerate(effects):
        axes.lines(np.arange(3), effect, SERIES[k % len(SERIES)], 2)
        axes.dots(np.arange(3), effect, SERIES[k % len(SERIES)], 7, WHITE)
    axes.x_axis("Effect alleles", list(enumerate("012")))
    drawing.marks.append(Text(box[0], box[1] - 12, "Fitted effect of each set's lead", size=11, colour=INK))
