"""Genes with rare risk alleles, after the design of the gpu-lasso paper."""

import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.options.simulation import TraitDesign
from gwas_mpi.streams import stream

DEFAULT_PREVALENCE = 0.2
_RARE, _LOW_FREQUENCY = 0.01, 0.05
_LOW_FREQUENCY_ODDS = 0.1
"""Of being causal, against a rare variant of the same gene."""


def draw_genes(design: TraitDesign, chromosome: np.ndarray, seed: int) -> np.ndarray:
    """Each variant's gene: a run of half to one and a half times the mean size, cut where the chromosome changes."""
    least, n_variants = -(-design.gene_size // 2), len(chromosome)
    sizes = stream(seed, "genes").integers(least, 2 * design.gene_size - least + 1, n_variants // least + 1)
    starts, edges = np.diff(chromosome, prepend=chromosome[0]) != 0, np.cumsum(sizes)
    starts[edges[edges < n_variants]] = True
    return np.cumsum(starts)


def draw_causal(design: TraitDesign, trait: int, gene: np.ndarray, maf: np.ndarray, seed: int) -> np.ndarray:
    """Ascending causal variants, spread evenly over their genes: most under 1% frequency, and all under 5%."""
    rng, n_genes = stream(seed, "causal genes", trait), design.causal_genes
    odds = np.select([maf <= 0, maf < _RARE, maf < _LOW_FREQUENCY], [0, 1, _LOW_FREQUENCY_ODDS], 0)
    shares = np.diff(np.arange(n_genes + 1) * design.causal_variants // n_genes)
    roomy = np.flatnonzero(np.bincount(gene, odds == 1) >= shares.max())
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
    for _ in range(50):
        middle = (low + high) / 2
        chance = np.exp(np.minimum(log_risk + middle, 0))
        low, high = (middle, high) if chance.mean() < prevalence else (low, middle)
    return (stream(seed, "disease", trait).random(len(chance)) < chance).astype(np.int64)
