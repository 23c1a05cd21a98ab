"""How packed genotypes lie in memory.

A row is one variant in PLINK's 2-bit codes, four samples a byte, low bits first, padded to a whole number of
chunks. Kernels give a code no meaning of their own: they look it up in the variant's four-byte *table*. One kernel
thus multiplies by dosages, by mean-imputed dosages or by the indicator of a missing call.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Array = Any
"""A NumPy or CuPy array, whichever the backend in use holds."""
Allocator = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
"""Gives an uninitialised host array, aligned for the kernels."""

HOM_ALT, MISSING, HET, HOM_REF = range(4)
"""The codes, as in a .bed file."""
CHUNK = 256
"""Samples in 64 bytes. Every sample axis that a kernel sees is a multiple of this."""
BLOCK = 256
"""The most variants that one coordinate sweep takes."""
UNIT = 16
"""The table entry for one allele. Entries may not exceed 2 * UNIT, or AVX2's 16-bit partial sums overflow."""
LEVEL = 4080
"""One allele, in the 16-bit form of dosages. It is 16 * 255, so that an 8-bit probability is exact."""
LOW_BITS = np.uint64(0x5555555555555555)
"""The low bit of each of a word's 32 codes."""
CACHE_LINE = 64
"""In bytes, which is also the widest vector that a kernel loads."""


def padded(length: int) -> int:
    """`length` rounded up to whole chunks."""
    return -(-length // CHUNK) * CHUNK


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    n_bytes = np.dtype(dtype).itemsize
    for length in shape:
        n_bytes *= length
    buffer = np.empty(n_bytes + CACHE_LINE, np.uint8)
    address = buffer.__array_interface__["data"][0]
    return np.ndarray(shape, dtype, buffer, -address % CACHE_LINE)


def pad_samples(rows: np.ndarray, dtype: DTypeLike = np.float32) -> np.ndarray:
    """`rows` [n, n_samples] as [n, padded(n_samples)], with zeros in the padding."""
    out = np.zeros((len(rows), padded(rows.shape[1])), dtype)
    out[:, : rows.shape[1]] = rows
    return out


def pack(codes: np.ndarray) -> np.ndarray:
    """Packs `codes` [n, n_samples], each 0 to 3, into rows of padded(n_samples) / 4 bytes."""
    wide = pad_samples(codes, np.uint8)
    return wide[:, 0::4] | wide[:, 1::4] << 2 | wide[:, 2::4] << 4 | wide[:, 3::4] << 6


def unpack(rows: np.ndarray, n_samples: int) -> np.ndarray:
    """int8 ALT counts [n, n_samples] of packed `rows`; -1 is missing."""
    call = np.empty(4, np.int8)
    call[[HOM_REF, HET, HOM_ALT, MISSING]] = 0, 1, 2, -1
    calls_of_byte = call[(np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3]
    return calls_of_byte.view(np.uint32)[rows, 0].view(np.int8)[:, :n_samples]  # four calls a look-up


def alt_mean(counts: np.ndarray) -> np.ndarray:
    """The mean ALT dosage of the called samples, from counts [..., 4] of each code; 0 where none is called."""
    called = counts.sum(-1) - counts[..., MISSING]
    return (2 * counts[..., HOM_ALT] + counts[..., HET]) / np.maximum(called, 1)


def dosage_variance(counts: np.ndarray) -> np.ndarray:
    """The variance of the mean-imputed dosage, from counts [..., 4] of each code."""
    mean = alt_mean(counts)
    squares = (
        counts[..., HOM_ALT] * (2 - mean) ** 2 + counts[..., HET] * (1 - mean) ** 2 + counts[..., HOM_REF] * mean**2
    )
    return squares / counts.sum(-1)


def imputed_tables(mean: np.ndarray) -> np.ndarray:
    """Tables [n_variants, 4] of UNIT times the ALT dosage, with a missing call at `mean`, to the nearest 1 / UNIT."""
    tables = np.zeros((len(mean), 4), np.uint8)
    tables[:, HOM_ALT] = 2 * UNIT
    tables[:, HET] = UNIT
    tables[:, MISSING] = np.rint(UNIT * mean)
    return tables
