"""The missing calls of a run of variants as a sparse matrix. Where they are few, this replaces a second product."""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic

from gwas_mpi.backend.layout import padded
from gwas_mpi.jit import kernel


class MissingCalls(NamedTuple):
    edges: np.ndarray  # [n_variants + 1], in `samples`
    samples: np.ndarray

    @staticmethod
    def find(genotypes: np.ndarray, share: float) -> "MissingCalls | None":
        """In packed codes or levels; None if more than `share` of them are missing."""
        is_packed = genotypes.dtype == np.uint8
        capacity = int(share * genotypes.size * (4 if is_packed else 1))
        found = MissingCalls(np.zeros(len(genotypes) + 1, np.int64), np.empty(capacity + 256, np.uint32))
        return found if capacity and _find(genotypes.view(np.uint64), is_packed, *found) else None

    def dot(self, by_sample: np.ndarray, n_rows: int) -> np.ndarray:
        """[n_rows, n_variants]: rows, given `by_sample`, summed over each variant's missing calls."""
        out = np.zeros((len(self.edges) - 1, by_sample.shape[1]), np.float32)
        _sum_rows(*self, by_sample, out)
        return out.T[:n_rows]


def by_sample(rows: np.ndarray) -> np.ndarray:
    """`rows` transposed, and padded to whole vectors."""
    out = np.zeros((padded(rows.shape[1]), -(-len(rows) // 16) * 16), np.float32)
    out[: rows.shape[1], : len(rows)] = rows.T
    return out


@intrinsic
def _trailing_zeros(_: Any, word: Any) -> Any:
    def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return b.cttz(values[0], context.get_constant(numba.boolean, True))

    return numba.int64(numba.uint64), lower


@kernel
def _find(words: np.ndarray, is_packed: bool, edges: np.ndarray, samples: np.ndarray) -> bool:
    """Marks go into one word for every 32 samples, at the even bits, and only those are looked at one by one."""
    one, count = np.uint64(1), 0
    marks = np.empty(words.shape[1] if is_packed else words.shape[1] // 8, np.uint64)
    for j in range(len(words)):
        row, signs, as_bytes = words[j], np.uint64(0x8000800080008000), marks.view(np.uint8)
        if is_packed:
            for i in range(len(row)):
                marks[i] = row[i] & ~(row[i] >> one) & np.uint64(0x5555555555555555)
        else:
            for i in range(len(row)):
                bits = (row[i] & signs) >> np.uint64(15)
                as_bytes[i] = bits | bits >> np.uint64(14) | bits >> np.uint64(28) | bits >> np.uint64(42)
        for i in range(len(marks)):
            # The first is written whether it is there or not, since a branch on that could not be predicted.
            mark = marks[i]
            samples[count] = 32 * i + (_trailing_zeros(mark | one << np.uint64(63)) >> 1)
            count, mark = count + (mark != 0), mark & mark - one
            while mark:
                samples[count], count, mark = 32 * i + (_trailing_zeros(mark) >> 1), count + 1, mark & mark - one
            if count > len(samples) - 64:
                return False
        edges[j + 1] = count
    return True


@kernel
def _sum_rows(edges: np.ndarray, samples: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(out)):
        total = out[j]
        for sample in samples[edges[j] : edges[j + 1]]:
            row = rows[sample]
            for k in range(len(total)):
                total[k] += row[k]
