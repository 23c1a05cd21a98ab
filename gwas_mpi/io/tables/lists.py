"""Lists of samples and of variants: one a line, many on a line, or a column of a table."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.io.tables.headers import list_layout
from gwas_mpi.io.tables.ids import IID_NAMES, KnownIds, is_named_like_ids, restored
from gwas_mpi.io.tables.layout import is_blank
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.table import Table
from gwas_mpi.io.tables.text import lines_of

VARIANT_NAMES = ("rsid", "snp", "variant", "variant_id", "id", "markername")
"""Of a column of variant IDs, in order of preference."""
_NOTE = re.compile(r'(^|[\s,;"])#.*|#\s.*')
_WORD = re.compile(r'[^\s,;"]+')
_GAP = r'[\s,;"]+'
_RANGE = re.compile(rf"(?i)(^|{_GAP})(chr)?(\d\d?|[XYM]|XY|MT)({_GAP}\d+({_GAP}\d+({_GAP}|$)|$)|:[\d,]+-\d)")
"""A chromosome with a start and an end, or with a position alone."""


def _entries(path: Path) -> list[tuple[int, str]]:
    """The lines that hold more than a note, without it and with their numbers."""
    lines = (_NOTE.sub("", line) if "#" in line else line for line in lines_of(path))
    return [(number, line) for number, line in enumerate(lines, 1) if not is_blank(line)]


def _line_above(path: Path, number: int) -> tuple[int, str]:
    """The nearest that is not blank, with its number; or an empty one."""
    above = enumerate(islice(lines_of(path), number - 1), 1)
    return max((pair for pair in above if not is_blank(pair[1])), default=(0, ""))


def _column(table: Table, name: str) -> list[str]:
    return [_NOTE.sub("", cell).strip() for cell in table.labels(name)]


def read_sample_list(path: Path, samples: Samples) -> np.ndarray:
    """Which of `samples` a file lists. It may list none of them, but not IDs of another form."""
    known = KnownIds(samples.iid)
    rows = {number: _WORD.findall(line) for number, line in _entries(path)}
    first = _first_row(rows, known)
    if first is None:
        return _of_another_form(path, list(rows.values()), samples)
    listed = None
    number, line = _line_above(path, first)
    if _is_header(line):
        layout = list_layout(path, number)
        if len(layout.names) >= max(2, len(set(filter(known.could_hold, rows[first])))):
            listed = _under_header(Table(layout), known)
    if listed is None:
        listed = _without_header(path, [row for number, row in rows.items() if number >= first], samples, known)
    return samples.locate(_as_samples(path, listed)) >= 0


def _first_row(rows: dict[int, list[str]], known: KnownIds) -> int | None:
    """The number of the first line with an ID. A title may hold a number, and where IDs are words so is a heading."""
    is_headed = False
    for number, row in rows.items():
        if any(word in known and (i < 2 or is_headed or not word.isdecimal()) for i, word in enumerate(row)):
            return number
        if any(map(_is_heading, row)):
            is_headed = True
        elif any(map(known.could_hold, row if is_headed else row[:2])):
            return number
    return None


def _is_heading(word: str) -> bool:
    return word.lower() == "fid" or is_named_like_ids(word)


def _is_header(line: str) -> bool:
    """A comment must begin with a heading. R quotes its own, such as x and V1."""
    words = _WORD.findall(line.lstrip("#"))
    return line.startswith('"') or any(map(_is_heading, words[:1] if line.startswith("#") else words))


def _under_header(table: Table, known: KnownIds) -> list[tuple[str, str]] | None:
    """Pairs of FID and IID; or None if the line above the IDs is a title after all."""
    table.load(table.names)
    columns = {name: _column(table, name) for name in table.names}
    fid = next((columns.pop(name) for name in table.names if name.lower() == "fid"), None)
    name = next((name for key in IID_NAMES[:2] for name in columns if name.lower() == key), None)
    if not name or not any(map(known.could_hold, columns[name])):
        named = {name: cells for name, cells in columns.items() if is_named_like_ids(name) and known.count(cells)}
        if not named and "V2" in columns and known.may_fill(columns["V2"]):
            named = {"V2": columns["V2"]}  # as R heads the IIDs of a .fam
        name = known.column(named or columns, table.path, "head the right one IID")
        name = name or next((name for name in columns if is_named_like_ids(name)), None)
    if not name or not known.may_fill(list(set(filter(None, columns[name])))):
        return None
    return [pair for pair in zip(fid or [""] * len(columns[name]), columns[name], strict=True) if pair[1]]


def _without_header(path: Path, rows: list[list[str]], samples: Samples, known: KnownIds) -> list[tuple[str, str]]:
    """Pairs of FID and IID, from rows of `IID ...` or `FID IID ...`, or of IDs alone."""
    wide = [row for row in rows if len(row) > 1]
    matched = [(restored(row[0]), restored(row[1])) for row in wide if row[1] in known]
    own_pairs = set(zip(samples.fid, samples.iid, strict=True)) if samples.fid and matched else set()
    has_fids = 2 * sum(fid == iid or (fid, iid) in own_pairs for fid, iid in matched) > len(matched)
    n_first, n_second = (known.count(row[i] for row in wide) for i in range(2))
    if _is_all_ids(rows, known, has_fids, may_be_pair=not samples.fid):
        return [("", word) for row in rows for word in row]
    is_second = has_fids or 2 * n_second >= n_first
    # Numbered families cannot be told from numbered samples, unless the genotypes have families of their own.
    can_tell = len(set(samples.fid or ())) > 1 or not all(row[0].isdecimal() for row in wide)
    if is_second and not has_fids and can_tell and 2 * n_first > len(wide):
        raise GwasError(
            f"{path}: both columns hold IDs of the genotypes, but the first is not their FID; "
            "put one ID on each line, or head the right column IID"
        )
    pairs = []
    for row in rows:
        if len(row) > 1 and known.could_hold(row[1]) and (is_second or not known.could_hold(row[0])):
            pairs.append((row[0], row[1]))
        else:
            pairs.append(("", next((word for word in row if known.could_hold(word)), row[0])))
    return pairs


def _is_all_ids(rows: list[list[str]], known: KnownIds, has_fids: bool, may_be_pair: bool) -> bool:
    """Whether the IDs run along the lines. Unless the genotypes' FIDs rule it out, two numbers `may_be_pair`."""
    words = [word for row in rows for word in row]
    n_ids = len(set(filter(known.could_hold, words)))
    if len(rows) > 1:
        is_paired = all(len(row) == 2 for row in rows)
        return not has_fids and not is_paired and known.count(row[0] for row in rows) > 0 and n_ids >= 0.9 * len(words)
    if len(words) == 2:
        return not has_fids and words[0] in known and not (may_be_pair and words[0].isdecimal())
    is_of_fam = len(words) == 6 and {*words[4:]} <= {"-9", "0", "1", "2"}
    return not is_of_fam and 2 * n_ids > len(words)


