"""Some columns of a result table, a bounded number of rows at a time, on all of a rank's threads."""

import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import deflate
import pyarrow as pa
from pyarrow import csv

from gwas_mpi.errors import GwasError
from gwas_mpi.io.results.associations import REGENIE_COLUMNS, RegenieLayout
from gwas_mpi.io.results.writing import END_OF_FILE
from gwas_mpi.parallel.threads import in_threads

T = TypeVar("T")
Kinds = Mapping[str, pa.DataType]
"""Columns under their native names, each with its type."""
_BYTES = 2**21
_ROWS = 2**16
_DAMAGE = (pa.ArrowException, deflate.DeflateError, zlib.error, struct.error, OSError, EOFError, ValueError, KeyError)


def map_runs(path: Path, kinds: Kinds, reduce: Callable[[pa.Table], T]) -> list[T]:
    """`reduce` of each run of rows, in order. The file is Parquet, or text that may be gzipped."""
    try:
        n_runs = 1 + path.stat().st_size // _BYTES
        parsers = _parquet_runs(path, kinds) if path.suffix == ".parquet" else _text_runs(path, kinds, n_runs)
        jobs = (lambda parse=parse: reduce(parse()) for parse in parsers)
        return list(in_threads(jobs, n_runs))
    except _DAMAGE as error:
        raise GwasError(f"{path}: damaged, or not a table of gwas-mpi ({error})") from error


def read_columns(path: Path, kinds: Kinds) -> pa.Table:
    return pa.concat_tables([pa.schema(kinds).empty_table(), *map_runs(path, kinds, lambda run: run)])


def read_rows(path: Path, text: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """All of a small table. Columns are numbers or flags where they can be, except those named in `text`."""
    convert = csv.ConvertOptions(column_types=dict.fromkeys(text, pa.string()), null_values=["NA"])
    try:
        options = (csv.ReadOptions(use_threads=False, block_size=2**26), _parsing("\t"), convert)
        return csv.read_csv(path, *options).to_pylist()
    except _DAMAGE as error:
        raise GwasError(f"{path}: damaged, or not a table of gwas-mpi ({error})") from error


def _parquet_runs(path: Path, kinds: Kinds) -> Iterator[Callable[[], pa.Table]]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(_ROWS, columns=list(kinds), use_threads=False):
        yield lambda batch=batch: pa.table({name: batch[name].cast(kinds[name]) for name in kinds})  # type: ignore[misc]


def _text_runs(path: Path, kinds: Kinds, n_runs: int) -> Iterator[Callable[[], pa.Table]]:
    pieces = _pieces(path, n_runs)
    header, _, first = next(pieces, b"").partition(b"\n")
    separator, renamed = (" ", REGENIE_COLUMNS) if path.name.endswith(RegenieLayout.suffix) else ("\t", {})
    names = [renamed.get(name, name) for name in header.decode().split(separator)]
    if absent := [name for name in kinds if name not in names]:
        raise ValueError(f"it has no column {absent[0]}")
    convert = csv.ConvertOptions(column_types=kinds, include_columns=list(kinds), null_values=["NA", "#NA"])
    options = (csv.ReadOptions(column_names=names, use_threads=False), _parsing(separator), convert)
    rest = b""
    for piece in chain([first], pieces):
        end = (text := rest + piece).rfind(b"\n") + 1
        rest = text[end:]
        if end:
            yield partial(_parse, pa.py_buffer(text)[:end], options)
    if rest:
        raise EOFError("its last line is cut short")


def _parsing(separator: str) -> csv.ParseOptions:
    return csv.ParseOptions(delimiter=separator, quote_char=False)


def _parse(text: pa.Buffer, options: tuple[Any, ...]) -> pa.Table:
    return csv.read_csv(pa.BufferReader(text), *options)


def _pieces(path: Path, n_runs: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        opening = file.read(16)
    if opening[:4] == END_OF_FILE[:4] and opening[10:] == END_OF_FILE[10:16]:
        yield from in_threads((partial(_inflate, blocks) for blocks in _bgzf_blocks(path)), n_runs)
    else:
        with pa.input_stream(path) as stream:
            yield from iter(partial(stream.read, 3 * _BYTES), b"")


def _bgzf_blocks(path: Path) -> Iterator[list[bytes]]:
    with path.open("rb") as file:
        blocks, block, size = [], b"", 0
        while head := file.read(18):
            block = head + file.read(max(0, struct.unpack_from("<H", head, 16)[0] - 17))
            if block != END_OF_FILE:
                blocks.append(block)
            if (size := size + len(block)) >= _BYTES:
                yield blocks
                blocks, size = [], 0
        if block != END_OF_FILE:
            raise EOFError("it is cut short")
        yield blocks


def _inflate(blocks: list[bytes]) -> bytes:
    return b"".join(map(deflate.gzip_decompress, blocks))
