"""A figure as a list of marks, in pixels from its top left corner. `svg` and `paper` turn it into files."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

INK, MUTED, AXIS, GRID = "#1c2433", "#5d6878", "#9aa3b0", "#e9ecf1"
BLUE, PALE_BLUE, ORANGE, RED, GREY = "#34568b", "#9db4d6", "#e8710a", "#c5283d", "#c3c9d3"
WHITE, PALE_ORANGE = "#ffffff", "#f4a259"
SERIES = ("#0072b2", "#d55e00", "#009e73", "#b3529a", "#e69f00", "#56b4e9", "#7a5c2e", "#5b4bc4")
"""After Okabe and Ito, for readers who are colour-blind."""
WIDTH = 1040


@dataclass(frozen=True)
class Strokes:
    """Lines with round ends, of which a dot is the shortest."""

    lines: np.ndarray  # [n_lines, n_points, 2]
    colour: str
    width: float
    dashed: bool = False


@dataclass(frozen=True)
class Shapes:
    outlines: np.ndarray  # [n_shapes, n_points, 2]
    colour: str


@dataclass(frozen=True)
class Text:
    """Plain text, whose baseline passes through (x, y)."""

    x: float
    y: float
    text: str
    anchor: str = "start"
    size: float = 12
    colour: str = MUTED
    bold: bool = False
    rotated: bool = False
    """Whether it reads from bottom to top."""


@dataclass
class Drawing:
    title: str
    width: int
    height: int
    marks: list[Strokes | Shapes | Text] = field(default_factory=list)
    tips: list[tuple[int, int, str, int]] = field(default_factory=list)
    """What the page says near a point, and the locus plot that a click there opens, or 0."""

    def heading(self, trait: str, subject: str) -> None:
        room = int((self.width - 30 - text_width(subject, 14)) / 9)
        self.marks.append(Text(12, 20, f"{short(trait, max(room, 12))}: {subject}", size=14, colour=INK, bold=True))

    def legend(self, x: float, y: float, entries: Sequence[tuple[str, str]], stacked: bool = False) -> None:
        """A dot of each colour, and its label."""
        for colour, label in entries:
            self.marks += [Strokes(np.full((1, 2, 2), (x + 4, y - 4)), colour, 8), Text(x + 13, y, label, size=11)]
            if stacked:
                y += 17
            else:
                x = x + 24 + 0.92 * text_width(label, 11)


def short(text: str, most: int = 22) -> str:
    """At most so many printable characters."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= most else text[: most - 1] + "…"


def text_width(text: str, size: float) -> float:
    """A little more than most fonts need."""
    return 0.6 * size * len(text)
