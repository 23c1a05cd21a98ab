"""One number for each variant of a genome, in 13 bytes a variant."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

HASH_BITS = 24
MAF_EDGES = (0.001, 0.01, 0.05, 0.2)
MAF_LABELS = ("under 0.1%", "0.1% to 1%", "1% to 5%", "5% to 20%", "20% to 50%")
Row = dict[str, Any]


@dataclass(frozen=True)
class Track:
    """Rows are in genome order. A variant whose position is 0 or less is *unplaced*."""

    names: list[str]
    edges: np.ndarray
    """The rows of chromosome c are edges[c] up to edges[c + 1]."""
    key: np.ndarray
    """The position, and in the low HASH_BITS what tells variants at one position apart."""
    value: np.ndarray
    maf_class: np.ndarray
    """A place in MAF_LABELS."""
    described: np.ndarray
    """The ascending rows of which `details` has every column."""
    details: pa.Table
    n_missing: int
    """Variants with no value, which have no row."""

    def __len__(self) -> int:
        return len(self.value)

    def position(self, rows: Any) -> np.ndarray:
        return self.key[rows] >> HASH_BITS

    def chromosome(self, rows: Any) -> np.ndarray:
        return np.searchsorted(self.edges, rows, "right") - 1

    def between(self, chromosome: int, start: int = 1, end: int = 2**38) -> slice:
        """The placed variants from `start` to `end`, both included."""
        first, stop = self.edges[chromosome : chromosome + 2]
        bounds = np.array([max(start, 1), max(start, end + 1, 1)]) << HASH_BITS
        return slice(*(first + np.searchsorted(self.key[first:stop], bounds)).tolist())

    def describe(self, rows: np.ndarray) -> list[Row]:
        """The details of `rows`, which must be `described`."""
        return self.details.take(np.searchsorted(self.described, rows)).to_pylist()

    def strongest(self, rows: np.ndarray) -> np.ndarray:
        """`rows` by falling value."""
        return rows[np.argsort(-self.value[rows], kind="stable")]

    @cached_property
    def spacing(self) -> int:
        """The median distance between neighbours, from some thousands of pairs."""
        rows = np.arange(0, len(self) - 1, 1 + len(self) // 10_000)
        gaps = self.position(rows + 1) - self.position(rows)
        gaps = gaps[(gaps > 0) & (self.position(rows) > 0)]
        return int(np.median(gaps)) if len(gaps) else 0
