"""Stability selection: how often each variant is among the q that a lasso selects in half of the samples."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gwas_mpi.montecarlo.driver import Replicate, Result
from gwas_mpi.penalised.genome import Genome
from gwas_mpi.penalised.problem import Fit, TraitError
from gwas_mpi.structure.clumping import clump

_USUAL_Q = 50
"""The default number of variants that a half selects. Among few variants, the bound needs fewer."""


@dataclass(frozen=True)
class Stability:
    q: int
    pairs: bool
    """Whether replicates 2k and 2k + 1 are each other's complement."""
    threshold: float
    """The least selection probability of a stable variant."""
    bound: float
    """On the expected number of stable variants that are noise."""

    def routine(self, replicate: Replicate) -> Generator[Fit, Any, dict[str, Any]]:
        side = replicate.index % 2 if self.pairs else 0
        half = replicate.subject.families.split(replicate.rng_of(replicate.index - side), 2) == side
        path = yield Fit(weights=half, max_active=self.q)
        selected = path.points[-1].variants if path.points else np.zeros(0, np.int64)
        return {"selected": selected, "converged": path.converged}


def false_selections(threshold: np.ndarray, q: int, p: int, n_pairs: int) -> np.ndarray:
    """Meinshausen and Buehlmann's bound, or Shah and Samworth's for `n_pairs` > 0 where that holds and is lower.

    It bounds the expected number of noise variants that reach `threshold`, when each half selects q of p variants.
    """
    bound = q**2 / p / (2 * threshold - 1)
    if not n_pairs:
        return bound
    step = 1 / (2 * n_pairs)
    low = 1 / (2 * np.maximum(2 * threshold - 1 - step, 1e-12))
    unimodal = q**2 / p * np.where(threshold <= 0.75, low, 4 * (1 - threshold + step) / (1 + 2 * step))
    least = 0.5 + max(2 * step, min((q / p) ** 2, step + 0.75 * (q / p) ** 2))
    return np.where(threshold >= least - 1e-12, np.minimum(bound, unimodal), bound)


def plan_stability(q: int | None, p: int, n_replicates: int, pairs: bool, allowed: float) -> Stability:
    """The lowest threshold at which at most `allowed` false selections are expected among `p` variants."""
    q = q or int(np.clip(np.sqrt(0.8 * allowed * p), 1, _USUAL_Q))  # the plain bound's q at a threshold of 0.9
    thresholds = np.arange(n_replicates // 2 + 1, n_replicates + 1) / n_replicates
    bounds = false_selections(thresholds, q, p, n_pairs=n_replicates // 2 if pairs else 0)
    enough = np.flatnonzero(bounds <= allowed * (1 + 1e-12))
    if not len(enough) or q >= p:
        raise TraitError(
            f"selecting {q:,} of {p:,} variants cannot keep the expected false selections to {allowed:g}; "
            "lower --max-active, or raise --false-selections"
        )
    return Stability(q, pairs, float(thresholds[enough[0]]), float(bounds[enough[0]]))


@dataclass(frozen=True)
class Selections:
    """Of the variants that were ever selected."""

    variants: np.ndarray
    probability: np.ndarray
    lead: np.ndarray
    """The most often selected variant of each one's clump."""
    clump_probability: np.ndarray
    """That any member is selected."""


def tally(
    results: Sequence[Result], genome: Genome, chromosome: np.ndarray, position: np.ndarray, r2: float, window: int
) -> Selections:
    """Collective. `chromosome` and `position` cover the genome."""
    selected = [result["selected"] for result in results]
    variants, place, counts = np.unique(np.concatenate(selected), return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    lead = np.arange(len(variants))
    if len(variants):
        rows = genome.genotypes.gather_rows(variants)
        leads = clump(
            genome.backend,
            read=lambda places: rows[order[places]],
            n_samples=genome.n_samples,
            chromosome=chromosome[variants[order]],
            position=position[variants[order]],
            least_r2=r2,
            window=window,
        )
        lead[order] = order[leads]
    replicate = np.repeat(np.arange(len(results)), list(map(len, selected)))
    votes = np.unique(lead[place] * len(results) + replicate)  # a replicate votes once for a clump
    clump_counts = np.bincount(votes // len(results), minlength=len(variants))
    return Selections(variants, counts / len(results), variants[lead], clump_counts[lead] / len(results))
