"""`slurm`: fills in the templates of jobs/ for one study."""

import glob
import logging
import math
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from gwas_mpi.commands.base import Call, command
from gwas_mpi.commands.slurm_memory import Sizes
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.options.base import Files, Options, flag
from gwas_mpi.shipped import shipped_text
from gwas_mpi.study.dataset import Dataset

log = logging.getLogger(__name__)
_THREADS = 8
_GENOTYPES_A_TASK = 5e11


@dataclass(frozen=True)
class SlurmResult:
    scripts: dict[str, Path]
    """Each job's script, in order, and then that of "submit"."""
    job_ids: dict[str, int]
    """Empty unless they were submitted."""


@command
def slurm(call: Call) -> SlurmResult:
    """Writes `out`/jobs, after checking the inputs. Takes the options of `run`; `threads` is the cores of a rank."""
    source, tables, filters, fitting, testing, running, scheduling, common = groups = call.groups
    if "\\" in str(common.out.absolute()):
        raise GwasError("--out: SLURM cannot write logs to a folder with a backslash in its name")
    # A login node need have neither the GPU nor the cores of the jobs.
    with call.open_session(replace(common, device="cpu", threads=1)) as session:
        files = GenotypeFiles.of(source)
        tested = GenotypeFiles(running.test_geno, source) if running.test_geno else files
        files.samples.find_in(tested.samples)
        dataset = Dataset(session, files, filters)
        dataset.choose_traits(tables)
        n_tested = sum(len(run) for number in range(len(tested.files)) for run in tested.listing(number))
        n_variants = len(files.variants) if running.test_geno else n_tested
        threads, gpu = common.threads or _THREADS, common.device == "cuda"
        about = (len(files.samples), n_variants, min(n_variants, fitting.model_variants), n_tested)
        sizes = Sizes(*about, len(dataset.families), len(dataset.covariates), threads)
        tasks = scheduling.tasks or min(1000, math.ceil(n_tested * len(tested.samples) / _GENOTYPES_A_TASK))

        second = replace(source, geno=running.test_geno or source.geno)
        shared, out = replace(common, threads=None, keep_going=True, quiet=False), common.out.absolute()
        last = replace(shared, device="cpu", memory=None)
        fit_memory = sizes.fit(scheduling.ranks, fitting.engine, gpu, common.memory_bytes)
        model, hits = f"--model={out}", f"--hits={out}"
        jobs = {
            "fit": ("fit", [source, tables, filters, fitting, shared], [], fit_memory, scheduling.ranks),
            "test": ("array", [second, filters, testing, shared], [model], sizes.test(gpu), tasks),
            "merge": ("single", [last], [], sizes.test(gpu=False), 1),
        }
        if count := scheduling.finemap_tasks:
            jobs["finemap"] = (
                "array",
                [second, filters, shared],
                [model, hits],
                sizes.finemap(tested.has_dosages),
                count,
            )
            jobs["merge-finemap"] = ("single", [last], [], sizes.finemap(tested.has_dosages), 1)
        jobs |= {} if running.no_report else {"report": ("single", [last], [], sizes.report(), 1)}
        # One task writes its own tables.
        jobs = {name: job for name, job in jobs.items() if {"merge": tasks, "merge-finemap": count}.get(name) != 1}

        texts = {}
        for name, (template, own, more, memory, number) in jobs.items():
            words = [word for group in own for word in _arguments(group)] + more
            program = f"{shlex.quote(sys.executable)} -m gwas_mpi {name.partition('-')[0]}"
            values = {"NAME": name, "COUNT": number, "THREADS": threads, "TIME": scheduling.time}
            values |= {"MEMORY": f"{math.ceil(memory / 2**20 / threads)}M", "COMMAND": program}
            values |= {"GPUS": "#SBATCH --gpus-per-task=1\n" if gpu else "", "BIND": " --gpu-bind=none" if gpu else ""}
            texts[f"{name}.sbatch"] = _fill(f"{template}.sbatch", values, " \\\n  ".join(map(shlex.quote, words)))
            log.info("%s: %d x %d cores, %.1f GB each", name, number, threads, memory / 2**30)
        texts["submit.sh"] = _fill("submit.sh", {"JOBS": " ".join(jobs)}, shlex.join(scheduling.sbatch))
        folder = common.out / "jobs"
        names = [f"jobs/{name}" for name in texts]
        step = session.claim(names, [], *groups[:-2], replace(scheduling, submit=False))
        session.ranks.on_first(lambda: _write(folder, texts))
        session.output.record["outputs"] |= dict.fromkeys(names, step)
    # Only now, since the jobs write to the same run.json.
    job_ids = session.ranks.on_first(lambda: _submit(folder / "submit.sh")) if scheduling.submit else {}
    if not common.quiet and session.ranks.rank == 0:
        submitted = ", ".join(f"{name} as job {number}" for name, number in job_ids.items())
        print(f"Submitted {submitted}" if job_ids else f"To submit: {shlex.quote(str(folder / 'submit.sh'))}")
    return SlurmResult({name.partition(".")[0]: folder / name for name in texts}, job_ids)


def _arguments(group: Options) -> Iterator[str]:
    """The options that differ from their defaults, as words that hold wherever they are run."""
    for item in fields(group):
        if (value := getattr(group, item.name)) == item.default:
            continue
        if isinstance(value, bool):
            yield flag(item.name)
        elif item.type == Files:
            here = str(Path.cwd())
            yield from (f"{flag(item.name)}={Path(glob.escape(here) if glob.has_magic(n) else here, n)}" for n in value)
        elif isinstance(value, tuple):
            yield f"{flag(item.name)}={','.join(value)}"
        else:
            yield f"{flag(item.name)}={value.absolute() if isinstance(value, Path) else value}"


def _fill(template: str, values: dict[str, Any], arguments: str) -> str:
    """In one pass, so that nothing in the user's text is taken for a placeholder."""
    text, values = shipped_text("jobs", template), values | {"ARGUMENTS": arguments}
    return re.sub(r"@(GPUS)@\n|@([A-Z]+)@", lambda match: str(values[match[1] or match[2]]), text)


def _write(folder: Path, texts: dict[str, str]) -> None:
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        draft = folder / f".partial-{name}"
        draft.write_text(text, encoding="utf-8")
        draft.chmod(draft.stat().st_mode | 0o100)
        draft.replace(folder / name)


def _submit(script: Path) -> dict[str, int]:
    if not shutil.which("sbatch"):
        raise GwasError(f"--submit: there is no sbatch here; run {script} where there is")
    done = subprocess.run(["bash", script.absolute()], capture_output=True, text=True)
    if done.returncode:
        raise GwasError(f"{script}: {done.stderr.strip()}; the jobs before that one were cancelled")
    return {name: int(number) for name, number in map(str.split, done.stdout.splitlines())}
