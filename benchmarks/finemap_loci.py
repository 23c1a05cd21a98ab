"""The simulated loci of the fine-mapping benchmarks, and how a method's results on them are scored."""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.layout import unpack
from gwas_mpi.options.simulation import CohortDesign
from gwas_mpi.simulation import loci
from gwas_mpi.simulation.cohort import draw_pedigree, genotype_rows
from gwas_mpi.streams import stream

N_SAMPLES, N_CAUSAL, POPULATION = 5_000, 5, 260_000
BINS = np.array([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0001])


@dataclass(frozen=True)
class Scenario:
    inheritance: str
    outcome: str
    """continuous, logistic, threshold (ascertained, half cases), or mice (continuous, on their real genotypes)."""
    h2: float
    prevalence: float = 0.0

    def __str__(self):
        return f"{self.inheritance}, {self.outcome}{f' {self.prevalence:.0%}' * bool(self.prevalence)}, h2 {self.h2}"


def cohort_rows(n_samples, n_variants, seed, chromosome=0):
    """.bed rows of unrelated samples of one population, with LD."""
    design = CohortDesign(
        samples=n_samples,
        variants=n_variants,
        chromosomes=1,
        populations=1,
        siblings=0,
        missing_rate=0,
        min_maf=loci.LEAST_MAF,
    )
    return np.concatenate(list(genotype_rows(design, draw_pedigree(design, seed), seed, chromosome)))


def draw_studies(index, scenarios, seed, mice=None):
    """Yields the calls [n_variants, n_samples], the trait and the causal variants of each scenario at one locus."""
    size = int(stream(seed, "size", index).integers(50, 418))
    ascertained = any(scenario.outcome == "threshold" for scenario in scenarios)
    rows = cohort_rows(POPULATION, size, seed, index) if ascertained else None
    cohort = unpack(cohort_rows(N_SAMPLES, size, seed, index), N_SAMPLES)
    for scenario in scenarios:
        rng, calls = stream(seed, str(scenario), index), cohort
        if scenario.outcome == "mice":
            calls = mice[(start := rng.integers(len(mice) - size)) : start + size]
        frequency = calls.mean(axis=1) / 2
        causal = rng.choice(np.flatnonzero(np.abs(frequency - 0.5) < 0.5 - loci.LEAST_MAF), N_CAUSAL, replace=False)
        own = unpack(rows[causal], POPULATION) if scenario.outcome == "threshold" else calls[causal]
        genetic = loci.draw_genetic(own, scenario.inheritance, scenario.h2, rng)[1]
        trait = loci.draw_outcome(genetic, scenario.h2, scenario.outcome, scenario.prevalence, rng)
        if scenario.outcome == "threshold":
            kept = loci.ascertain(trait, N_SAMPLES // 2, rng)
            codes = rows[:, kept // 4] >> (2 * (kept % 4)).astype(np.uint8) & 3
            calls, trait = np.array([2, -1, 1, 0], np.int8)[codes], trait[kept]
        yield calls, trait, causal if scenario.h2 else causal[:0]


def score(results):
    """`results` has each locus's causal variants, PIPs and sets."""
    sets = [(len(members), np.isin(members, causal).any()) for causal, _, found in results for members in found]
    pip = np.concatenate([pips for _, pips, _ in results])
    truth = np.concatenate([np.isin(np.arange(len(pips)), causal) for causal, pips, _ in results])
    ranked, place = truth[np.argsort(-pip, kind="stable")], np.digitize(pip, BINS) - 1
    return {
        "sets": len(sets),
        "coverage": np.mean([hit for _, hit in sets]) if sets else np.nan,
        "size": np.median([size for size, _ in sets]) if sets else np.nan,
        "captured": sum(np.isin(causal, np.concatenate([[], *found])).sum() for causal, _, found in results),
        "precision": (np.cumsum(ranked) / np.arange(1, len(pip) + 1))[ranked].mean() if truth.any() else np.nan,
        "bins": np.array([np.bincount(place, weights, len(BINS) - 1) for weights in (None, pip, truth)]),
    }
