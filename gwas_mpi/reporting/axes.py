"""A pair of axes in a drawing: it turns data into marks."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from gwas_mpi.reporting.drawing import AXIS, GRID, INK, MUTED, WHITE, Drawing, Shapes, Strokes, Text, short, text_width

Ticks = Sequence[tuple[float, str]]
P_LABEL = "\N{MINUS SIGN}log₁₀ p"


def ticks(low: float, high: float, most: int = 6) -> list[tuple[float, str]]:
    """Round numbers from `low` to `high`, with their labels."""
    least = (high - low) / most
    power = 10.0 ** np.floor(np.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * 0.999)
    # Adding 0.0 turns -0.0 into 0.0.
    values = step * np.arange(np.ceil(low / step - 1e-6), np.floor(high / step + 1e-6) + 1) + 0.0
    form = f",.{max(0, -int(np.floor(np.log10(step) + 1e-9)))}f" if 1e-5 < step < 1e6 else ".4g"
    return [(value, format(value, form).replace("-", "\N{MINUS SIGN}")) for value in values.tolist()]


def padded(values: ArrayLike, share: float = 0.08) -> tuple[float, float]:
    """Limits a little beyond the finite `values`."""
    finite = np.asarray(values, float)[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
    margin = share * (high - low) if high - low > 1e-9 * abs(high) else abs(high) / 10 or 1
    return float(low - margin), float(high + margin)


class Axes:
    def __init__(
        self, drawing: Drawing, box: Sequence[float], x_limits: Sequence[float], y_limits: Sequence[float]
    ) -> None:
        """`box` is the left, top, right and bottom edge."""
        self.drawing = drawing
        self.x_limits, self.y_limits = x_limits, y_limits
        self.left, self.top, self.right, self.bottom = box
        self._transform: Callable[[np.ndarray], np.ndarray] = lambda y: y
        self._labels: list[tuple[float, float, float]] = []
        """The left end, right end and baseline of each."""

    @classmethod
    def of_p_values(
        cls, drawing: Drawing, box: Sequence[float], x_limits: Sequence[float], most: float, knee: float = np.inf
    ) -> "Axes":
        """With a y axis of -log10 p up to `most`. If that is far above `knee`, the top is logarithmic."""
        axes = cls(drawing, box, x_limits, (0, 1.12 * most))
        if most <= 3 * knee:
            axes.y_axis(P_LABEL)
            return axes
        axes._transform = lambda y: np.minimum(y, knee) + knee / 2 * np.log(np.maximum(y, knee) / knee)
        axes.y_limits = (0, 1.12 * float(axes._transform(np.array(most))))
        marked = sorted({0, knee / 2, knee, 20, 50, *(k * 10**power for power in range(2, 9) for k in (1, 3))})
        shown = [(value, f"{value:,.0f}") for value in marked if axes.y(value) >= axes.top]
        axes.y_axis(f"{P_LABEL} (log scale above {knee:g})", shown)
        return axes

    def x(self, values: ArrayLike) -> np.ndarray:
        low, high = self.x_limits
        return self.left + (np.asarray(values) - low) * ((self.right - self.left) / (high - low))

    def y(self, values: ArrayLike) -> np.ndarray:
        low, high = self.y_limits
        return self.bottom - (self._transform(np.asarray(values)) - low) * ((self.bottom - self.top) / (high - low))

    def _points(self, x: ArrayLike, y: ArrayLike) -> np.ndarray:
        return np.stack(np.broadcast_arrays(self.x(x), self.y(y)), axis=-1)

    def _stroke(self, lines: ArrayLike, colour: str, width: float, dashed: bool = False) -> None:
        lines = np.asarray(lines, float)
        if lines.size:
            lines = lines[np.isfinite(lines).all(axis=(1, 2))]
        if len(lines):
            self.drawing.marks.append(Strokes(lines, colour, width, dashed))

    def lines(self, x: ArrayLike, y: ArrayLike, colour: str, width: float = 1.5, dashed: bool = False) -> None:
        """One line through the points, or one for each row of them."""
        points = self._points(x, y)
        self._stroke(points if points.ndim == 3 else points[None], colour, width, dashed)

    def dots(self, x: ArrayLike, y: ArrayLike, colour: str, size: float = 6, rim: str = "") -> None:
        lines = self._points(x, y).reshape(-1, 1, 2).repeat(2, axis=1)
        if rim:
            self._stroke(lines, rim, size + 2)
        self._stroke(lines, colour, size)

    def cloud(self, runs: Iterable[tuple[np.ndarray, np.ndarray]], colour: str, size: float = 4) -> None:
        """Any number of dots, to the nearest pixel. Those that touch in a column become one stroke."""
        filled = np.zeros((self.drawing.width, self.drawing.height + 2), np.int8)
        for x, y in runs:
            filled[(self.x(x) + 0.5).astype(np.intp), (self.y(y) + 0.5).astype(np.intp)] = 1
        filled[:, 1:-1] |= filled[:, :-2] & filled[:, 2:]
        column, row = np.divmod(np.flatnonzero(np.diff(filled.ravel())), filled.shape[1])
        self._stroke(np.stack([column, row], axis=1).reshape(-1, 2, 2) + np.array([[0, 1], [0, 0]]), colour, size)

    def fill(self, x: ArrayLike, y: ArrayLike, colour: str) -> None:
        """One polygon, or one for each row."""
        points = self._points(x, y)
        self.drawing.marks.append(Shapes(points if points.ndim == 3 else points[None], colour))

    def band(self, x: np.ndarray, low: np.ndarray, high: np.ndarray, colour: str) -> None:
        self.fill(np.concatenate([x, x[::-1]]), np.concatenate([low, high[::-1]]), colour)

    def diamond(self, x: float, y: float, colour: str) -> None:
        corners = np.array([[[0, -1], [1, 0], [0, 1], [-1, 0]]])
        centre = self._points(x, y)
        self.drawing.marks += [Shapes(centre + 8.5 * corners, WHITE), Shapes(centre + 7 * corners, colour)]

    def horizontal_line(self, y: float, colour: str, label: str = "") -> None:
        """A dashed line, with its key in the drawing's top right corner."""
        self.lines(self.x_limits, y, colour, 1, dashed=True)
        if label:
            end = self.right - text_width(label, 11)
            self._stroke([[[end - 27, 16], [end - 4, 16]]], colour, 1, dashed=True)
            self.drawing.marks.append(Text(end + 4, 20, label, size=11))

    def vertical_line(self, x: float, colour: str, label: str = "", row: int = 0) -> None:
        at = float(self.x(x))
        self._stroke([[[at, self.top + 15 * row], [at, self.bottom]]], colour, 1, dashed=True)
        fits_on_right = at + 5 + text_width(label, 11) <= self.right
        shift, anchor = (5, "start") if fits_on_right else (-5, "end")
        self.drawing.marks.append(Text(at + shift, self.top + 10 + 15 * row, label, anchor, 11, colour))

    def label(self, x: float, y: float, text: str, dots: tuple[ArrayLike, ArrayLike] = ((), ())) -> None:
        """Names a point, unless an earlier label or any of `dots` is in the way."""
        text = short(text)
        half = text_width(text, 11) / 2
        middle = float(np.clip(self.x(x), self.left + half, self.right - half))
        base = float(self.y(y)) - 11
        if ((abs(self.x(dots[0]) - middle) < half + 3) & (abs(self.y(dots[1]) - base + 4) < 8)).any():
            return
        start, end = middle - half, middle + half
        if not any(left < end and start < right and abs(base - theirs) < 13 for left, right, theirs in self._labels):
            self._labels.append((start, end, base))
            self.drawing.marks.append(Text(middle, base, text, "middle", 11, INK))

    def tip(self, x: float, y: float, text: str, plot: int = 0) -> None:
        self.drawing.tips.append((round(float(self.x(x))), round(float(self.y(y))), text, plot))

    def x_axis(self, label: str, marked: Ticks | None = None) -> None:
        self._stroke([[[self.left, self.bottom + 4], [self.right, self.bottom + 4]]], AXIS, 1)
        if marked is None:
            marked = ticks(self.x_limits[0], self.x_limits[1], int((self.right - self.left) / 60))
        taken = -np.inf
        for value, text in marked:
            at = float(self.x(value))
            half = text_width(text, 11) / 2
            if at - half >= taken:
                taken = at + half + 2
                self._stroke([[[at, self.bottom + 4], [at, self.bottom + 8]]], AXIS, 1)
                self.drawing.marks.append(Text(at, self.bottom + 21, text, "middle", 11))
        self.drawing.marks.append(Text((self.left + self.right) / 2, self.bottom + 39, label, "middle", colour=INK))

    def y_axis(self, label: str, marked: Ticks | None = None) -> None:
        """Draws the grid too, so it comes before the data."""
        if marked is None:
            marked = ticks(self.y_limits[0], self.y_limits[1], max(4, int((self.bottom - self.top) / 36)))
        rows = [float(self.y(value)) for value, _ in marked]
        self._stroke([[[self.left, row], [self.right, row]] for row in rows], GRID, 1)
        for row, (_, text) in zip(rows, marked, strict=True):
            self.drawing.marks.append(Text(self.left - 7, row + 4, text, "end", 11, MUTED))
        at = max(14, self.left - 20 - max((text_width(text, 11) for _, text in marked), default=0))
        self.drawing.marks.append(Text(at, (self.top + self.bottom) / 2, label, "middle", colour=INK, rotated=True))
