"""Ranks, their shares of work and their collectives. Only this package imports mpi4py, and only under a launcher."""

import ctypes
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.parallel import launch

T = TypeVar("T")
_ARRAY_TAG = 1
"""Keeps the messages of `ring_shift_array` apart from those of `ring_shift`, whose tag is 0."""
_PIECE = 2**26
"""Entries in one message, so that its count and its bytes fit MPI's 32-bit integers."""
_PATIENCE = 2
"""Seconds that the first rank waits for the others to fail too. The last rank waits nearly twice as long."""


@dataclass(frozen=True)
class Task:
    """One of the `count` jobs of an array, from 1."""

    number: int = 1
    count: int = 1

    @property
    def name(self) -> str:
        """In the names of its files."""
        return f"task-{self.number}-of-{self.count}"


def weighted_share(sizes: np.ndarray, index: int, count: int) -> range:
    """The `index`th, from 0, of `count` contiguous shares of items, about equal in their total size."""
    # An item goes to the share that holds its middle. Both sides are times 2 * count, to stay whole numbers.
    middles = (2 * np.cumsum(sizes) - sizes) * count
    bounds = 2 * sizes.sum() * np.array([index, index + 1])
    start, stop = np.searchsorted(middles, bounds).tolist()
    return range(start, stop)


