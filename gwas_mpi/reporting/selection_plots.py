"""The lasso's path, selection probabilities, the permutation null and bootstrap intervals."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gwas_mpi.reporting import words
from gwas_mpi.reporting.axes import Axes, padded
from gwas_mpi.reporting.drawing import (
    AXIS,
    BLUE,
    GREY,
    INK,
    MUTED,
    ORANGE,
    PALE_BLUE,
    RED,
    SERIES,
    WHITE,
    WIDTH,
    Drawing,
    Text,
    short,
)
from gwas_mpi.reporting.genome_plots import GenomeAxis
from gwas_mpi.reporting.track import Row, Track

_MOST_PATHS, _MOST_TIPS, _MOST_INTERVALS = 120, 200, 12


def _column(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], float)


def lasso_path(trait: str, steps: Sequence[Row], effects: pa.Table, key: np.ndarray) -> Drawing:
    """`key` tells the variants of `effects` apart. The first to enter are drawn, and the first few named."""
    drawing = Drawing(f"Lasso path of {trait}", WIDTH, 370)
    x = np.log10(_column(steps, "lambda"))
    chosen = int(_column(steps, "chosen").argmax())
    drawing.heading(trait, f"lasso, {words.counted(steps[chosen]['n_active'], 'variant')} at the chosen λ")
    _, first, variant = np.unique(key, return_index=True, return_inverse=True)
    step = effects["step"].to_numpy() - 1
    beta = effects["beta"].to_numpy()
    order = np.lexsort((-np.abs(beta[first]), step[first]))
    rank = np.argsort(order)[variant]
    paths = np.zeros((min(len(first), _MOST_PATHS), len(steps)))
    drawn = rank < _MOST_PATHS
    paths[rank[drawn], step[drawn]] = beta[drawn]
    limits = padded(x, 0.02)[::-1] if len(x) > 1 else (x[0] + 0.5, x[0] - 0.5)
    marked = [(np.log10(m) + e, f"{m * 10.0**e:g}") for e in range(-12, 12) for m in (1, 2, 5)][::-1]
    marked = [tick for tick in marked if limits[1] <= tick[0] <= limits[0]]
    if len(marked) < 2:
        marked = [(at, f"{10**at:.3g}") for at in dict.fromkeys((x[0], x[-1]))]
    axes = Axes(drawing, (70, 40, 560, 322), limits, padded(np.append(paths, 0)))
    axes.y_axis("Effect per allele")
    draw = axes.lines if len(x) > 1 else lambda x, y, colour, width: axes.dots(x, y, colour, 4 * width)
    draw(x, paths[len(SERIES) :], GREY, 1)
    names = [words.name(row) for row in effects.take(first[order[: len(SERIES)]]).to_pylist()]
    for path, colour in reversed(list(zip(paths, SERIES, strict=False))):
        draw(x, path, colour, 2)
    drawing.marks.append(Text(572, 52, "First to enter" if names else "", size=11, colour=INK))
    drawing.legend(572, 70, [(colour, short(n, 16)) for colour, n in zip(SERIES, names, strict=False)], stacked=True)
    error, spread = _column(steps, "cv_error"), _column(steps, "cv_standard_error")
    known = np.isfinite(error + spread)
    if known.any():
        y = error
        low, high = (error - spread)[known], (error + spread)[known]
        side = Axes(drawing, (776, 40, WIDTH - 14, 322), limits, padded(np.append(low, high), 0.1))
        side.y_axis("Cross-validated loss, ± 1 s.e.")
        side.band(x[known], low, high, "#dde6f3")
    else:
        y = _column(steps, "n_active")
        known = np.ones(len(x), bool)
        side = Axes(drawing, (776, 40, WIDTH - 14, 322), limits, (0, 1.1 * max(y.max(), 5)))
        side.y_axis("Active variants")
    if known.sum() > 1:
        side.lines(x[known], y[known], BLUE, 2)
    side.dots(x[chosen], y[chosen], RED, 8, WHITE)
    for i in np.flatnonzero(known).tolist():
        side.tip(x[i], y[i], f"λ = {steps[i]['lambda']:.3g}\n{words.counted(steps[i]['n_active'], 'variant')}")
    for each in (axes, side):
        each.vertical_line(x[chosen], RED, "chosen")
        each.x_axis("Penalty λ", marked)
    return drawing


def selection(trait: str, track: Track, summary: Row) -> Drawing:
    drawing = Drawing(f"Selection probabilities of {trait}", WIDTH, 330)
    genome = GenomeAxis.of(track)
    stable = words.counted(summary["n_stable"], "stable variant")
    drawing.heading(trait, f"{stable} in {summary['replicates']:,} half-samples")
    axes = Axes(drawing, (62, 52, WIDTH - 14, 282), genome.limits, (0, 1.1))
    axes.y_axis("Selection probability")
    rows = track.strongest(track.described)[:_MOST_TIPS]
    variants = track.describe(rows)
    x, y = genome.x(track, rows), track.value[rows]
    clump = _column(variants, "clump_probability")
    passed = _column(variants, "stable") > 0
    higher = (clump > y + 0.02) & np.array([variant["clump"] == variant["rsid"] for variant in variants], bool)
    axes.lines(x[higher, None], np.stack([y, clump], axis=1)[higher], GREY, 1)
    axes.dots(x[higher], clump[higher], WHITE, 4, AXIS)
    genome.scatter(axes, track, 4.5)
    if summary["threshold"] is not None and summary["threshold"] <= 1:
        axes.horizontal_line(summary["threshold"], RED, f"threshold {summary['threshold']:.2f}")
    axes.dots(x[passed], y[passed], ORANGE, 7, WHITE)
    for i, variant in enumerate(variants):
        text = f"selected in {y[i]:.0%}\nits clump in {words.number(clump[i], '.0%')}"
        axes.tip(x[i], y[i], f"{words.name(variant)}\n{words.place(variant)}\n{text}")
        if passed[i] and i < 12:
            axes.label(x[i], y[i], words.name(variant))
    drawing.legend(62, 42, [(ORANGE, "stable"), (BLUE, "other variants"), (GREY, "any variant of its LD clump")])
    genome.axis(axes)
    return drawing


def permutation_null(trait: str, maxima: np.ndarray, thresholds: Sequence[Row]) -> Drawing:
    drawing = Drawing(f"Permutation null of {trait}", 620, 320)
    drawing.heading(trait, words.counted(len(maxima), "permutation"))
    levels = [row for row in thresholds if row["alpha"] in (0.05, 0.01) and np.isfinite(row["threshold"] or np.nan)]
    limits = padded([*maxima, *(row["threshold"] for row in levels)], 0.06)
    counts, edges = np.histogram(maxima, int(np.clip(1.2 * np.sqrt(len(maxima)), 8, 50)), limits)
    axes = Axes(drawing, (62, 40, 606, 272), limits, (0, max(1.15 * counts.max(), 5)))
    axes.y_axis("Permutations")
    corners = edges[:-1, None] + (edges[1] - edges[0]) * np.array([0.05, 0.05, 0.95, 0.95])
    axes.fill(corners, counts[:, None] * np.array([0, 1, 1, 0]), PALE_BLUE)
    for row, (level, colour) in enumerate(zip(levels, (RED, MUTED), strict=False)):
        axes.vertical_line(level["threshold"], colour, f"{level['alpha']:.0%}: {level['threshold']:.3g}", row)
    axes.x_axis(f"The genome's largest {'|z|' if thresholds[0]['statistic'] == 'score' else 'entry λ'}")
    return drawing


def bootstrap_intervals(trait: str, variants: Sequence[Row], summary: Row) -> Drawing:
    """Of the variants that are selected most often."""
    rows = sorted(variants, key=lambda row: (-row["selection_frequency"], -abs(row["beta"])))[:_MOST_INTERVALS]
    drawing = Drawing(f"Bootstrap intervals of {trait}", 620, 100 + 20 * len(rows))
    drawing.heading(trait, f"{summary['level']:.0%} intervals of {summary['replicates']:,} resamples")
    ends = np.stack([_column(rows, "ci_lower"), _column(rows, "ci_upper")], axis=1)
    y = np.arange(len(rows))
    limits = padded([0, *ends.ravel(), *_column(rows, "beta")])
    axes = Axes(drawing, (140, 50, 545, drawing.height - 48), limits, (len(rows) - 0.5, -0.5))
    axes.y_axis("", [(i, short(words.name(row), 18)) for i, row in enumerate(rows)])
    axes.vertical_line(0, AXIS)
    axes.lines(ends, y[:, None], PALE_BLUE, 4)
    axes.dots(_column(rows, "beta"), y, BLUE, 7, WHITE)
    drawing.marks.append(Text(606, 44, "Selected", "end", 11, INK))
    for at, row in zip(axes.y(y).tolist(), rows, strict=True):
        drawing.marks.append(Text(606, at + 4, f"{row['selection_frequency']:.0%}", "end", 11))
    axes.x_axis("The lasso's effect per allele")
    return drawing
