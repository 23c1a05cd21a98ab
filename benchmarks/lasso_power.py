"""Figure 1 of the gpu-lasso paper: power against false discovery rate for grouped rare variants, by penalty.

    python benchmarks/lasso_power.py --work DIR [--figure docs/figures/lasso_power.png]

A discovery is an active variant, and is false unless that very variant is causal. Each point of a curve is the mean,
over traits, of their last models with at most some number of variants.
"""

import argparse
from pathlib import Path

import numpy as np
from lasso_speed import row
from tools import product, read_table, simulate

SIZES = np.arange(2, 301, 2)
RATES = (0.2, 0.3, 0.4, 0.5, 0.7)
PENALTIES = {"L1": 1.0, "Mix 0.8": 0.8, "Mix 0.5 (L1 = L2)": 0.5}


def curves(job, folder, mix):
    """Power and false discovery proportion, each [n_traits, len(SIZES)]."""
    inputs = {"geno": job.geno, "pheno": job.pheno, "covar": job.covar, "groups": folder / "genes.tsv"}
    settings = {"mix": mix, "max_active": int(SIZES[-1]), "n_lambdas": 400, "quiet": True, "device": "cpu"}
    result = product.lasso(**inputs, **settings, out=folder / "fits", overwrite=True)
    truth, found = read_table(folder / "true_effects.tsv.gz"), []
    assert not result.failed, result.failed
    for trait, path in result.tables.items():
        table, causal = read_table(path), truth["rsid"][truth["trait"] == trait]
        active, true = np.bincount(table["step"]), np.bincount(table["step"], np.isin(table["rsid"], causal))
        steps = [np.flatnonzero(active <= size)[-1] for size in SIZES]
        found.append((true[steps] / len(causal), (active - true)[steps] / np.maximum(active[steps], 1)))
    return np.stack(found, axis=1)


def power_at_rates(power, false):
    rate = np.maximum.accumulate(false.mean(axis=0))
    return np.interp(RATES, rate, power.mean(axis=0), left=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--samples", type=int, nargs="+", default=[697, 2000, 5000])
    parser.add_argument("--traits", type=int, default=20)
    parser.add_argument("--figure", type=Path)
    options = parser.parse_args()
    from matplotlib.figure import Figure

    figure, rng = Figure((3.2 * len(options.samples), 3.3), layout="constrained"), np.random.default_rng(0)
    row("Samples", "Penalty", *(f"Power at FDR {rate}" for rate in RATES))
    for axes, n in zip(figure.subplots(1, len(options.samples), squeeze=False)[0], options.samples, strict=True):
        design = {"design": "rare-variants", "samples": n, "variants": 20_000, "n_traits": options.traits, "seed": 1}
        job = simulate(options.work / "rare", **design, siblings=0, populations=1)
        for name, mix in PENALTIES.items():
            power, false = curves(job, options.work / "rare", mix)
            draws = rng.integers(options.traits, size=(200, options.traits))
            errors = np.std([power_at_rates(power[drawn], false[drawn]) for drawn in draws], axis=0)
            row(n, name, *(f"{p:.3f} ({e:.3f})" for p, e in zip(power_at_rates(power, false), errors, strict=True)))
            axes.plot(false.mean(axis=0), power.mean(axis=0), label=name)
        axes.set(title=f"{n:,} samples", xlabel="False discovery rate", ylabel="Power", xlim=(0, 1), ylim=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(PENALTIES), frameon=False)
    if options.figure:
        figure.savefig(options.figure, dpi=90)


if __name__ == "__main__":
    main()
