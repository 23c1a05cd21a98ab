"""Packed rows turned on their side: for each sample, one bit a variant."""

import numba
import numpy as np

from gwas_mpi.backend.layout import LOW_BITS, UNIT
from gwas_mpi.jit import parallel_kernel


def write_sample_bits(codes: np.ndarray, truth: np.ndarray, out: np.ndarray, steps: tuple[int, int]) -> None:
    """One bit a variant, truth[variant, the sample's code]. `steps` lead to the next word, and to the next sample."""
    tables = np.zeros((64 * n_words(codes), 4), np.uint64)
    tables[: len(codes)] = truth * LOW_BITS
    word_step, sample_step = steps
    _transpose(codes.view(np.uint64), tables, out.reshape(-1), word_step, sample_step)


def whole_dosages(tables: np.ndarray) -> np.ndarray:
    return (tables + UNIT // 2) // UNIT


def n_words(markers: np.ndarray) -> int:
    return -(-len(markers) // 64)


@parallel_kernel
def _transpose(words: np.ndarray, tables: np.ndarray, out: np.ndarray, word_step: int, sample_step: int) -> None:
    """Two variants share each 2-bit cell of a word, and squares of 32 x 32 cells are transposed side by side."""
    for task in numba.prange(-(-words.shape[1] // 32)):
        start = 32 * np.int64(task)
        one = np.uint64(1)
        squares = np.empty((32, 32), np.uint64)
        width = min(32, words.shape[1] - start)
        for group in range(len(tables) // 64):
            squares[:] = 0
            for j in range(64 * group, min(64 * group + 64, len(words))):
                a, b, c, d = tables[j]
                row = words[j, start:]
                target = squares[j % 64 // 2]
                place = np.uint64(j % 2)
                for w in range(width):
                    low, high = row[w], row[w] >> one
                    target[w] |= (~high & (~low & a | low & b) | high & (~low & c | low & d)) << place
            half = 16
            mask = np.uint64(0xFFFFFFFF)
            while half:
                for i in range(16):
                    upper = squares[i // half * 2 * half + i % half]
                    shift = np.uint64(2 * half)
                    lower = squares[i // half * 2 * half + i % half + half]
                    for w in range(width):
                        swapped = (upper[w] >> shift ^ lower[w]) & mask
                        upper[w], lower[w] = upper[w] ^ swapped << shift, lower[w] ^ swapped
                mask = mask ^ mask << np.uint64(half)
                half = half // 2
            for w in range(width):
                for i in range(32):
                    out[group * word_step + (32 * (start + w) + i) * sample_step] = squares[i, w]
