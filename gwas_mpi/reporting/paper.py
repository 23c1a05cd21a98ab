"""A drawing as PNG or PDF, through Matplotlib. Import it only when one is wanted."""

import functools
import io
import warnings

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from gwas_mpi.reporting.drawing import Drawing, Shapes, Strokes

_PIXELS_AN_INCH = 144
"""The widest drawing is then 183 mm, two columns of a journal."""
_POINTS = 72 / _PIXELS_AN_INCH
_DPI = 300
_ALIGNMENT = {"start": "left", "middle": "center", "end": "right"}


@functools.cache
def _fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in ("Arial", "Liberation Sans", "DejaVu Sans") if name in installed]


def render(drawing: Drawing, kind: str) -> bytes:
    """The bytes of a file of this `kind`: png or pdf."""
    settings = {"pdf.fonttype": 42, "path.simplify": False, "path.snap": False, "text.usetex": False}
    with matplotlib.rc_context(settings | {"savefig.bbox": "standard"}), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((drawing.width / _PIXELS_AN_INCH, drawing.height / _PIXELS_AN_INCH))
        pixels = Affine2D().scale(1 / drawing.width, -1 / drawing.height).translate(0, 1) + figure.transFigure
        for order, mark in enumerate(drawing.marks):
            common = {"transform": pixels, "zorder": order, "color": mark.colour}
            if isinstance(mark, Strokes):
                style = {"linewidth": mark.width * _POINTS, "linestyle": (0, (5, 4)) if mark.dashed else "-"}
                style |= {"capstyle": "round", "joinstyle": "round"}
                figure.add_artist(PathPatch(_path(mark.lines), fill=False, **style, **common))
            elif isinstance(mark, Shapes):
                figure.add_artist(PathPatch(_path(mark.outlines), linewidth=0, **common))
            else:
                font = {"size": mark.size * _POINTS, "weight": "bold" if mark.bold else "normal", "family": _fonts()}
                font |= {"ha": _ALIGNMENT[mark.anchor], "rotation": 90 if mark.rotated else 0}
                figure.text(mark.x, mark.y, mark.text, font, rotation_mode="anchor", parse_math=False, **common)
        metadata = {"CreationDate": None} if kind == "pdf" else {}
        file = io.BytesIO()
        figure.savefig(file, format=kind, dpi=_DPI, facecolor="white", metadata=metadata)
    return file.getvalue()


def _path(lines: np.ndarray) -> Path:
    codes = np.full(lines.shape[:2], Path.LINETO)
    codes[:, 0] = Path.MOVETO
    points = lines.astype(float)
    points[:, -1, 0] += 0.01  # a line of no length is not drawn
    return Path(points.reshape(-1, 2), codes.ravel())
