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
_AHEAD = 8


@kernel
def _compare(own: np.ndarray, names: np.ndarray, columns: tuple, limit: int, out: np.ndarray, found: int) -> int:
    """Adds to `out` the close pairs of each of `names` with the later ones of PAIR_COLUMNS others, and counts them.

    `own` has the bits of `names` as rows, and PAIR_ROWS more. `columns` has the others' bits as columns, their names,
    how many places they start after the first row, and scratch for a tile's marks.
    """
    others, other_names, gap, marks = columns
    n_words = own.shape[1]
    for low in range(0, len(names), PAIR_ROWS):
        rows = np.int64(own.ctypes.data) + 8 * n_words * low
        tiles.close_cells((rows, others.ctypes.data, n_words, limit, marks.ctypes.data))
        for i in range(low, min(low + PAIR_ROWS, len(names))):
            mark = marks[i - low]
            while mark:
                j, mark = trailing_zeros(mark), mark & mark - np.uint64(1)
                if i < gap + j and j < len(other_names):
                    if found < len(out):
                        out[found, 0], out[found, 1] = names[i], other_names[j]
                    found += 1
    return found


@kernel
def _scratch(n_words: int) -> tuple[np.ndarray, np.ndarray]:
    others = aligned_bytes(8 * n_words * PAIR_COLUMNS).view(np.uint64).reshape(n_words, PAIR_COLUMNS)
    return others, np.empty(PAIR_ROWS, np.uint64)


@kernel
def _scan(bits: np.ndarray, start: int, stop: int, limit: int, task: int, n_tasks: int, out: np.ndarray) -> int:
    (n_words, n_samples), found = bits.shape, 0
    (others, marks), names = _scratch(n_words), np.arange(n_samples, dtype=np.int32)
    own = np.zeros((stop - start + PAIR_ROWS, n_words), np.uint64)
    for w in range(n_words):
        for i in range(start, stop):
            own[i - start, w] = bits[w, i]
    for first in range(start + task * PAIR_COLUMNS, n_samples, n_tasks * PAIR_COLUMNS):
        for w in range(n_words):
            for j in range(PAIR_COLUMNS):
                others[w, j] = bits[w, min(first + j, n_samples - 1)]
        columns = (others, names[first : first + PAIR_COLUMNS], first - start, marks)
        found = _compare(own, names[start : min(stop, first + PAIR_COLUMNS)], columns, limit, out, found)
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
    """Each sample's bucket, or -1. A hash names two rows of `carried` [n_words, n_samples], and a rotation of both."""
    keys = np.zeros(carried.shape[1], np.int32)
    for first, second, turn in hashes:
        low, high, right, left = carried[first], carried[second], np.uint64(turn), np.uint64(-turn & 63)
        for i in range(len(keys)):
            word = low[i] if low[i] else high[i]
            place = trailing_zeros(word >> right | word << left | np.uint64(not word)) + 64 * (not low[i])
            keys[i] = KEYS * keys[i] + place if word != 0 and keys[i] >= 0 else -1
    return keys


@kernel
def _by_bucket(keys: np.ndarray, n_hashes: int) -> np.ndarray:
    """The samples that have a bucket, sorted by it, and within it by their number."""
    order = np.flatnonzero(keys >= 0).astype(np.int32)
    for shift in range(0, 7 * n_hashes, 14):
        ends, moved = np.zeros(2**14 + 1, np.int32), np.empty_like(order)
        for i in order:
            ends[(keys[i] >> shift & 2**14 - 1) + 1] += 1
        for k in range(2**14):
            ends[k + 1] += ends[k]
        for i in order:
            moved[ends[keys[i] >> shift & 2**14 - 1]] = i
            ends[keys[i] >> shift & 2**14 - 1] += 1
        order = moved
    return order


@kernel
def close_in_buckets(rows: np.ndarray, keys: np.ndarray, n_hashes: int, limit: int, out: np.ndarray) -> int:
    """Counts the pairs with one key whose `rows` [n_samples, n_words] differ in under `limit` bits.

    Writes those that fit to `out`. Pairs of neighbouring buckets may be among them.
    """
    order, n_words, found, start = _by_bucket(keys, n_hashes), rows.shape[1], 0, 0
    (others, marks), own = _scratch(n_words), np.zeros((0, n_words), np.uint64)
    while start < len(order):
        stop = min(start + _SPAN, len(order))
        while stop < len(order) and keys[order[stop]] == keys[order[stop - 1]]:
            stop += 1
        names = order[start:stop]
        if len(own) < len(names) + PAIR_COLUMNS:
            own = np.zeros((2 * len(names) + PAIR_COLUMNS, n_words), np.uint64)
        for i in range(len(names)):
            _fetch_row(rows, order[min(start + i + _AHEAD, len(order) - 1)])
            source, target = rows[names[i]], own[i]
            for w in range(n_words):
                target[w] = source[w]
        low = 0
        for first in range(0, len(names), PAIR_COLUMNS):
            while keys[names[low]] != keys[names[first]]:
                low += 1
            for j in range(PAIR_COLUMNS):
                for w in range(n_words):
                    others[w, j] = own[first + j, w]
            columns = (others, names[first : first + PAIR_COLUMNS], first - low, marks)
            found = _compare(own[low:], names[low : first + PAIR_COLUMNS], columns, limit, out, found)
        start = stop
    return found
