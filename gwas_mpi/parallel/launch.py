"""What a launcher has set up around this process: how many it started, and on which cores."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gwas_mpi.errors import GwasError

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
"""In which Open MPI, MPICH and srun tell a process how many were launched."""
_PATIENCE_VARIABLE = "GWAS_MPI_START_SECONDS"
_PATIENCE = 45
"""Seconds for all ranks to start, with one more for each, since they load Python from the same disk."""
_WATCHDOG = """
import os, select, signal, sys
if not select.select([sys.stdin], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(os.getppid(), signal.SIGKILL)
"""


def _n_announced() -> int:
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)


def is_typed_in_a_launched_shell() -> bool:
    """As in that of `srun -n 2 --pty bash`, which hands its variables on.

    A rank has no terminal, unless `srun --pty` started it directly, or MPICH's gforker did, which sets PMI_DEBUG.
    """
    is_rank = os.environ.get("SLURM_TASK_PID") == str(os.getpid()) or "PMI_DEBUG" in os.environ
    return _n_announced() > 1 and os.isatty(0) and not is_rank


def n_launched() -> int:
    """The processes that are running this command."""
    return 1 if is_typed_in_a_launched_shell() else _n_announced()


def how_to_run_alone() -> str:
    names = " ".join(name for name in _SIZE_VARIABLES if name in os.environ)
    return f"If this is one command in a shell that the launcher started, first run: unset {names}"


@contextmanager
def giving_up_on_absent_ranks() -> Iterator[None]:
    """Ends this process if the block takes too long. MPI's start never returns to Python, so another must watch."""
    try:
        seconds = float(os.environ.get(_PATIENCE_VARIABLE) or _PATIENCE + n_launched())
    except ValueError:
        raise GwasError(f"{_PATIENCE_VARIABLE} must be a number of seconds") from None
    message = (
        f"gwas-mpi: error: {n_launched()} processes were launched, but not all have run this command after "
        f"{seconds:g} s. {how_to_run_alone()}. If they are only slow to start, raise {_PATIENCE_VARIABLE}"
    )
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(seconds), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def cores_if_bound() -> int | None:
    """How many this process may use, if Open MPI has bound it to fewer than `mpirun` has, as it does by default."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ or not hasattr(os, "sched_getaffinity"):
        return None
    n_cores = len(os.sched_getaffinity(0))
    is_bound = "OMPI_MCA_orte_bound_at_launch" in os.environ or n_cores < len(os.sched_getaffinity(os.getppid()))
    return n_cores if is_bound and n_cores < (os.cpu_count() or 1) else None
