"""Result tables: tab-separated text, compressed as BGZF so that tabix can index it."""

import hashlib
import math
import re
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import deflate
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.jit import kernel

VARIANT_COLUMNS = ("chromosome", "base_pair_location", "effect_allele", "other_allele")
_BLOCK_BYTES = 0xFF00
_DIGITS = 6
_NUMBER_BYTES = 22
_POWERS = 10.0 ** np.arange(-308, 309)


def file_names(names: Sequence[str], suffix: str) -> dict[str, str]:
    """A safe file name for each trait, distinct even where the file system ignores case."""
    safe = {name: re.sub(r"^[.-]|[^\w.+-]", "_", name).encode()[:120].decode(errors="ignore") for name in names}
    taken = Counter(stem.lower() for stem in safe.values())
    return {
        name: (stem if stem == name and taken[stem.lower()] == 1 else f"{stem}-{_short_hash(name)}") + suffix
        for name, stem in safe.items()
    }


def _short_hash(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:8]


def write_plain(path: Path, columns: Mapping[str, Any]) -> None:
    """An uncompressed table. Floats keep about seven digits, and None or NaN is NA."""
    cells = []
    for values in columns.values():
        array = pa.array(values, from_pandas=True)
        array = array.cast(pa.float32()) if pa.types.is_floating(array.type) else array
        cells.append(array.cast(pa.string()).fill_null("NA"))
    lines = ["\t".join(columns), *pc.binary_join_element_wise(*cells, "\t").to_pylist(), ""]
    path.write_text("\n".join(lines), encoding="utf-8")


def _bgzf_block(data: bytes | memoryview) -> bytes:
    body = deflate.deflate_compress(data, 1) if len(data) else b"\3\0"
    header = struct.pack("<4BI2BH2BHH", 31, 139, 8, 4, 0, 0, 255, 6, 66, 67, 2, len(body) + 25)
    return header + body + struct.pack("<II", deflate.crc32(data), len(data))


def compress(text: bytes | memoryview) -> bytes:
    """BGZF blocks, which can be joined end to end. A file closes with END_OF_FILE."""
    return b"".join(_bgzf_block(text[start : start + _BLOCK_BYTES]) for start in range(0, len(text), _BLOCK_BYTES))


END_OF_FILE = _bgzf_block(b"")


def header(columns: Sequence[str]) -> bytes:
    """The compressed first line of a table with `columns` after the variant's own."""
    return compress("\t".join([*VARIANT_COLUMNS, *columns]).encode() + b"\n")


class RowWriter:
    """Formats rows for `variants`, whose text it prepares once for all traits."""

    def __init__(
        self, variants: Variants, leading: Sequence[pa.Array] = (), rsid: pa.Array | None = None, separator: str = "\t"
    ) -> None:
        """Another layout gives its own `leading` columns, and what stands in the place of `rsid`."""
        text, self._separator = pa.large_string(), ord(separator)
        leading = leading or (variants.chromosome, variants.position, variants.alt, variants.ref)
        joined = pc.binary_join_element_wise(*(part.cast(text) for part in leading), pa.scalar(separator, text))
        self._prefix, self._rsid = _buffers(joined), _buffers(variants.rsid if rsid is None else rsid)

    def rows(
        self, before_rsid: Sequence[np.ndarray], after_rsid: Sequence[np.ndarray] = (), kept: np.ndarray | None = None
    ) -> bytes:
        """Compressed rows. Integers are written in full, floats to six digits, NaN as NA, and bytes as they are."""
        before, after = ([column[None] for column in columns] for columns in (before_rsid, after_rsid))
        return self.tables(before, after, None if kept is None else kept[None])[0]

    def tables(
        self, before_rsid: Sequence[np.ndarray], after_rsid: Sequence[np.ndarray], kept: np.ndarray | None = None
    ) -> list[bytes]:
        """`rows` for several tables, whose columns are [n_tables, n_variants]; of the variants `kept`, or of all."""
        numeric = [column for column in (*before_rsid, *after_rsid) if column.dtype.kind != "S"]
        shape = numeric[0].shape
        words = next((column for column in after_rsid if column.dtype.kind == "S"), np.zeros(shape, "S1"))
        last = np.ascontiguousarray(words).view(np.uint8).reshape(*shape, words.itemsize)
        numbers = np.stack(numeric, axis=2, dtype=np.float64)
        whole = np.array([column.dtype.kind in "iu" for column in numeric])
        row_bytes = len(numeric) * _NUMBER_BYTES + words.itemsize + 3
        out = np.empty(len(self._prefix[0]) + len(self._rsid[0]) + shape[1] * row_bytes, np.uint8)
        kept = np.ones(shape, bool) if kept is None else np.ascontiguousarray(kept)

        def table(t: int) -> bytes:
            columns = (numbers[t], whole, len(before_rsid), last[t])
            return compress(
                out[: _format_rows(kept[t], *self._prefix, *self._rsid, *columns, self._separator, out)].data
            )

        return [table(t) for t in range(shape[0])]


