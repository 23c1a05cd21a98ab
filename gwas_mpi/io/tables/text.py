"""Text files as lines and as columns."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError

_CODECS = {".gz": "gzip", ".bgz": "gzip", ".zst": "zstd"}
"""By extension. bgzip writes valid gzip."""
_RUN_BYTES = 2**20
"""Of text in one of `column_runs`, which bounds its memory."""


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file, which may be compressed as its extension says."""
    if not path.exists():
        raise GwasError(f"{path}: no such file")
    try:
        with io.TextIOWrapper(pa.input_stream(path.open("rb"), _CODECS.get(path.suffix)), "utf-8-sig") as text:
            yield text
    except UnicodeDecodeError as error:
        raise GwasError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except OSError as error:
        raise GwasError(f"{path}: cannot be read: {error.strerror or error}") from error


def read_lines(path: Path) -> list[str]:
    with _opened(path) as text:
        return text.read().splitlines()


def first_line(path: Path) -> str:
    with _opened(path) as text:
        return text.readline()


def lines_of(path: Path) -> Iterator[str]:
    with _opened(path) as text:
        yield from text


def commented_header(path: Path) -> tuple[list[str], int]:
    """The words of the last opening line that starts with a single `#`, and how many opening lines are comments."""
    with _opened(path) as text:
        lines = list(takewhile(lambda line: line.startswith("#") or line.isspace(), text))
    header = next((line[1:].split() for line in reversed(lines) if re.match("#[^#]", line)), [])
    return header, len(lines)


def column_runs(path: Path, columns: Sequence[int], skip: int = 0, n_needed: int = 0) -> Iterator[list[pa.Array]]:
    """Whitespace-separated `columns`, as strings, after `skip` lines and a bounded number of lines at a time.

    Every line must reach them all, or else have `n_needed`; a column that some line lacks is then null.
    """
    n_needed = n_needed or max(columns) + 1
    n_filled = 0
    with _opened(path) as text:
        n_read = sum(1 for _ in islice(text, skip))
        while run := text.readlines(_RUN_BYTES):
            lines = pc.ascii_trim_whitespace(pa.array(run, pa.large_string()))
            filled = pc.not_equal(lines, "")
            fields = pc.ascii_split_whitespace(lines, max_splits=max(columns) + 1)
            counts = pc.list_value_length(fields).to_numpy()
            is_filled = filled.to_numpy(zero_copy_only=False)
            short = np.flatnonzero((counts < n_needed) & is_filled)
            if len(short):
                line = n_read + short[0] + 1
                raise GwasError(f"{path}, line {line}: {counts[short[0]]} columns, but {n_needed} are needed")
            fields = fields.filter(filled)
            n_read += len(run)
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
