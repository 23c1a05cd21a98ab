"""What every command sets up and takes down: ranks, threads, a device, the output folder, run.log and run.json."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numba
import threadpoolctl

from gwas_mpi import __version__
from gwas_mpi.backend import open_backend
from gwas_mpi.checkpoints import SIGNAL, stop_if_asked
from gwas_mpi.errors import GwasError, StoppedError
from gwas_mpi.options.base import Options
from gwas_mpi.options.common import Common, Splitting
from gwas_mpi.parallel import Ranks, Task, launch, world
from gwas_mpi.progress import Progress
from gwas_mpi.runtime import lock, parts
from gwas_mpi.runtime.full_disk import naming_the_file
from gwas_mpi.runtime.inputs import ChangedInputError, Inputs, names_files
from gwas_mpi.runtime.output import OutputFolder
from gwas_mpi.runtime.run_log import logging_to
from gwas_mpi.runtime.session import Session

log = logging.getLogger(__name__)


@contextmanager
def open_session(command: str, common: Common, *others: Options) -> Iterator[Session]:
    start = time.perf_counter()
    ranks = world()
    stop_if_asked()
    n_threads = _n_threads(common.threads, ranks)
    task = _task(others)
    to_stderr = ranks.rank == 0 and not common.quiet
    log_path = common.out / (f"run.task-{task.number}.log" if task.count > 1 else "run.log")
    options = {name: value for group in (*others, common) for name, value in asdict(group).items()}
    record: dict[str, Any] = {"version": __version__, "command": command, "options": options, "seed": common.seed}
    inputs = Inputs()
    with ExitStack() as stack:
        is_locked = ranks.on_first(lambda: _take_folder(common.out, task, stack))
        output = OutputFolder(common.out, ranks, common.overwrite, inputs, record)
        stack.callback(numba.set_num_threads, numba.get_num_threads())
        numba.set_num_threads(n_threads)
        # The kernels own the cores: idle BLAS threads would spin against them.
        stack.enter_context(threadpoolctl.threadpool_limits(1, "blas"))
        stack.enter_context(logging_to(log_path if ranks.rank == 0 else None, to_stderr))
        stack.enter_context(naming_the_file(common.out))
        backend = open_backend(common.device, ranks.local_rank)
        stack.enter_context(backend.explaining_errors())
        workers = f"{ranks.size} rank(s) of {n_threads} thread(s)"
        log.info("gwas-mpi %s %s: %s; %s", __version__, command, backend.description, workers)
        if launch.is_typed_in_a_launched_shell():
            log.info("Running alone, as this is an interactive shell; for several ranks, put the launcher in front")
        if not is_locked:
            log.warning("The file system of %s has no locks, so see that no other job writes there", common.out)
        if array := parts.MERGING.get():
            ranks.on_first(lambda: array.gather_in(common.out))
        # Now, since a table may take minutes to read before its step names it.
        ranks.on_first(lambda: inputs.note(_files_among(others)))
        progress = Progress(bars=to_stderr and sys.stderr.isatty())
        record |= {"device": backend.description, "ranks": ranks.size, "threads": n_threads}
        record |= {"input_bytes": {}, "counts": {}, "seconds": progress.seconds}
        session = Session(
            ranks, backend, common.memory_bytes, common.seed, output, progress, record, task, inputs, stack
        )
        with _explaining_failures(session):
            yield session
            ranks.allgather(None)
            progress.seconds["Total"] = time.perf_counter() - start
            _finish(session)


def _files_among(groups: Sequence[Options]) -> list[Path]:
    values = [getattr(group, item.name) for group in groups for item in fields(group) if names_files(item)]
    names = [name for value in filter(None, values) for name in (value if isinstance(value, tuple) else [value])]
    return [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113 (a glob may be too long for a path)


def _n_threads(wanted: int | None, ranks: Ranks) -> int:
    if wanted and (cores := [n for n in ranks.allgather(launch.cores_if_bound()) if n and n < wanted]):
        raise GwasError(
            f"--threads is {wanted}, but Open MPI has bound a rank to {min(cores)} core(s); "
            f"give mpirun --bind-to none, or --map-by slot:PE={wanted}"
        )
    return min(wanted or ranks.n_cores(), numba.config.NUMBA_NUM_THREADS)


def _task(groups: Sequence[Options]) -> Task:
    given = next((group.task for group in groups if isinstance(group, Splitting)), None)
    return Task(*map(int, given.split("/"))) if given else Task()


def _take_folder(path: Path, task: Task, until: ExitStack) -> bool:
    """Makes it and locks it, and says whether the lock holds."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        return until.enter_context(lock.locked(path, task))
    except OSError as error:
        raise GwasError(f"--out: cannot make the folder {path}, or write to it: {error.strerror}") from error


@contextmanager
def _explaining_failures(session: Session) -> Iterator[None]:
    """A signal or a changed input is the cause of whatever else then goes wrong."""
    try:
        try:
            yield
        except ChangedInputError:
            raise
        except (Exception, KeyboardInterrupt) as error:
            session.inputs.check()
            if SIGNAL.waiting and not isinstance(error, GwasError):  # Numba wraps what is raised while it compiles
                raise StoppedError from error
            raise
    except ChangedInputError:
        # Or else they would be taken up once the file is put back as it was.
        for checkpoints in session.checkpoint_logs:
            checkpoints.discard_new()
        raise


def _finish(session: Session) -> None:
    task = session.task
    out = session.output.path
    seconds = session.progress.seconds["Total"]
    if task.count > 1:
        session.ranks.on_first(session.inputs.check)
        folders = [checkpoints.folder for checkpoints in session.checkpoint_logs]
        paths = map(Path, session.record["input_bytes"])
        session.ranks.on_first(lambda: parts.mark_done(folders, task, session.record, session.inputs.note(paths)))
        log.info("Task %d of %d finished in %.1f s", task.number, task.count, seconds)
        log.warning("There are no tables until all tasks are joined: gwas-mpi merge --out %s", out)
        return
    session.output.add_command()
    if session.ranks.rank == 0:
        for checkpoints in session.checkpoint_logs:
            checkpoints.discard()
    log.info("Finished in %.1f s. Results are in %s", seconds, out)
