"""Tables as people save and type them. Only the columns that are asked for are parsed and held."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables import numbers
from gwas_mpi.io.tables.headers import find_layout
from gwas_mpi.io.tables.layout import Layout, split
from gwas_mpi.io.tables.text import UNDECODED, first_unparsed

MISSING = ("", ".", "na", "nan", "n/a", "#n/a", "#na", "<na>")
"""In lower case, as R, pandas, PLINK and spreadsheets write it."""
_RUN_CHARACTERS = 2**21
"""Of rows that are parsed at a time."""
_RUNS_JOINED = 16
"""A wide table's run has few rows, and apart they would take more memory than their cells."""


class Table:
    """Cells stay text until `numbers` is asked for a column. `load` reads many columns in one pass."""

    def __init__(self, layout: Layout, may_be_empty: bool = False) -> None:
        self.path = layout.path
        self.names = [name for name in dict.fromkeys(layout.names) if name]
        self._layout = layout
        self._may_be_empty = may_be_empty
        self._place = {name or f"column {i + 1}": i for i, name in enumerate(layout.names)}
        self._cells: dict[str, pa.ChunkedArray] = {}
        self.line_numbers = np.zeros(0, np.int64)
        """Of each row, once a column is loaded."""

    @staticmethod
    def headed(path: Path, keys: Sequence[str], may_be_empty: bool = False) -> "Table":
        """Whose header is the line that names one of `keys`."""
        if not (layout := find_layout(path, keys)):
            raise GwasError(f"{path}: no header line was found; it must name a column {' or '.join(keys).upper()}")
        return Table(layout, may_be_empty)

    def require(self, names: Sequence[str], option: str) -> None:
        """Stops unless every one of `names` is a column."""
        require(names, self.names, option, self.path)

    def load(self, names: Iterable[str]) -> None:
        names = [name for name in dict.fromkeys(names) if name not in self._cells]
        if not names:
            return
        counts = Counter(self._layout.names)
        if repeated := [name for name in names if counts[name] > 1]:
            raise GwasError(f"{self.path}: more than one column is named {few(repeated)}")
        runs = self._runs([self._place[name] for name in names])
        parts = []
        while some := list(islice(runs, _RUNS_JOINED)):
            parts.append(pa.concat_tables(some).combine_chunks())
        if not parts and not self._may_be_empty:
            raise GwasError(f"{self.path}: there are no rows below the header")
        for i, name in enumerate(names):
            self._cells[name] = pa.chunked_array([chunk for part in parts for chunk in part[i].chunks], pa.string())
        if parts:
            self.line_numbers = np.concatenate([part["line"].to_numpy() for part in parts])

    def first_rows(self, count: int, names: Sequence[str] | None = None) -> dict[str, list[str]]:
        """Of these columns or of all, with a name such as `column 1` for one without. A wide table gives fewer."""
        names = list(self._place if names is None else dict.fromkeys(names))
        places = [self._place[name] for name in names]
        run = next(_in_runs(islice(self._layout.rows(places), count)), [])
        rows = [split(line, self._layout.separator) for _, line in run]
        return {name: [row[i].strip() for row in rows if i < len(row)] for name, i in zip(names, places, strict=True)}

    def _runs(self, places: list[int]) -> Iterator[pa.Table]:
        """These columns of some rows at a time, and then their `line`."""
        keys = [str(place) for place in places]
        all_keys = [str(place) for place in range(len(self._layout.names))]
        reading = pyarrow.csv.ReadOptions(column_names=all_keys, use_threads=False, block_size=2**30)
        parsing = pyarrow.csv.ParseOptions(delimiter=self._layout.separator)
        converting = pyarrow.csv.ConvertOptions(include_columns=keys, column_types=dict.fromkeys(keys, pa.string()))
        for run in _in_runs(self._layout.rows(places)):
            lines, rows = zip(*run, strict=True)
            where = f"{self.path}, lines {lines[0]} to {lines[-1]}"
            try:
                table = pyarrow.csv.read_csv(
                    pa.py_buffer("\n".join([*rows, ""]).encode()), reading, parsing, converting
                )
            except pa.ArrowInvalid as error:
                raise GwasError(f"{where}: {str(error).splitlines()[0][:200]}") from error
            if len(table) != len(rows):
                raise GwasError(f"{where}: a quotation mark is opened but not closed")
            yield table.append_column("line", pa.array(lines))

    def trimmed(self, name: str) -> pa.Array:
        """A column in which nothing stands for a missing value."""
        self.load([name])
        return pc.utf8_trim_whitespace(self._cells[name].combine_chunks())

    def labels(self, name: str) -> list[str]:
        return self.trimmed(name).to_pylist()

    def text(self, name: str, missing: Sequence[str] = ()) -> pa.Array:
        """A column's cells, with null for a missing value. `missing` lists more spellings of that."""
        cells = self.trimmed(name)
        spellings = pa.array([*MISSING, *(code.lower() for code in missing)])
        return pc.if_else(pc.is_in(pc.utf8_lower(cells), spellings), None, cells)

    def numbers(self, name: str, missing: Sequence[str] = (), if_words: str = "") -> np.ndarray:
        """A column as float64, with NaN for a missing value. `if_words` is further advice for one that has some."""
        original = cells = self.text(name, missing)
        delimiter = self._layout.delimiter
        if (row := numbers.ambiguous_cell(cells, delimiter)) is not None:
            raise GwasError(
                f"{self.path}, line {self.line_numbers[row]}: {name} is {cells[row].as_py()!r}, where the mark may "
                "group thousands or begin decimals; save it with no thousands separator, or with a fourth decimal"
            )
        values = _as_floats(cells)
        if values is None:
            cells = numbers.with_points(cells, delimiter)
            values = _as_floats(cells)
        if values is None:
            is_word = pc.invert(pc.match_substring_regex(cells, numbers.NUMBER))
            row = pc.index(is_word, True).as_py() if pc.any(is_word).as_py() else first_unparsed(cells, pa.float64())
        elif np.isinf(values).any():
            row = int(np.isinf(values).argmax())
        else:
            codes = [float(code) for code in missing if re.fullmatch(r"-?\d+(\.\d*)?", code)]
            return np.where(np.isin(values, codes), np.nan, values)
        cell = original[row].as_py()
        remedy = f"pass --missing='{name}:{cell}', or write NA, if it is missing{if_words}"
        if re.fullmatch(r"[-+\d.,% ]*\d[.,%]*", cell):
            remedy = "write the whole column with decimal points, and no thousands separator or percent sign"
        raise GwasError(f"{self.path}, line {self.line_numbers[row]}: {name} is {cell!r}, not a number; {remedy}")


def require(names: Sequence[str], columns: Sequence[str], option: str, source: object) -> None:
    """Stops unless every one of `names` is among the `columns` of `source`."""
    if absent := [name for name in names if name not in columns]:
        message = f"{option}: {source} has no column {few(absent)}; it has {few(columns, 20)}"
        is_garbled = any(re.search(UNDECODED, name) for name in columns)
        raise GwasError(message + "; its header is not UTF-8, so save it as CSV UTF-8" * is_garbled)


def _as_floats(cells: pa.Array) -> np.ndarray | None:
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return None


def _in_runs(rows: Iterable[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    run = []
    size = 0
    for row in rows:
        run.append(row)
        size += len(row[1])
        if size > _RUN_CHARACTERS:
            yield run
            run = []
            size = 0
    if run:
        yield run
