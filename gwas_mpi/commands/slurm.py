"""`slurm`: fills in the templates of jobs/ for one study."""

import glob
import logging
import math
import re
import shlex
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from gwas_mpi.commands.base import Call, command
from gwas_mpi.commands.slurm_memory import Sizes
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.options.base import Files, Options, Paths, each, flag
from gwas_mpi.shipped import shipped_text
from gwas_mpi.study.dataset import Dataset
from gwas_mpi.study.prevalences import match_prevalences

log = logging.getLogger(__name__)
_THREADS = 8
"""The cores of a rank, unless --threads says."""
_GENOTYPES_A_TASK = 5e11
_MOST_TASKS = 1000
"""These size the array of `test`, unless --tasks does. By default, SLURM refuses an array index above 1,000."""


@dataclass(frozen=True)
class SlurmResult:
    scripts: dict[str, Path]
    """Each job's script, in order, and then that of "submit"."""
    job_ids: dict[str, int]
    """Empty unless they were submitted."""


class _Job(NamedTuple):
    template: str
    options: list[Options]
    memory: float
    """The bytes of each rank or task."""
    n_processes: int = 1
    """Its ranks, or the tasks of its array."""
    arguments: tuple[str, ...] = ()
    """Besides those of `options`."""


@command
def slurm(call: Call) -> SlurmResult:
    """Writes `out`/jobs, after checking the inputs. Takes the options of `run`; `threads` is the cores of a rank."""
    source, tables, filters, fitting, testing, running, scheduling, common = call.groups
    if "\\" in str(common.out.absolute()):
        raise GwasError("--out: SLURM cannot write logs to a folder with a backslash in its name")
    # A login node need have neither the GPU nor the cores of the jobs.
    with call.open_session(replace(common, device="cpu", threads=1)) as session:
        files = GenotypeFiles.of(source)
        tested = GenotypeFiles(running.test_geno, source) if running.test_geno else files
        files.samples.find_in(tested.samples)
        dataset = Dataset(session, files, filters)
        dataset.choose_traits(tables)
        match_prevalences(fitting.prevalence, dataset.families, dataset.asked)
        n_tested = sum(len(run) for number in range(len(tested.files)) for run in tested.listing(number))
        n_variants = len(files.variants) if running.test_geno else n_tested
        threads = common.threads or _THREADS
        gpu = common.device == "cuda"
        sizes = Sizes(
            n_samples=len(files.samples),
            n_variants=n_variants,
            n_model_variants=min(n_variants, fitting.model_variants),
            n_tested=n_tested,
            n_traits=len(dataset.families),
            n_covariates=len(dataset.covariates),
            n_threads=threads,
        )
        n_tasks = scheduling.tasks or min(_MOST_TASKS, math.ceil(n_tested * len(tested.samples) / _GENOTYPES_A_TASK))

        tested_source = replace(source, geno=running.test_geno or source.geno)
        shared = replace(common, threads=None, keep_going=True, quiet=False)
        on_cpu = replace(shared, device="cpu", memory=None)
        model, hits = f"--model={common.out.absolute()}", f"--hits={common.out.absolute()}"
        memory = sizes.fit(scheduling.ranks, fitting.engine, gpu, common.memory_bytes)
        jobs = {
            "fit": _Job("fit", [source, tables, filters, fitting, shared], memory, scheduling.ranks),
            "test": _Job("array", [tested_source, filters, testing, shared], sizes.test(gpu), n_tasks, (model,)),
        }
        if n_tasks != 1:  # a lone task writes its own tables
            jobs["merge"] = _Job("single", [on_cpu], sizes.test(gpu=False))
        if n_finemap_tasks := scheduling.finemap_tasks:
            memory = sizes.finemap(tested.has_dosages)
            jobs["finemap"] = _Job("array", [tested_source, filters, shared], memory, n_finemap_tasks, (model, hits))
            if n_finemap_tasks != 1:
                jobs["merge-finemap"] = _Job("single", [on_cpu], memory)
        if not running.no_report:
            jobs["report"] = _Job("single", [on_cpu], sizes.report())

        texts = {}
        for name, job in jobs.items():
            texts[f"{name}.sbatch"] = _script(name, job, threads, gpu, scheduling.time)
            log.info("%s: %d x %d cores, %.1f GB each", name, job.n_processes, threads, job.memory / 2**30)
        texts["submit.sh"] = _fill("submit.sh", {"JOBS": " ".join(jobs), "ARGUMENTS": shlex.join(scheduling.sbatch)})
        folder = common.out / "jobs"
        names = [f"jobs/{name}" for name in texts]
        settings = (source, tables, filters, fitting, testing, running, replace(scheduling, submit=False))
        step = session.claim(names, [], *settings)
        session.ranks.on_first(lambda: _write(folder, texts))
        session.output.record["outputs"] |= dict.fromkeys(names, step)
    # Only now, since the jobs write to the same run.json.
    job_ids = session.ranks.on_first(lambda: _submit(folder / "submit.sh")) if scheduling.submit else {}
    if not common.quiet and session.ranks.rank == 0:
        submitted = ", ".join(f"{name} as job {number}" for name, number in job_ids.items())
        print(f"Submitted {submitted}" if job_ids else f"To submit: {shlex.quote(str(folder / 'submit.sh'))}")
    return SlurmResult({name.partition(".")[0]: folder / name for name in texts}, job_ids)


def _script(name: str, job: _Job, threads: int, gpu: bool, time: str) -> str:
    words = [word for group in job.options for word in _arguments(group)]
    values = {
        "NAME": name,
        "COUNT": job.n_processes,
        "THREADS": threads,
        "TIME": time,
        "MEMORY": f"{math.ceil(job.memory / 2**20 / threads)}M",
        "GPUS": "#SBATCH --gpus-per-task=1\n" if gpu else "",
        "BIND": " --gpu-bind=none" if gpu else "",
        "COMMAND": f"{shlex.quote(sys.executable)} -m gwas_mpi {name.partition('-')[0]}",
        "ARGUMENTS": " \\\n  ".join(map(shlex.quote, [*words, *job.arguments])),
    }
    return _fill(f"{job.template}.sbatch", values)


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
    return re.sub(r"@(GPUS)@\n|@([A-Z]+)@", lambda match: str(values[match[1] or match[2]]), text)


def _write(folder: Path, texts: dict[str, str]) -> None:
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        draft = folder / f".partial-{name}"
        draft.write_text(text, encoding="utf-8")
        draft.chmod(draft.stat().st_mode | stat.S_IXUSR)
        draft.replace(folder / name)


def _submit(script: Path) -> dict[str, int]:
    if not shutil.which("sbatch"):
        raise GwasError(f"--submit: there is no sbatch here; run {script} where there is")
    done = subprocess.run(["bash", script.absolute()], capture_output=True, text=True)
    if done.returncode:
        raise GwasError(f"{script}: {done.stderr.strip()}; the jobs before that one were cancelled")
    return {name: int(number) for name, number in map(str.split, done.stdout.splitlines())}
