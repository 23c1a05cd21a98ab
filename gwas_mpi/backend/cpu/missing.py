"""The missing calls of a run of variants as a sparse matrix. Where they are few, this replaces a second product."""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gwas_mpi.backend.cpu.bits import trailing_zeros
from gwas_mpi.backend.cpu.lanes import N_LANES, fill, load, store
from gwas_mpi.backend.layout import LOW_BITS, padded
from gwas_mpi.jit import kernel

_HEADROOM = 128
"""`_find` looks at the room left only after 64 samples, and gives up when less than this remains."""


class MissingCalls(NamedTuple):
    edges: np.ndarray  # [n_variants + 1], in `samples`
    samples: np.ndarray

    @staticmethod
    def find(genotypes: np.ndarray, share: float) -> "MissingCalls | None":
        """In packed codes or levels; None if more than `share` of them are missing."""
        is_packed = genotypes.dtype == np.uint8
        samples_an_entry = 4 if is_packed else 1
        capacity = int(share * genotypes.size * samples_an_entry)
        edges = np.zeros(len(genotypes) + 1, np.int64)
        samples = np.empty(capacity + 2 * _HEADROOM, np.uint32)
        if capacity and _find(genotypes.view(np.uint64), is_packed, edges, samples):
            return MissingCalls(edges, samples)
        return None

    def dot(self, by_sample: np.ndarray, n_rows: int) -> np.ndarray:
        """[n_rows, n_variants]: rows, given `by_sample`, summed over each variant's missing calls."""
        out = np.zeros((len(self.edges) - 1, by_sample.shape[1]), np.float32)
        _sum_rows(self.edges, self.samples, by_sample, out)
        return out.T[:n_rows]


def by_sample(rows: np.ndarray) -> np.ndarray:
    """`rows` transposed, and padded to whole vectors."""
    out = np.zeros((padded(rows.shape[1]), -(-len(rows) // N_LANES) * N_LANES), np.float32)
    out[: rows.shape[1], : len(rows)] = rows.T
    return out


@intrinsic
def _signs(_: Any, address: Any) -> Any:
    """The sign bits of the 64 levels at `address`."""

    def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(ir.IntType(16), 64)
        levels = b.load(b.inttoptr(values[0], kind.as_pointer()), align=1)
        return b.bitcast(b.icmp_signed("<", levels, kind([0] * 64)), ir.IntType(64))

    return numba.uint64(numba.int64), lower


@kernel
def _find(words: np.ndarray, is_packed: bool, edges: np.ndarray, samples: np.ndarray) -> bool:
    """64 samples at a time become one word of marks. Packed ones interleave their two halves."""
    one = np.uint64(1)
    count = 0
    marks = np.empty(words.shape[1] // (2 if is_packed else 16), np.uint64)
    for j in range(len(words)):
        row = words[j]
        if is_packed:
            for i in range(len(marks)):
                low, high = row[2 * i], row[2 * i + 1]
                marks[i] = (low & ~(low >> one) & LOW_BITS) | (high & ~(high >> one) & LOW_BITS) << one
        else:
            for i in range(len(marks)):
                marks[i] = _signs(np.int64(row.ctypes.data) + 128 * i)
        for i in range(len(marks)):
            mark = marks[i]
            while True:
                # The first is written whether it is there or not, since a branch on that could not be predicted.
                bit = trailing_zeros(mark | one << np.uint64(63))
                samples[np.uint64(count)] = 64 * i + ((bit >> 1) + 32 * (bit & 1) if is_packed else bit)
                count += mark != 0
                mark &= mark - one
                if not mark:
                    break
            if count > len(samples) - _HEADROOM:
                return False
        edges[j + 1] = count
    return True


@kernel
def _sum_rows(edges: np.ndarray, samples: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    n_vectors = rows.shape[1] // N_LANES
    source = rows.reshape(-1, N_LANES)
    target = out.reshape(-1, N_LANES)
    for j in range(len(out)):
        for v in range(n_vectors):
            total = fill(0)
            for k in range(edges[j], edges[j + 1]):
                total = total + load(source, samples[k] * n_vectors + v)
            store(target, j * n_vectors + v, total)