def _of_another_form(path: Path, rows: list[list[str]], samples: Samples) -> np.ndarray:
    """A header alone lists nobody. FID and IID may still match the FID_IID of a BGEN, or the reverse."""
    if rows and not any(re.search(r"\d", word) for word in rows[0]):
        rows = rows[1:]
    if not rows:
        return np.zeros(len(samples), bool)
    return samples.find_in(_as_samples(path, [(row[0], row[1]) if len(row) > 1 else ("", row[0]) for row in rows])) >= 0


def _as_samples(path: Path, pairs: Sequence[tuple[str, str]]) -> Samples:
    has_fids = all(fid for fid, _ in pairs)
    distinct = dict.fromkeys(pair if has_fids else ("", pair[1]) for pair in pairs)
    return Samples(str(path), [iid for _, iid in distinct], [fid for fid, _ in distinct] if has_fids else None)


@dataclass(frozen=True)
class VariantList:
    ids: set[str]
    odd_words: set[str] = field(default_factory=set)
    """Those of the lines that look like ranges or positions. Only the genotypes can show that they are IDs."""
    example: str = ""
    """Of such a line."""


def read_variant_list(path: Path) -> VariantList:
    """The column that a header names, or else every word."""
    entries = _entries(path)
    if not entries:
        return VariantList(set())
    width = len(list_layout(path, entries[0][0]).names)
    for number, line in filter(all, [entries[0], _line_above(path, entries[0][0])]):
        table = Table(list_layout(path, number), may_be_empty=True)
        named = [name for key in VARIANT_NAMES for name in table.names if name.lower() == key]
        if named and len(table.names) > 1 and (len(table.names) == width or not line.startswith("#")):
            return VariantList(set(_column(table, named[0])) - {""})
    ranges = [line.strip() for _, line in entries if not line.isalnum() and _is_range(line)]
    return VariantList(_words(line for _, line in entries), _words(ranges), " ".join("".join(ranges[:1]).split()))


def _is_range(line: str) -> bool:
    return bool(_RANGE.search(line.rstrip())) and not re.search(r"\brs\d", line)


def _words(lines: Iterable[str]) -> set[str]:
    """An ID may itself hold commas, as 1:100:A:C,T does, or semicolons, as rs1;rs2 does."""
    words = {word for line in lines for word in line.replace('"', " ").split()}
    parts = {part for mark in ",;" for word in words if mark in word for part in word.split(mark)}
    return words | parts - {""}
