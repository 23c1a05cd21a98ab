"""What every command sets up: ranks, threads, a device, the output folder, run.log and run.json."""

import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numba
import numpy as np
import threadpoolctl

from gwas_mpi import __version__
from gwas_mpi.backend import Backend, open_backend
from gwas_mpi.core.records import Count, Failure
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.results.record import count_entries, failure_entries
from gwas_mpi.options.base import Options
from gwas_mpi.options.common import Common, Splitting
from gwas_mpi.parallel import Ranks, Task, weighted_share, world
from gwas_mpi.progress import Progress, StderrHandler
from gwas_mpi.runtime import checkpoint_log, parts
from gwas_mpi.runtime.checkpoint_log import CheckpointLog
from gwas_mpi.runtime.memory import free_memory
from gwas_mpi.runtime.output import OutputFolder, fingerprint

log = logging.getLogger("gwas_mpi")
_USABLE_SHARE = 0.9
"""Of free memory. The rest is lost to fragments, and to what libraries take."""


@dataclass(frozen=True)
class Session:
    ranks: Ranks
    backend: Backend
    memory: int | None
    """The bytes that a rank's genotypes may take, if the user said."""
    seed: int
    output: OutputFolder
    progress: Progress
    record: dict[str, Any]
    """This run's entries in run.json."""
    task: Task
    _at_end: ExitStack
    _checkpoint_logs: list[CheckpointLog] = field(default_factory=list)
    counts: dict[tuple[str, str], Count] = field(default_factory=dict)
    """By group and label."""
    failures: dict[str, Failure] = field(default_factory=dict)

    def checkpoints(self, step: str) -> CheckpointLog:
        """Collective: the records of the step with this fingerprint. They are deleted when the command succeeds."""
        folder = self.output.path / checkpoint_log.FOLDER
        found = CheckpointLog(folder / step, self.ranks, self.task)
        self._checkpoint_logs.append(found)
        if len(found):
            log.info("Going on from %s finished pieces of work in %s", f"{len(found):,}", found.folder)
        elif len(self._checkpoint_logs) == 1:
            others = [path.name for path in folder.glob("*") if path.name != step]
            if others:
                log.warning("%s holds work on other inputs or options (%s), which is not used", folder, few(others, 3))
        return found

    def own_work(self, sizes: np.ndarray, is_done: Callable[[int], bool]) -> list[int]:
        """This rank's share of those pieces of work, of these `sizes`, that fall to this task and are not yet done."""
        waiting = [i for i in weighted_share(sizes, self.task.number - 1, self.task.count) if not is_done(i)]
        return [waiting[i] for i in weighted_share(sizes[waiting], self.ranks.rank, self.ranks.size)]

    def scratch(self) -> Path:
        """Collective: a new folder that all ranks see, and that goes when the command ends."""
        folder = self.output.hidden_folder()
        if self.ranks.rank == 0:
            self._at_end.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def free_memory(self, on_host: bool = False) -> int:
        """Collective: the bytes that this rank may still take on its device."""
        card = None if on_host else self.backend.card
        # Ranks get here at different times, and the last sees what all have taken.
        reports = self.ranks.allgather_on_node((card, self.backend.free_memory() if card else free_memory()))
        sharing = [free or 0 for theirs, free in reports if theirs == card]
        return min(sharing) // len(sharing)

    def usable_memory(self) -> int:
        """Collective: the part of `free_memory` that a plan may count on."""
        return int(_USABLE_SHARE * self.free_memory())

    def count(self, *counts: Count, group: str = "") -> None:
        """Logs and records them. A `group` is for all of them."""
        if counts:
            self.keep_counts([replace(count, group=group or count.group) for count in counts])
            log.info("%s", "; ".join(f"{count.n:,} {count.label}" for count in counts))

    def keep_counts(self, counts: Sequence[Count]) -> None:
        """Records them, each in place of any that has its label and group."""
        self.counts.update({(count.group, count.label): count for count in counts})
        self.record.update(count_entries(self.counts.values()))

    def fail(self, failures: Mapping[str, Failure]) -> None:
        """Records why these traits have no results, or results that are not whole."""
        self.failures.update(failures)
        self.record.update(failure_entries(self.failures))

    @property
    def failed(self) -> dict[str, str]:
        """The `failures`, as a command's result gives them."""
        return {trait: failure.message for trait, failure in self.failures.items()}

    def note_inputs(self, paths: Sequence[Path]) -> None:
        self.record["input_bytes"].update({str(path): path.stat().st_size for path in paths})

    def claim(self, outputs: Iterable[str], inputs: Sequence[Path], *settings: object) -> str:
        """Collective: begins the step that makes these files from these inputs, and returns its fingerprint.

        Stops if the output folder has any of them from another step.
        """
        self.note_inputs(inputs)
        step = fingerprint(inputs, *settings)
        self.output.claim(list(outputs), step)
        return step


