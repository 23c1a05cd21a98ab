"""Text files as lines and as columns."""

import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import webencodings

from gwas_mpi.errors import GwasError

_CODECS = {".gz": "gzip", ".bgz": "gzip", ".zst": "zstd"}
"""By extension. bgzip writes valid gzip."""
_RUN_BYTES = 2**20
"""Read at a time, which bounds the memory of a run of lines."""
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook (.xlsx) or another zip archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls); save it as CSV",
    b"\x1f\x8b": "compressed with gzip; end its name in .gz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; end its name in .zst",
    b"\xfd7zXZ": "compressed with xz; unpack it",
    b"BZh91AY": "compressed with bzip2; unpack it",
    b"PAR1\x15": "a Parquet file; save it as CSV",
    b"ARROW1\0": "a Feather file; save it as CSV",
    b"X\n\0\0": "an R data file (.rds); save it with write.csv",
    b"RDX3\nX": "an R workspace (.RData); save the table with write.csv",
    b"<stata_dta>": "a Stata file; save it as CSV",
    b"$FL2": "an SPSS file; save it as CSV",
}
"""By their first bytes, for a message."""
UNDECODED = r"\\x[89a-f][0-9a-f]"
"""Stands for a byte that is not UTF-8. Such bytes stay distinct, and do no harm in a category or an unused column."""


def _byte_runs(path: Path) -> Iterator[bytes]:
    if not path.exists():
        raise GwasError(f"{path}: no such file")
    try:
        with pa.input_stream(path.open("rb"), _CODECS.get(path.suffix)) as stream:
            run = stream.read(_RUN_BYTES)
            for magic, description in _OTHER_FORMATS.items():
                if run.startswith(magic):
                    raise GwasError(f"{path} is not text, but {description}")
            while run:
                yield run
                run = stream.read(_RUN_BYTES)
    except OSError as error:
        raise GwasError(f"{path}: cannot be read: {error.strerror or error}") from error


def _line_runs(path: Path) -> Iterator[list[str]]:
    """The lines of a file, without their ends. It is UTF-8, or UTF-16 as Excel saves it, and may be compressed."""
    texts, _ = webencodings.iter_decode(_byte_runs(path), "utf-8", errors="backslashreplace")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished: list[str] = []
    for text in texts:
        if "\0" in text:
            raise GwasError(f"{path} is not text, since it holds zero bytes; save it as CSV in UTF-8")
        *lines, rest = newlines.decode(text).split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished.clear()
            yield lines
        unfinished.append(rest)
    if any(unfinished):
        yield ["".join(unfinished)]


def lines_of(path: Path) -> Iterator[str]:
    return chain.from_iterable(_line_runs(path))


def first_line(path: Path) -> str:
    return next(lines_of(path), "")


def commented_header(path: Path) -> tuple[list[str], int]:
    """The words of the last opening line that starts with a single `#`, and how many opening lines are comments."""
    lines = list(takewhile(lambda line: line.startswith("#") or not line.strip(), lines_of(path)))
    header = next((line[1:].split() for line in reversed(lines) if re.match("#[^#]", line)), [])
    return header, len(lines)


def column_runs(path: Path, columns: Sequence[int], skip: int = 0, n_needed: int = 0) -> Iterator[list[pa.Array]]:
    """Whitespace-separated `columns`, as strings, after `skip` lines and a bounded number of lines at a time.

    Every line must reach them all, or else have `n_needed`; a column that some line lacks is then null.
    """
    n_needed = n_needed or max(columns) + 1
    n_filled = 0
    n_read = 0
    for run in _line_runs(path):
        first = max(n_read, skip)
        lines = pc.ascii_trim_whitespace(pa.array(run[first - n_read :], pa.large_string()))
        n_read += len(run)
        filled = pc.not_equal(lines, "")
        fields = pc.ascii_split_whitespace(lines, max_splits=max(columns) + 1)
        counts = pc.list_value_length(fields).to_numpy()
        is_filled = filled.to_numpy(zero_copy_only=False)
        short = np.flatnonzero((counts < n_needed) & is_filled)
        if len(short):
            line = first + short[0] + 1
            raise GwasError(f"{path}, line {line}: {counts[short[0]]} columns, but {n_needed} are needed")
        fields = fields.filter(filled)
        n_filled += is_filled.sum()
        if len(fields):
            least = counts[is_filled].min()
            absent = pa.nulls(len(fields), pa.large_string())
            yield [pc.list_element(fields, column) if column < least else absent for column in columns]
    if not n_filled:
        raise GwasError(f"{path}: the file is empty")


def read_columns(path: Path, columns: Sequence[int], skip: int = 0, n_needed: int = 0) -> list[pa.Array]:
    """All of `column_runs`."""
    return [pa.concat_arrays(list(runs)) for runs in zip(*column_runs(path, columns, skip, n_needed), strict=True)]


def first_unparsed(values: pa.Array, kind: pa.DataType) -> int:
    """The position of the first of `values` that cannot be cast to `kind`, given that one cannot."""
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            values[low:middle].cast(kind)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
