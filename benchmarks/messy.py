"""Calibration under default settings, crossing trait shape, cohort, missing calls and allele count.

    python benchmarks/messy.py --work DIR [--mice MICE_FOLDER]

Traits are fitted on one draw of a cohort's genotypes. The tested variants are a second draw from the same families and
populations, and all but a few planted ones are null. The mice have no second draw: their even chromosomes are null.
Every cell goes to DIR/cells.tsv, and three summaries are printed.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from mice import unpack
from scipy.special import expit
from scipy.stats import zscore

import gwas_mpi
from gwas_mpi.backend import layout

SHAPES = ("normal", "skewed", "mostly zero", "unequal variance", "common disease", "rare disease")
CALLS = ("all called", "missing by batch", "missing by status")
COUNTS = {"5 to 19": (5, 20), "20 to 99": (20, 100), "100 and up": (100, np.inf)}
LEVELS = (1e-4, 1e-6)
N_CHROMOSOMES, N_MODELLED, N_PLANTED = 10, 5000, 40
QUIET = {"device": "cpu", "quiet": True, "overwrite": True, "keep_going": True}


@dataclass(frozen=True)
class Population:
    draw: Callable[[np.ndarray], np.ndarray]
    """int8 [n_samples, n_variants], from the variants' ancestral frequencies."""
    group: np.ndarray
    """Ancestry, which is never a covariate. Group 0 is a minority."""
    family: np.ndarray
    n_tested: int


def drifted(rng, frequencies, n_groups, fst):
    return rng.beta(frequencies * (1 / fst - 1), (1 - frequencies) * (1 / fst - 1), (n_groups, len(frequencies)))


def sibships(rng, n_samples, size, n_tested, fst=None):
    """Of unlinked variants. With a size of 1, nobody is related."""
    family = np.arange(n_samples) // size
    n_families = family[-1] + 1
    group = np.searchsorted([0.15, 0.45], (np.arange(n_families) + 0.5) / n_families)

    def draw(frequencies):
        own = drifted(rng, frequencies, 3, fst)[group] if fst else frequencies
        dosages = np.zeros((n_samples, len(frequencies)), np.int8)
        for _parent in range(2):
            first, second = rng.random((2, n_families, len(frequencies)), np.float32) < own
            dosages += np.where(rng.integers(2, size=dosages.shape, dtype=bool), first[family], second[family])
        return dosages

    return Population(draw, group[family], family, n_tested)


def inbred_panel(rng, n_samples, n_tested):
    group = np.arange(n_samples) * 6 // n_samples

    def draw(frequencies):
        return 2 * (rng.random((n_samples, len(frequencies))) < drifted(rng, frequencies, 6, 0.25)[group]).astype("i1")

    return Population(draw, group, np.arange(n_samples), n_tested)


def drawn_genotypes(rng, population):
    """The model's, and those to test, whose first are the planted ones; each with its chromosomes."""
    modelled = population.draw(rng.uniform(0.05, 0.5, N_MODELLED))
    frequencies = np.exp(rng.uniform(np.log(2 / len(modelled)), np.log(0.5), population.n_tested))
    frequencies[:N_PLANTED] = 0.3
    tested = np.hstack([population.draw(run) for run in np.array_split(frequencies, 20)])
    chromosomes = 1 + np.arange(N_MODELLED) * N_CHROMOSOMES // N_MODELLED
    return modelled, chromosomes, tested, 1 + np.arange(population.n_tested) % N_CHROMOSOMES


def mouse_genotypes(rng, folder, work):
    prefix = unpack(folder, work)
    family = pd.factorize(pd.read_csv(prefix.with_suffix(".fam"), sep=r"\s+", header=None)[0])[0]
    bim = pd.read_csv(prefix.with_suffix(".bim"), sep=r"\s+", header=None)
    rows = np.fromfile(prefix.with_suffix(".bed"), np.uint8, offset=3).reshape(len(bim), -1)
    dosages = layout.unpack(rows, len(family)).T.clip(0)
    is_usable = (bim[0] > 0) & (bim[3] > 0) & (dosages.std(axis=0) > 0.2)
    dosages, chromosomes = dosages[:, is_usable], bim[0][is_usable].to_numpy()
    tested = np.flatnonzero(chromosomes % 2 == 0)
    population = Population(None, rng.integers(5, size=family.max() + 1)[family], family, len(tested))
    return population, (dosages, chromosomes, dosages[:, tested], chromosomes[tested])


def draw_traits(rng, population, causal, planted, batch, status, n_traits):
    """The traits, and the planted variants' effects on each. A third of the variance is genetic."""
    n = len(causal)
    traits, effects = {}, {}
    for name in (f"{shape}_{number}" for shape in SHAPES for number in range(n_traits)):
        shape = name.split("_")[0]
        chosen = rng.random(causal.shape[1]) < 0.05
        mean = 0.6 * zscore(causal[:, chosen] @ rng.standard_normal(chosen.sum()))
        mean += 0.3 * rng.standard_normal(population.group.max() + 1)[population.group]
        if population.family.max() < n - 1:
            mean += 0.3 * rng.standard_normal(population.family.max() + 1)[population.family]
        effects[name] = rng.choice([-1, 1], planted.shape[1]) * (0.12 if "disease" in shape else 0.06)
        shift = (planted - planted.mean(axis=0)) @ effects[name]
        noise = 0.8 * (0.6 * status + 0.8 * rng.standard_normal(n)) * (1 + 0.3 * batch)
        if shape == "normal":
            traits[name] = mean + noise + shift
        elif shape == "skewed":
            traits[name] = np.exp(mean + noise) / 2 + shift
        elif shape == "mostly zero":
            traits[name] = rng.poisson(np.exp(1.2 * (mean + noise) - 2.5)) * 1.0
            effects[name] = np.zeros(planted.shape[1])  # a count has no room for a linear effect
        elif shape == "unequal variance":
            traits[name] = mean + noise * (1 + 0.6 * (population.group == 0)) + shift
        else:
            prevalence = 0.3 if shape == "common disease" else max(0.02, 20 / n)
            liability = mean + shift + 0.6 * status + 0.3 * batch + rng.logistic(size=n)
            traits[name] = (liability > np.quantile(liability, 1 - prevalence)) * 1.0
    return traits, effects


