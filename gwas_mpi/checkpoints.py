"""How a method keeps its work against being killed, without knowing where; and how SIGTERM reaches it."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gwas_mpi.errors import StoppedError

Arrays = dict[str, Any]
"""NumPy arrays by name. What is saved may also be a number, or a list of numbers or of strings."""
_ECHO = 1.0
"""Seconds within which a second signal is the first again, sent to both the process and its group."""
_GRACE = 20.0
"""Seconds to reach a safe point. SLURM kills a job 30 seconds after its signal."""


@dataclass
class _Signal:
    deferred: bool = False
    """Within `Checkpoints.loop`, where a signal waits for the next snapshot."""
    waiting: bool = False
    time: float = 0.0


SIGNAL = _Signal()
"""One for the process, as its signal handler is."""


def on_sigterm(*_: object) -> None:
    """A signal handler. It raises nothing, since the code that it interrupts may swallow an error, or crash on one.

    A second signal ends the process at once.
    """
    if not SIGNAL.waiting:
        SIGNAL.waiting = True
        SIGNAL.time = time.monotonic()
        signal.signal(signal.SIGALRM, _leave)
        signal.setitimer(signal.ITIMER_REAL, _GRACE, _GRACE)
    elif time.monotonic() - SIGNAL.time > _ECHO:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _leave(*_: object) -> None:
    """From work that has no safe point in sight, as a read that blocks. Checkpoints and results survive any kill."""
    if not SIGNAL.deferred:
        os.write(2, f"gwas-mpi: error: {StoppedError()}\n".encode())
        os._exit(1)


def stop_if_asked() -> None:
    """Marks a point at which it is safe to stop."""
    if SIGNAL.waiting and not SIGNAL.deferred:
        raise StoppedError


class Loop:
    """The snapshots of one iterative fit. Each rank gives and gets its own state. This one keeps none."""

    resumed: Arrays | None = None

    def turn(self, state: Callable[[], Mapping[str, Any]]) -> None:
        """Collective: called where the loop could be taken up again from `state`."""

    def finish(self, state: Callable[[], Mapping[str, Any]], n_bytes: int) -> None:
        """The last `turn`, whose state takes about `n_bytes`."""


class Checkpoints:
    """Methods are collective. This one keeps nothing."""

    def within(self, name: str) -> "Checkpoints":
        """Those of one part of the work, whose names then need be unique only there."""
        return self

    def load(self, name: str) -> Arrays | None:
        return None

    def load_all(self) -> list[Arrays]:
        """Everything that this part has saved."""
        return []

    def save(self, name: str, arrays: Mapping[str, Any]) -> None:
        """`arrays` are the same on every rank."""

    def save_for_later(self, name: str, arrays: Mapping[str, Any]) -> None:
        """`save` for what only a later run will load. It is not collective, and any thread may call it."""

    def forget_loops(self) -> None:
        """Deletes their snapshots, once what they led to is saved. Any thread may call it."""

    def kept(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """What is saved as `name`; computed and saved first if there is none."""
        arrays = self.load(name)
        if arrays is None:
            arrays = compute()
            self.save(name, arrays)
        return arrays

    @contextmanager
    def loop(self, *identity: object) -> Iterator[Loop]:
        """The next loop of this part. A snapshot is resumed only by one of the same `identity`."""
        yield Loop()


def with_prefix(prefix: str, arrays: Mapping[str, object]) -> Arrays:
    return {f"{prefix} {name}": array for name, array in arrays.items()}


def without_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{prefix} ")}
