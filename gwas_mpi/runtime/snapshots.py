"""A method's checkpoints on disk: finished results in a ledger, and the latest state of each loop beside it."""

import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.checkpoints import SIGNAL, Arrays, Checkpoints, Loop
from gwas_mpi.errors import StoppedError
from gwas_mpi.parallel import Ranks, Task
from gwas_mpi.runtime.checkpoint_log import CheckpointLog

log = logging.getLogger(__name__)
INTERVAL = 300.0
"""Seconds between the snapshots of a loop."""
WORTH_KEEPING = 10.0
"""A loop that took fewer seconds is run again, rather than have its end written."""
_BYTES_WORTH_KEEPING = 2**28
"""A larger end must have taken as many times longer, so that writing it adds only a few percent."""


class StoredCheckpoints(Checkpoints):
    def __init__(self, ledger: CheckpointLog, ranks: Ranks) -> None:
        self._ledger, self._ranks, self._prefix, self._n_loops = ledger, ranks, "", 0

    def within(self, name: str) -> "StoredCheckpoints":
        inner = StoredCheckpoints(self._ledger, self._ranks)
        inner._prefix = f"{self._prefix}{name!r}/"
        return inner

    def _loops(self) -> str:
        return "loop-" + _digest(self._prefix)

    def load(self, name: str) -> Arrays | None:
        return self._ledger.get_arrays(self._prefix + name) if self._prefix + name in self._ledger else None

    def load_all(self) -> list[Arrays]:
        return [self._ledger.get_arrays(key) for key in self._ledger if key.startswith(self._prefix)]

    def save(self, name: str, arrays: Mapping[str, Any]) -> None:
        self.save_for_later(name, arrays)
        self._ledger.sync()

    def save_for_later(self, name: str, arrays: Mapping[str, Any]) -> None:
        if self._ranks.rank == 0:
            self._ledger.put_arrays(self._prefix + name, arrays)

    def forget_loops(self) -> None:
        for folder in self._ledger.folder.glob(f"{self._loops()}-*") if self._ranks.rank == 0 else ():
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def loop(self, *identity: object) -> Iterator[Loop]:
        self._n_loops += 1
        name = f"{self._loops()}-{_digest(self._n_loops, self._ranks.size, identity)}"
        loop = _StoredLoop(self._ledger.folder / name, self._ranks)
        SIGNAL.deferred = True
        try:
            yield loop
        finally:
            SIGNAL.deferred = False
        if SIGNAL.waiting:
            raise StoppedError


def _digest(*about: object) -> str:
    return hashlib.sha256(repr(about).encode()).hexdigest()[:12]


class _StoredLoop(Loop):
    """Snapshots are numbered ledgers. One is deleted only when every rank has written a later one."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder, self._ranks, self._started = folder, ranks, time.monotonic()
        self._last, self._numbers = self._started, ranks.on_first(lambda: sorted(int(p.name) for p in folder.glob("*")))
        for number in reversed(self._numbers):
            ledger = CheckpointLog(folder / str(number), ranks, Task())
            if all(str(rank) in ledger for rank in range(ranks.size)):
                self.resumed = ledger.get_arrays(str(ranks.rank))
                log.info("Going on from a snapshot of this fit")
                break

    def turn(self, state: Callable[[], Mapping[str, Any]]) -> None:
        self._keep(state, time.monotonic() - self._last >= INTERVAL)

    def finish(self, state: Callable[[], Mapping[str, Any]], n_bytes: int) -> None:
        self._keep(state, time.monotonic() - self._started >= WORTH_KEEPING * max(1, n_bytes / _BYTES_WORTH_KEEPING))

    def _keep(self, state: Callable[[], Mapping[str, Any]], due: bool) -> None:
        stopping, due = np.any(self._ranks.allgather((SIGNAL.waiting, due)), axis=0)
        if stopping or due:
            older, self._numbers = self._numbers, [max(self._numbers, default=0) + 1]
            ledger = CheckpointLog(self._folder / str(self._numbers[0]), self._ranks, Task())
            ledger.put_arrays(str(self._ranks.rank), state())
            ledger.sync()
            for number in older if self._ranks.rank == 0 else ():
                shutil.rmtree(self._folder / str(number), ignore_errors=True)
            self._last = time.monotonic()
        if stopping:
            raise StoppedError
