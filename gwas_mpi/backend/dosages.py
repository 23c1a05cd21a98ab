"""Dosages as 16-bit *levels*, and their exact integer product with rows over samples.

A level is the ALT dosage times LEVEL, which is exact for hard calls and for 8-bit BGEN. The other factor is split into
signed 12-bit *words*, so that 128 products fit a 32-bit sum.
"""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.arrays import is_on_host, namespace, on_host
from gwas_mpi.backend.layout import Array, aligned_empty, padded

WORD_BITS = 12
"""A level is under 2^13 and a word at most 2^11 in size, so 128 products stay under 2^31."""
WORD = 2**WORD_BITS
SQUARE_BITS = 13
"""A level's square is under 2^26. Split here, each part is under 2^13, as a level is."""


class Dosages(NamedTuple):
    """A run of variants. Both planes are int16 [n_variants, n_padded], and 0 in the padding."""

    levels: Array
    """-1 where missing."""
    hets: Array
    """LEVEL times the probability of a heterozygote; 0 where missing. A reader that was given masks of samples gives
    just its sums over them, as int64 [n_masks, n_variants]."""
    has_probabilities: np.ndarray
    """For each variant, whether the file gave `hets`. If not, they are as large as the dosage allows."""
    any_missing: bool


class Plane(IntEnum):
    """What a product takes of each level."""

    LEVEL = 0
    SQUARE_LOW = 1  # the square's last SQUARE_BITS bits
    SQUARE_HIGH = 2  # and the rest
    MISSING = 3  # 1 where the level is negative


def rows_taken(planes: tuple[Plane, ...], n_rows: int, n_squared: int | None) -> list[int]:
    """How many rows of words each plane is multiplied by, in `dot_words`."""
    n_for_squares = n_squared or n_rows
    return [n_for_squares if plane in (Plane.SQUARE_LOW, Plane.SQUARE_HIGH) else n_rows for plane in planes]


class Int16Rows(NamedTuple):
    """Rows over samples in fixed point: row k is scale[k] * sum over s of WORD^s words[k * n_words + s]."""

    words: Array  # int16 [n_rows * n_words, n_padded], from -WORD / 2 to WORD / 2
    scale: np.ndarray
    total: np.ndarray  # each row's sum, as rounded


def to_words(rows: Array, n_words: int) -> Int16Rows:
    """`rows` [n_rows, n_samples] in one or two words, which are where the rows are."""
    xp = namespace(rows)
    empty = aligned_empty if is_on_host(rows) else xp.empty
    n_rows, n_samples = rows.shape
    peaks = xp.maximum(xp.abs(rows).max(axis=1).astype(float), 1e-20)  # a row of zeros needs a scale too
    scale = peaks / ((WORD // 2 - 1) * WORD ** (n_words - 1))
    rest = xp.rint(rows / scale[:, None]).astype(np.int32)
    words = empty((n_rows * n_words, padded(n_samples)), np.int16)
    total = rest.sum(1, np.int64)
    words[:, n_samples:] = 0
    for s in range(n_words):
        higher = (rest + WORD // 2) >> WORD_BITS
        words[s::n_words, :n_samples] = rest - WORD * higher
        rest = higher
    return Int16Rows(words, on_host(scale), on_host(total * scale))


class DosageKernels(ABC):
    """Part of a `Backend`."""

    @abstractmethod
    def dot_words(self, levels: Array, planes: tuple[Plane, ...], words: Array, n_squared: int | None = None) -> Array:
        """int64 [n_planes, n_word_rows, n_variants]: words @ each plane of `levels`, which are from -1 to 2 LEVEL.

        The squares' planes may take just the first `n_squared` rows, and are 0 in the others.
        """
