"""A shard's packed rows: on the device as many as fit, and the others brought there for each use."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from gwas_mpi.backend.arrays import is_on_host, namespace
from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.parallel.threads import in_threads

Chosen = slice | np.ndarray
"""Ascending places in the shard."""
_READERS = 8
"""Threads that together copy about as fast as a GPU's bus."""


class Rows:
    def __init__(self, device: Device, resident: Array, read: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        """The first rows are `resident` on the device. `read` gives any others, by their places, in `staging`."""
        self._device = device
        self._resident = resident
        self._read = read

    def __call__(self, chosen: Chosen) -> Array:
        """The rows, on the device."""
        resident, elsewhere = self._split(chosen)
        arrived = self._device.to_device(self._read_elsewhere(elsewhere)) if len(elsewhere) else None
        return self._joined(resident, arrived)

    def each(self, runs: Sequence[Chosen]) -> Iterator[Array]:
        """The rows of each of `runs`. For a GPU, the next ones are read and copied while it works."""
        if self._read is None or not self._device.card:
            yield from map(self, runs)
            return
        parts = [self._split(run) for run in runs]
        reads = [partial(self._read_elsewhere, elsewhere) for _, elsewhere in parts if len(elsewhere)]
        staged = ((rows, None) for rows in in_threads(reads, min(len(reads), _READERS)))
        arrivals = self._device.uploads(staged)
        for resident, elsewhere in parts:
            arrived = next(arrivals)[0] if len(elsewhere) else None
            yield self._joined(resident, arrived)

    def _read_elsewhere(self, places: np.ndarray) -> np.ndarray:
        assert self._read is not None
        return self._read(places)

    def _split(self, chosen: Chosen) -> tuple[Chosen, np.ndarray]:
        """The resident ones, and the others."""
        n_resident = len(self._resident)
        if isinstance(chosen, slice):
            resident = slice(min(chosen.start, n_resident), min(chosen.stop, n_resident))
            return resident, np.arange(max(chosen.start, n_resident), chosen.stop)
        cut = np.searchsorted(chosen, n_resident)
        return chosen[:cut], chosen[cut:]

    def _joined(self, resident: Chosen, arrived: Array | None) -> Array:
        rows = self._resident[resident] if isinstance(resident, slice) else take_rows(self._resident, resident)
        if arrived is None:
            return rows
        return self._device.xp.concatenate([rows, arrived]) if len(rows) else arrived


def take_rows(codes: Array, index: np.ndarray, out: Array | None = None) -> Array:
    """codes[index], into `out` if that is given, wherever the codes are."""
    if not len(index):
        return codes[:0]
    if is_on_host(codes):
        return np.take(codes, index, axis=0, out=out, mode="clip")  # the default mode would go through a buffer
    # A GPU gathers one element a thread, so they go as words.
    xp = namespace(codes)
    words = None if out is None else out.view(np.uint64)
    return xp.take(codes.view(np.uint64), xp.asarray(index), axis=0, out=words).view(np.uint8)
