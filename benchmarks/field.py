"""Time, peak memory, power and calibration beside each peer that is installed, on the same files at equal threads.

    python benchmarks/field.py --work DIR [--jobs 1 8 8b sparse finemap] [--peers REGENIE] [--figure FILE]
    python benchmarks/field.py --work DIR --geno PREFIX --pheno FILE --covar FILE --jobs 2

A job is a number of traits, with `b` if they are binary; `sparse` is the lasso beside adelie and glmnet, and `finemap`
is beside susieR. GWAS peers are found on PATH: plink2, regenie, ldak, bolt and quickdraws-step-1. Your own data must
suit them all: a .bed, and tab-separated tables that begin with FID and IID. Results gather in DIR/field.json.
"""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from measures import Truth
from peers import installed_peers
from tools import Job, gwas_mpi, read_table, simulate

HEADINGS = ["Traits", "Tool", "Seconds", "Over ours", "Peak MB", "Our power over its", "Null mean", "Slope"]


class NoTruth:
    """For real traits. Hits are the variants at which the tools' mean chi-square passes 30; lambda GC stands in for
    the null mean, although true signal raises it too."""

    def __init__(self, outcomes):
        self._hits = {t: np.mean([o.chi2[t] for o in outcomes], axis=0) > 30 for t in outcomes[0].chi2}

    def null_means(self, outcome):
        return np.array([np.nanmedian(chi2) / 0.4549 for chi2 in outcome.chi2.values()])

    def power(self, outcome):
        return np.array([chi2[self._hits[t]].sum() or np.nan for t, chi2 in outcome.chi2.items()])


def compare(job, truth, peers, work):
    """Ours runs before and after each peer, so that a machine whose speed drifts favours neither."""
    gwas_mpi(job.first(1), work / "warm-up")  # fills the disk cache and Numba's
    outcomes, ratios = {"gwas-mpi": (ours := gwas_mpi(job, work / "ours"))}, {"gwas-mpi": 1}
    seconds = [sum(ours.seconds)]
    for name in (name for name in peers if name != "BOLT-LMM" or not job.binary):
        outcomes[name] = installed_peers()[name](job, work / name.replace(" ", ""))
        seconds += gwas_mpi(job, work / "ours").seconds
        ratios[name] = sum(outcomes[name].seconds) / np.mean(seconds[-2:])
    print(f"Ours took {np.round(seconds, 1).tolist()} s", file=sys.stderr)
    ours.seconds[:], judge, rows = [np.mean(seconds)], truth or NoTruth(list(outcomes.values())), []
    for name, found in outcomes.items():
        figures = [sum(found.seconds), ratios[name], found.peak_mb]
        figures += [np.nanmean(judge.power(ours) / judge.power(found)), judge.null_means(found).mean()]
        figures += [truth.slopes(found).mean() if truth and not job.binary else np.nan]
        label = f"{len(job.traits)} {'binary' if job.binary else 'quantitative'}"
        rows.append(dict(zip(HEADINGS, [label, name, *map(float, figures)], strict=True)))
        print(
            "| {} | {} | {:.1f} | {:.1f}x | {:.0f} | {:.3f} | {:.3f} | {:.3f} |".format(*rows[-1].values()), flush=True
        )
    return rows


def draw(rows, path):
    from matplotlib.figure import Figure

    labels = list(dict.fromkeys(row["Traits"] for row in rows))
    figure = Figure(figsize=(3.3 * len(labels), 3), layout="constrained")
    for axes, label in zip(
        figure.subplots(1, len(labels), sharex=True, sharey=True, squeeze=False)[0], labels, strict=True
    ):
        for k, row in enumerate(row for row in rows if row["Traits"] == label):
            point = (row["Seconds"], 1 / row["Our power over its"])
            axes.plot(*point, "o", color="C3" if row["Tool"] == "gwas-mpi" else "0.35")
            axes.annotate(row["Tool"], point, xytext=(0, -12 if k % 2 else 6), textcoords="offset points", ha="center")
        axes.set(xscale="log", xlabel="Seconds", title=label)
        axes.margins(0.2)
    figure.axes[0].set_ylabel("Power, relative to ours")
    figure.savefig(path, dpi=110)


def other_methods(name, options):
    """Each has a script of its own, on simulated files."""
    here, work = Path(__file__).parent, ["--work", options.work / name]

    def has(*command):
        return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode

    scripts = []
    if name == "sparse" and has(options.adelie, "-c", "import adelie"):
        scripts += [["lasso_speed.py", job, "--adelie", options.adelie] for job in ("path", "stability")]
    if name == "sparse" and has("Rscript", "-e", "library(glmnet)") and has(options.cvxpy, "-c", "import cvxpy"):
        scripts.append(["lasso_accuracy.py", "--cvxpy", options.cvxpy])
    if name == "finemap" and has("Rscript", "-e", "library(susieR)"):
        scripts.append(["finemap_speed.py"])
    for script, *arguments in scripts:
        subprocess.run([sys.executable, here / script, *arguments, *work], check=True)
    if not scripts:
        print(f"{name}: no peer is installed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--jobs", nargs="*", default=["1", "8", "8b", "sparse", "finemap"])
    parser.add_argument("--peers", nargs="*", default=list(installed_peers()), choices=list(installed_peers()))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--variants", type=int, default=44_000)
    parser.add_argument("--prevalence", type=float, default=0.3)
    parser.add_argument("--adelie", default=sys.executable, help="a Python with adelie and bed-reader")
    parser.add_argument("--cvxpy", default=sys.executable, help="a Python that has it")
    for name in ("--geno", "--pheno", "--covar", "--figure"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    record = options.work / "field.json"
    rows = json.loads(record.read_text()) if record.exists() else {}
    print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
    for name in options.jobs:
        if name in ("sparse", "finemap"):
            other_methods(name, options)
            continue
        binary, truth, n_traits = name.endswith("b"), None, int(name.rstrip("b"))
        if options.geno:
            job = Job(options.geno, options.pheno, options.covar, list(read_table(options.pheno))[2:])
        else:  # ten covariates, one of them the population
            design = {"samples": options.samples, "variants": options.variants, "n_covariates": 9, "seed": 2}
            job = simulate(
                options.work / "study", n_traits=max(8, n_traits), prevalence=options.prevalence * binary, **design
            )
            job, truth = job.with_population(), Truth(options.work / "study", job.geno)
        rows[name] = compare(
            replace(job.first(n_traits, options.threads), binary=binary), truth, options.peers, options.work
        )
        record.write_text(json.dumps(rows, indent=1))
    if options.figure:
        draw([row for job in rows.values() for row in job], options.figure)


if __name__ == "__main__":
    main()
