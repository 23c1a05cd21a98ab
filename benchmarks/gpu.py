"""Checks and times the CUDA path on a real card, on data made on the spot. A missing GPU or tool is a failure.

    python benchmarks/gpu.py [--parts contract sanitizer agreement products step2 step1] [--work DIR]

Parts run in that order, each within its own time limit, and a failure does not stop the later ones. Step 1 needs 47 GB
of disk. `--toy` takes tiny sizes, to check this script on the host emulation: it measures nothing.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tools import read_table, stage_seconds

import gwas_mpi

ROOT = Path(__file__).parents[1]
LIMITS = {"contract": 70, "sanitizer": 40, "agreement": 50, "products": 15, "step2": 35, "step1": 385}
"""Seconds; under ten minutes in all."""
LOADING = ("Checking variants", "Reading genotypes")


def call(*command):
    subprocess.run(list(map(str, command)), check=True, cwd=ROOT)


def contract(work, toy):
    """The kernels' tests against float64 NumPy."""
    tests = sorted(ROOT.glob("tests/test_*kernels.py"))
    call(sys.executable, "-m", "pytest", "-q", "-k", "cuda", *tests, "--collect-only" if toy else "--gpu")


def sanitizer(work, toy):
    """Every kernel's self-check, watched for stray accesses and races."""
    for tool in ("memcheck",) if toy else ("memcheck", "racecheck"):
        watcher = [] if toy else ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1]
        call(*watcher, sys.executable, "-m", "gwas_mpi", "doctor", "--device", "cuda")


def agreement(work, toy):
    """Every command that computes, on both devices."""
    design = {"samples": 200, "variants": 40, "polygenicity": 0.1} if toy else {"samples": 4000, "variants": 4000}
    design |= {"chromosomes": 2, "n_traits": 1 if toy else 2, "prevalence": "0,0.3", "h2": 0.7, "siblings": 0}
    study = gwas_mpi.simulate(out=work / "small", device="cuda", quiet=True, **design)
    inputs, few = {"geno": study.geno, "pheno": study.pheno, "covar": study.covar}, 2 if toy else 20
    halves = np.random.default_rng(0).uniform(0, 2, (design["samples"], 30))
    dosages = {"geno": gwas_mpi.Cohort(halves, samples=read_table(study.pheno)["IID"]), "no_model": True}
    sparse, locus = {"max_active": 2 if toy else 20}, {"region": "1:1-20000000"}
    checks = [
        ("run", inputs | {"no_report": True}, "beta"),
        ("test", inputs | dosages, "beta"),
        ("score", {"geno": study.geno, "model": work / "0-cpu"}, "Y1"),
        *(("finemap", inputs | locus | {"method": method}, "pip") for method in ("susie", "auto", "esnn")),
        ("lasso", inputs | sparse, "beta"),
        ("stability", inputs | sparse | {"replicates": few}, "selection_probability"),
        ("permute", inputs | {"replicates": 20}, "z"),
        ("bootstrap", inputs | sparse | {"replicates": few}, "beta"),
        *[("run", inputs | {"no_report": True, "engine": "svi", "memory": "1M"}, "beta")] * (not toy),
    ]
    for number, (command, options, column) in enumerate(checks):
        cpu, gpu = (
            getattr(gwas_mpi, command)(**options, out=work / f"{number}-{device}", device=device, quiet=True)
            .to_pandas()[column]
            .to_numpy(float)
            for device in ("cpu", "cuda")
        )
        gap = np.linalg.norm(np.nan_to_num(cpu - gpu)) / np.linalg.norm(np.nan_to_num(cpu))
        print(f"{command} {options.get('method', '')}: {column} differs by {gap:.1e} of its length", flush=True)
        if not (gap < 0.05 and (np.isnan(cpu) == np.isnan(gpu)).all()):
            raise SystemExit(f"{command} disagrees with the CPU")


def products(work, toy):
    """The target is the rate of cuBLAS fp16 on genotypes already unpacked, at 256 columns."""
    sizes = (256, 16, 1) if toy else (204_800, 16_384, 1, 48, 256)
    arguments = ["--device", "cuda", "--samples", sizes[0], "--variants", sizes[1], "--columns", *sizes[2:]]
    call(sys.executable, ROOT / "benchmarks/kernels.py", *arguments)


def step2(work, toy):
    samples, variants, traits = (200, 40, 2) if toy else (500_000, 66_000, 32)
    design = {"samples": samples, "variants": variants, "chromosomes": 2, "n_traits": traits, "n_covariates": 10}
    study, out = gwas_mpi.simulate(out=work / "wide", quiet=True, **design), work / "tested"
    # Without a model the products are the same, and there is no fit to wait for.
    gwas_mpi.test(
        no_model=True, geno=study.geno, pheno=study.pheno, covar=study.covar, out=out, device="cuda", quiet=True
    )
    rate = variants / stage_seconds(out)["Testing variants"]
    print(f"Step 2, {samples:,} samples, {traits} traits: {rate:,.0f} variants/s (target 20,000)")
    shutil.rmtree(work / "wide")


def step1(work, toy):
    samples, variants, many = (200, 40, 1) if toy else (405_000, 458_000, 50)
    design = {"samples": samples, "variants": variants, "chromosomes": 2 if toy else 22, "n_covariates": 10}
    study = gwas_mpi.simulate(out=work / "biobank", n_traits=2 * many, prevalence="0,0.3", quiet=True, **design)
    names = [f"Y{t + 1}" for t in range(2 * many)]
    for label, traits, target in (
        ("1 trait", names[:1], 15),
        ("quantitative", names[::2], 120),
        ("binary", names[1::2], 240),
    ):
        out = work / label
        gwas_mpi.fit(
            geno=study.geno, pheno=study.pheno, covar=study.covar, traits=traits, out=out, device="cuda", quiet=True
        )
        seconds = {name: round(value, 1) for name, value in stage_seconds(out).items()}
        loaded = seconds["Total"] - seconds[LOADING[0]] - seconds[LOADING[1]]
        print(
            f"Step 1, {samples:,} x {variants:,}, {label}: {loaded:.0f} s once loaded (target {target}); {seconds}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=list(LIMITS), choices=LIMITS)
    parser.add_argument("--work", type=Path, help="where the temporary files go")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--no-limits", action="store_true")
    parser.add_argument("--inner", action="store_true", help=argparse.SUPPRESS)
    options, failed = parser.parse_args(), []
    if options.inner:
        return globals()[options.parts[0]](options.work, options.toy)
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=options.work) as work:
            limit = [] if options.toy or options.no_limits else ["timeout", "--kill-after=1", str(LIMITS[part])]
            command = [
                *limit,
                sys.executable,
                __file__,
                "--inner",
                "--parts",
                part,
                "--work",
                work,
                *["--toy"] * options.toy,
            ]
            start, status = time.perf_counter(), subprocess.run(command).returncode
        outcome = {0: "done", 124: "OUT OF TIME", 137: "KILLED"}.get(status, "FAILED")
        print(f"== {part}: {outcome} after {time.perf_counter() - start:.0f} s", flush=True)
        failed += [part] * bool(status)
    return f"these parts did not end well: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
