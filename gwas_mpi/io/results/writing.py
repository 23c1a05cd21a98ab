"""Result tables: tab-separated text, compressed as BGZF so that tabix can index it."""

import hashlib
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

from gwas_mpi.io.results.row_text import FLOAT, INTEGER, NUMBER_BYTES, RSID, SLACK, TEXT, Strings, format_rows
from gwas_mpi.io.tables.variants import Variants

VARIANT_COLUMNS = ("chromosome", "base_pair_location", "effect_allele", "other_allele")
_BLOCK_BYTES = 0xFF00
"""Of text in a block, as in htslib: its compressed size must fit in 16 bits."""
_NAME_BYTES = 120
"""Of a trait's name in a file's. With a hash and any suffix, that is within the 255 that file systems allow."""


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
        self._prefix = Strings.of(joined)
        self._rsid = Strings.of(variants.rsid if rsid is None else rsid)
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
        kinds = [{"S": TEXT, "i": INTEGER, "u": INTEGER}.get(column.dtype.kind, FLOAT) for column in columns]
        numeric = [column for column, kind in zip(columns, kinds, strict=True) if kind != TEXT]
        textual = [column for column, kind in zip(columns, kinds, strict=True) if kind == TEXT]
        width = max((column.itemsize for column in textual), default=1)
        layout = np.insert(kinds, len(before_rsid), RSID)
        between = Strings.of(pa.array(joints or [self._separator] * len(layout), pa.large_string()))
        row_bytes = len(numeric) * NUMBER_BYTES + len(textual) * width + len(between.text) + 1
        out = np.empty(len(self._prefix.text) + len(self._rsid.text) + n_rows * row_bytes + SLACK, np.uint8)
        kept = np.ones(shape, bool) if kept is None else kept

        def table(t: int) -> bytes:
            rows = np.flatnonzero(kept[t])
            numbers = np.array([column[t] for column in numeric], np.float64).reshape(len(numeric), n_rows)
            words = np.array([column[t] for column in textual], f"S{width}")
            letters = words.view(np.uint8).reshape(len(textual), n_rows, width)
            end = format_rows(
                rows, layout, self._prefix, self._rsid, numbers, letters, between, self._hashes_missing, out
            )
            return compress(out[:end].data)

        return [table(t) for t in range(n_tables)]
