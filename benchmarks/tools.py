"""Runs programs as whole processes on simulated files, and reads their results into one form."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import gwas_mpi as product


@dataclass(frozen=True)
class Job:
    geno: Path
    """A .bed prefix."""
    pheno: Path
    covar: Path
    traits: list[str]
    threads: int = 1
    binary: bool = False
    model_geno: Path | None = None
    """For a peer's step 1, if not `geno`."""

    def first(self, n_traits, threads=1):
        return replace(self, traits=self.traits[:n_traits], threads=threads)

    def with_population(self):
        """With a simulated study's true population as one more covariate, as a principal component would be."""
        population, path = (
            read_table(self.covar.with_name("true_samples.tsv"))["population"],
            self.covar.with_name("all_covariates.tsv"),
        )
        rows = zip(self.covar.read_text().splitlines(), ["population", *population], strict=True)
        path.write_text("".join(f"{line}\t{value}\n" for line, value in rows))
        return replace(self, covar=path)


def simulate(folder, **design):
    study = product.simulate(out=folder, device="cpu", quiet=True, overwrite=True, **design)
    traits = list(read_table(study.pheno))[2:]
    return Job(
        Path(study.geno[0]).with_suffix(""), study.pheno, study.covar, traits, binary=bool(design.get("prevalence"))
    )


@dataclass
class Outcome:
    seconds: list[float] = field(default_factory=list)
    """Wall time of each process."""
    peak_mb: float = 0.0
    beta: dict[str, np.ndarray] = field(default_factory=dict)
    """Per ALT allele, in .bim order; NaN where the tool gave none. So is `chi2`."""
    chi2: dict[str, np.ndarray] = field(default_factory=dict)

    def launch(self, command, job, folder):
        folder.mkdir(parents=True, exist_ok=True)
        # Peers get the BLAS kernel that suits the machine, whatever the environment pins.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(job.threads))
        # GNU time reports the peak memory; a direct child would inherit this process's high-water mark.
        timed = ["time", "-f", "%M", "-o", folder / "peak.txt", *command]
        with (folder / "output.txt").open("a") as log:
            start = time.perf_counter()
            subprocess.run(list(map(str, timed)), stdout=log, stderr=log, env=environment, check=True)
        self.seconds.append(time.perf_counter() - start)
        self.peak_mb = max(self.peak_mb, int((folder / "peak.txt").read_text()) / 1024)

    def add(self, job, trait, rsid, effect_allele, beta, chi2):
        bim = read_bim(job.geno)
        row = {name: i for i, name in enumerate(bim["rsid"])}
        index = np.array([row[name] for name in rsid])
        self.beta[trait], self.chi2[trait] = np.full((2, len(row)), np.nan)
        self.beta[trait][index] = np.where(effect_allele == bim["alt"][index], beta, -beta)
        self.chi2[trait][index] = chi2


def read_table(path, delimiter="\t", names=None):
    text = dict.fromkeys(("chromosome", "effect_allele", "rsid", "alt"), pa.string())
    options = (pyarrow.csv.ReadOptions(column_names=names), pyarrow.csv.ParseOptions(delimiter=delimiter))
    table = pyarrow.csv.read_csv(path, *options, pyarrow.csv.ConvertOptions(column_types=text))
    return {name: table[name].to_numpy() for name in table.column_names}


def stage_seconds(folder):
    return json.loads((folder / "run.json").read_text())["seconds"]


def read_bim(prefix):
    return read_table(f"{prefix}.bim", names=["chromosome", "rsid", "cm", "position", "alt", "ref"])


def gwas_mpi_command(name, job, folder, *options):
    settings = ["--threads", job.threads, "--device", "cpu", "--overwrite", "--out", folder]
    return [sys.executable, "-m", "gwas_mpi", name, *settings, *options]


def gwas_mpi(job, folder, *options, source=None):
    outcome = Outcome()
    inputs = ["--geno", source or job.geno, "--pheno", job.pheno, "--traits", ",".join(job.traits)]
    inputs += ["--covar", job.covar] if job.covar else []
    outcome.launch(gwas_mpi_command("run", job, folder, *inputs, "--no-report", *options), job, folder)
    for trait in job.traits:
        t = read_table(folder / f"{trait}.assoc.tsv.gz")
        outcome.add(job, trait, t["rsid"], t["effect_allele"], t["beta"], (t["beta"] / t["standard_error"]) ** 2)
    return outcome
