"""Genes with rare risk alleles, after the design of the gpu-lasso paper."""

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.options.simulation import TraitDesign
from gwas_mpi.streams import stream

DEFAULT_PREVALENCE = 0.2
"""For a trait that is given none, since this design's traits are always binary."""
_RARE = 0.01
_LOW_FREQUENCY = 0.05
"""The usual upper bounds of the MAF of a rare and of a low-frequency variant."""
_LOW_FREQUENCY_ODDS = 0.1
"""Of being causal, against a rare variant of the same gene."""


def draw_genes(design: TraitDesign, chromosome: np.ndarray, seed: int) -> np.ndarray:
    """Each variant's gene: a run of half to one and a half times the mean size, cut where the chromosome changes."""
    least = -(-design.gene_size // 2)
    n_variants = len(chromosome)
    sizes = stream(seed, "genes").integers(least, 2 * design.gene_size - least + 1, n_variants // least + 1)
    starts = np.diff(chromosome, prepend=chromosome[0]) != 0
    edges = np.cumsum(sizes)
    starts[edges[edges < n_variants]] = True
    return np.cumsum(starts)


def draw_causal(design: TraitDesign, trait: int, gene: np.ndarray, maf: np.ndarray, seed: int) -> np.ndarray:
    """Ascending causal variants, spread evenly over their genes: most under 1% frequency, and all under 5%."""
    rng = stream(seed, "causal genes", trait)
    n_genes = design.causal_genes
    odds = np.select([maf <= 0, maf < _RARE, maf < _LOW_FREQUENCY], [0, 1, _LOW_FREQUENCY_ODDS], 0)
    shares = np.diff(np.arange(n_genes + 1) * design.causal_variants // n_genes)
    n_rare = np.bincount(gene, odds == 1)
    roomy = np.flatnonzero(n_rare >= shares.max())
    if len(roomy) < n_genes:
        raise GwasError(
            f"{len(roomy)} genes have {shares.max()} variants under 1% frequency, but {n_genes} are needed; "
            "raise --variants or --gene-size, or lower --causal-variants"
        )
    causal = []
    for chosen, share in zip(rng.choice(roomy, n_genes, replace=False), shares, strict=True):
        members = np.flatnonzero(gene == chosen)
        causal.append(rng.choice(members, share, replace=False, p=odds[members] / odds[members].sum()))
    return np.sort(np.concatenate(causal))


def draw_disease(design: TraitDesign, trait: int, log_risk: np.ndarray, seed: int) -> np.ndarray:
    """Cases, with a chance of baseline * exp(log_risk), at most 1. The baseline gives the prevalence."""
    prevalence = design.prevalence[trait % len(design.prevalence)] or DEFAULT_PREVALENCE
    low, high = np.log(prevalence) - log_risk.max(), -log_risk.min()
    for _ in range(50):  # bisection for the log of the baseline, to about float64's precision
        middle = (low + high) / 2
        chance = np.exp(np.minimum(log_risk + middle, 0))
        if chance.mean() < prevalence:
            low = middle
        else:
            high = middle
    return (stream(seed, "disease", trait).random(len(chance)) < chance).astype(np.int64)
