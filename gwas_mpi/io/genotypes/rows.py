"""Packed rows of one length, end to end in a file."""

import os
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from gwas_mpi.backend.layout import Allocator
from gwas_mpi.errors import GwasError

_MAX_BUFFERS = 1024
"""The least IOV_MAX of the systems that we run on."""
_MAX_READ = 2**30
"""Bytes in one call. Linux reads just under 2 GB at most, and a short read is taken for a truncated file."""


@dataclass(frozen=True)
class RowFile:
    path: Path
    offset: int
    row_bytes: int

    def read(self, index: np.ndarray, out: np.ndarray) -> None:
        """Reads rows `index` straight into `out` [n, at least row_bytes], and leaves any further columns alone."""
        width = out.shape[1]
        flat = out.reshape(-1).data
        most = max(1, min(_MAX_BUFFERS, _MAX_READ // width))
        gaps = np.flatnonzero(np.diff(index) != 1) + 1
        edges = sorted({*range(0, len(index), most), *gaps.tolist(), len(index)})
        with self.path.open("rb", buffering=0) as file:
            for start, stop in pairwise(edges):
                buffers = [flat[start * width : stop * width]]
                if width != self.row_bytes:
                    buffers = [flat[at : at + self.row_bytes] for at in range(start * width, stop * width, width)]
                size = os.preadv(file.fileno(), buffers, self.offset + int(index[start]) * self.row_bytes)
                if size != (stop - start) * self.row_bytes:
                    raise GwasError(f"{self.path}: the file became shorter while it was being read")


class ScratchRows:
    """Padded rows in a hidden file in `folder`, which goes when this object does."""

    def __init__(self, folder: Path, row_bytes: int, runs: Iterable[np.ndarray], mapped: bool) -> None:
        """If `mapped`, rows are views of the disk cache: reading part of one then costs only that part."""
        handle, name = tempfile.mkstemp(prefix=".partial-", dir=folder)
        weakref.finalize(self, Path(name).unlink, missing_ok=True)
        with os.fdopen(handle, "wb") as file:
            file.writelines(run.data for run in runs)
        self._file = RowFile(Path(name), 0, row_bytes)
        # Copy-on-write, because Numba would compile each kernel again for a read-only array.
        self._map = np.asarray(np.memmap(name, np.uint8, "c")).reshape(-1, row_bytes) if mapped else None

    def read(self, index: np.ndarray, empty: Allocator) -> np.ndarray:
        """The rows `index`, which ascends."""
        if self._map is not None:
            is_consecutive = index[-1] - index[0] == len(index) - 1
            return self._map[index[0] : index[-1] + 1] if is_consecutive else self._map[index]
        out = empty((len(index), self._file.row_bytes), np.uint8)
        self._file.read(index, out)
        return out
