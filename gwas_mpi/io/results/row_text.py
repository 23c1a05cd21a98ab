"""Turns rows of numbers into text, which is much of step 2 for many traits in few samples.

Text moves eight bytes at a time, as a little-endian *word*. So every buffer has `SLACK` bytes after its end.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba.extending import intrinsic

from gwas_mpi.jit import kernel

FLOAT, INTEGER, TEXT, RSID = range(4)
"""What a column holds."""
SLACK = 8
NUMBER_BYTES = 21
"""The most for a number: an int64 has 19 digits."""
_DIGITS = 6
"""Significant ones, which is what single precision holds."""
_POWERS = 10.0 ** np.arange(-308, 309)


def _word(text: str) -> int:
    return int.from_bytes(text.encode(), "little")


_TRIPLES = np.array([_word(f"{number:03}") for number in range(1000)])
_TRIPLE_LENGTHS = np.array([len(f"{number:03}".rstrip("0")) for number in range(1000)], np.int8)
"""Without the zeros at their ends."""
_SMALL, _NA, _HASHED_NA, _ZERO, _POINT, _MINUS, _NEWLINE, _UP, _DOWN = map(
    _word, ("0.000", "NA", "#NA", "0", ".", "-", "\n", "e+", "e-")
)


class Strings(NamedTuple):
    """An Arrow array's, as a kernel takes them."""

    text: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, strings: pa.Array) -> "Strings":
        _, offsets, data = strings.buffers()
        edges = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
        text = np.frombuffer(data, np.uint8)[edges[0] : edges[-1]]
        return cls(np.concatenate([text, np.zeros(SLACK, np.uint8)]), edges - edges[0])


@intrinsic
def _store(_: Any, address: Any, word: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.inttoptr(values[0], ir.IntType(64).as_pointer()), align=1)

    return numba.void(numba.int64, numba.int64), lower


@intrinsic
def _load(_: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], ir.IntType(64).as_pointer()), align=1)

    return numba.int64(numba.int64), lower


@kernel
def _put_bytes(at: int, source: int, length: int) -> int:
    """As every `_put`, writes at the address `at`, and returns the next free one."""
    for i in range(0, length, 8):
        _store(at + i, _load(source + i))
    return at + length


@kernel
def _six_digits(value: int) -> tuple[int, int]:
    """The word of a number under a million, and its length without the zeros at its end."""
    high, low = np.uint32(value) // np.uint32(1000), np.uint32(value) % np.uint32(1000)
    return _TRIPLES[high] | _TRIPLES[low] << 24, 3 + _TRIPLE_LENGTHS[low] if low else _TRIPLE_LENGTHS[high]


@kernel
def _put_short(at: int, value: int, width: int) -> int:
    """A number under a million, with leading zeros up to `width`."""
    length = max(width, 1 + (value >= 10) + (value >= 100) + (value >= 1000) + (value >= 10**4) + (value >= 10**5))
    _store(at, _six_digits(value)[0] >> 8 * (6 - length))
    return at + length


@kernel
def _put_integer(at: int, value: int) -> int:
    if value < 0:
        _store(at, _MINUS)
        at, value = at + 1, -value
    if value < 10**6:
        return _put_short(at, value, 1)
    width = 1
    for unit in (10**18, 10**12, 10**6, 1):
        if value >= unit:
            at = _put_short(at, value // unit % 10**6, width)
            width = 6
    return at


@kernel
def _put_float(at: int, value: float, missing: int) -> int:
    """As %g does, but with the word `missing` for what is not finite."""
    if not math.isfinite(value):
        _store(at, missing)
        return at + 2 + (missing != _NA)
    if abs(value) < 1e-302:  # its mantissa would need a power of ten that a double cannot hold
        _store(at, _ZERO)
        return at + 1
    _store(at, _MINUS)
    at += value < 0
    value = abs(value)
    exponent = ((np.float64(value).view(np.int64) >> 52) - 1023) * 78913 >> 18  # times log10(2), rounded down
    exponent += value >= _POWERS[308 + 1 + exponent]
    mantissa = int(value * _POWERS[308 + _DIGITS - 1 - exponent] + 0.5)
    if mantissa >= 10**_DIGITS:  # it was rounded up
        exponent += 1
        mantissa = 10 ** (_DIGITS - 1)
    digits, n_digits = _six_digits(mantissa)
    if -4 <= exponent < 0:
        _store(at, _SMALL)
        _store(at + 1 - exponent, digits)
        return at + 1 - exponent + n_digits
    is_plain = 0 <= exponent < _DIGITS
    n_whole = exponent + 1 if is_plain else 1
    _store(at, digits)
    _store(at + n_whole, _POINT | digits >> 8 * n_whole << 8)
    at += n_digits + 1 if n_digits > n_whole else n_whole
    if is_plain:
        return at
    _store(at, _DOWN if exponent < 0 else _UP)
    return _put_short(at + 2, abs(exponent), 2)


@kernel
def format_rows(
    rows: np.ndarray,
    layout: np.ndarray,
    prefix: Strings,
    rsid: Strings,
    numbers: np.ndarray,
    letters: np.ndarray,
    joints: Strings,
    hashes_missing: bool,
    out: np.ndarray,
) -> int:
    """Returns how many bytes of `out` it filled.

    `layout` says what each column after the prefix holds, and `joints` what comes before it. `numbers` are
    [n_numeric, n_rows], and `letters` [n_textual, n_rows, width] end in zeros.
    """
    start = at = np.int64(out.ctypes.data)
    prefixes, rsids = np.int64(prefix.text.ctypes.data), np.int64(rsid.text.ctypes.data)
    joint_text = np.int64(joints.text.ctypes.data)
    prefix_edges, rsid_edges, joint_edges = prefix.edges, rsid.edges, joints.edges
    missing = _HASHED_NA if hashes_missing else _NA
    for row in rows.view(np.uint64):
        after = row + np.uint64(1)
        at = _put_bytes(at, prefixes + prefix_edges[row], prefix_edges[after] - prefix_edges[row])
        number = word = 0
        for column in range(len(layout)):
            kind = layout[column]
            at = _put_bytes(at, joint_text + joint_edges[column], joint_edges[column + 1] - joint_edges[column])
            if kind == FLOAT:
                at = _put_float(at, numbers[number, row], missing)
                number += 1
            elif kind == INTEGER:
                at = _put_integer(at, int(numbers[number, row]))
                number += 1
            elif kind == RSID:
                at = _put_bytes(at, rsids + rsid_edges[row], rsid_edges[after] - rsid_edges[row])
            else:
                for i in range(letters.shape[2]):
                    _store(at, letters[word, row, i])
                    at += letters[word, row, i] != 0
                word += 1
        _store(at, _NEWLINE)
        at += 1
    return int(at - start)
