"""Dropping samples from packed rows, 32 samples at a time."""

import numba
import numpy as np

from gwas_mpi.backend.layout import pack, padded
from gwas_mpi.jit import kernel, parallel_kernel

_N_STEPS = 5
"""Within a word of 32 samples, one moves by under 2^5 places."""


class SampleSubset:
    """The samples of a file that `keep` [n_file_samples] marks, in the file's order."""

    def __init__(self, keep: np.ndarray) -> None:
        self.n_samples = int(keep.sum())
        self.row_bytes = padded(self.n_samples) // 4
        self.is_everyone = self.n_samples == len(keep)
        kept = np.zeros(padded(len(keep)), bool)
        kept[: len(keep)] = keep
        self._index = index = np.flatnonzero(kept)
        # Within its word, a kept sample moves down past the dropped ones below it: by 1, 2, 4, 8 and 16 places in
        # turn, as the binary digits of that distance say. No two samples ever land on one place.
        dropped = np.cumsum(~kept.reshape(-1, 32), axis=1).ravel()[index]
        places = np.zeros((1 + _N_STEPS, len(kept)), np.uint8)
        places[0, index] = 3
        for step in range(_N_STEPS):
            moves = dropped >> step & 1
            places[1 + step, index[moves == 1]] = 3
            index = index - (moves << step)
        self._masks = pack(places).view(np.uint64)
        n_kept = kept.reshape(-1, 32).sum(1)
        self._first_bit = 2 * np.concatenate([[0], np.cumsum(n_kept)])

    def copy(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Writes the kept samples of `rows` [n, ceil(n_file_samples / 4) or padded] to `out` [n, row_bytes]."""
        if self.is_everyone and rows.shape == out.shape:
            out[:] = rows
        else:
            _compress(rows, self._masks, self._first_bit, out.view(np.uint64))

    def copy_levels(self, rows: np.ndarray, out: np.ndarray) -> None:
        """The same for one number a sample. Leaves the padding alone."""
        if self.is_everyone:
            out[:, : self.n_samples] = rows[:, : self.n_samples]
        else:
            _gather(rows, self._index.view(np.uint64), out)


@kernel
def _gather(rows: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(rows)):
        row = rows[j]
        target = out[j]
        for i in range(len(index)):
            target[i] = row[index[i]]


@parallel_kernel
def _compress(rows: np.ndarray, masks: np.ndarray, first_bit: np.ndarray, out: np.ndarray) -> None:
    for j in numba.prange(len(rows)):
        words = np.empty(masks.shape[1], np.uint64)
        row = rows[j]
        as_bytes = words.view(np.uint8)
        target = out[j]
        for i in range(len(row)):
            as_bytes[i] = row[i]
        for i in range(len(words)):
            word = words[i] & masks[0, i]
            for step in range(_N_STEPS):
                moving = word & masks[1 + step, i]
                word = (word ^ moving) | (moving >> np.uint64(2 << step))
            words[i] = word
        for i in range(len(target)):
            target[i] = 0
        pending = np.uint64(0)
        for i in range(len(words)):
            start, stop = np.uint64(first_bit[i]), np.uint64(first_bit[i + 1])
            if start == stop:
                continue
            shift = start & np.uint64(63)
            place = start >> np.uint64(6)
            pending |= words[i] << shift
            target[place] = pending
            # In two shifts, because one of 64 bits is undefined.
            carried = words[i] >> np.uint64(1) >> (np.uint64(63) - shift)
            pending = carried if stop >> np.uint64(6) > place else pending
        if first_bit[-1] % 64:
            target[first_bit[-1] // 64] = pending
