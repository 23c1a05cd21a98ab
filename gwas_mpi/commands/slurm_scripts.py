"""The text of a study's jobs, from the templates of jobs/."""

import glob
import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from gwas_mpi.options.base import Files, Options, Paths, each, flag
from gwas_mpi.options.clusters import Scheduling
from gwas_mpi.parallel import srun_plugin
from gwas_mpi.shipped import shipped_text

log = logging.getLogger(__name__)
_NOTICE = 120
"""Seconds before its time limit at which a job stops, so that a fit can end its pass and save a snapshot."""
_MOST_RESTARTS = 10


class Job(NamedTuple):
    template: str
    options: list[Options]
    memory: float
    """The bytes of each rank or task."""
    n_processes: int = 1
    """Its ranks, or the tasks of its array."""
    arguments: tuple[str, ...] = ()
    """Besides those of `options`."""


def scripts(jobs: Mapping[str, Job], threads: int, gpu: bool, scheduling: Scheduling) -> dict[str, str]:
    """By file name."""
    texts = {f"{name}.sbatch": _script(name, job, threads, gpu, scheduling) for name, job in jobs.items()}
    return texts | {
        "submit.sh": _fill("submit.sh", {"JOBS": " ".join(jobs), "ARGUMENTS": shlex.join(scheduling.sbatch)})
    }


def _script(name: str, job: Job, threads: int, gpu: bool, scheduling: Scheduling) -> str:
    def is_given(pattern: str) -> bool:
        """SLURM refuses two ways of asking for one thing, so the user's way stands alone."""
        return any(re.match(pattern, word) for word in scheduling.sbatch)

    memory = f"#SBATCH --mem-per-cpu={math.ceil(job.memory / 2**20 / threads)}M\n"
    has_ranks = job.template == "fit" and job.n_processes > 1
    words = [word for group in job.options for word in _arguments(group)]
    cores = '"$SLURM_CPUS_PER_TASK"' if is_given("-c|--cpus-per-task") else threads
    job_id = '"${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' if job.template == "array" else '"$SLURM_JOB_ID"'
    values = {
        "NAME": name,
        "COUNT": job.n_processes,
        "THREADS": threads,
        "TIME": scheduling.time,
        "NOTICE": min(_NOTICE, _seconds(scheduling.time) // 4) or _NOTICE,
        "MEMORY": "" if is_given(r"--mem(-per-cpu|-per-gpu)?(=|$)") else memory,
        "GPUS": "#SBATCH --gpus-per-task=1\n" if gpu and not is_given("-G|--gpus|--gres=(.*,)?gpu") else "",
        "BIND": " --gpu-bind=none" if gpu else "",
        "MPI": _mpi_option() if has_ranks else "",
        "REQUEUE": _fill("requeue.sh", {"JOB": job_id, "MOST": _MOST_RESTARTS}),
        "COMMAND": f"{shlex.quote(sys.executable)} -m gwas_mpi {name.partition('-')[0]} --threads={cores}",
        "ARGUMENTS": " \\\n  ".join(map(shlex.quote, [*words, *job.arguments])),
    }
    return _fill(f"{job.template}.sbatch", values)


def _seconds(time: str) -> int:
    """SLURM's M, M:S or H:M:S; or after D-, its H, H:M or H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = clock.split(":")
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86_400 * int(days or 0) + sum(int(part) * unit for part, unit in zip(parts, units, strict=False))


def _mpi_option() -> str:
    try:
        return " " + shlex.quote(f"--mpi={os.environ.get('SLURM_MPI_TYPE') or srun_plugin()}")
    except (ImportError, RuntimeError):
        log.warning("No MPI library loads here, so the fit leaves srun --mpi to the site; load your MPI module first")
        return ""


def _arguments(group: Options) -> Iterator[str]:
    """The options that differ from their defaults, as words that hold wherever they are run."""
    for item in fields(group):
        value = getattr(group, item.name)
        if value == item.default:
            continue
        if isinstance(value, bool):
            yield flag(item.name)
        elif item.type == Files:
            here = str(Path.cwd())
            yield from (f"{flag(item.name)}={Path(glob.escape(here) if glob.has_magic(n) else here, n)}" for n in value)
        elif item.type == Paths:
            yield from (f"{flag(item.name)}={path.absolute()}" for path in each(value))
        elif isinstance(value, tuple):
            yield f"{flag(item.name)}={','.join(value)}"
        else:
            yield f"{flag(item.name)}={value.absolute() if isinstance(value, Path) else value}"


def _fill(template: str, values: dict[str, Any]) -> str:
    """In one pass, so that nothing in the user's text is taken for a placeholder."""
    text = shipped_text("jobs", template)
    return re.sub(r"@(GPUS|MEMORY|REQUEUE)@\n|@([A-Z]+)@", lambda match: str(values[match[1] or match[2]]), text)