class Ranks:
    """A group of one process. Every method is collective: all ranks of a group must call it, in the same order."""

    rank = 0
    size = 1
    local_rank = 0
    """Among the ranks on this node."""
    takes_device_arrays = False
    """Whether MPI is CUDA-aware, so that `allreduce` and `ring_shift_array` may be given arrays on a GPU."""

    def share(self, n_items: int) -> range:
        """This rank's contiguous share of range(n_items); it may be empty."""
        return range(self.rank * n_items // self.size, (self.rank + 1) * n_items // self.size)

    def n_cores(self) -> int:
        """The cores in this process's affinity mask, divided among the node's ranks that may also run on them."""
        mine = set(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
        n_sharing = sum(1 for theirs in self.allgather_on_node(mine) if mine & theirs)
        return max(1, len(mine) // n_sharing)

    def allreduce(self, array: np.ndarray) -> np.ndarray:
        """The sum over ranks, the same on each. May overwrite `array`."""
        return array

    def allgather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def allgather_on_node(self, value: T) -> list[T]:
        """The value of every rank on this node."""
        return [value]

    def concatenate(self, array: np.ndarray, axis: int = 0) -> np.ndarray:
        """Every rank's array, joined in rank order."""
        return array if self.size == 1 else np.concatenate(self.allgather(array), axis)

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        return value

    def on_first(self, function: Callable[[], T]) -> T:
        """Calls `function` on the first rank alone, and gives every rank its result or its GwasError."""
        try:
            result = function() if self.rank == 0 else None
        except GwasError as error:
            self.broadcast(error)
            raise
        result = self.broadcast(result)
        if isinstance(result, GwasError):
            raise result
        return result  # type: ignore[return-value]

    def ring_shift(self, value: T) -> T:
        """Sends `value` to the next rank of a ring, and returns the previous rank's."""
        return value

    def ring_shift_array(self, sent: Any, received: Any) -> None:
        """The same for contiguous arrays, either of which may be None. Fills `received`."""
        if sent is not None:
            received[...] = sent

    def fail(self, announce: Callable[[], None]) -> None:
        """Not collective: announces this rank's failure, once for the group, and ends ranks that would wait on it."""
        announce()


class _MpiRanks(Ranks):
    def __init__(self) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        self._in_place = MPI.IN_PLACE
        self._world = pkl5.Intracomm(MPI.COMM_WORLD.Dup())
        self._failures = MPI.COMM_WORLD.Dup()
        self._node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank = self._world.rank
        self.size = self._world.size
        self.local_rank = self._node.rank
        self._next = (self.rank + 1) % self.size
        self._previous = (self.rank - 1) % self.size
        self.takes_device_arrays = all(self.allgather(_is_cuda_aware(MPI.__file__)))

    def allreduce(self, array: np.ndarray) -> np.ndarray:
        array = np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array
        for piece in _pieces(array):
            self._world.Allreduce(self._in_place, piece)
        return array

    def allgather(self, value: T) -> list[T]:
        return self._world.allgather(value)

    def allgather_on_node(self, value: T) -> list[T]:
        return self._node.allgather(value)

    def broadcast(self, value: T) -> T:
        return self._world.bcast(value)

    def ring_shift(self, value: T) -> T:
        received: Any = self._world.sendrecv(value, self._next, source=self._previous, recvtag=0)
        return received

    def ring_shift_array(self, sent: Any, received: Any) -> None:
        requests = [self._world.Irecv(piece, self._previous, _ARRAY_TAG) for piece in _pieces(received)]
        requests += [self._world.Isend(piece, self._next, _ARRAY_TAG) for piece in _pieces(sent)]
        for request in requests:
            request.Wait()

    def fail(self, announce: Callable[[], None]) -> None:
        # Bad input stops every rank at the same point, and they can then leave in good order. Otherwise the others
        # are waiting in a collective; lower ranks time out sooner, so that one of several failures is announced.
        everyone = self._failures.Ibarrier()
        deadline = time.monotonic() + _PATIENCE * (1 + self.rank / self.size)
        while not everyone.Test():
            if time.monotonic() > deadline:
                announce()
                time.sleep(0.1)  # lets the launcher forward the message
                self._world.Abort(1)
            time.sleep(0.01)
        if self.rank == 0:
            announce()
        self._failures.Barrier()


def _pieces(array: Any) -> list[Any]:
    """Flat views, one for each message."""
    flat = () if array is None else array.reshape(-1)
    return [flat[start : start + _PIECE] for start in range(0, len(flat), _PIECE)]


def _is_cuda_aware(module: str) -> bool:
    """As GWAS_MPI_CUDA_AWARE says, or Cray's switch; else as the library that mpi4py's `module` links to answers."""
    if said := os.environ.get("GWAS_MPI_CUDA_AWARE") or os.environ.get("MPICH_GPU_SUPPORT_ENABLED"):
        return said == "1"
    query = getattr(ctypes.CDLL(module), "MPIX_Query_cuda_support", None)
    return bool(query and query())


def _has_mpich_extra() -> bool:
    return Path(sys.prefix, "lib/libmpi.so.12").exists()


def _library_version() -> str:
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.initialize = False  # one process outside a launcher needs no more than the name
    from mpi4py import MPI

    return MPI.Get_library_version()


def mpi_library() -> str:
    """Its name and version. Raises ImportError or RuntimeError if there is none."""
    name_and_version = _library_version().splitlines()[0].split(",")[0]
    return " ".join(name_and_version.split())


def srun_plugin() -> str:
    """The `srun --mpi` that starts the ranks of the MPI library. Raises as `mpi_library` does."""
    version = _library_version()
    if "CRAY MPICH" in version:
        return "cray_shasta"
    return "pmix" if "Open MPI" in version or re.search(r"--with-pmix|--with-pmi=pmix", version) else "pmi2"


@functools.cache
def world() -> Ranks:
    """All processes that the launcher started, or just this one."""
    launched = launch.n_launched()
    if launched == 1:
        return Ranks()
    if "OMPI_COMM_WORLD_SIZE" in os.environ and "MPI4PY_LIBMPI" not in os.environ and _has_mpich_extra():
        os.environ["MPI4PY_LIBMPI"] = "libmpi.so.40"  # Open MPI's, rather than the mpich extra's
    try:
        with launch.giving_up_on_absent_ranks():
            ranks = _MpiRanks()
    except (ImportError, RuntimeError) as error:
        raise GwasError(
            f"{launched} processes were launched, but no MPI library loads ({str(error).splitlines()[0]}); "
            "load your cluster's MPI module, or install the mpich extra"
        ) from error
    if ranks.size != launched:
        raise GwasError(
            f"{launched} processes were launched, but MPI sees {ranks.size}, so they would overwrite each other; "
            f"use the mpirun of the MPI library that mpi4py loads, or srun --mpi={srun_plugin()}. "
            + launch.how_to_run_alone()
        )
    return ranks


def announce_failure(message: str) -> None:
    """Prints `message` once for all ranks, and sees that none is left waiting for this one."""
    try:
        ranks = world()
    except GwasError:
        ranks = Ranks()
    ranks.fail(lambda: print(message, file=sys.stderr, flush=True))