@contextmanager
def open_session(command: str, common: Common, *others: Options) -> Iterator[Session]:
    start = time.perf_counter()
    ranks = world()
    n_threads = min(common.threads or ranks.n_cores(), numba.config.NUMBA_NUM_THREADS)
    output = OutputFolder(common.out, ranks, common.overwrite)
    task = _task(others)
    to_stderr = ranks.rank == 0 and not common.quiet
    log_name = f"run.task-{task.number}.log" if task.count > 1 else "run.log"
    with ExitStack() as stack:
        stack.callback(numba.set_num_threads, numba.get_num_threads())
        numba.set_num_threads(n_threads)
        # The kernels own the cores: idle BLAS threads would spin against them.
        stack.enter_context(threadpoolctl.threadpool_limits(1, "blas"))
        file = logging.FileHandler(output.path / log_name, encoding="utf-8") if ranks.rank == 0 else None
        stack.enter_context(_logging_to(file, to_stderr))
        backend = open_backend(common.device, ranks.local_rank)
        stack.enter_context(backend.explaining_errors())
        workers = f"{ranks.size} rank(s) of {n_threads} thread(s)"
        log.info("gwas-mpi %s %s: %s; %s", __version__, command, backend.description, workers)
        progress = Progress(bars=to_stderr and sys.stderr.isatty())
        record: dict[str, Any] = {
            "version": __version__,
            "command": command,
            "options": {name: value for group in (*others, common) for name, value in asdict(group).items()},
            "seed": common.seed,
            "device": backend.description,
            "ranks": ranks.size,
            "threads": n_threads,
            "input_bytes": {},
            "counts": {},
            "seconds": progress.seconds,
        }
        session = Session(ranks, backend, common.memory_bytes, common.seed, output, progress, record, task, stack)
        yield session
        ranks.allgather(None)
        progress.seconds["Total"] = seconds = time.perf_counter() - start
        if task.count > 1:
            folders = [checkpoints.folder for checkpoints in session._checkpoint_logs]
            ranks.on_first(lambda: parts.mark_done(folders, task, record))
            log.info("Task %d of %d finished in %.1f s", task.number, task.count, seconds)
            log.warning("There are no tables until all tasks are joined: gwas-mpi merge --out %s", output.path)
            return
        _finish_record(output, record)
        if ranks.rank == 0:
            for checkpoints in session._checkpoint_logs:
                checkpoints.discard()
        log.info("Finished in %.1f s. Results are in %s", seconds, output.path)


def _task(groups: Sequence[Options]) -> Task:
    """From `--task`, or else from SLURM, unless `--chr` or `--region` shows that the array's jobs differ."""
    splitting = next((group for group in groups if isinstance(group, Splitting)), None)
    if splitting and splitting.task:
        return Task(*map(int, splitting.task.split("/")))
    own_part = any(getattr(group, name, None) for group in groups for name in ("chr", "region"))
    if not splitting or own_part or "SLURM_ARRAY_TASK_ID" not in os.environ:
        return Task()
    number, low, high, step, count = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", 1)) for name in ("ID", "MIN", "MAX", "STEP", "COUNT")
    )
    if low > 1 or low + step * (count - 1) != high:
        raise GwasError(f"this SLURM array is not 1-N or 0-N, so job {number}'s part is unknown; give --task I/N")
    return Task((number - low) // step + 1, count)


def _finish_record(output: OutputFolder, record: dict[str, Any]) -> None:
    """Keeps the last record of each other command that wrote to the folder, as `fit` before `test`."""
    previous = dict(output.record)
    lasting = {"outputs": previous.pop("outputs"), "trait_of": previous.pop("trait_of", {})}
    earlier = previous.pop("earlier", {})
    if "command" in previous:
        earlier[previous["command"]] = previous
    earlier.pop(record["command"], None)
    output.record = {**record, **lasting, "earlier": earlier}
    output.write_record()


@contextmanager
def _logging_to(file: logging.Handler | None, stderr: bool) -> Iterator[None]:
    file = file or logging.NullHandler()
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handlers = [file, StderrHandler()] if stderr else [file]
    level, propagate = log.level, log.propagate
    log.setLevel(logging.INFO)
    log.propagate = False
    for handler in handlers:
        log.addHandler(handler)
    try:
        yield
    except Exception as error:
        # To the file alone, since the caller reports the error itself.
        traceback = None if isinstance(error, GwasError) else sys.exc_info()
        file.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "%s", (error,), traceback))
        raise
    finally:
        for handler in handlers:
            log.removeHandler(handler)
            handler.close()
        log.setLevel(level)
        log.propagate = propagate
