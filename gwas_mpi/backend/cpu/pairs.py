"""Pairs of samples whose bits are alike: among all samples, or within buckets of those that share rare alleles."""

import numba
import numpy as np

from gwas_mpi.backend.cpu import tiles
from gwas_mpi.backend.cpu.bits import popcount, trailing_zeros
from gwas_mpi.backend.cpu.emit import fetch
from gwas_mpi.backend.cpu.products import aligned_bytes
from gwas_mpi.backend.cpu.tiles import PAIR_COLUMNS, PAIR_ROWS
from gwas_mpi.jit import kernel, parallel_kernel

KEYS = 128
"""The values of one hash: which of two words' bits is the first that is set."""
_SPAN = 512
"""Samples whose rows are gathered at a time. The run goes on to the end of its last bucket."""
_AHEAD = 8
"""Rows lie anywhere in memory, so each is prefetched this many turns before it is used."""
_KEY_BITS = KEYS.bit_length() - 1
_RADIX = KEYS**2
"""The radix sort takes two hashes a pass."""


@kernel
def _compare(own: np.ndarray, samples: np.ndarray, columns: tuple, limit: int, out: np.ndarray, found: int) -> int:
    """Adds to `out` the close pairs of each of `samples` with the later ones of PAIR_COLUMNS others, and counts them.

    `own` has the bits of `samples` as rows, and PAIR_ROWS more. `columns` has the others' bits as columns, their
    numbers, how many places they start after the first row, and scratch for a tile's marks.
    """
    others, other_samples, gap, marks = columns
    n_words = own.shape[1]
    for low in range(0, len(samples), PAIR_ROWS):
        rows = np.int64(own.ctypes.data) + 8 * n_words * low
        tiles.close_cells((rows, others.ctypes.data, n_words, limit, marks.ctypes.data))
        for i in range(low, min(low + PAIR_ROWS, len(samples))):
            mark = marks[i - low]
            while mark:
                j = trailing_zeros(mark)
                mark &= mark - np.uint64(1)
                if i < gap + j and j < len(other_samples):
                    if found < len(out):
                        out[found, 0], out[found, 1] = samples[i], other_samples[j]
                    found += 1
    return found


@kernel
def _scratch(n_words: int) -> tuple[np.ndarray, np.ndarray]:
    others = aligned_bytes(8 * n_words * PAIR_COLUMNS).view(np.uint64).reshape(n_words, PAIR_COLUMNS)
    return others, np.empty(PAIR_ROWS, np.uint64)


@kernel
def _scan(bits: np.ndarray, start: int, stop: int, limit: int, task: int, n_tasks: int, out: np.ndarray) -> int:
    n_words, n_samples = bits.shape
    found = 0
    others, marks = _scratch(n_words)
    samples = np.arange(n_samples, dtype=np.int32)
    own = np.zeros((stop - start + PAIR_ROWS, n_words), np.uint64)
    for w in range(n_words):
        for i in range(start, stop):
            own[i - start, w] = bits[w, i]
    for first in range(start + task * PAIR_COLUMNS, n_samples, n_tasks * PAIR_COLUMNS):
        for w in range(n_words):
            for j in range(PAIR_COLUMNS):
                others[w, j] = bits[w, min(first + j, n_samples - 1)]
        columns = (others, samples[first : first + PAIR_COLUMNS], first - start, marks)
        found = _compare(own, samples[start : min(stop, first + PAIR_COLUMNS)], columns, limit, out, found)
    return found


@parallel_kernel
def close_pairs(bits: np.ndarray, start: int, stop: int, limit: int, out: np.ndarray, found: np.ndarray) -> None:
    """Thread t counts its pairs in found[t], and writes those that fit to out[t]."""
    for task in numba.prange(len(out)):
        found[task] = _scan(bits, start, stop, limit, np.int64(task), len(out), out[task])


@kernel
def _fetch_row(rows: np.ndarray, row: int) -> None:
    for word in range(0, rows.shape[1], 8):
        fetch((np.int64(rows.ctypes.data) + 8 * (rows.shape[1] * row + word),))


@kernel
def distances(rows: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """In how many bits the `rows` [n_samples, n_words] of each pair differ."""
    out = np.zeros(len(pairs), np.int64)
    for p in range(len(pairs)):
        for sample in pairs[min(p + _AHEAD, len(pairs) - 1)]:
            _fetch_row(rows, sample)
        first, second = rows[pairs[p, 0]], rows[pairs[p, 1]]
        for w in range(len(first)):
            out[p] += popcount(first[w] ^ second[w])
    return out


@kernel
def bucket_keys(carried: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Each sample's bucket, or -1. A hash is two rows of `carried` [n_words, n_samples], and a rotation of both."""
    keys = np.zeros(carried.shape[1], np.int32)
    for first, second, turn in hashes:
        low, high = carried[first], carried[second]
        right, left = np.uint64(turn), np.uint64(-turn & 63)
        for i in range(len(keys)):
            word = low[i] if low[i] else high[i]
            rotated = word >> right | word << left
            place = trailing_zeros(rotated | np.uint64(not word)) + 64 * (not low[i])
            keys[i] = KEYS * keys[i] + place if word != 0 and keys[i] >= 0 else -1
    return keys


@kernel
def _by_bucket(keys: np.ndarray, n_hashes: int) -> np.ndarray:
    """The samples that have a bucket, sorted by it, and within it by their number."""
    order = np.flatnonzero(keys >= 0).astype(np.int32)
    for shift in range(0, _KEY_BITS * n_hashes, 2 * _KEY_BITS):
        ends = np.zeros(_RADIX + 1, np.int32)
        moved = np.empty_like(order)
        for i in order:
            digit = (keys[i] >> shift) & (_RADIX - 1)
            ends[digit + 1] += 1
        for k in range(_RADIX):
            ends[k + 1] += ends[k]
        for i in order:
            digit = (keys[i] >> shift) & (_RADIX - 1)
            moved[ends[digit]] = i
            ends[digit] += 1
        order = moved
    return order


@kernel
def close_in_buckets(rows: np.ndarray, keys: np.ndarray, n_hashes: int, limit: int, out: np.ndarray) -> int:
    """Counts the pairs with one key whose `rows` [n_samples, n_words] differ in under `limit` bits.

    Writes those that fit to `out`. Pairs of neighbouring buckets may be among them.
    """
    order = _by_bucket(keys, n_hashes)
    n_words = rows.shape[1]
    found = 0
    start = 0
    others, marks = _scratch(n_words)
    own = np.zeros((0, n_words), np.uint64)
    while start < len(order):
        stop = min(start + _SPAN, len(order))
        while stop < len(order) and keys[order[stop]] == keys[order[stop - 1]]:
            stop += 1
        samples = order[start:stop]
        if len(own) < len(samples) + PAIR_COLUMNS:
            own = np.zeros((2 * len(samples) + PAIR_COLUMNS, n_words), np.uint64)
        for i in range(len(samples)):
            _fetch_row(rows, order[min(start + i + _AHEAD, len(order) - 1)])
            source, target = rows[samples[i]], own[i]
            for w in range(n_words):
                target[w] = source[w]
        low = 0
        for first in range(0, len(samples), PAIR_COLUMNS):
            while keys[samples[low]] != keys[samples[first]]:
                low += 1
            for j in range(PAIR_COLUMNS):
                for w in range(n_words):
                    others[w, j] = own[first + j, w]
            columns = (others, samples[first : first + PAIR_COLUMNS], first - low, marks)
            found = _compare(own[low:], samples[low : first + PAIR_COLUMNS], columns, limit, out, found)
        start = stop
    return found