def with_missing_calls(rng, tested, calls, batch, status):
    """A quarter of the variants. A batch lacks them all; or low statuses do, and high ones lack a few."""
    if calls == "all called":
        return tested
    dosages = tested[:, : tested.shape[1] // 4].astype(np.float32)
    if calls == "missing by batch":
        dosages[batch] = np.nan
    else:
        dosages[rng.random(len(status)) < expit(-2 * status)] = np.nan
        dosages[rng.random(dosages.shape, np.float32) < 0.04 * expit(2 * status)[:, None]] = np.nan
    return dosages


def cells_of(table, n_planted, effects):
    table = table.assign(number=table.rsid.str[1:].astype(int) - 1).dropna(subset="beta")
    planted = table[table.number < n_planted]
    truth = effects[planted.number]
    null = table[table.number >= n_planted]
    for counts, (low, high) in COUNTS.items():
        own = null[(null.mac >= low) & (null.mac < high)]
        cell = {"count": counts, "tests": len(own), "chi2": ((own.beta / own.standard_error) ** 2).sum()}
        cell |= {f"{level:g}": (own.p_value < level).sum() for level in LEVELS}
        is_common = high == np.inf
        yield cell | {"product": is_common * (planted.beta @ truth), "squares": is_common * (truth @ truth)}


def measure(rng, name, population, genotypes, n_traits, work):
    modelled, model_chromosomes, tested, chromosomes = genotypes
    n = len(modelled)
    batch, status = rng.random(n) < 0.3, rng.standard_normal(n)
    n_planted = N_PLANTED if population.draw else 0
    causal = modelled if population.draw else modelled[:, model_chromosomes % 2 == 1]
    traits, effects = draw_traits(rng, population, causal, tested[:, :n_planted], batch, status, n_traits)
    cohort = gwas_mpi.Cohort(modelled, model_chromosomes.astype(str))
    amounts = [trait for trait in traits if "disease" not in trait]
    options = {"covar": rng.standard_normal((n, 2)), "quantitative": amounts, "missing": ["NA"]}
    model = gwas_mpi.fit(geno=cohort, pheno=traits, out=work / "model", **options, **QUIET)
    for trait, why in model.failed.items():
        print(f"{name}: {trait} failed: {why}")
    for calls in CALLS:
        dosages = with_missing_calls(rng, tested, calls, batch, status)
        cohort = gwas_mpi.Cohort(dosages, chromosomes[: dosages.shape[1]].astype(str))
        result = gwas_mpi.test(model=model.model, geno=cohort, format="parquet", out=work / "tests", **QUIET)
        for trait, path in result.tables.items():
            about = {"cohort": name, "shape": trait.split("_")[0], "trait": trait, "calls": calls}
            yield from (about | cell for cell in cells_of(pd.read_parquet(path), n_planted, effects[trait]))


def summarise(cells, by):
    print(f"\n| {' | '.join(by).capitalize()} | Tests | Null mean | p < 1e-4, over nominal | p < 1e-6 | Slope |")
    print("|---" * (len(by) + 5) + "|")
    for key, own in cells.groupby(by, sort=False):
        common = own[(own["count"] == "100 and up") & (own.tests > 0)].groupby(["cohort", "trait"]).sum()
        means = common.chi2 / common.tests
        mean = f"{means.mean():.3f} ({means.sem():.3f})" if len(means) else ""
        n_tests = own.tests.sum()
        hits, far_hits = (own[f"{level:g}"].sum() for level in LEVELS)
        rates = f"{hits / n_tests / LEVELS[0]:.2f} ({hits}) | {far_hits} / {n_tests * LEVELS[1]:.1f}"
        amounts = own[~own["shape"].str.contains("disease")] if by == ["cohort"] else own
        slope = f"{amounts['product'].sum() / amounts.squares.sum():.2f}" if amounts.squares.sum() else ""
        print(f"| {' | '.join(key)} | {n_tests:,} | {mean} | {rates} | {slope} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--mice", type=Path)
    parser.add_argument(
        "--traits", type=int, default=6, help="Of each shape; half as many where the exact model is slow."
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    few = max(1, options.traits // 2)
    cohorts = {
        "unrelated": (sibships(rng, 5000, 1, 40_000), options.traits),
        "structured": (sibships(rng, 5000, 1, 40_000, fst=0.1), options.traits),
        "siblings": (sibships(rng, 5000, 3, 40_000), options.traits),
        "small panel": (inbred_panel(rng, 200, 40_000), options.traits),
        "large families": (sibships(rng, 1500, 250, 20_000), few),
    }
    rows = []
    for name, (population, n_traits) in cohorts.items():
        rows += measure(rng, name, population, drawn_genotypes(rng, population), n_traits, options.work)
        pd.DataFrame(rows).to_csv(options.work / "cells.tsv", sep="\t", index=False)
    if options.mice:
        rows += measure(rng, "mice", *mouse_genotypes(rng, options.mice, options.work), few, options.work)
    cells = pd.DataFrame(rows)
    cells.to_csv(options.work / "cells.tsv", sep="\t", index=False)
    for by in (["cohort"], ["shape", "count"], ["calls"]):
        summarise(cells, by)


if __name__ == "__main__":
    main()
