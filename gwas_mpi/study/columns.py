"""The columns of users' tables as numbers and categories, over the genotyped samples."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.core.codes import is_code, suspected_codes
from gwas_mpi.errors import GwasError
from gwas_mpi.io.tables.numbers import NUMBER
from gwas_mpi.io.tables.sample_table import SampleTable
from gwas_mpi.io.tables.table import require
from gwas_mpi.options.base import whole_names

log = logging.getLogger(__name__)
_NULLS = ("null", "\\n", "#null!", "#value!", "#div/0!", "#ref!", "#num!")
"""What databases and spreadsheets write for no value, in lower case."""
_FEW_LEVELS = 10
"""A covariate with no more values than this is probably of categories."""
_RARELY = 0.05
"""The most samples whose sex is PLINK's 0, for unknown."""


class Missing:
    """The codes of `--missing`, each for every column or, as NAME:CODE, for one. NA says that the rest are data."""

    def __init__(self, given: Sequence[str], columns: Sequence[str]) -> None:
        self.shared: list[str] = []
        self._own: dict[str, list[str]] = {}
        for item in whole_names(given, columns):
            name = max((name for name in columns if item.startswith(f"{name}:")), key=len, default=None)
            if name:
                self._own.setdefault(name, []).append(item[len(name) + 1 :])
            elif re.match(r".*[^\W\d].*:.", item):
                require([item.rpartition(":")[0]], columns, "--missing", "the input")
            else:
                self.shared.append(item)

    def of(self, name: str) -> list[str]:
        return [*self.shared, *self._own.get(name, ())]

    def is_vouched_for(self, name: str) -> bool:
        return "NA" in map(str.upper, self.of(name))


@dataclass(frozen=True)
class Categories:
    levels: list[str]
    level: np.ndarray
    """Each sample's, as a float that is NaN where missing."""


@dataclass(frozen=True)
class Column:
    """Arrays run over the genotyped samples, and are NaN for those that are not in the table."""

    table: SampleTable
    name: str
    missing: Missing

    def __str__(self) -> str:
        return f"{self.table.path}: {self.name}"

    def cells(self) -> pa.Array:
        """With null where missing."""
        rows = self.table.rows
        return self.table.text(self.name, self.missing.of(self.name)).take(pa.array(rows, mask=rows < 0))

    def is_text(self) -> bool:
        """Whether it is mostly words, and is not many numbers beside a word or two."""
        cells = self.table.text(self.name, self.missing.of(self.name)).drop_null()
        is_number = pc.match_substring_regex(cells, NUMBER)
        if not len(cells) or pc.mean(is_number).as_py() >= 0.5:
            return False
        n_numbers = len(pc.unique(cells.filter(is_number)))
        return n_numbers <= max(2, len(pc.unique(cells)) - n_numbers)

    def numbers(self, is_covariate: bool = False) -> np.ndarray:
        if_words = f", or --categorical '{self.name}' if these are categories" if is_covariate else ""
        values = self._aligned(self.table.numbers(self.name, self.missing.of(self.name), if_words))
        if plain := self._plain_codes():
            own = [code for code in self.missing.of(self.name) if code not in plain]
            before = self._aligned(self.table.numbers(self.name, own))
            levels = np.unique(values[~np.isnan(values)])
            if len(levels) == 1 or (is_covariate and len(levels) < _FEW_LEVELS):
                self._refuse_lost_category(np.isnan(values) & ~np.isnan(before), levels.tolist())
        return values

    def _aligned(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.table.rows >= 0, values[self.table.rows], np.nan)

    def _plain_codes(self) -> list[str]:
        """Those for every column that may well be a category in one, such as 0."""
        return [code for code in self.missing.shared if re.fullmatch(r"\d+(\.0*)?", code) and not is_code(float(code))]

    def _refuse_lost_category(self, is_lost: np.ndarray, levels_left: list[float] | list[str]) -> None:
        is_unknown_sex = levels_left in ([1, 2], ["1", "2"]) and is_lost.sum() < _RARELY * (self.table.rows >= 0).sum()
        if is_lost.any() and not is_unknown_sex:
            code = self._plain_codes()[0]
            raise GwasError(
                f"{self}: --missing {code} takes a whole category, of {is_lost.sum():,} samples; name the columns in "
                f"which it means missing, as --missing='NAME:{code}'"
            )

    def refuse_codes(self, values: np.ndarray, may_be_binary: bool = False) -> None:
        """Stops if some of its `values` look like codes for a missing one."""
        if codes := suspected_codes(values, may_be_binary):
            self._doubt([f"{code:.12g}" for code in codes], int(np.isin(values, codes).sum()), "a measurement")

    def _doubt(self, codes: Sequence[str], count: int, otherwise: str) -> None:
        found = f"{self} is {' or '.join(codes)} for {count:,} samples, apart from its other values"
        if not self.missing.is_vouched_for(self.name):
            own = ",".join(f"{self.name}:{code}" for code in codes)
            raise GwasError(
                f"{found}; pass --missing={','.join(codes)} if that means missing, or --missing='{own}' if so in this "
                f"column alone, or --missing='{self.name}:NA' if it is {otherwise}"
            )
        log.warning("%s; it is taken as %s, as --missing says", found, otherwise)

    def categories(self) -> Categories:
        """In the order of their text. 1.0 is 1."""
        written = self.table.text(self.name).take(pa.array(self.table.rows, mask=self.table.rows < 0))
        encoded = pc.dictionary_encode(_without_zero_decimals(written))
        spellings = encoded.dictionary.to_pylist()
        codes = _without_zero_decimals(pa.array(self.missing.of(self.name), pa.string())).to_pylist()
        levels = sorted(spelling for spelling in spellings if spelling.lower() not in map(str.lower, codes))
        place = {level: i for i, level in enumerate(levels)}
        index = encoded.indices.fill_null(-1).to_numpy()
        level = np.array([*(place.get(spelling, np.nan) for spelling in spellings), np.nan])[index]
        is_lost = np.isin(index, [i for i, spelling in enumerate(spellings) if spelling in self._plain_codes()])
        self._refuse_lost_category(is_lost, levels)
        self._refuse_two_spellings(levels)
        if odd := _codes_among(levels):
            self._doubt(odd, int(np.isin(level, [place[code] for code in odd]).sum()), "a category")
        return Categories(levels, level)

    def _refuse_two_spellings(self, levels: list[str]) -> None:
        seen: dict[str, str] = {}
        for level in levels:
            earlier = seen.setdefault(unicodedata.normalize("NFKC", level).casefold().rstrip("."), level)
            if earlier != level:
                raise GwasError(f"{self} has both {earlier!r} and {level!r}; spell each category one way")


