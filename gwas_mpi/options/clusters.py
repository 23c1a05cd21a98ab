"""The commands for clusters."""

import re
from dataclasses import dataclass

from gwas_mpi.options.base import Command, Files, Options, option
from gwas_mpi.options.common import Common, Filters, Genotypes, Tables
from gwas_mpi.options.gwas import Fitting, Running, Testing


@dataclass(frozen=True, kw_only=True)
class Merging(Options):
    parts: Files = option("The output folder of some tasks, if not --out. May be repeated.", ())
    inputs: Files = option("A folder with inputs that the tasks read from copies. May be repeated.", (), added=True)


@dataclass(frozen=True, kw_only=True)
class Checking(Options):
    device: str = option("With cuda, a missing GPU is a fault.", "auto", ("auto", "cpu", "cuda"))


@dataclass(frozen=True, kw_only=True)
class Scheduling(Options):
    submit: bool = option("Submit the jobs, as well as write them.", False)
    ranks: int = option("Ranks of the fit. With --device cuda each has a GPU.", 1)
    tasks: int | None = option("Jobs in the array of tests. Default: from the size of the genotypes.", None)
    finemap_tasks: int = option("Jobs in the array of fine-mapping; 0 leaves it out.", 1)
    time: str = option("The limit of each job, as SLURM writes it.", "12:00:00")
    sbatch: Files = option("One more option for every job, as --sbatch=--partition=gpu. May be repeated.", ())

    def rules(self) -> list[tuple[bool, str]]:
        return [
            (self.ranks >= 1, "--ranks must be at least 1"),
            (self.tasks is None or 1 <= self.tasks <= 10_000, "--tasks must be from 1 to 10,000"),
            (0 <= self.finemap_tasks <= 10_000, "--finemap-tasks must be from 0 to 10,000"),
            (bool(re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", self.time)), "--time must look like 12:00:00 or 2-00"),
            (all(word.startswith("-") for word in self.sbatch), "--sbatch takes options, as --sbatch=--account=lab"),
        ]


COMMANDS = {
    "slurm": Command(
        "Write the SLURM jobs of a whole study, and perhaps submit them.",
        "--geno array --test-geno 'chr*.bgen' --pheno traits.tsv --out results --submit",
        (Genotypes, Tables, Filters, Fitting, Testing, Running, Scheduling, Common),
    ),
    "merge": Command("Join the parts of an array's tasks.", "--out results", (Merging, Common)),
    "doctor": Command(
        "Check the kernels, GPUs and MPI of this installation.",
        "--device cuda",
        (Checking,),
    ),
}
