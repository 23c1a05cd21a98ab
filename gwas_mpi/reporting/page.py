"""The page: one file that needs nothing else. Beyond a few traits, each is compressed until it is opened."""

import base64
import functools
import json
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import deflate
import jinja2
from markupsafe import Markup, escape

from gwas_mpi import __version__
from gwas_mpi.core.records import Counted
from gwas_mpi.io.results.record import counts_of
from gwas_mpi.options import COMMANDS
from gwas_mpi.options.base import Files, Paths, flag
from gwas_mpi.reporting import attrition, words
from gwas_mpi.reporting.chapter import Chapter, Note
from gwas_mpi.reporting.drawing import Drawing
from gwas_mpi.reporting.genome_plots import MAF_COLOURS, loci_of_traits
from gwas_mpi.reporting.svg import to_svg

ASSETS = Path(__file__).parent / "assets"
_UNCOMPRESSED_TRAITS = 8
_OVERVIEW_TRAITS = 30
_ROWS_IN_ALL = 50_000
"""The traits share these among their tables, so that the page stays small. The files have every row."""


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(ASSETS)
    found = jinja2.Environment(loader=loader, autoescape=True, auto_reload=False, trim_blocks=True, lstrip_blocks=True)
    found.filters |= {"number": words.number, "p": _p_value, "counted": words.counted}
    found.filters |= {"place": words.place, "name": words.name, "coded": _coded}
    found.globals |= {"maf_colours": MAF_COLOURS, "minus_log": lambda p: -math.log10(p)}
    return found


class Page:
    def __init__(
        self, title: str, records: Sequence[Mapping[str, Any]], n_traits: int, hit_p: float, r2: float, n_ld: int
    ) -> None:
        """`records` are those of run.json, the latest first. LD was measured in `n_ld` samples."""
        self._shared = {"hit_p": -math.log10(hit_p), "r2": r2, "n_ld": n_ld}
        self._shared["most_rows"] = max(20, min(1000, _ROWS_IN_ALL // max(n_traits, 1)))
        self._title = title
        self._records = records
        self._compresses = n_traits > _UNCOMPRESSED_TRAITS
        counts = next((counts_of(record) for record in records if record["command"] in ("run", "test")), [])
        self._dropped = attrition.by_trait(counts)
        of_samples = [count.n for count in counts if count.of is Counted.SAMPLES]
        self._n_samples = of_samples[-1] if of_samples else None

    def chapter(self, index: int, stem: str, chapter: Chapter, pictures: Mapping[str, str]) -> str:
        """`pictures` has the SVG of each figure, and `stem` starts their file names."""

        def figure(kind: str) -> Markup:
            return _figure(f"{stem}.{kind}", chapter.figures[kind], pictures[kind])

        template = _templates().get_template("trait.html")
        dropped = self._dropped.get(chapter.name, [])
        body = template.render(
            self._shared, c=chapter, id=f"t{index}", dropped=dropped, n_samples=self._n_samples, figure=figure
        )
        if not self._compresses:
            return f'<article id="t{index}">{body}</article>\n'
        packed = base64.b64encode(deflate.gzip_compress(body.encode(), 6)).decode()
        return f'<article id="t{index}"><script type="application/gzip">{packed}</script></article>\n'

    def overview(self, chapters: Sequence[Chapter]) -> Drawing | None:
        """The loci of the traits that have most, if several have any."""
        placed = [c for c in chapters if c.loci and c.spans]
        most = set(sorted(range(len(placed)), key=lambda t: -len(placed[t].loci))[:_OVERVIEW_TRAITS])
        shown = [chapter for t, chapter in enumerate(placed) if t in most]
        if len(shown) < 2:
            return None
        return loci_of_traits([(c.name, c.loci) for c in shown], [c.spans for c in shown])

    def whole(
        self, chapters: Sequence[Chapter], parts: Iterable[str], overview: Drawing | None, notes: Sequence[Note]
    ) -> Iterator[str]:
        """The page in pieces. `parts` are the results of `chapter`."""
        commands = []
        for record in reversed(self._records):
            seconds = record.get("seconds", {})
            elapsed = seconds.get("Total", sum(seconds.values()))
            lines = list(attrition.lines_of(counts_of(record)))
            commands.append({**record, "line": _command_line(record), "lines": lines, "elapsed": elapsed})
        template = _templates().get_template("page.html")
        return template.generate(
            self._shared,
            title=self._title,
            version=__version__,
            chapters=chapters,
            parts=map(Markup, parts),
            overview=overview and _figure("loci", overview, to_svg(overview)),
            n_in_overview=_OVERVIEW_TRAITS,
            sizes=[chapter.summary["n"] for chapter in chapters if "n" in chapter.summary],
            notes=notes,
            commands=commands,
            asset=lambda name: Markup((ASSETS / name).read_text(encoding="utf-8")),
        )


def _figure(name: str, drawing: Drawing, picture: str) -> Markup:
    tips = json.dumps(drawing.tips, ensure_ascii=False, separators=(",", ":"))
    frame = Markup('<figure data-name="{}" data-tips="{}" style="max-width:{}px">{}</figure>')
    return frame.format(name, tips, round(1.15 * drawing.width), Markup(picture))


def _p_value(neg_log_10: float) -> Markup:
    return Markup(words.p_value(neg_log_10, lambda exponent: f"<sup>{words.number(exponent, 'd')}</sup>"))


def _coded(text: str) -> Markup:
    """With options and `commands` set as code."""
    return Markup(re.sub(r"`([a-z -]+)`|(?<!\S)(--[a-z][a-z0-9-]*)", r"<code>\1\2</code>", str(escape(text))))


def _command_line(record: Mapping[str, Any]) -> str:
    """With the options that differ from their defaults."""
    groups = COMMANDS[record["command"]].groups if record["command"] in COMMANDS else ()
    declared = {name: item for group in groups for name, item in group.__dataclass_fields__.items()}
    parts = ["gwas-mpi", record["command"]]
    for name, value in record["options"].items():
        value = tuple(value) if isinstance(value, list) else value
        if name in declared and name != "quiet" and value not in (declared[name].default, None):
            values = value if isinstance(value, tuple) else (value,)
            if isinstance(value, tuple) and declared[name].type not in (Files, Paths):  # each file repeats the flag
                values = (",".join(map(str, value)),)
            parts += [flag(name) if one is True else f"{flag(name)} {shlex.quote(str(one))}" for one in values]
    return " ".join(parts)