def _without_zero_decimals(cells: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(cells, r"^(-?\d+)[.,]0+$", r"\1")


def _codes_among(levels: Sequence[str]) -> list[str]:
    """Words for no value; and negative numbers, unless they are the low end of a scale."""
    negative = [level for level in levels if re.fullmatch(r"-\d+", level)]
    is_scale = len(levels) == 2 or all(str(int(level) + 1) in levels for level in negative)
    is_coded = not is_scale or any(is_code(int(level)) and str(int(level) + 1) not in levels for level in negative)
    return [level for level in levels if level.lower() in _NULLS or (is_coded and level in negative)]


class Columns:
    """Those of some tables, by name. One that is in several must be the same in each."""

    def __init__(self, tables: Sequence[SampleTable], missing: Missing) -> None:
        self.tables = tables
        self._missing = missing
        self._tables_of: dict[str, list[SampleTable]] = {}
        for table in tables:
            for name in table.names:
                self._tables_of.setdefault(name, []).append(table)
        self.names = list(self._tables_of)

    def __contains__(self, name: str) -> bool:
        return name in self._tables_of

    def __str__(self) -> str:
        return " with ".join(str(table.path) for table in self.tables)

    def require(self, names: Sequence[str], option: str) -> None:
        require(names, self.names, option, self)

    def named(self, given: Sequence[str], option: str) -> list[str]:
        """The columns that an option lists."""
        names = list(dict.fromkeys(whole_names(given, self.names)))
        self.require(names, option)
        return names

    def of(self, table: SampleTable, names: Iterable[str]) -> list[str]:
        """Those of `names` that are to be read from this table."""
        return [name for name in names if table in self._tables_of.get(name, ())]

    def __getitem__(self, name: str) -> Column:
        first, *others = (Column(table, name, self._missing) for table in self._tables_of[name])
        for other in others:
            if not other.cells().equals(first.cells()):
                raise GwasError(f"{first.table.path} and {other.table.path} each have their own {name}; rename one")
        return first
