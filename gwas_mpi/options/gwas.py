"""The commands of the mixed model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gwas_mpi.options.base import Command, Files, Names, Options, Paths, option
from gwas_mpi.options.common import Common, Filters, Genotypes, Splitting, Tables

FORMATS = ("native", "parquet", "regenie", "htp", "ssf")
"""The fullest first, and the one that leaves out variants last."""


@dataclass(frozen=True, kw_only=True)
class Fitting(Options):
    engine: str = option("The optimiser: coordinate ascent (auto) or stochastic VI.", "auto", ("auto", "cavi", "svi"))
    calibration: str = option(
        "By who is related, or by the paper's effective sample size.", "kinship", ("kinship", "ess")
    )
    kinship: Path | None = option("Relatives, from KING, PLINK 2 or UK Biobank. Default: found in the genotypes.", None)
    unrelated: Path | None = option("The reference samples of --calibration ess. Default: derived.", None)
    model_maf: float = option("The lowest minor allele frequency of a variant in the model.", 0.01)
    model_call_rate: float = option("The lowest share of samples called at a variant in the model.", 0.9)
    model_variants: int = option("More variants than this are thinned evenly for the model.", 1_000_000)
    prevalence: Names = option(
        "In the population, as TRAIT=0.05,TRAIT=0.1: gives heritability on the liability scale.", (), added=True
    )

    def __post_init__(self) -> None:
        if isinstance(self.prevalence, Mapping):
            object.__setattr__(self, "prevalence", [f"{name}={value}" for name, value in self.prevalence.items()])
        super().__post_init__()

    def rules(self) -> list[tuple[bool, str]]:
        return [
            (0 <= self.model_maf < 0.5, "--model-maf must be at least 0 and below 0.5"),
            (0 <= self.model_call_rate <= 1, "--model-call-rate must be from 0 to 1"),
            (not self.unrelated or self.calibration == "ess", "--unrelated is used only by --calibration ess"),
            (self.model_variants >= 2, "--model-variants must be at least 2"),
        ]


@dataclass(frozen=True, kw_only=True)
class TestedModel(Tables):
    """A stored model, or else the tables of `--no-model`."""

    model: Path | None = option("The output folder of `fit`, or its model.h5.", None)
    no_model: bool = option("Plain regression of --pheno on --covar, which is wrong for relatives.", False)
    pheno: Paths = option("With --no-model: a table of traits. May be repeated.", None)
    traits: Names = option("The traits to test, as A,B. Default: all.", ())

    def rules(self) -> list[tuple[bool, str]]:
        given = self.flags_of_tables
        return [
            (bool(self.model) != self.no_model, "give either --model, or --no-model with --pheno"),
            (not self.no_model or bool(self.pheno), "--no-model needs --pheno"),
            (self.no_model or not given, f"{', '.join(given)}: the model holds its own traits and covariates"),
        ]


@dataclass(frozen=True, kw_only=True)
class Testing(Options):
    correction: str = option("For a binary trait, where the normal tail is in doubt.", "firth", ("firth", "spa"))
    weights: Path | None = option("A table of one weight a sample, against participation bias.", None)
    chr: Names = option("Test only these chromosomes, as 1,2.", ())
    region: str | None = option("Test only CHR:START-END, ends included.", None)
    min_mac: int = option("Leave out rows whose minor allele count, in the trait's samples, is below this.", 0)
    min_maf: float = option("The same for the minor allele frequency.", 0.0)
    min_info: float = option("The same for the imputation quality of dosages.", 0.0, added=True)
    condition: Names = option("Variants to take as covariates, as ID,ID.", (), added=True)
    coding: str = option("Of the effect allele.", "additive", ("additive", "dominant", "recessive"), added=True)
    format: Names = option(f"The tables' layouts: one or more of {', '.join(FORMATS)}.", ("native",), added=True)
    genome_build: str = option("For the metadata of --format ssf, as GRCh38. NR is not reported.", "NR", added=True)
    cohort: str = option("The study's name, for the Cohort column of --format htp.", "COHORT", added=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "format", tuple(name for name in FORMATS if name in self.format))

    def identity(self) -> str:
        """Fingerprints take the formats as one text."""
        return super().identity().replace(f"format={self.format!r}", f"format={','.join(self.format)!r}")

    def rules(self) -> list[tuple[bool, str]]:
        return [
            (
                bool(self.format) and set(self.format) <= set(FORMATS),
                f"--format must be one or more of {', '.join(FORMATS)}, not {','.join(self.format)!r}",
            ),
            (bool(self.cohort.strip()), "--cohort must not be empty"),
            (self.min_mac >= 0, "--min-mac must not be negative"),
            (0 <= self.min_maf <= 0.5, "--min-maf must be from 0 to 0.5"),
            (0 <= self.min_info <= 1, "--min-info must be from 0 to 1"),
        ]


@dataclass(frozen=True, kw_only=True)
class Scoring(Options):
    model: Path | None = option("The output folder of `fit`, for all of its weights.", None)
    pgs: Files = option("A file of weights, as `fit` writes them. May be repeated.", ())
    traits: Names = option("The traits to score, as A,B. Default: all.", ())

    def rules(self) -> list[tuple[bool, str]]:
        return [(bool(self.model or self.pgs), "give --model or --pgs")]


@dataclass(frozen=True, kw_only=True)
class Converting(Options):
    hard_calls: bool = option("Round dosages to the nearest hard call, which is all that a store holds.", False)


@dataclass(frozen=True, kw_only=True)
class Running(Options):
    test_geno: Files = option("Genotypes to test, if not those of --geno.", ())
    no_report: bool = option("Write the tables, but no report.html or figures.", False)


COMMANDS = {
    "run": Command(
        "Fit the mixed model, then test every variant.",
        "--geno cohort --pheno traits.tsv --out results",
        (Genotypes, Tables, Filters, Fitting, Testing, Running, Common),
    ),
    "fit": Command(
        "Step 1: fit the mixed model, and store it in model.h5.",
        "--geno cohort --pheno traits.tsv --out model",
        (Genotypes, Tables, Filters, Fitting, Common),
    ),
    "test": Command(
        "Step 2: test variants against a stored model.",
        "--model model --geno 'chr*.bed' --out results",
        (Genotypes, TestedModel, Filters, Testing, Splitting, Common),
    ),
    "score": Command(
        "Apply polygenic weights to a cohort.", "--model model --geno other --out scores", (Genotypes, Scoring, Common)
    ),
    "convert": Command(
        "Write genotypes as one HDF5 store.", "--geno 'chr*.bed' --out store", (Genotypes, Converting, Common)
    ),
}
