"""Ranks, their shares of work and their collectives. Only this package imports mpi4py, and only under a launcher."""

import functools
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gwas_mpi.errors import GwasError

T = TypeVar("T")
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class Task:
    """One of the `count` jobs of an array, from 1."""

    number: int = 1
    count: int = 1


def weighted_share(sizes: np.ndarray, index: int, count: int) -> range:
    """The `index`th, from 0, of `count` contiguous shares of items, about equal in their total size."""
    middles = (2 * np.cumsum(sizes) - sizes) * count
    return range(*np.searchsorted(middles, 2 * sizes.sum() * np.array([index, index + 1])).tolist())


class Ranks:
    """A group of one process. Every method is collective: all ranks of a group must call it, in the same order."""

    rank = 0
    size = 1
    local_rank = 0
    """Among the ranks on this node."""

    def share(self, n_items: int) -> range:
        """This rank's contiguous share of range(n_items); it may be empty."""
        return range(self.rank * n_items // self.size, (self.rank + 1) * n_items // self.size)

    def n_cores(self) -> int:
        """The cores in this process's affinity mask, divided among the node's ranks that may also run on them."""
        mine = set(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
        return max(1, len(mine) // sum(bool(mine & theirs) for theirs in self.gather_on_node(mine)))

    def sum(self, array: np.ndarray) -> np.ndarray:
        """The sum over ranks, the same on each. May overwrite `array`."""
        return array

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def gather_on_node(self, value: T) -> list[T]:
        """The value of every rank on this node."""
        return [value]

    def concatenate(self, array: np.ndarray, axis: int = 0) -> np.ndarray:
        """Every rank's array, joined in rank order."""
        return array if self.size == 1 else np.concatenate(self.gather(array), axis)

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        return value

    def on_first(self, function: Callable[[], T]) -> T:
        """Calls `function` on the first rank alone, and gives every rank its result."""
        return self.broadcast(function() if self.rank == 0 else None)  # type: ignore[return-value]

    def pass_on(self, value: T) -> T:
        """Sends `value` to the next rank of a ring, and returns the previous rank's."""
        return value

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
        self.rank, self.size, self.local_rank = self._world.rank, self._world.size, self._node.rank

    def sum(self, array: np.ndarray) -> np.ndarray:
        array = np.ascontiguousarray(array)
        flat = array.reshape(-1)
        for start in range(0, len(flat), 2**26):
            self._world.Allreduce(self._in_place, flat[start : start + 2**26])
        return array

    def gather(self, value: T) -> list[T]:
        return self._world.allgather(value)

    def gather_on_node(self, value: T) -> list[T]:
        return self._node.allgather(value)

    def broadcast(self, value: T) -> T:
        return self._world.bcast(value)

    def pass_on(self, value: T) -> T:
        received: Any = self._world.sendrecv(value, (self.rank + 1) % self.size, source=(self.rank - 1) % self.size)
        return received

    def fail(self, announce: Callable[[], None]) -> None:
        # Bad input stops every rank at the same point, and they can then leave in good order. Otherwise the others
        # are waiting in a collective; lower ranks time out sooner, so that one of several failures is announced.
        everyone = self._failures.Ibarrier()
        deadline = time.monotonic() + 2 + 2 * self.rank / self.size
        while not everyone.Test():
            if time.monotonic() > deadline:
                announce()
                time.sleep(0.1)  # lets the launcher forward the message
                self._world.Abort(1)
            time.sleep(0.01)
        if self.rank == 0:
            announce()
        self._failures.Barrier()


@functools.cache
def world() -> Ranks:
    """All processes that the launcher started, or just this one."""
    launched = next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)
    if launched == 1:
        return Ranks()
    try:
        ranks = _MpiRanks()
    except (ImportError, RuntimeError) as error:
        raise GwasError(
            f"{launched} processes were launched, but no MPI library loads ({str(error).splitlines()[0]}); "
            "load your cluster's MPI module, or install the mpich extra"
        ) from error
    if ranks.size != launched:
        raise GwasError(
            f"{launched} processes were launched, but MPI sees {ranks.size}, so they would overwrite each other; "
            "use the mpirun of the MPI library that mpi4py loads, or srun --mpi=pmi2"
        )
    return ranks


def announce_failure(message: str) -> None:
    """Prints `message` once for all ranks, and sees that none is left waiting for this one."""
    try:
        ranks = world()
    except GwasError:
        ranks = Ranks()
    ranks.fail(lambda: print(message, file=sys.stderr, flush=True))
