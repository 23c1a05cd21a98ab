"""The lock on an output folder.

It is a POSIX record lock, which NFS, GPFS and Lustre hold for the whole cluster, and which the system drops when its
process ends in any way. The file itself means nothing, so one that a killed job left is no obstacle.
"""

import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gwas_mpi.errors import GwasError
from gwas_mpi.parallel import Task

NAME = ".lock"
_BUSY = (errno.EACCES, errno.EAGAIN)
_PATIENCE = 1.0
"""Seconds to keep trying, since a task that leaves takes the whole lock for a moment."""
_HOLDER_BYTES = 128
_IN_THIS_PROCESS: dict[Path, threading.Lock] = {}
"""A process cannot lock itself out with a record lock, so its threads need another."""


@contextmanager
def locked(folder: Path, task: Task) -> Iterator[bool]:
    """Keeps out every other job but the other tasks of an array. Gives False where the file system has no locks."""
    path = folder.resolve() / NAME
    with ExitStack() as stack:
        among_threads = _IN_THIS_PROCESS.setdefault(path, threading.Lock())
        if not among_threads.acquire(blocking=False):
            raise _in_use(folder, "another thread of this process")
        stack.callback(among_threads.release)
        deadline = time.monotonic() + _PATIENCE
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                is_locked = _take(descriptor, task)
                if not is_locked or _is_still_at(descriptor, path):
                    break
            except OSError as error:
                if time.monotonic() > deadline:
                    holder = os.pread(descriptor, _HOLDER_BYTES, 0).decode(errors="replace").strip()
                    os.close(descriptor)
                    raise _in_use(folder, holder or "another job") from error
            os.close(descriptor)
            time.sleep(0.05)
        stack.callback(os.close, descriptor)
        stack.callback(_delete_if_last, descriptor, path, is_locked)
        with suppress(OSError):  # a full disk is reported with the first file that matters
            os.pwrite(descriptor, _this_job().encode().ljust(_HOLDER_BYTES)[:_HOLDER_BYTES], 0)
        yield is_locked


def _take(descriptor: int, task: Task) -> bool:
    """Byte 0 stands for the folder, which tasks share, and byte I for task I. Raises OSError if either is held."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if task.count > 1 else fcntl.LOCK_EX), 1, 0)
        fcntl.lockf(descriptor, fcntl.LOCK_NB | fcntl.LOCK_EX, 1, task.number)
    except OSError as error:
        if error.errno in (*_BUSY, errno.ESTALE):
            raise
        return False
    return True


def _is_still_at(descriptor: int, path: Path) -> bool:
    """The last holder may have deleted the file after it was opened here."""
    return os.path.samestat(os.fstat(descriptor), path.stat())


def _delete_if_last(descriptor: int, path: Path, is_locked: bool) -> None:
    with suppress(OSError):
        if is_locked:
            fcntl.lockf(descriptor, fcntl.LOCK_NB | fcntl.LOCK_EX, 1, 0)
        path.unlink()


def _this_job() -> str:
    job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    return f"another job (process {os.getpid()} on {socket.gethostname()}{job})"


def _in_use(folder: Path, holder: str) -> GwasError:
    return GwasError(f"{folder} is in use by {holder}; wait until it ends, or give each job its own --out")
