"""The design of the Quickdraws paper: many small effects on the odd chromosomes."""

import numpy as np

from gwas_mpi.backend.layout import UNIT, alt_mean, dosage_variance, imputed_tables, padded
from gwas_mpi.commands.designs import Truth
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.options.simulation import TraitDesign
from gwas_mpi.runtime.session import Session
from gwas_mpi.simulation.cohort import Pedigree
from gwas_mpi.simulation.traits import draw_effects, draw_trait
from gwas_mpi.study.loading import counted_batches

TABLES = ()


def draw(
    session: Session, files: GenotypeFiles, pedigree: Pedigree, covariates: np.ndarray, design: TraitDesign
) -> Truth:
    effects, genetic = _genetic_values(session, files, design)
    traits = [draw_trait(design, t, values, pedigree, covariates, session.seed) for t, values in enumerate(genetic)]
    return Truth(effects, genetic, traits)


def _genetic_values(session: Session, files: GenotypeFiles, design: TraitDesign) -> tuple[np.ndarray, np.ndarray]:
    """Effects per allele [n_traits, n_variants], and the values [n_traits, n_samples] they give, of variance h2."""
    backend, ranks, n_samples = session.backend, session.ranks, len(files.samples)
    names, chromosome = files.variants.chromosomes
    odd = np.array([name.isdecimal() and int(name) % 2 == 1 for name in names])[chromosome]
    if not odd.any():
        raise GwasError(f"{files.paths[0]}: causal variants go on odd-numbered chromosomes, and there are none")
    draws = np.stack([draw_effects(design, trait, odd, session.seed) for trait in range(design.n_traits)])
    causal = np.flatnonzero(draws.any(axis=0))
    effects, total = np.zeros_like(draws), backend.xp.zeros((len(draws), padded(n_samples)), np.float32)
    for places, codes, counts in counted_batches(session, files, causal, SampleSubset(np.ones(n_samples, bool))):
        index = causal[places]
        mean, variance = alt_mean(counts), dosage_variance(counts)
        effects[:, index] = draws[:, index] * (variance > 0) * np.maximum(variance, 1e-12) ** (design.maf_exponent / 2)
        tables, centre, values = map(backend.to_device, (imputed_tables(mean), UNIT * mean, effects[:, index] / UNIT))
        backend.add_product(codes, tables, centre, values, 3, total)
    genetic = ranks.allreduce(backend.to_host(total)[:, :n_samples].astype(np.float64))
    genetic -= genetic.mean(axis=1, keepdims=True)
    if not (spread := genetic.std(axis=1, keepdims=True)).all():
        raise GwasError("every causal variant of a trait is constant in these samples; raise --polygenicity")
    scale = np.sqrt(design.h2) / spread
    return ranks.allreduce(effects) * scale, genetic * scale
