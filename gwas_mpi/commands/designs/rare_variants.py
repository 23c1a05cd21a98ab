"""The design of the gpu-lasso paper: a disease whose risk is multiplied by rare alleles in a few genes."""

import numpy as np

from gwas_mpi.backend.layout import UNIT, alt_mean, imputed_tables, padded
from gwas_mpi.commands.designs import Truth
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.options.simulation import TraitDesign
from gwas_mpi.runtime.session import Session
from gwas_mpi.simulation.cohort import Pedigree
from gwas_mpi.simulation.genes import draw_causal, draw_disease, draw_genes
from gwas_mpi.study.loading import count_codes, counted_batches

TABLES = ("genes.tsv",)


def draw(
    session: Session, files: GenotypeFiles, pedigree: Pedigree, covariates: np.ndarray, design: TraitDesign
) -> Truth:
    """Effects are log relative risks. Ancestry, family and covariates add nothing to the risk."""
    backend, seed, n_samples = session.backend, session.seed, len(files.samples)
    everyone = SampleSubset(np.ones(n_samples, bool))
    frequency = alt_mean(count_codes(session, files, np.arange(len(files.variants)), everyone)) / 2
    gene = draw_genes(design, files.variants.chromosomes[1], seed)
    effects = np.zeros((design.n_traits, len(gene)))
    for trait, row in enumerate(effects):
        causal = draw_causal(design, trait, gene, np.minimum(frequency, 1 - frequency), seed)
        row[causal] = np.log(design.relative_risk) * np.where(frequency[causal] > 0.5, -1, 1)
    index = np.flatnonzero(effects.any(axis=0))
    total = backend.xp.zeros((len(effects), padded(n_samples)), np.float32)
    for places, codes, counts in counted_batches(session, files, index, everyone):
        mean = alt_mean(counts)
        arguments = (imputed_tables(mean), UNIT * mean, effects[:, index[places]] / UNIT)
        tables, centre, values = map(backend.to_device, arguments)
        backend.add_product(codes, tables, centre, values, 3, total)
    log_risk = session.ranks.allreduce(backend.to_host(total)[:, :n_samples].astype(np.float64))
    log_risk -= log_risk.mean(axis=1, keepdims=True)
    traits = [draw_disease(design, trait, row, seed) for trait, row in enumerate(log_risk)]
    genes = {"rsid": files.variants.rsid, "gene": np.char.add("G", (gene + 1).astype(str)).tolist()}
    return Truth(effects, log_risk, traits, {TABLES[0]: genes})
