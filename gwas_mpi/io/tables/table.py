"""Tables as people save and type them."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.text import first_unparsed, read_lines

_IID_NAMES = ("iid", "eid", "id")
"""In order of preference. UK Biobank's is `eid`."""
_MISSING = ("", ".", "na", "nan", "n/a", "#n/a", "#na")
"""In lower case, as R, pandas, PLINK and spreadsheets write it."""
_WORD = re.compile(r'"[^"]*"|\S+')
"""A cell between spaces, which may hold spaces if it is quoted."""
_NUMBER = r"^[-+−]?[\d.,' \x{a0}\x{202f}]*\d[.,]?([eE][-+]?\d+)?%?$"  # noqa: RUF001
"""What a person means as a number, in any locale, so that a column of them is refused rather than taken for words."""
_HEADER_LINES = 100
_HEADER_LENGTH = 1_000_000
"""The header is sought in so many lines, and so many characters of each, so that the search stays short."""


class Table:
    """Cells stay text until `numbers` is asked for a column."""

    def __init__(self, path: Path, keys: Sequence[str], missing: Sequence[str] = ()) -> None:
        """The header is the line that names one of `keys`. `missing` lists more spellings of a missing value."""
        self.path = path
        self._missing = pa.array([*_MISSING, *(code.lower() for code in missing)])
        self._missing_numbers = [float(code) for code in missing if re.fullmatch(r"-?\d+(\.\d*)?", code)]
        lines = read_lines(path)
        header_line, self._delimiter, header = _find_header(path, lines, keys)
        self._line_numbers, rows = _rows(path, lines, header_line, self._delimiter, len(header))
        numbers = [str(i) for i in range(len(header))]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer("\n".join([*rows, ""]).encode()),
                pyarrow.csv.ReadOptions(column_names=numbers, use_threads=False, block_size=2**24),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter or "\t"),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
            )
        except pa.ArrowInvalid as error:
            raise GwasError(f"{path}: {str(error).splitlines()[0][:200]}") from error
        if len(table) != len(rows):
            raise GwasError(f"{path}: a quotation mark is opened but not closed on the same line")
        if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
            raise GwasError(f"{path}: more than one column is named {few(repeated)}")
        # A column with no name is a spreadsheet's margin, or the row numbers that R and pandas write.
        self._cells = {name: column for name, column in zip(header, table.columns, strict=True) if name}
        self.names = list(self._cells)

    def labels(self, name: str) -> list[str]:
        """A column in which nothing stands for a missing value."""
        return pc.utf8_trim_whitespace(self._cells[name]).to_pylist()

    def require(self, names: Sequence[str], option: str) -> None:
        """Stops unless every one of `names` is a column."""
        if absent := [name for name in names if name not in self.names]:
            raise GwasError(f"{option}: {self.path} has no column {few(absent)}; it has {few(self.names, 20)}")

    def text(self, name: str) -> pa.Array:
        """A column's cells, with null for a missing value."""
        cells = pc.utf8_trim_whitespace(self._cells[name].combine_chunks())
        return pc.if_else(pc.is_in(pc.utf8_lower(cells), self._missing), None, cells)

    def is_text(self, name: str) -> bool:
        """Whether most of a column's values are words."""
        return pc.mean(pc.match_substring_regex(self.text(name), _NUMBER), min_count=0).as_py() < 0.5

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN for a missing value."""
        original = cells = self.text(name)
        if self._delimiter == ";" and not pc.any(pc.match_substring(cells, ".")).as_py():
            cells = pc.replace_substring(cells, ",", ".")
        try:
            values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
            row = int(np.isinf(values).argmax())
            if not np.isinf(values[row]):
                return np.where(np.isin(values, self._missing_numbers), np.nan, values)
        except pa.ArrowInvalid:
            row = first_unparsed(cells, pa.float64())
        cell = original[row].as_py()
        remedy = "write a decimal point and no thousands separator" if "," in cell else "write NA if it is missing"
        raise GwasError(f"{self.path}, line {self._line_numbers[row]}: {name} is {cell!r}, not a number; {remedy}")


class SampleTable(Table):
    """A table with one row a sample. `names` leaves out the ID columns."""

    def __init__(self, path: Path, missing: Sequence[str] = ()) -> None:
        super().__init__(path, _IID_NAMES, missing)
        by_key = {name.lower(): name for name in self.names}
        iid = next(by_key[key] for key in _IID_NAMES if key in by_key)
        fid = by_key.get("fid")
        self.samples = Samples(str(path), self.labels(iid), self.labels(fid) if fid else None)
        self.names = [name for name in self.names if name not in (iid, fid)]
        if not self.names:
            raise GwasError(f"{path}: there are no columns besides the sample IDs")


def _split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return _WORD.findall(line) if '"' in line else line.split()
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _find_header(path: Path, lines: list[str], keys: Sequence[str]) -> tuple[int, str | None, list[str]]:
    """The header's line, its delimiter (None for runs of spaces and tabs) and its names."""
    found = []
    for number, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in ("\t", ",", ";", None):
            names = [name.strip().strip('"').strip() for name in _split(line[:_HEADER_LENGTH], delimiter)]
            if names and line.lstrip('" ').startswith("#"):
                names = [names[0].lstrip("# "), *names[1:]] if names[0].strip("# ") else names[1:]
            if {name.lower() for name in names} & set(keys) and (len(names) > 1 or delimiter is None):
                found.append((number, delimiter, names))
                break
    if not found:
        raise GwasError(f"{path}: no header line was found; it must name a column {' or '.join(map(str.upper, keys))}")

    def doubt(candidate: tuple[int, str | None, list[str]]) -> tuple[bool, bool]:
        # A title, or a row from Idaho, may hold "ID" too. A header is as wide as the next line, and tends to begin so.
        number, delimiter, names = candidate
        following = next((line for line in lines[number + 1 : number + 50] if line.strip()), "")
        differs_in_width = len(_split(following, delimiter)) != len(names)
        begins_with_key = any(name.lower() in keys for name in names[:2])
        return differs_in_width, not begins_with_key

    return min(found, key=doubt)


def _rows(path: Path, lines: list[str], header: int, delimiter: str | None, width: int) -> tuple[list[int], list[str]]:
    """The lines of data with their numbers, tab-separated if `delimiter` is None."""
    numbers = []
    rows = []
    for number, line in enumerate(lines[header + 1 :], header + 2):
        if not line.strip(' \t,;"'):
            continue
        if delimiter is None or line.count(delimiter) != width - 1:
            cells = _split(line, delimiter)
            if delimiter == "\t" and len(cells) != width and len(_split(line, None)) == width:
                cells = _split(line, None)
            if len(cells) < width and line.startswith("#"):
                continue
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise GwasError(f"{path}, line {number}: {len(cells)} columns, but the header has {width}")
            quoted = [f'"{cell}"' if delimiter and delimiter in cell else cell for cell in cells[:width]]
            line = (delimiter or "\t").join(quoted)
        numbers.append(number)
        rows.append(line)
    if not rows:
        raise GwasError(f"{path}: there are no rows below the header")
    return numbers, rows
