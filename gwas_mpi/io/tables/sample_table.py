"""Tables with one row a sample, matched with the genotypes by their IDs."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.io.tables.headers import find_layout, first_full_row
from gwas_mpi.io.tables.ids import IID_NAMES, KnownIds, is_named_like_ids
from gwas_mpi.io.tables.layout import Layout
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.table import MISSING, Table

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
        self._fid = by_key.get("fid")
        self.id_column = next((name for name in id_columns if name in self._place), None) or self._find_ids(known)
        self._id_columns = [self.id_column, *filter(None, [self._fid])]
        not_data = {*self._id_columns, *self._copies_of_ids(), *(by_key.get(key) for key in IID_NAMES)}
        self.names = [name for name in self.names if name not in not_data]
        if not self.names:
            raise GwasError(f"{path}: there are no columns besides the sample IDs")

    def _copies_of_ids(self) -> list[str]:
        first_rows = self.first_rows(FIRST_ROWS, [self.id_column, *filter(is_named_like_ids, self.names)])
        return [name for name, cells in first_rows.items() if cells == first_rows[self.id_column]]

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
    keys = [*IID_NAMES, *(name.lower() for name in id_columns)]
    layout = find_layout(path, keys)
    # A row from Idaho holds "ID", beside an ID.
    if layout and ("ID" not in layout.names or not _is_row(layout.names, known)):
        return layout
    first = first_full_row(path)
    if layout and (not first or first.start >= layout.start):
        return layout
    if not first:
        raise GwasError(f"{path}: no header line or row of data was found")
    cells = first.names
    if not _is_row(cells, known):
        return first
    unnamed = replace(first, names=[""] * len(cells), start=first.start - 1)
    columns = list(Table(unnamed).first_rows(FIRST_ROWS).values())
    has_fid = len(cells) > 2 and known.may_fill(columns[1]) and 2 * known.count(columns[1]) >= known.count(columns[0])
    names = ["FID", "IID"] if has_fid or (len(cells) > 2 and not known.may_fill(columns[0])) else ["IID"]
    values = columns[len(names) :]
    return replace(unnamed, names=[*names, *(f"{stem}{i + 1}" if any(own) else "" for i, own in enumerate(values))])


def _is_row(cells: Sequence[str], known: KnownIds) -> bool:
    """Whether these are data. A header's names may be numbers too, as UK Biobank's are, but not its first."""
    if not cells[0] or cells[0].lower() == "fid" or is_named_like_ids(cells[0]):
        return False
    if any(cell in known and (i == 0 or not cell.isdecimal()) for i, cell in enumerate(cells[:2])):
        return True
    is_value = (cell.lower() in MISSING or re.fullmatch(r"[-+\d.,eE]*\d", cell) for cell in cells[2:] or cells[1:])
    return all(is_value) and any(re.search(r"\d", cell) for cell in cells[: min(2, len(cells) - 1)])
