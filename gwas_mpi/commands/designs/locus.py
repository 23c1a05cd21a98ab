"""The designs of the ESNN paper: each trait has a few causal variants, all in one locus."""

import numpy as np

from gwas_mpi.backend.layout import alt_mean, unpack
from gwas_mpi.commands.designs import Truth
from gwas_mpi.errors import GwasError
from gwas_mpi.finemapping.loci import Positions
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.options.simulation import TraitDesign
from gwas_mpi.runtime.session import Session
from gwas_mpi.simulation import loci
from gwas_mpi.simulation.cohort import Pedigree
from gwas_mpi.streams import stream
from gwas_mpi.study.loading import count_codes

TABLES = ("true_loci.tsv",)


def draw(
    session: Session, files: GenotypeFiles, pedigree: Pedigree, covariates: np.ndarray, design: TraitDesign
) -> Truth:
    """Effects are on a liability of variance 1. Ancestry, family and covariates add nothing to it."""
    variants, n_samples, everyone = files.variants, len(files.samples), SampleSubset(np.ones(len(files.samples), bool))
    names, chromosome = variants.chromosomes
    genome = Positions(chromosome, variants.position.to_numpy(), np.ones(len(variants), bool))
    frequency = alt_mean(count_codes(session, files, np.arange(len(variants)), everyone)) / 2
    common = np.minimum(frequency, 1 - frequency) >= loci.LEAST_MAF
    windows = [window for window in genome.windows(design.locus_size) if common[window].sum() >= design.locus_effects]
    if not windows:
        raise GwasError(
            f"no locus has {design.locus_effects} variants of frequency {loci.LEAST_MAF} or more; "
            "raise --locus-size, or lower --locus-effects"
        )
    order = stream(session.seed, "loci").permutation(len(windows))
    effects, genetic, traits = np.zeros((design.n_traits, len(variants))), np.zeros((design.n_traits, n_samples)), []
    rows = []
    for t in range(design.n_traits):
        rng, window = stream(session.seed, "locus", t), windows[order[t % len(order)]]
        causal = np.sort(rng.choice(window[common[window]], design.locus_effects, replace=False))
        calls = unpack(files.read(causal, everyone), n_samples)
        values, genetic[t] = loci.draw_genetic(calls, design.inheritance, design.h2, rng)
        effects[t, causal], prevalence = values[:, 2] / 2, design.prevalence[t % len(design.prevalence)]
        trait = loci.draw_outcome(genetic[t], design.h2, design.link, prevalence, rng)
        if prevalence and design.cases:
            trait[np.setdiff1d(np.arange(n_samples), loci.ascertain(trait, design.cases, rng))] = np.nan
        traits.append(trait)
        region = f"{names[chromosome[window[0]]]}:{genome.position[window[0]]}-{genome.position[window[-1]]}"
        rsids = variants.rsid.take(causal).to_pylist()
        rows += [(f"Y{t + 1}", region, rsid, *value[1:]) for rsid, value in zip(rsids, values, strict=True)]
    columns = ("trait", "region", "rsid", "heterozygote_effect", "homozygote_effect")
    return Truth(effects, genetic, traits, {TABLES[0]: dict(zip(columns, zip(*rows, strict=True), strict=True))})
