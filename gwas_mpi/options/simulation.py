"""The designs of `simulate`."""

from dataclasses import dataclass

from gwas_mpi.options.base import Command, Files, Numbers, Options, option
from gwas_mpi.options.common import Common


@dataclass(frozen=True)
class Design:
    module: str
    """A `gwas_mpi.commands.designs.DesignModule`."""
    min_maf: float = 0.01
    spectrum: float = 0.5
    """The density of minor allele frequencies is MAF to minus this power: 0 on an array, over 1 in an exome."""


DESIGNS = {
    "polygenic": Design("gwas_mpi.commands.designs.polygenic"),
    "rare-variants": Design("gwas_mpi.commands.designs.rare_variants", min_maf=0.001, spectrum=1.5),
    "locus": Design("gwas_mpi.commands.designs.locus"),
}


@dataclass(frozen=True, kw_only=True)
class CohortDesign(Options):
    design: str = option("What causes the traits.", "polygenic", tuple(DESIGNS), added=True)
    geno: Files = option("Simulate traits on these genotypes, instead of making a cohort.", ())
    samples: int = option("Samples in the cohort.", 5_000)
    variants: int = option("Variants in the cohort.", 11_000)
    chromosomes: int = option("Chromosomes, of equal size.", 22)
    populations: int = option("Populations, of about equal size.", 2)
    fst: float = option("How far the populations' allele frequencies have drifted.", 0.01)
    siblings: float = option("The share of samples with a full sibling in the cohort.", 0.1)
    half_siblings: float = option("The share of samples with a half sibling.", 0.0)
    missing_rate: float = option("The share of calls that are missing.", 0.002)
    min_maf: float | None = option(
        "The lowest minor allele frequency, before drift and sampling. Default: 0.01; for rare-variants, 0.001.", None
    )

    @property
    def least_maf(self) -> float:
        return DESIGNS[self.design].min_maf if self.min_maf is None else self.min_maf

    def rules(self) -> list[tuple[bool, str]]:
        shares = (self.siblings, self.half_siblings)
        return [
            (2 <= self.samples <= 10**8, "--samples must be from 2 to 100,000,000"),
            (1 <= self.chromosomes <= self.variants, "--chromosomes must be from 1 to --variants"),
            (1 <= self.populations <= 100, "--populations must be from 1 to 100"),
            (0 <= self.fst < 1, "--fst must be at least 0 and below 1"),
            (min(shares) >= 0 and sum(shares) <= 1, "--siblings and --half-siblings are shares, at most 1 in all"),
            (0 <= self.missing_rate < 1, "--missing-rate must be at least 0 and below 1"),
            (0 < self.least_maf < 0.5, "--min-maf must be above 0 and below 0.5"),
        ]


@dataclass(frozen=True, kw_only=True)
class TraitDesign(Options):
    n_traits: int = option("Traits to simulate.", 4)
    n_covariates: int = option("Covariates. Together they add 0.1 to a trait's variance of 1.", 3)
    h2: float = option("The genetic share of the variance.", 0.4)
    polygenicity: Numbers = option("The share of variants that are causal. Traits take A,B in turn.", (0.01, 0.05))
    maf_exponent: float = option("An effect's variance is proportional to (2pq) to this power.", -0.3)
    effects: str = option(
        "Their distribution.", "spike-and-slab", ("spike-and-slab", "gaussian", "two-gaussian", "laplace")
    )
    ancestry_variance: float = option("The share of the variance that goes with the population.", 0.05)
    shared_environment: float = option("The share common to full siblings; half siblings share half of it.", 0.2)
    prevalence: Numbers = option("The share of cases, or 0 for a quantitative trait. Traits take A,B in turn.", (0.0,))
    causal_variants: int = option("rare-variants: causal variants of each trait.", 100, added=True)
    causal_genes: int = option("rare-variants: the genes that hold them.", 10, added=True)
    relative_risk: float = option(
        "rare-variants: of each minor allele. A prevalence of 0 means 0.2 there.", 2.0, added=True
    )
    gene_size: int = option("rare-variants: the mean number of variants in a gene.", 25, added=True)
    locus_size: int = option("locus: the most variants in a trait's locus.", 200, added=True)
    locus_effects: int = option("locus: how many of them are causal.", 5, added=True)
    inheritance: str = option(
        "locus: nearly pure dominance, independent effects of the two genotypes, or additive effects.",
        "dominance",
        ("dominance", "independent", "additive"),
        added=True,
    )
    link: str = option(
        "locus: the noise in a binary trait's liability.", "threshold", ("threshold", "logistic"), added=True
    )
    cases: int = option(
        "locus: keep this many cases and as many controls of a binary trait. 0 keeps everyone.", 0, added=True
    )

    def rules(self) -> list[tuple[bool, str]]:
        shares = (self.h2, self.ancestry_variance, self.shared_environment)
        names = "--h2, --ancestry-variance and --shared-environment"
        return [
            (self.n_traits >= 1, "--n-traits must be at least 1"),
            (self.n_covariates >= 0, "--n-covariates must not be negative"),
            (min(shares) >= 0 and sum(shares) <= 1, f"{names} are shares, at most 1 in all"),
            (min(self.polygenicity, default=0) > 0 and max(self.polygenicity) <= 1, "--polygenicity must be in (0, 1]"),
            (abs(self.maf_exponent) <= 2, "--maf-exponent must be from -2 to 2"),
            (min(self.prevalence, default=-1) >= 0 and max(self.prevalence) < 1, "--prevalence must be in [0, 1)"),
            (1 <= self.causal_genes <= self.causal_variants, "--causal-genes must be from 1 to --causal-variants"),
            (0.01 <= self.relative_risk <= 100, "--relative-risk must be from 0.01 to 100"),
            (self.gene_size >= 1, "--gene-size must be at least 1"),
            (1 <= self.locus_effects <= self.locus_size, "--locus-effects must be from 1 to --locus-size"),
            (self.cases >= 0, "--cases must not be negative"),
            (not self.cases or any(self.prevalence), "--cases needs a --prevalence"),
        ]


COMMANDS = {
    "simulate": Command(
        "Simulate a cohort and traits, with the truth beside them.",
        "--samples 20000 --out cohort",
        (CohortDesign, TraitDesign, Common),
    ),
}
