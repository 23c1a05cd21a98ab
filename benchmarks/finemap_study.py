"""The simulation study of the ESNN paper: coverage, power and calibration, against susieR if it is installed.

    python benchmarks/finemap_study.py --work DIR [--mice MICE_FOLDER] [--figures docs/figures]

susieR's results are kept in DIR, and used again. With --mice, some traits are drawn on the mice's real genotypes.
"""

import argparse
import gzip
import pickle
import shutil
import time
from collections import defaultdict
from pathlib import Path

import numba
import numpy as np
import susier
from finemap_loci import Scenario, draw_studies, score

import gwas_mpi
from gwas_mpi.backend.layout import unpack

H2 = (0.05, 0.1, 0.4)
OUTCOMES = (("continuous", 0), ("logistic", 0.5), ("threshold", 0.1))
SCENARIOS = [
    *(Scenario("dominance", outcome, h2, prevalence) for outcome, prevalence in OUTCOMES for h2 in H2),
    *(Scenario("dominance", "threshold", 0.4, prevalence) for prevalence in (0.5, 0.01)),
    *(Scenario("independent", "continuous", h2) for h2 in H2),
    *(Scenario("additive", outcome, h2, prevalence) for outcome, prevalence in OUTCOMES for h2 in H2),
    *(Scenario("additive", outcome, 0, prevalence) for outcome, prevalence in (*OUTCOMES[:2], ("logistic", 0.02))),
]
ON_MICE = [Scenario(inheritance, "mice", h2) for inheritance in ("dominance", "additive") for h2 in H2[1:]]
COLOURS = {"auto": "#0072b2", "esnn": "#d55e00", "susieR": "#777777"}
CHUNK = 20


def read_mice(folder):
    rows = np.frombuffer(gzip.decompress((folder / "mouse_hs1940.bed.gz").read_bytes())[3:], np.uint8)
    calls = unpack(rows.reshape(-1, 1940 // 4), 1940)
    return calls[(calls.min(axis=1) >= 0) & (np.abs(calls.mean(axis=1) - 1) < 0.95)]


def run_study(options, scenarios):
    """Each locus's causal variants, PIPs and sets, by method and scenario; and the CPU seconds of our methods."""
    results, seconds, has_peer = defaultdict(lambda: defaultdict(list)), defaultdict(list), susier.installed()
    mice, problems = options.mice and read_mice(options.mice), options.work / "problems"
    for start in range(0, options.loci, CHUNK):
        stop, truth = min(start + CHUNK, options.loci), {}
        kept = options.work / f"susieR-{options.seed}-{len(scenarios)}-{start}-{stop}.pickle"
        shutil.rmtree(problems, ignore_errors=True)
        for index in range(start, stop):
            for k, (calls, trait, causal) in enumerate(draw_studies(index, scenarios, options.seed, mice)):
                truth[f"{index}-{k}"] = scenarios[k], causal
                if has_peer and not kept.exists():
                    susier.put(problems, f"{index}-{k}", calls, trait)
                for method in ("auto", "esnn"):
                    before, found = time.process_time(), gwas_mpi.finemap(calls.T, trait, method=method, device="cpu")
                    seconds[method].append((time.process_time() - before, found.converged))
                    results[method][scenarios[k]].append((causal, found.pip, found.sets))
        if problems.exists():
            kept.write_bytes(pickle.dumps(susier.run("sufficient", problems)))
            shutil.rmtree(problems)
        for name, fit in pickle.loads(kept.read_bytes()).items() if kept.exists() else ():
            results["susieR"][truth[name][0]].append((truth[name][1], fit.pip, fit.sets))
    return results, seconds


def print_tables(scores, scenarios, n_loci):
    def cell(scenario, measure, form):
        return " / ".join(format(own[scenario][measure], form) for own in scores.values())

    print(f"Each cell is {' / '.join(scores)}.\n")
    print("| Traits | Coverage | Causal variants captured | Median set | Average precision |\n" + "|---" * 5 + "|")
    measures = (("coverage", ".3f"), ("captured", "d"), ("size", ".0f"), ("precision", ".2f"))
    for scenario in (scenario for scenario in scenarios if scenario.h2):
        print(f"| {scenario} | {' | '.join(cell(scenario, *measure) for measure in measures)} |")
    print(f"\n| Null traits | Sets in {n_loci} loci |\n|---|---|")
    for scenario in (scenario for scenario in scenarios if not scenario.h2):
        print(f"| {str(scenario).split(', ')[1]} | {cell(scenario, 'sets', 'd')} |")
    print("\n| Method | Mean PIP: share that are causal, in bins of PIP |\n|---|---|")
    for method, own in scores.items():
        n, pip, causal = sum(scored["bins"] for scored in own.values())
        print(f"| {method} | {', '.join(f'{p:.3f}: {c:.3f}' for p, c in zip(pip / n, causal / n, strict=True))} |")


def draw_figure(scores, scenarios, n_loci, path):
    import matplotlib.pyplot as plt

    shown = [scenario for scenario in scenarios if scenario.h2]
    figure, axes = plt.subplot_mosaic("abc;abd", figsize=(12, 7), layout="constrained")
    for method, own in scores.items():
        style = {"color": COLOURS[method], "label": method, "marker": "o", "markersize": 4}
        rows = np.arange(len(shown)) + 0.2 * (list(scores).index(method) - 1)
        coverage, n_sets = (np.array([own[s][measure] for s in shown]) for measure in ("coverage", "sets"))
        axes["a"].errorbar(coverage, rows, xerr=np.sqrt(coverage * (1 - coverage) / n_sets), linestyle="", **style)
        axes["b"].plot([own[s]["captured"] / n_loci for s in shown], rows, linestyle="", **style)
        for name, additive in (("c", False), ("d", True)):
            n, pip, causal = sum(own[s]["bins"] for s in shown if (s.inheritance == "additive") == additive)
            axes[name].plot(pip / np.maximum(n, 1), causal / np.maximum(n, 1), **style)
    axes["a"].axvline(0.95, color="black", linewidth=0.7)
    axes["a"].set(xlabel="Coverage of 95% sets", yticks=range(len(shown)), yticklabels=map(str, shown))
    axes["b"].set(xlabel="Causal variants captured, of 5", yticks=range(len(shown)), yticklabels=[], xlim=(0, 5))
    for name in "ab":
        axes[name].set_ylim(len(shown) - 0.5, -0.5)
        axes[name].grid(axis="y", color="#eeeeee")
    for name, title in (("c", "Traits with dominance"), ("d", "Additive traits")):
        axes[name].plot([0, 1], [0, 1], color="black", linewidth=0.7)
        axes[name].set(xlabel="Mean PIP", ylabel="Share that are causal", title=title)
    axes["c"].legend(frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--mice", type=Path)
    parser.add_argument("--figures", type=Path, help="default: --work")
    parser.add_argument("--loci", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    numba.set_num_threads(1)
    scenarios = SCENARIOS + ON_MICE * bool(options.mice)
    results, seconds = run_study(options, scenarios)
    scores = {method: {scenario: score(own[scenario]) for scenario in scenarios} for method, own in results.items()}
    print_tables(scores, scenarios, options.loci)
    print()
    for method, own in seconds.items():
        spent, converged = np.array(own[1:], float).T  # the first call loads the kernels
        times = f"median {np.median(spent):.3f} and at most {spent.max():.2f} CPU seconds"
        print(f"{method}: {times}; {(converged == 0).sum()} of {len(own):,} fits did not settle")
    draw_figure(scores, scenarios, options.loci, (options.figures or options.work) / "finemapping.png")


if __name__ == "__main__":
    main()
