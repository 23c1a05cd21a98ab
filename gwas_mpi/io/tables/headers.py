"""Finding a table's header and its delimiter, among titles and comments."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gwas_mpi.io.tables.layout import Layout, header_names, is_blank
from gwas_mpi.io.tables.text import lines_of

_DELIMITERS = ("\t", ";", ",", " ")
"""In order of preference, since cells hold commas more often than semicolons."""
_HEAD_LINES = 100
"""The header is sought in so many that are not blank."""
_HEAD_CHARACTERS = 2**20
"""Or in those that hold this much, though in no fewer than `_LEAST_HEAD_LINES`, so that the search stays short."""
_LEAST_HEAD_LINES = 10


class _Row(NamedTuple):
    line: str
    """Its first."""
    cells: list[str]
    end: int
    """The number of its last line."""


class _Candidate(NamedTuple):
    """A row taken for the header."""

    layout: Layout
    below: list[str]
    is_comment: bool

    @property
    def fits(self) -> bool:
        return len(self.below) == len(self.layout.names)


def head_of(path: Path) -> list[str]:
    head = []
    n_filled = size = 0
    for line in lines_of(path):
        head.append(line)
        n_filled += not is_blank(line)
        size += len(line)
        if n_filled == _HEAD_LINES or (size > _HEAD_CHARACTERS and n_filled >= _LEAST_HEAD_LINES):
            break
    return head


def _rows(head: list[str], delimiter: str) -> Iterator[_Row]:
    number = 0

    def lines() -> Iterator[str]:
        nonlocal number
        while number < len(head):
            number += 1
            yield head[number - 1]

    for line in lines():
        if not is_blank(line):
            cells = header_names(line, delimiter, () if line.startswith("#") else lines())
            yield _Row(line, cells, number)


def _candidates(path: Path, head: list[str], delimiter: str) -> Iterator[_Candidate]:
    rows = list(_rows(head, delimiter))
    for i, (line, names, end) in enumerate(rows):
        if len(names) > 1 or delimiter == " ":
            below = [row for row in rows[i + 1 :] if not row.line.startswith("#")]
            layout = Layout(path, delimiter, [""] * _has_row_names(names, below, delimiter) + names, end)
            yield _Candidate(layout, below[0].cells if below else names, line.startswith("#"))


def _has_row_names(names: list[str], below: list[_Row], delimiter: str) -> bool:
    """R's write.table leaves them out of the header. Unquoted, a further comma is more likely a decimal one."""
    longer = [row.cells for row in below if len(row.cells) == len(names) + 1]
    if 2 * len(longer) <= len(below):
        return False
    return below[0].line.startswith('"') or (delimiter != "," and any(cells[-1] for cells in longer))


def find_layout(path: Path, keys: Collection[str]) -> Layout | None:
    """With the header that names one of `keys`, which are in lower case."""

    def doubt(candidate: _Candidate) -> tuple[bool, bool, int]:
        # A title, or a row from Idaho, may hold "ID" too. A header is as wide as the next line, and tends to begin so.
        begins_with_key = any(name.lower() in keys for name in candidate.layout.names[:2])
        return not candidate.fits, not begins_with_key, candidate.layout.start

    head = head_of(path)
    candidates = (candidate for delimiter in _DELIMITERS for candidate in _candidates(path, head, delimiter))
    found = [candidate for candidate in candidates if any(name.lower() in keys for name in candidate.layout.names)]
    return min(found, key=doubt).layout if found else None


def first_full_row(path: Path) -> Layout | None:
    """With the first row for its header that has a cell over most of the cells below, unlike a title."""
    head = head_of(path)
    *marked, spaced = (_first_full_row(path, head, delimiter) for delimiter in _DELIMITERS)
    return min(filter(None, marked), key=lambda layout: layout.start, default=spaced)


def _first_full_row(path: Path, head: list[str], delimiter: str) -> Layout | None:
    widths = [len(row.cells) for row in _rows(head, delimiter) if not row.line.startswith("#")]
    width = max(reversed(widths), key=widths.count, default=0)
    comment = None
    for candidate in _candidates(path, head, delimiter) if width > 1 else ():
        layout, below, is_comment = candidate
        is_full = 2 * sum(map(bool, layout.names)) >= sum(map(bool, below)) + bool(layout.names[0])
        if not (candidate.fits and len(below) == width and is_full):
            continue
        if is_comment:
            comment = layout
            continue
        has_numbers = any(re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", cell) for cell in layout.names)
        return comment if comment and comment.start == layout.start - 1 and has_numbers else layout
    return None


def list_layout(path: Path, number: int) -> Layout:
    """Of a list whose header is this line. A row may go on in free text, so only numbers can be its row names."""
    lines = islice(lines_of(path), number - 1, number + _HEAD_LINES)
    header = next(lines)
    rest = [line for line in lines if not line.startswith("#") and not is_blank(line)]
    delimiter = next((mark for line in (header, *rest[:1]) for mark in _DELIMITERS if mark in line.strip()), " ")
    names = header_names(header, delimiter)
    below = list(_rows(rest, delimiter))
    if _has_row_names(names, below, delimiter):
        firsts = [row.cells[0] for row in below if row.cells]
        is_counted = len(below) > 1 and firsts == [str(i + 1) for i in range(len(below))] and names[0].lower() != "fid"
        if is_counted or (rest[0].startswith('"') and all(map(str.isdecimal, firsts))):
            names = ["", *names]
    return Layout(path, delimiter, names, number, is_ragged=True)
