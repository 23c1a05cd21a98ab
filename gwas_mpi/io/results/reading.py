"""Reads a result table of any layout: whole, or some columns a bounded number of rows at a time."""

import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import deflate
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from gwas_mpi.assoc import tally
from gwas_mpi.errors import GwasError
from gwas_mpi.io.results import htp
from gwas_mpi.io.results.associations import LEADING, LEAST_P, HtpLayout, RegenieLayout
from gwas_mpi.io.results.writing import END_OF_FILE
from gwas_mpi.parallel.threads import in_threads

T = TypeVar("T")
Kinds = Mapping[str, pa.DataType]
"""Columns under their native names, each with its type."""
_BYTES = 2**21
_ROWS = 2**16
"""Of compressed text, and of Parquet, in a run: small enough that every thread may hold one."""
_LINE_BYTES = 2**26
"""The longest line of a whole table. A credible set's lists all its variants."""
_MISSING = ["NA", "#NA"]
_NAMES = ("chromosome", "effect_allele", "other_allele", "rsid", "test", "FID", "IID", "clump")
"""Columns that are text, although they may hold digits alone."""
_FROM_REGENIE = {
    "CHROM": "chromosome",
    "GENPOS": "base_pair_location",
    "ALLELE1": "effect_allele",
    "ALLELE0": "other_allele",
    "BETA": "beta",
    "SE": "standard_error",
    "A1FREQ": "effect_allele_frequency",
    "LOG10P": "neg_log_10_p_value",
    "ID": "rsid",
    "N": "n",
    "INFO": "info",
}
"""In the native order."""
_DAMAGE = (pa.ArrowException, deflate.DeflateError, zlib.error, struct.error, OSError, EOFError, ValueError, KeyError)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise GwasError(f"{path}: damaged, or not a table of gwas-mpi ({error})") from error


def read_table(path: Path) -> pa.Table:
    """All of it. An association table has the native columns, whatever its layout."""
    kinds = dict.fromkeys(_NAMES, pa.string()) | dict.fromkeys([*LEADING, *tally.OF_DISEASE], pa.float64())
    with _naming_damage(path):
        if path.suffix == ".parquet":
            import pyarrow.parquet

            return pyarrow.parquet.ParquetFile(path).read()
        if _is_htp(path):
            return htp.as_native(_read_text(path, htp.KINDS))
        if not _is_regenie(path):
            return _read_text(path, kinds)
        table = _read_text(path, {theirs: kinds[ours] for theirs, ours in _FROM_REGENIE.items() if ours in kinds})
        table = pa.table({ours: table[name] for name, ours in _FROM_REGENIE.items() if name in table.column_names})
        p_values = pc.max_element_wise(
            pc.power(10.0, pc.negate(table["neg_log_10_p_value"])), LEAST_P, skip_nulls=False
        )
        return table.add_column(table.column_names.index("neg_log_10_p_value"), "p_value", p_values)


def read_rows(path: Path, text: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """All of a small table. Columns are numbers or flags where they can be, except those named in `text`."""
    with _naming_damage(path):
        return _read_text(path, dict.fromkeys(text, pa.string())).to_pylist()


def read_columns(path: Path, kinds: Kinds) -> pa.Table:
    return pa.concat_tables([pa.schema(kinds).empty_table(), *map_runs(path, kinds, lambda run: run)])


def map_runs(path: Path, kinds: Kinds, reduce: Callable[[pa.Table], T]) -> list[T]:
    """`reduce` of each run of rows, in order, on all of a rank's threads."""
    with _naming_damage(path):
        n_runs = 1 + path.stat().st_size // _BYTES
        if path.suffix == ".parquet":
            parsers = _parquet_runs(path, kinds)
        else:
            parsers = (_htp_runs if _is_htp(path) else _text_runs)(path, kinds, n_runs)
        jobs = (lambda parse=parse: reduce(parse()) for parse in parsers)
        return list(in_threads(jobs, n_runs))


def _is_regenie(path: Path) -> bool:
    return path.name.endswith(RegenieLayout.suffix)


def _is_htp(path: Path) -> bool:
    return path.name.endswith(HtpLayout.suffix)


def _parsing(path: Path) -> csv.ParseOptions:
    return csv.ParseOptions(delimiter=" " if _is_regenie(path) else "\t", quote_char=False)


def _read_text(path: Path, kinds: Kinds) -> pa.Table:
    reading = csv.ReadOptions(block_size=_LINE_BYTES, use_threads=path.stat().st_size > _BYTES)
    return csv.read_csv(path, reading, _parsing(path), csv.ConvertOptions(column_types=kinds, null_values=_MISSING))


def _parquet_runs(path: Path, kinds: Kinds) -> Iterator[Callable[[], pa.Table]]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(_ROWS, columns=list(kinds), use_threads=False):
        yield partial(_cast, batch, kinds)


def _htp_runs(path: Path, kinds: Kinds, n_runs: int) -> Iterator[Callable[[], pa.Table]]:
    def native(parse: Callable[[], pa.Table]) -> pa.Table:
        return _cast(htp.as_native(parse()), kinds)

    return (partial(native, parse) for parse in _text_runs(path, htp.KINDS, n_runs))


def _cast(rows: pa.Table | pa.RecordBatch, kinds: Kinds) -> pa.Table:
    return pa.table({name: rows[name].cast(kind) for name, kind in kinds.items()})


def _text_runs(path: Path, kinds: Kinds, n_runs: int) -> Iterator[Callable[[], pa.Table]]:
    pieces = _pieces(path, n_runs)
    header, _, first = next(pieces, b"").partition(b"\n")
    parsing = _parsing(path)
    renamed = _FROM_REGENIE if _is_regenie(path) else {}
    names = [renamed.get(name, name) for name in header.decode().split(parsing.delimiter)]
    if absent := [name for name in kinds if name not in names]:
        raise ValueError(f"it has no column {absent[0]}")
    reading = csv.ReadOptions(column_names=names, use_threads=False)
    converting = csv.ConvertOptions(column_types=kinds, include_columns=list(kinds), null_values=_MISSING)
    rest = b""
    for piece in chain([first], pieces):
        text = rest + piece
        end = text.rfind(b"\n") + 1
        rest = text[end:]
        if end:
            yield partial(csv.read_csv, pa.BufferReader(pa.py_buffer(text)[:end]), reading, parsing, converting)
    if rest:
        raise EOFError("its last line is cut short")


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
        blocks: list[bytes] = []
        block = b""
        size = 0
        while head := file.read(18):  # its last two bytes are the block's size, less 1
            block = head + file.read(max(0, struct.unpack_from("<H", head, 16)[0] - 17))
            if block != END_OF_FILE:
                blocks.append(block)
            size += len(block)
            if size >= _BYTES:
                yield blocks
                blocks = []
                size = 0
        if block != END_OF_FILE:
            raise EOFError("it is cut short")
        yield blocks


def _inflate(blocks: list[bytes]) -> bytes:
    return b"".join(map(deflate.gzip_decompress, blocks))
