"""A method's checkpoints on disk: finished results in a log, and the latest state of each loop beside it."""

import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.checkpoints import SIGNAL, Arrays, Checkpoints, Loop, stop_if_asked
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
    def __init__(self, records: CheckpointLog, ranks: Ranks, prefix: str = "") -> None:
        self._records = records
        self._ranks = ranks
        self._prefix = prefix
        self._n_loops = 0

    def within(self, name: str) -> "StoredCheckpoints":
        return StoredCheckpoints(self._records, self._ranks, f"{self._prefix}{name!r}/")

    def _loop_prefix(self) -> str:
        return "loop-" + _digest(self._prefix)

    def load(self, name: str) -> Arrays | None:
        return self._records.get_arrays(self._prefix + name) if self._prefix + name in self._records else None

    def load_all(self) -> list[Arrays]:
        return [self._records.get_arrays(key) for key in self._records if key.startswith(self._prefix)]

    def save(self, name: str, arrays: Mapping[str, Any]) -> None:
        self.save_for_later(name, arrays)
        self._records.sync()

    def save_for_later(self, name: str, arrays: Mapping[str, Any]) -> None:
        if self._ranks.rank == 0:
            self._records.put_arrays(self._prefix + name, arrays)

    def forget_loops(self) -> None:
        if self._ranks.rank == 0:
            for folder in self._records.folder.glob(f"{self._loop_prefix()}-*"):
                shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def loop(self, *identity: object) -> Iterator[Loop]:
        self._n_loops += 1
        name = f"{self._loop_prefix()}-{_digest(self._n_loops, self._ranks.size, identity)}"
        loop = _StoredLoop(self._records.folder / name, self._ranks)
        SIGNAL.deferred = True
        try:
            yield loop
        finally:
            SIGNAL.deferred = False
        stop_if_asked()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


class _StoredLoop(Loop):
    """Snapshots are numbered checkpoint logs. One is deleted only when every rank has written a later one."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder = folder
        self._ranks = ranks
        self._started = self._last_saved = time.monotonic()
        self._numbers = ranks.on_first(lambda: sorted(int(path.name) for path in folder.glob("*")))
        for number in reversed(self._numbers):
            snapshot = CheckpointLog(folder / str(number), ranks, Task())
            if all(str(rank) in snapshot for rank in range(ranks.size)):
                self.resumed = snapshot.get_arrays(str(ranks.rank))
                log.info("Going on from a snapshot of this fit")
                break

    def turn(self, state: Callable[[], Mapping[str, Any]]) -> None:
        self._save(state, time.monotonic() - self._last_saved >= INTERVAL)

    def finish(self, state: Callable[[], Mapping[str, Any]], n_bytes: int) -> None:
        self._save(state, time.monotonic() - self._started >= WORTH_KEEPING * max(1, n_bytes / _BYTES_WORTH_KEEPING))

    def _save(self, state: Callable[[], Mapping[str, Any]], due: bool) -> None:
        stopping, due = np.any(self._ranks.allgather((SIGNAL.waiting, due)), axis=0)
        if stopping or due:
            older = self._numbers
            number = max(older, default=0) + 1
            self._numbers = [number]
            snapshot = CheckpointLog(self._folder / str(number), self._ranks, Task())
            snapshot.put_arrays(str(self._ranks.rank), state())
            snapshot.sync()
            if self._ranks.rank == 0:
                for old in older:
                    shutil.rmtree(self._folder / str(old), ignore_errors=True)
            self._last_saved = time.monotonic()
        if stopping:
            raise StoppedError
