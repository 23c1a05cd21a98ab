"""How the lines of a table divide into rows and cells."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from gwas_mpi.errors import GwasError
from gwas_mpi.io.tables.text import lines_of

_BLANK = ' \t,;"\x1a'
"""What an empty row of a spreadsheet is made of, and the mark that ends a DOS file."""


def is_blank(line: str) -> bool:
    return not line.strip(_BLANK)


def split(line: str, delimiter: str, following: Iterable[str] = ()) -> list[str]:
    """The cells of a row, without their quotes. A quoted line break takes in some of the `following` lines."""
    if '"' not in line:
        return line.split(delimiter) if delimiter != " " else re.findall(r"[^ \t]+", line)

    def standard(text: str) -> str:
        """R's write.table escapes a quotation mark with a backslash."""
        if delimiter == " ":
            return text.strip(" \t").replace("\t", " ").replace('\\"', '""')
        return re.sub(rf'\\"(?!{delimiter}|$)', '""', text)

    return next(csv.reader(map(standard, chain([line], following)), delimiter=delimiter, skipinitialspace=True))


def header_names(line: str, delimiter: str, following: Iterable[str] = ()) -> list[str]:
    """Without the `#` that may begin a header. There are none if the line does not divide so."""
    try:
        names = [name.strip() for name in split(line, delimiter, (f" {text}" for text in following))]
    except csv.Error:
        return []
    if names and names[0].startswith("#"):
        first = names.pop(0).lstrip("# ")
        names = [first, *names] if first else names
    return names


@dataclass(frozen=True)
class Layout:
    path: Path
    delimiter: str
    """A space stands for any run of spaces and tabs."""
    names: list[str]
    """One for each column. It is empty for a spreadsheet's margin, and for the row names of R and pandas."""
    start: int
    """The lines above the first row."""
    is_ragged: bool = False
    """Whether it is a list, whose rows may have more cells than there are names, or fewer, and no # at their start."""

    def rows(self, wanted: Collection[int]) -> Iterator[tuple[int, str]]:
        """The number of each row's line, and the row as one line of standard CSV with all its cells.

        Blanks between cells become tabs. The cells that are not `wanted` may be emptied.
        """
        mark = self.separator
        width = len(self.names)
        lines = enumerate(islice(lines_of(self.path), self.start, None), self.start + 1)
        for number, line in lines:
            if is_blank(line) or (self.is_ragged and line.startswith("#")):
                continue
            plain = line if self.delimiter != " " or '"' in line else mark.join(line.split())
            if plain.count(mark) == width - 1 and ('"' not in line or self._has_plain_quotes(line)):
                yield number, plain
            elif cells := self._cells(number, line, (text for _, text in lines)):
                row = [""] * width
                for i in wanted:
                    row[i] = '"' + cells[i].replace('"', '""') + '"'
                yield number, mark.join(row)

    @property
    def separator(self) -> str:
        """Of the cells of `rows`."""
        return self.delimiter.replace(" ", "\t")

    def _has_plain_quotes(self, line: str) -> bool:
        return self.delimiter != " " and line.count('"') % 2 == 0 and '\\"' not in line and ' "' not in line

    def _cells(self, number: int, line: str, following: Iterator[str]) -> list[str]:
        """Of a row that has quotes or an odd width. A comment has none."""
        width = len(self.names)
        if line.startswith("#") and len(header_names(line, self.delimiter)) != width:
            return []

        def rest_of_row() -> Iterator[str]:
            """Lines that are rows in themselves show a stray quotation mark, which would swallow them."""
            for pair in pairwise(chain([line], following)):
                if all(len(split(text.replace('"', ""), self.delimiter)) == width for text in pair):
                    break
                yield " " + pair[1]
            raise csv.Error

        try:
            cells = split(line, self.delimiter, rest_of_row())
        except csv.Error:
            raise GwasError(f"{self.path}, line {number}: a quotation mark is opened but not closed") from None
        if self.delimiter == "\t" and len(cells) != width and len(words := header_names(line, " ")) == width:
            return words
        is_short = any(self.names[len(cells) :])
        if (is_short or any(cell.strip() for cell in cells[width:])) and not self.is_ragged:
            raise GwasError(f"{self.path}, line {number}: {len(cells)} columns, but the header has {width}")
        return cells + [""] * (width - len(cells))
