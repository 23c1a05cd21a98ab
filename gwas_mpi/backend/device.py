"""What a backend does besides arithmetic: it holds memory, moves arrays, and orders the work of several threads.

The methods here are the CPU's, for which the device is the host.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from gwas_mpi.backend.layout import Array, aligned_empty, padded
from gwas_mpi.parallel.threads import map_on_host

S = TypeVar("S")
T = TypeVar("T")


class Device:
    xp: Any = np
    """NumPy or CuPy."""
    card: str | None = None
    """Tells a GPU from the others of its node, whichever of them a rank can see. The CPU has none."""

    def free_memory(self) -> int | None:
        """The device's free bytes, if it has a memory of its own."""
        return None

    def explaining_errors(self) -> AbstractContextManager[None]:
        """Within it, running out of the device's own memory is a `GwasError`."""
        return nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """An uninitialised array, aligned for the kernels."""
        return aligned_empty(shape, dtype)

    def staging(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An uninitialised host array that travels to the device at full speed. It must not change once it is sent."""
        return aligned_empty(shape, dtype)

    def to_device(self, array: Array, dtype: Any = None) -> Array:
        """An array of the host or of the device, contiguous on the device; not a copy where it need not be."""
        return np.ascontiguousarray(array, dtype)

    def to_padded(self, rows: Array, dtype: Any = np.float32) -> Array:
        """`to_device` for rows over samples, as the kernels take them: always a copy, with zeros in the padding."""
        out = self.xp.zeros((len(rows), padded(rows.shape[1])), dtype)
        if self.card and isinstance(rows, np.ndarray):
            rows = self.to_device(rows)
        out[:, : rows.shape[1]] = rows
        return out

    def uploads(self, runs: Iterable[tuple[np.ndarray, T]]) -> Iterator[tuple[Array, T]]:
        """Each of `runs` with its `staging` array on the device. One is copied while the one before it is in use."""
        return iter(runs)

    def to_host(self, array: Array) -> np.ndarray:
        """The array in host memory."""
        return array

    def all_to_host(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """`to_host` for several small arrays, for which the host waits only once."""
        return list(arrays)

    def for_mpi(self, array: Array, direct: bool) -> Array:
        """The array as MPI can take it: where it is if MPI is `direct`ly able to, and else on the host."""
        return array

    def wait(self) -> None:
        """Returns when the device has done this thread's work so far. Other threads may then use its results."""

    def own_stream(self) -> AbstractContextManager[None]:
        """Any thread but the first works on the device within this, beside the others. It ends with a `wait`."""
        return nullcontext()

    def map(self, function: Callable[[S], T], items: Sequence[S]) -> list[T]:
        """For algebra on the device's arrays: a thread to each item on a CPU, and one item at a time on a GPU."""
        return map_on_host(function, items)
