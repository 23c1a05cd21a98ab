"""Result tables: tab-separated text, compressed as BGZF so that tabix can index it."""

import hashlib
import math
import re
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import deflate
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.jit import kernel

VARIANT_COLUMNS = ("chromosome", "base_pair_location", "effect_allele", "other_allele")
_BLOCK_BYTES = 0xFF00
"""Of text in a block, as in htslib: its compressed size must fit in 16 bits."""
_DIGITS = 6
"""Significant ones, which is what single precision holds."""
_NUMBER_BYTES = 22
"""The most for a number: an int64 has 19 digits."""
_POWERS = 10.0 ** np.arange(-308, 309)
_NAME_BYTES = 120
"""Of a trait's name in a file's. With a hash and any suffix, that is within the 255 that file systems allow."""
_FLOAT, _INTEGER, _TEXT, _RSID = range(4)
"""What a column holds."""


def file_names(names: Sequence[str], suffix: str) -> dict[str, str]:
    """A safe file name for each trait, distinct even where the file system ignores case."""
    safe = {name: re.sub(r"^[.-]|[^\w.+-]", "_", name).encode()[:_NAME_BYTES].decode(errors="ignore") for name in names}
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
        self,
        variants: Variants,
        leading: Sequence[pa.Array] = (),
        rsid: pa.Array | None = None,
        separator: str = "\t",
        hashes_missing: bool = False,
    ) -> None:
        """Another layout gives its own `leading` columns, and what stands in the place of `rsid`.

        With `hashes_missing`, NaN is #NA.
        """
        text = pa.large_string()
        leading = leading or (variants.chromosome, variants.position, variants.alt, variants.ref)
        joined = pc.binary_join_element_wise(*(part.cast(text) for part in leading), pa.scalar(separator, text))
        self._prefix = _Strings.of(joined)
        self._rsid = _Strings.of(variants.rsid if rsid is None else rsid)
        self._separator = separator
        self._hashes_missing = hashes_missing

    def rows(
        self, before_rsid: Sequence[np.ndarray], after_rsid: Sequence[np.ndarray] = (), kept: np.ndarray | None = None
    ) -> bytes:
        """Compressed rows. Integers are written in full, floats to six digits, NaN as NA, and bytes as they are."""
        before, after = ([column[None] for column in columns] for columns in (before_rsid, after_rsid))
        return self.tables(before, after, None if kept is None else kept[None])[0]

    def tables(
        self,
        before_rsid: Sequence[np.ndarray],
        after_rsid: Sequence[np.ndarray],
        kept: np.ndarray | None = None,
        joints: Sequence[str] = (),
    ) -> list[bytes]:
        """`rows` for several tables, whose columns are [n_tables, n_variants]; of the variants `kept`, or of all.

        `joints` stand in the place of the separator before each column, and that of rsid.
        """
        columns = [*before_rsid, *after_rsid]
        n_tables, n_rows = shape = columns[0].shape
        kinds = [{"S": _TEXT, "i": _INTEGER, "u": _INTEGER}.get(column.dtype.kind, _FLOAT) for column in columns]
        numeric = [column for column, kind in zip(columns, kinds, strict=True) if kind != _TEXT]
        textual = [column for column, kind in zip(columns, kinds, strict=True) if kind == _TEXT]
        numbers = np.stack(numeric or [np.zeros(shape)], axis=2, dtype=np.float64)
        words = np.stack(textual or [np.zeros(shape, "S1")], axis=2)
        letters = words.view(np.uint8).reshape(*words.shape, words.itemsize)
        layout = np.insert(kinds, len(before_rsid), _RSID)
        between = _Strings.of(pa.array(joints or [self._separator] * len(layout), pa.large_string()))
        row_bytes = len(numeric) * _NUMBER_BYTES + len(textual) * words.itemsize + len(between.text) + 1
        out = np.empty(len(self._prefix.text) + len(self._rsid.text) + n_rows * row_bytes, np.uint8)
        kept = np.ones(shape, bool) if kept is None else kept

        def table(t: int) -> bytes:
            rows = np.flatnonzero(kept[t])
            end = _format_rows(
                rows, layout, self._prefix, self._rsid, numbers[t], letters[t], between, self._hashes_missing, out
            )
            return compress(out[:end].data)

        return [table(t) for t in range(n_tables)]


class _Strings(NamedTuple):
    """An Arrow array's, as a kernel takes them."""

    text: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, strings: pa.Array) -> "_Strings":
        _, offsets, data = strings.buffers()
        edges = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
        return cls(np.frombuffer(data, np.uint8)[edges[0] : edges[-1]].copy(), edges - edges[0])


@kernel
def _put_integer(out: np.ndarray, at: int, value: int, width: int) -> int:
    """Writes `value`, with leading zeros up to `width`, and returns the next free place."""
    length = 1
    bound = 10
    while length < width or value >= bound:
        length += 1
        bound *= 10
    rest = np.uint64(value)
    for place in range(at + length - 1, at - 1, -1):
        out[place] = rest % np.uint64(10) + np.uint64(48)
        rest //= np.uint64(10)
    return at + length


@kernel
def _put_float(out: np.ndarray, at: int, value: float) -> int:
    if not math.isfinite(value):
        out[at], out[at + 1] = ord("N"), ord("A")
        return at + 2
    if abs(value) < 1e-302:  # its mantissa would need a power of ten that a double cannot hold
        return _put_integer(out, at, 0, 1)
    if value < 0:
        out[at] = ord("-")
        at += 1
        value = -value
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
    if out[end] != ord("."):
        end += 1
    if plain:
        return end
    out[end] = ord("e")
    out[end + 1] = ord("-") if exponent < 0 else ord("+")
    return _put_integer(out, end + 2, abs(exponent), 2)


@kernel
def _put_string(out: np.ndarray, at: int, strings: _Strings, row: int) -> int:
    for i in range(strings.edges[row], strings.edges[row + 1]):
        out[at] = strings.text[i]
        at += 1
    return at


@kernel
def _format_rows(
    rows: np.ndarray,
    layout: np.ndarray,
    prefix: _Strings,
    rsid: _Strings,
    numbers: np.ndarray,
    letters: np.ndarray,
    joints: _Strings,
    hashes_missing: bool,
    out: np.ndarray,
) -> int:
    """`layout` says what each column after the prefix holds. `letters` [n_rows, n_words, width] end in zeros."""
    at = 0
    joint_text, joint_edges = joints
    for row in rows:
        at = _put_string(out, at, prefix, row)
        number = word = 0
        for column in range(len(layout)):
            kind = layout[column]
            for i in range(joint_edges[column], joint_edges[column + 1]):
                out[at] = joint_text[i]
                at += 1
            if kind == _FLOAT:
                if hashes_missing and not math.isfinite(numbers[row, number]):
                    out[at] = ord("#")
                    at += 1
                at = _put_float(out, at, numbers[row, number])
                number += 1
            elif kind == _INTEGER:
                at = _put_integer(out, at, int(numbers[row, number]), 1)
                number += 1
            elif kind == _RSID:
                at = _put_string(out, at, rsid, row)
            else:
                for i in range(letters.shape[2]):
                    if letters[row, word, i]:
                        out[at] = letters[row, word, i]
                        at += 1
                word += 1
        out[at] = ord("\n")
        at += 1
    return at
