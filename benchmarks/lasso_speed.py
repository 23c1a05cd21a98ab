"""The lasso's time and memory, beside adelie where that can do the job.

    python benchmarks/lasso_speed.py --work DIR path|stability --adelie PYTHON
    python benchmarks/lasso_speed.py --work DIR paper

PYTHON is the interpreter of an environment with adelie and bed-reader.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from tools import Job, Outcome, read_bim, read_table, simulate, stage_seconds

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from lasso_reference import Objective, standardised
from support import DOSAGE_OF_CODE, unpack, value_columns

REFERENCE = {"samples": 20_000, "variants": 44_000, "n_covariates": 9, "n_traits": 2, "prevalence": "0,0.3", "seed": 2}
PAPER = {"samples": 9_641, "variants": 1_047_986, "n_covariates": 9, "n_traits": 1, "prevalence": 0.5, "seed": 1}
PAPER |= {"polygenicity": 2e-5, "h2": 0.1, "siblings": 0}
LIKELIHOODS = {"Y1": "linear", "Y2": "logistic"}


def study(folder, **design):
    """Simulated once, with the population as a covariate."""
    if not (folder / "all_covariates.tsv").exists():
        simulate(folder, **design).with_population()
    return Job(folder / "cohort", folder / "traits.tsv", folder / "all_covariates.tsv", ["Y1"])


def ours(command, job, folder, *options, launcher=()):
    """The whole process, and the seconds of each stage."""
    outcome, inputs = Outcome(), ["--geno", job.geno, "--pheno", job.pheno, "--covar", job.covar]
    settings = ["--traits", ",".join(job.traits), "--threads", job.threads, "--device", "cpu", "--overwrite", *options]
    outcome.launch(
        [*launcher, sys.executable, "-m", "gwas_mpi", command, *inputs, *settings, "--out", folder], job, folder
    )
    return outcome, stage_seconds(folder)


def adelie(python, job, folder, *options):
    outcome, inputs = Outcome(), ["--geno", job.geno, "--pheno", job.pheno, "--covar", job.covar]
    script = Path(__file__).with_name("adelie_fit.py")
    outcome.launch(
        [python, script, *inputs, "--trait", job.traits[0], *options, "--out", folder / "fit.npz"], job, folder
    )
    return outcome, np.load(folder / "fit.npz")


def row(*cells):
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def objective_gap(job, folder, fit):
    """adelie's objective over ours, less 1, at the last lambda that the two paths share."""
    [trait], covariates = job.traits, value_columns(job.covar)
    table, fixed = (read_table(folder / f"{trait}.lasso.{name}") for name in ("tsv.gz", "covariates.tsv"))
    step, place = table["step"].max() - 1, {name: j for j, name in enumerate(read_bim(job.geno)["rsid"])}
    own, theirs, n_samples = table["step"] == step, fit["beta"][step - 1], covariates.shape[1]
    fits = [
        ([place[name] for name in table["rsid"][own]], table["beta"][own], fixed["beta"][fixed["step"] == step]),
        (
            index := np.flatnonzero(theirs[len(covariates) :]),
            theirs[len(covariates) :][index],
            np.append(fit["intercept"][step - 1], theirs[: len(covariates)]),
        ),
    ]
    rows = np.memmap(job.geno.with_suffix(".bed"), np.uint8, "r", 3).reshape(len(place), -1)
    y, values = read_table(job.pheno)[trait], []
    for index, beta, c in fits:
        dosages = DOSAGE_OF_CODE[unpack(rows[index], n_samples)]
        (x, spread), shift = standardised(dosages), np.eye(len(c))[0] * (beta @ np.nanmean(dosages, axis=1))
        objective = Objective(x, y, np.vstack([np.ones(n_samples), covariates]), LIKELIHOODS[trait] == "logistic")
        values.append(objective.value(beta * spread, c + shift, table["lambda"][own][0]))
    return values[1] / values[0] - 1


def path(options):
    reference = study(options.work / "reference", **REFERENCE)
    row(
        "Loss",
        "Solve, s",
        "adelie",
        "Ratio",
        "Process, s",
        "adelie",
        "Ratio",
        "Peak MB",
        "adelie",
        "Its objective over ours - 1",
    )
    for trait, likelihood in LIKELIHOODS.items():
        job, folder = replace(reference, traits=[trait]), options.work / "ours"
        ours("lasso", job, folder)  # fills the disk cache and Numba's
        outcome, stages = ours("lasso", job, folder, "--max-active", 200)
        theirs, fit = adelie(
            options.adelie, job, options.work / "adelie", "--max-active", 200, "--dtype", options.dtype
        )
        gap = objective_gap(job, folder, fit)
        solve, whole = (stages["Fitting the lasso"], fit["seconds"][0]), (outcome.seconds[0], theirs.seconds[0])
        memory = (round(outcome.peak_mb), round(theirs.peak_mb))
        row(likelihood, *solve, solve[1] / solve[0], *whole, whole[1] / whole[0], *memory, gap)


def stability(options):
    reference = study(options.work / "reference", **REFERENCE)
    row("Loss", "Whole process, s", f"adelie's {options.peer_halves} fits, s", "Scaled to 100", "Ratio")
    for trait, likelihood in LIKELIHOODS.items():
        job = replace(reference, traits=[trait])
        ours("stability", job, options.work / "ours", "--replicates", 2, "--false-selections", 9)
        [seconds] = ours("stability", job, options.work / "ours", "--max-active", 50)[0].seconds
        settings = ("--max-active", 50, "--halves", options.peer_halves, "--dtype", options.dtype)
        fits = adelie(options.adelie, job, options.work / "adelie", *settings)[1]["seconds"]
        row(likelihood, seconds, fits.sum(), 100 * fits.mean(), 100 * fits.mean() / seconds)


def paper(options):
    job, folder = study(options.work / "paper", **PAPER), options.work / "ours"
    settings, launcher = ("--max-active", 25, "--false-selections", 0.05), Path(sys.executable).with_name("mpiexec")
    row("Ranks x threads", "Whole process, s", "Half-samples, s", "Peak MB a rank", "Stable")
    for ranks, threads in ((1, 2), (2, 1)):
        about = {"launcher": [launcher, "-n", ranks]} if ranks > 1 else {}
        outcome, stages = ours("stability", replace(job, threads=threads), folder, *settings, **about)
        n_stable = read_table(folder / "Y1.stability.summary.tsv")["n_stable"][0]
        row(
            f"{ranks} x {threads}", outcome.seconds[0], stages["Fitting half-samples"], round(outcome.peak_mb), n_stable
        )


def main():
    jobs = {job.__name__: job for job in (path, stability, paper)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--adelie", default=sys.executable)
    parser.add_argument("--dtype", default="float64", help="adelie's")
    parser.add_argument("--peer-halves", type=int, default=10, help="how many half-samples adelie fits")
    options = parser.parse_args()
    jobs[options.job](options)


if __name__ == "__main__":
    main()
