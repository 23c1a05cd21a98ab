"""A drawing as SVG, for the page and for files. It needs no library, and its text stays editable."""

from html import escape

import numpy as np

from gwas_mpi.reporting.drawing import Drawing, Shapes, Strokes, Text, short


def to_svg(drawing: Drawing) -> str:
    width, height = drawing.width, drawing.height
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" '
        f'role="img" aria-label="{escape(short(drawing.title, 300))}" stroke-linecap="round" stroke-linejoin="round" '
        "font-family=\"Arial,Helvetica,'Liberation Sans',sans-serif\">"
        f'<rect width="{width}" height="{height}" fill="#fff"/>{"".join(map(_element, drawing.marks))}</svg>'
    )


def _element(mark: Strokes | Shapes | Text) -> str:
    if isinstance(mark, Strokes):
        dash = ' stroke-dasharray="5 4"' if mark.dashed else ""
        return f'<path d="{_path(mark.lines)}" fill="none" stroke="{mark.colour}" stroke-width="{mark.width}"{dash}/>'
    if isinstance(mark, Shapes):
        return f'<path d="{_path(mark.outlines)}" fill="{mark.colour}"/>'
    x, y = f"{mark.x:.1f}", f"{mark.y:.1f}"
    style = ' font-weight="bold"' if mark.bold else ""
    if mark.rotated:
        style += f' transform="rotate(-90 {x} {y})"'
    return (
        f'<text x="{x}" y="{y}" font-size="{mark.size}" fill="{mark.colour}" text-anchor="{mark.anchor}"{style}>'
        f"{escape(mark.text)}</text>"
    )


def _path(lines: np.ndarray) -> str:
    steps = np.diff(lines.round(1), axis=1, prepend=0).round(1) + 0.0
    steps[~steps[:, 1:].any(axis=(1, 2)), 1, 0] = 0.01  # some programs drop a line of no length
    line = "M%g %gl" + " ".join(["%g %g"] * (lines.shape[1] - 1))
    return line * len(lines) % tuple(steps.ravel().tolist())
