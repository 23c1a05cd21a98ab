"""The options of `finemap`."""

from dataclasses import dataclass
from pathlib import Path

from gwas_mpi.limits import MAX_LAYERS, MAX_WIDTH
from gwas_mpi.options.base import Command, Numbers, Options, Paths, option
from gwas_mpi.options.common import Common, Filters, Genotypes, Splitting, Tables

MAX_EFFECTS = 100


@dataclass(frozen=True, kw_only=True)
class Sources(Tables):
    pheno: Paths = option(
        "A table of traits, with a column of sample IDs. Default: the model's traits and covariates.", None
    )
    model: Path | None = option(
        "The output of `fit`, to adjust for its LOCO prediction. Default: that of --hits.", None
    )
    no_model: bool = option("Do not use the model of --hits.", False)

    def rules(self) -> list[tuple[bool, str]]:
        return [
            (not (self.model and self.no_model), "give --model or --no-model, not both"),
            (bool(self.pheno) or not self.flags_of_tables, "--covar and the options that describe tables need --pheno"),
        ]


@dataclass(frozen=True, kw_only=True)
class Regions(Options):
    hits: Path | None = option(
        "Fine-map around the significant variants in this output folder of `run` or `test`.", None
    )
    region: str | None = option("Fine-map CHR:START-END, ends included.", None)
    windows: int | None = option("Fine-map the whole genome, in windows of at most this many variants.", None)
    margin: float = option("A window is fitted with this share of its size on each side, against false sets.", 0.5)
    hit_p: float = option("A hit has a p-value below this.", 5e-8)
    flank: int = option("A locus reaches this many base pairs beyond its hits. Loci that overlap are merged.", 500_000)
    min_mac: int = option("A variant whose minor allele count, in the trait's samples, is below this has no effect.", 0)
    min_maf: float = option("The same for the minor allele frequency.", 0.0)

    def rules(self) -> list[tuple[bool, str]]:
        n_given = sum(choice is not None for choice in (self.hits, self.region, self.windows))
        return [
            (n_given == 1, "give one of --hits, --region and --windows"),
            (self.windows is None or self.windows >= 1, "--windows must be at least 1"),
            (0 <= self.margin <= 10, "--margin must be from 0 to 10"),
            (0 < self.hit_p <= 1, "--hit-p must be above 0 and at most 1"),
            (0 <= self.flank <= 10**10, "--flank must be from 0 to 10,000,000,000"),
            (self.min_mac >= 0, "--min-mac must not be negative"),
            (0 <= self.min_maf <= 0.5, "--min-maf must be from 0 to 0.5"),
        ]


@dataclass(frozen=True, kw_only=True)
class Finemapping(Options):
    method: str = option(
        "Each effect is additive and dominant (auto), a neural network (esnn), or additive (susie).",
        "auto",
        ("auto", "esnn", "susie"),
    )
    max_effects: int = option("The most causal variants in a locus.", 10)
    coverage: float = option("The probability that a credible set holds its causal variant.", 0.95)
    min_purity: float = option("A set is reported if all its variants are at least this correlated.", 0.5)
    hidden: Numbers = option("esnn: the width of each hidden layer, as 8,4.", (5,))

    def rules(self) -> list[tuple[bool, str]]:
        fits = 1 <= len(self.hidden) <= MAX_LAYERS and all(width in range(1, MAX_WIDTH + 1) for width in self.hidden)
        return [
            (self.max_effects in range(1, MAX_EFFECTS + 1), f"--max-effects must be from 1 to {MAX_EFFECTS}"),
            (0 < self.coverage < 1, "--coverage must be above 0 and below 1"),
            (0 <= self.min_purity <= 1, "--min-purity must be from 0 to 1"),
            (fits, f"--hidden takes 1 to {MAX_LAYERS} widths, each a whole number from 1 to {MAX_WIDTH}"),
            (self.method == "esnn" or self.hidden == (5,), "--hidden is used only by --method esnn"),
        ]


COMMANDS = {
    "finemap": Command(
        "Find the likely causal variants of loci: inclusion probabilities and credible sets.",
        "--geno cohort --hits results --out results",
        (Genotypes, Regions, Sources, Finemapping, Filters, Splitting, Common),
    ),
}
