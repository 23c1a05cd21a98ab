"""Every command on shapes that nothing was tuned to, through the CLI and the Python API.

    python benchmarks/shapes.py --work DIR [--threads 2] [--shapes tiny long ...] [--commands run finemap ...]

Cells are seconds as a whole process, then seconds of a call in a Python that has already loaded the package.
"""

import argparse
import json
import shutil
import subprocess
import time
from pathlib import Path

from measures import Truth
from tools import Outcome, gwas_mpi_command, read_table, simulate, stage_seconds

import gwas_mpi

SHAPES = {
    "tiny": {"samples": 500, "variants": 5_000},
    "long": {"samples": 5_000, "variants": 500_000},
    "wide": {"samples": 200_000, "variants": 50_000},
    "large": {"samples": 100_000, "variants": 200_000},
    "widest": {"samples": 500_000, "variants": 22_000},
    "base": {"samples": 5_000, "variants": 50_000},
    "samples-x10": {"samples": 50_000, "variants": 50_000},
    "widest-over-10": {"samples": 50_000, "variants": 22_000},
    "5-traits": {"samples": 2_000, "variants": 10_000, "n_traits": 5},
    "50-traits": {"samples": 2_000, "variants": 10_000, "n_traits": 50},
    "1000-traits": {"samples": 2_000, "variants": 10_000, "n_traits": 1000},
    "40-covariates": {"samples": 5_000, "variants": 50_000, "n_covariates": 40},
    "5%-missing": {"samples": 5_000, "variants": 50_000, "missing_rate": 0.05},
    "rare-binary": {"samples": 5_000, "variants": 50_000, "min_maf": 0.0005, "prevalence": 0.05},
    "pgen": {"samples": 5_000, "variants": 50_000},
    "bgen": {"samples": 5_000, "variants": 50_000},
}
COMMANDS = ("run", "test", "score", "convert", "finemap", "lasso", "stability", "permute", "bootstrap", "report")


def options_of(command, job, geno, results):
    tables = {"geno": geno, "pheno": job.pheno, "covar": job.covar}
    return {
        "run": tables | {"no_report": True},
        "test": {"geno": geno, "model": results},
        "score": {"geno": geno, "model": results},
        "convert": {"geno": geno},
        "finemap": {"geno": geno, "model": results, "region": "1:1-20000000"},
        "report": {"results": results},
        "lasso": tables | {"max_active": 100},
    }.get(command, tables | {"replicates": 100})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--commands", nargs="+", default=COMMANDS, choices=COMMANDS, help="`run` is always among them")
    parser.add_argument("--no-api", action="store_true")
    options = parser.parse_args()
    commands, work = list(dict.fromkeys(["run", *options.commands])), options.work
    print("| Shape |", " | ".join(commands), "| Peak MB of run | Null mean | Slowest stage of run |")
    print("|---" * (len(commands) + 4) + "|")
    for name in options.shapes:
        for command in (*commands, "api"):  # a report would take in the last shape's traits
            shutil.rmtree(work / command, ignore_errors=True)
        design = {"n_traits": 1} | SHAPES[name]
        job = simulate(work / "study", **design).first(design["n_traits"], options.threads)
        geno, cells = job.geno, []
        if name in ("pgen", "bgen"):
            form = ["--make-pgen"] if name == "pgen" else ["--export", "bgen-1.2", "bits=8", "ref-first"]
            subprocess.run(["plink2", "--bfile", geno, *form, "--silent", "--out", work / "g"], check=True)
            geno = work / f"g.{name}"
        with Path(geno if geno.suffix else f"{geno}.bed").open("rb") as file:
            while file.read(2**24):  # into the disk cache
                pass
        for command in commands:
            given, outcome, out = options_of(command, job, geno, work / "run"), Outcome(), work / command
            words = [f"--{key.replace('_', '-')}" + f"={value}" * (value is not True) for key, value in given.items()]
            outcome.launch(gwas_mpi_command(command, job, out, *words), job, out)
            cells.append(f"{outcome.seconds[0]:.1f}")
            if command == "run":
                whole, stages = outcome, stage_seconds(out)
            if not options.no_api:
                function, start = getattr(gwas_mpi, command), time.perf_counter()
                function(**given, out=work / "api", threads=job.threads, device="cpu", quiet=True, overwrite=True)
                cells[-1] += f" / {time.perf_counter() - start:.1f}"
        for trait in job.traits[:50]:
            table = read_table(work / f"run/{trait}.assoc.tsv.gz")
            whole.chi2[trait] = (table["beta"] / table["standard_error"]) ** 2
        null, slowest = (
            Truth(work / "study", job.geno).null_means(whole).mean(),
            max(stages.keys() - {"Total"}, key=stages.get),
        )
        print(
            f"| {name} |",
            " | ".join(cells),
            f"| {whole.peak_mb:.0f} | {null:.3f} | {slowest}, {stages[slowest]:.1f} s |",
            flush=True,
        )
        (work / f"{name}.json").write_text(json.dumps(stages))


if __name__ == "__main__":
    main()
