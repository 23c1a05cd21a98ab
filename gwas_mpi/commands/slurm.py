"""`slurm`: sizes, writes and submits the jobs of one study."""

import logging
import math
import shlex
import shutil
import stat
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from gwas_mpi.commands.base import Call, command
from gwas_mpi.commands.slurm_memory import Sizes
from gwas_mpi.commands.slurm_scripts import Job, scripts
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.study.dataset import Dataset
from gwas_mpi.study.prevalences import match_prevalences

log = logging.getLogger(__name__)
_FOLDER = "jobs"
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
            "fit": Job("fit", [source, tables, filters, fitting, shared], memory, scheduling.ranks),
            "test": Job("array", [tested_source, filters, testing, shared], sizes.test(gpu), n_tasks, (model,)),
        }
        if n_tasks != 1:  # a lone task writes its own tables
            jobs["merge"] = Job("single", [on_cpu], sizes.test(gpu=False))
        if n_finemap_tasks := scheduling.finemap_tasks:
            memory = sizes.finemap(tested.has_dosages)
            jobs["finemap"] = Job("array", [tested_source, filters, shared], memory, n_finemap_tasks, (model, hits))
            if n_finemap_tasks != 1:
                jobs["merge-finemap"] = Job("single", [on_cpu], memory)
        if not running.no_report:
            jobs["report"] = Job("single", [on_cpu], sizes.report())

        for name, job in jobs.items():
            log.info("%s: %d x %d cores, %.1f GB each", name, job.n_processes, threads, job.memory / 2**30)
        texts = scripts(jobs, threads, gpu, scheduling)
        folder = common.out / _FOLDER
        settings = (source, tables, filters, fitting, testing, running, replace(scheduling, submit=False))
        step = session.claim([f"{_FOLDER}/{name}" for name in texts], [], *settings)
        with session.output.staging(step, subfolder=_FOLDER) as staged:
            session.ranks.on_first(lambda: _write(staged / _FOLDER, texts))
    # Only now, since the jobs write to the same run.json.
    job_ids = session.ranks.on_first(lambda: _submit(folder / "submit.sh")) if scheduling.submit else {}
    if not common.quiet and session.ranks.rank == 0:
        submitted = ", ".join(f"{name} as job {number}" for name, number in job_ids.items())
        print(f"Submitted {submitted}" if job_ids else f"To submit: {shlex.quote(str(folder / 'submit.sh'))}")
    return SlurmResult({name.partition(".")[0]: folder / name for name in texts}, job_ids)


def _write(folder: Path, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        path = folder / name
        path.write_text(text, encoding="utf-8")
        path.chmod(path.stat().st_mode | stat.S_IXUSR)


def _submit(script: Path) -> dict[str, int]:
    if not shutil.which("sbatch"):
        raise GwasError(f"--submit: there is no sbatch here; run {script} where there is")
    done = subprocess.run(["bash", script.absolute()], capture_output=True, text=True)
    if done.returncode:
        raise GwasError(f"{script}: {done.stderr.strip()}; the jobs before that one were cancelled")
    return {name: int(number) for name, number in map(str.split, done.stdout.splitlines())}
