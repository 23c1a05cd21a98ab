"""What sample IDs look like, what R and spreadsheets do to them, and which column of a table holds them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables.text import UNDECODED

IID_NAMES = ("iid", "eid", "id")
"""In order of preference. UK Biobank's is `eid`."""
_AS_FLOAT = re.compile(r"\d+\.0+|\d(\.\d+)?e\+\d\d|\dE\+0\d")
"""A whole number as pandas, R or Excel writes it. Beyond this, Excel's exponents lose digits."""
_LEAST_ROUNDED = 1e11
"""Excel saves a number from here on with six digits."""
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])[ei]?ids?(_2)?$|^(s|sample|subject|participant|person|individual)s?(id)?$)|[a-z]I[Dd]$"
)


def restored(name: str) -> str:
    """100000 for 1e+05 or 100000.0."""
    if _AS_FLOAT.fullmatch(name) and (number := Decimal(name)) == int(number):
        return str(int(number))
    return name


def has_floats(names: Iterable[str]) -> bool:
    """A quick way to know that `restored` would change none."""
    text = "".join(names)
    return "." in text or "+" in text


def damaged(name: str) -> str:
    """The same for an ID, and for what is left of it once a spreadsheet has saved it."""
    if re.fullmatch(r"\d{12,99}|\d([.,]\d+)?E\+\d\d", name):
        number = float(name.replace(",", "."))
        if number >= _LEAST_ROUNDED:
            return f"{number:.5E}"
    return name.lstrip("0") if name.isdecimal() else re.sub(rf"(?:{UNDECODED}|[^\0-\x7f])+", "?", name)


def why_damaged(ours: str, theirs: str) -> str | None:
    """For two IDs that are the same when `damaged`, and None if they are just two IDs."""
    if ours.lstrip("0") == theirs.lstrip("0"):
        return "leading zeros were dropped, as Excel and R do; save the IDs as text"
    if "E+" in ours + theirs:
        return "Excel rounded long numbers; save the IDs as text"
    return "a file is not UTF-8; save it as CSV UTF-8" if re.search(UNDECODED, ours + theirs) else None


def is_named_like_ids(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def _form(name: str) -> str:
    """S0 for S12, 0 for any whole number, and nothing for a word."""
    if name.isdecimal() or re.fullmatch(r"\d[.,]\d+E\+\d\d", name):
        return "0"
    parts = re.match(r"(\D*)\d(.*)", name)
    return f"{parts[1]}0{re.sub(r'[A-Za-z0-9]', '', parts[2])}?" if parts else ""


class KnownIds:
    """Those of the genotypes, for recognising IDs among other cells."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._ids = {*ids, *map(restored, ids)} if has_floats(ids) else set(ids)

    def __contains__(self, cell: str) -> bool:
        return cell in self._ids or restored(cell) in self._ids

    @cached_property
    def _forms(self) -> set[str]:
        return set(map(_form, self._ids))

    def could_hold(self, cell: str) -> bool:
        """Whether a cell is written as these are, be it one of them or not."""
        return cell in self or (bool(cell) and _form(restored(cell)) in self._forms)

    def count(self, cells: Iterable[str]) -> int:
        """Of distinct ones."""
        return sum(cell in self for cell in set(cells))

    def may_fill(self, cells: Sequence[str]) -> bool:
        """From a column's first cells, of which a few may be repeated, empty or odd."""
        distinct = set(cells)
        return 2 * len(distinct) > len(cells) and 2 * sum(map(self.could_hold, distinct)) > len(cells)

    def column(self, columns: Mapping[str, Sequence[str]], source: object, remedy: str) -> str | None:
        """The one that holds them, if any. Stops if two that differ hold about as many."""
        counts = {name: self.count(cells) for name, cells in columns.items()}
        most = max(counts.values(), default=0)
        rivals = [name for name, count in counts.items() if 2 * count > most]
        named = [name for name in rivals if not name.startswith("column ")]
        if any(is_named_like_ids(name) or counts[name] == most for name in named):
            rivals = named  # R and pandas write row numbers with no name
        if any(columns[name] != columns[rivals[0]] for name in rivals):
            raise GwasError(f"{source}: the columns {few(rivals)} all hold IDs of the genotypes; {remedy}")
        return rivals[0] if rivals else None
