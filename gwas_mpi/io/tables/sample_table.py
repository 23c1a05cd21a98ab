"""Tables with one row a sample, matched with the genotypes by their IDs."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.io.tables.headers import find_layout, first_full_row
from gwas_mpi.io.tables.ids import IID_NAMES, KnownIds, is_named_like_ids
from gwas_mpi.io.tables.layout import Layout, is_blank
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.table import MISSING, Table
from gwas_mpi.io.tables.text import lines_of

FIRST_ROWS = 200
"""These tell which columns may hold IDs."""
_MOST_CANDIDATES = 8
"""Of those, only the likeliest are read whole, since a wide table may have thousands with whole numbers."""
_REMEDY = "name the right one with --id-column"


class SampleTable(Table):
    """`names` leaves out the ID columns."""

    def __init__(self, path: Path, samples: Samples, id_columns: Sequence[str] = (), stem: str = "PHENO") -> None:
        """The IDs are in the first of `id_columns` that it has, or else in the column that holds those of `samples`.

        Where there is no header, the other columns are numbered after `stem`, as PLINK does.
        """
        self._samples = samples
        self._id_columns: list[str] = []
        known = KnownIds(samples.iid)
        super().__init__(_layout(path, known, id_columns, "PC" if ".eigenvec" in path.suffixes else stem))
        by_key = {name.lower(): name for name in self.names}
        self._fid = by_key.get("fid") or ("id_2" in by_key and by_key.get("id_1")) or None  # as in a .sample file
        self.id_column = next((name for name in id_columns if name in self._place), None) or self._find_ids(known)
        self._id_columns = [self.id_column, *filter(None, [self._fid])]
        not_data = {*self._id_columns, *self._copies_of_ids()}
        if self.id_column.lower() not in IID_NAMES:  # a column named so then has row numbers, or other IDs
            not_data.update(by_key[key] for key in IID_NAMES if key in by_key)
        self.names = [name for name in self.names if name not in not_data]
        if not self.names:
            raise GwasError(f"{path}: there are no columns besides the sample IDs")

    def _copies_of_ids(self) -> list[str]:
        first_rows = self.first_rows(
            FIRST_ROWS, [self.id_column, *self.names[:2], *filter(is_named_like_ids, self.names)]
        )
        return [name for name, cells in first_rows.items() if cells == first_rows[self.id_column] and len(cells) > 1]

    def _find_ids(self, known: KnownIds) -> str:
        named = next((name for key in IID_NAMES for name in self.names if name.lower() == key), None)
        if named and named.lower() != "id" and known.count(self.first_rows(FIRST_ROWS, [named])[named]):
            return named
        first_rows = self.first_rows(FIRST_ROWS)
        candidates = [name for name, cells in first_rows.items() if name != self._fid and known.may_fill(cells)]
        if named and set(candidates) <= {named}:
            return named
        candidates.sort(key=lambda name: (not is_named_like_ids(name), -known.count(first_rows[name])))
        candidates = list(dict.fromkeys(filter(None, [named, *candidates])))[:_MOST_CANDIDATES]
        found: str | None = candidates[0] if candidates else None
        if len(candidates) > 1:
            self.load(candidates)
            columns = {name: self.labels(name) for name in candidates}
            if named and named.lower() != "id" and known.count(columns[named]):
                return named
            found = known.column(columns, self.path, _REMEDY)
        others = [name for name in self.names if name != found and is_named_like_ids(name)]
        others = [name for name in others if 2 * len(set(first_rows[name])) > len(first_rows[name])]
        # Row numbers match samples that are numbered, and a shifted row puts its ID under no name.
        if found and found not in self.names and (named or (others and _counts_rows(first_rows[found]))):
            raise GwasError(
                f"{self.path}: the genotypes' IDs are not in {named or others[0]}, but in {found}, which has no name "
                f"and may number the rows; correct the IDs, or pass --id-column '{found}'"
            )
        if not (found := found or named or next(iter(others), None)):
            raise GwasError(
                f"{self.path}: no column holds IDs like those of {self._samples.source}, such as "
                f"{self._samples.iid[0]}; head the IDs with IID, or {_REMEDY}"
            )
        return found

    def load(self, names: Iterable[str]) -> None:
        super().load([*self._id_columns, *names])

    @cached_property
    def rows(self) -> np.ndarray:
        """Each genotyped sample's row, or -1."""
        own = Samples(str(self.path), self.labels(self.id_column), self.labels(self._fid) if self._fid else None)
        return self._samples.find_in(own)


def _counts_rows(cells: Sequence[str]) -> bool:
    """Rows may have been sorted or left out since they were numbered."""
    return all(cell.isdecimal() for cell in cells) and min(map(int, cells)) < FIRST_ROWS


def _layout(path: Path, known: KnownIds, id_columns: Sequence[str], stem: str) -> Layout:
    keyed = find_layout(path, [*IID_NAMES, *(name.lower() for name in id_columns)])
    if keyed and keyed.delimiter != " " and "ID" not in keyed.names:
        return keyed
    first = first_full_row(path)
    is_headed = first and not _is_row(first.names, known)
    # "ID" may be a word of a title or of another name, or be Idaho.
    is_word = keyed and keyed.delimiter == " " and is_headed and "iid" not in map(str.lower, keyed.names)
    is_value = keyed and first and first.start <= keyed.start and _is_row(keyed.names, known)
    if keyed and not is_word and not is_value:
        return keyed
    if not first:
        raise GwasError(f"{path}: no header line or row of data was found")
    return first if is_headed else _with_plinks_names(first, known, stem)


def _is_row(cells: Sequence[str], known: KnownIds) -> bool:
    """Whether these are data. A header's names may be numbers too, as UK Biobank's are, but not its first."""
    if len(cells) < 2 or not cells[0] or cells[0].lower() == "fid" or is_named_like_ids(cells[0]):
        return False
    if cells[0] in known or (cells[1] in known and not cells[1].isdecimal()):
        return True
    is_value = (cell.lower() in MISSING or re.fullmatch(r"[-+\d.,eE]*\d", cell) for cell in cells[2:] or cells[1:])
    return all(is_value) and any(map(known.could_hold, cells[: min(2, len(cells) - 1)]))


def _with_plinks_names(first: Layout, known: KnownIds, stem: str) -> Layout:
    """For a table whose `first` row is of data, after the IID or the FID and IID."""
    width = len(first.names)
    unnamed = replace(first, names=[""] * width, start=first.start - 1)
    if any(not is_blank(line) and line[0] != "#" for line in islice(lines_of(first.path), unnamed.start)):
        raise GwasError(f"{first.path}, line {first.start}: {width} columns, but the header above has another number")
    columns = list(Table(unnamed).first_rows(FIRST_ROWS).values())
    left, right = columns[:2]
    is_right_ids = (
        known.may_fill(right) and len(set(right)) == len(right) and 2 * known.count(right) >= known.count(left)
    )
    names = ["FID", "IID"] if width > 2 and (is_right_ids or not known.may_fill(left)) else ["IID"]
    if len(names) == 1 and not known.could_hold(left[0]):
        return first  # a header after all, with numbers for names
    values = columns[len(names) :]
    return replace(unnamed, names=[*names, *(f"{stem}{i + 1}" if any(own) else "" for i, own in enumerate(values))])
