"""Null calibration and bias of the default settings, with no kinship file and no ancestry among the covariates.

    python benchmarks/calibration.py --work DIR

Each figure is a mean over traits, with its standard error.
"""

import argparse
from pathlib import Path

import numpy as np
from measures import Truth
from tools import gwas_mpi, simulate

REFERENCE = {"samples": 20_000, "variants": 44_000}
COHORTS = {
    "Unrelated": {"populations": 1, "siblings": 0},
    "Two populations, Fst 0.01, 10% with a sibling": {},
    "Four populations, Fst 0.1": {"populations": 4, "fst": 0.1, "siblings": 0},
    "Three populations, Fst 0.003": {"populations": 3, "fst": 0.003, "siblings": 0},
    "90% with a sibling": {"samples": 12_000, "variants": 22_000, "siblings": 0.9},
}


def mean_and_error(values, digits):
    return f"{np.mean(values):.{digits}f} ({np.std(values, ddof=1) / np.sqrt(len(values)):.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--traits", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    cohorts = {name: REFERENCE | design for name, design in COHORTS.items()}
    cohorts["Two populations, by `--calibration ess`"] = REFERENCE | {"options": ["--calibration", "ess"], "seed": 11}
    print("| Cohort | Traits | Null mean chi-square | p < 0.005, over nominal | Slope |\n" + "|---" * 5 + "|")
    for seed, (name, design) in enumerate(cohorts.items(), 10):
        folder, settings = options.work / f"cohort{seed}", design.pop("options", [])
        study = simulate(folder, **{"n_traits": options.traits, "seed": seed} | design)
        outcome = gwas_mpi(study.first(len(study.traits), options.threads), folder / "results", *settings)
        truth = Truth(folder, study.geno)
        figures = (truth.null_means(outcome), 3), (truth.false_positives(outcome, 0.005), 2), (truth.slopes(outcome), 3)
        print(f"| {name} | {len(study.traits)} |", *(mean_and_error(*figure) + " |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