def _buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    _, offsets, data = strings.buffers()
    edges = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return np.frombuffer(data, np.uint8)[edges[0] : edges[-1]].copy(), edges - edges[0]


@kernel
def _put_integer(out: np.ndarray, at: int, value: int, width: int) -> int:
    """Writes `value`, with leading zeros up to `width`, and returns the next free place."""
    length, bound, rest = 1, 10, np.uint64(value)
    while length < width or value >= bound:
        length, bound = length + 1, bound * 10
    for place in range(at + length - 1, at - 1, -1):
        out[place] = rest % np.uint64(10) + np.uint64(48)
        rest //= np.uint64(10)
    return at + length


@kernel
def _put_float(out: np.ndarray, at: int, value: float) -> int:
    if not math.isfinite(value):
        out[at], out[at + 1] = ord("N"), ord("A")
        return at + 2
    if abs(value) < 1e-302:
        return _put_integer(out, at, 0, 1)
    if value < 0:
        out[at], at, value = ord("-"), at + 1, -value
    exponent = ((np.float64(value).view(np.int64) >> 52) - 1023) * 78913 >> 18  # times log10(2), rounded down
    mantissa = int(value * _POWERS[308 + _DIGITS - 1 - exponent] + 0.5)
    while mantissa >= 10**_DIGITS:
        exponent += 1
        mantissa = int(value * _POWERS[308 + _DIGITS - 1 - exponent] + 0.5)
    plain = -4 <= exponent < _DIGITS
    n_decimals = _DIGITS - 1 - (exponent if plain else 0)
    end = _put_integer(out, at, mantissa, n_decimals + 1)
    for place in range(end, end - n_decimals, -1):
        out[place] = out[place - 1]
    out[end - n_decimals] = ord(".")
    while out[end] == ord("0"):
        end -= 1
    end += out[end] != ord(".")
    if plain:
        return end
    out[end], out[end + 1] = ord("e"), ord("-") if exponent < 0 else ord("+")
    return _put_integer(out, end + 2, abs(exponent), 2)


@kernel
def _put_text(out: np.ndarray, at: int, text: np.ndarray, start: int, stop: int) -> int:
    for i in range(start, stop):
        out[at + i - start] = text[i]
    return at + stop - start


@kernel
def _format_rows(
    kept: np.ndarray,
    prefix: np.ndarray,
    prefix_edges: np.ndarray,
    rsid: np.ndarray,
    rsid_edges: np.ndarray,
    numbers: np.ndarray,
    whole: np.ndarray,
    rsid_place: int,
    words: np.ndarray,
    separator: int,
    out: np.ndarray,
) -> int:
    at = 0
    for row in np.flatnonzero(kept):
        at = _put_text(out, at, prefix, prefix_edges[row], prefix_edges[row + 1])
        for column in range(len(whole) + 1):
            if column == rsid_place:
                out[at] = separator
                at = _put_text(out, at + 1, rsid, rsid_edges[row], rsid_edges[row + 1])
            if column < len(whole):
                out[at], value = separator, numbers[row, column]
                at = _put_integer(out, at + 1, int(value), 1) if whole[column] else _put_float(out, at + 1, value)
        if words[row, 0]:
            out[at], at = separator, at + 1
            for i in range(words.shape[1]):
                out[at] = words[row, i]
                at += words[row, i] != 0
        out[at], at = ord("\n"), at + 1
    return at
