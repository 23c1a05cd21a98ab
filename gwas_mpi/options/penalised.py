"""The lasso and the Monte Carlo commands."""

from dataclasses import dataclass
from math import inf
from pathlib import Path

from gwas_mpi.options.base import Command, Numbers, Options, Paths, option
from gwas_mpi.options.common import Common, Filters, Genotypes, Splitting, Tables

MAX_ACTIVE = 5_000
"""The most variants in a lasso model."""
MAX_REPLICATES = 1_000_000


def _active_rule(max_active: int | None) -> tuple[bool, str]:
    return max_active is None or 1 <= max_active <= MAX_ACTIVE, f"--max-active must be from 1 to {MAX_ACTIVE:,}"


def _replicates_rule(replicates: int, least: int) -> tuple[bool, str]:
    return least <= replicates <= MAX_REPLICATES, f"--replicates must be from {least} to {MAX_REPLICATES:,}"


@dataclass(frozen=True, kw_only=True)
class Candidates(Options):
    groups: Path | None = option("Groups of variants: a table of rsid and gene, or of intervals.", None)
    mix: float = option("The share of L1 in a group's penalty; the rest is on the group's length.", 0.5)
    group_weight: str = option("Multiplies a group's length: 1, or the root of its size.", "none", ("none", "sqrt"))
    min_maf: float = option("Leave out variants whose minor allele frequency, in the trait's samples, is lower.", 0.0)
    min_mac: int = option("The same for the minor allele count.", 0)

    def rules(self) -> list[tuple[bool, str]]:
        return [
            (0 <= self.mix <= 1, "--mix must be from 0 to 1"),
            (
                bool(self.groups) or (self.mix, self.group_weight) in ((0.5, "none"), (1, "none")),
                "--mix and --group-weight need --groups",
            ),
            (0 <= self.min_maf <= 0.5, "--min-maf must be from 0 to 0.5"),
            (self.min_mac >= 0, "--min-mac must not be negative"),
        ]


@dataclass(frozen=True, kw_only=True)
class Relatives(Options):
    kinship: Path | None = option("Relatives, whom resampling keeps together. Default: found in the genotypes.", None)
    no_relatives: bool = option("Take the samples as unrelated, without looking.", False)

    def rules(self) -> list[tuple[bool, str]]:
        return [(not (self.kinship and self.no_relatives), "give --kinship or --no-relatives, not both")]


@dataclass(frozen=True, kw_only=True)
class Ancestry(Options):
    no_ancestry: bool = option("Adjust for --covar alone, and not for population structure found beyond it.", False)


@dataclass(frozen=True, kw_only=True)
class Batching(Options):
    batch: int | None = option(
        "Replicates that share each pass. Results do not depend on it. Default: up to 256.", None
    )

    def rules(self) -> list[tuple[bool, str]]:
        return [(self.batch is None or self.batch >= 1, "--batch must be at least 1")]


@dataclass(frozen=True, kw_only=True)
class LassoPath(Options):
    lambda_: Numbers = option("The penalty, on glmnet's scale; or several, as A,B. Default: a path.", ())
    max_active: int | None = option("End the path at this many variants. Default: 200, or what --cv needs.", None)
    n_lambdas: int = option("Points on a whole path, evenly spaced in log lambda.", 100)
    lambda_ratio: float = option("A whole path's last lambda, over its first.", 0.01)
    cv: int = option("Choose lambda by cross-validation in this many folds.", 0)
    cv_rule: str = option("The least error, or the sparsest model within a standard error.", "min", ("min", "1se"))

    def rules(self) -> list[tuple[bool, str]]:
        return [
            (all(0 < value < inf for value in self.lambda_ or ()), "--lambda must be above 0"),
            (not (self.lambda_ and self.max_active), "give --lambda or --max-active, not both"),
            _active_rule(self.max_active),
            (2 <= self.n_lambdas <= 10_000, "--n-lambdas must be from 2 to 10,000"),
            (1e-6 <= self.lambda_ratio <= 0.99, "--lambda-ratio must be from 0.000001 to 0.99"),
            (self.cv == 0 or 2 <= self.cv <= 100, "--cv must be from 2 to 100"),
        ]


@dataclass(frozen=True, kw_only=True)
class Subsampling(Options):
    replicates: int = option("Half-samples.", 100)
    sampling: str = option("In complementary pairs, or each on its own.", "pairs", ("pairs", "halves"))
    max_active: int | None = option("Variants that each selects. Default: 50, or fewer among few variants.", None)
    false_selections: float = option("Sets the threshold: the most stable variants expected to be noise.", 1.0)
    clump_r2: float = option("A variant joins a clump if its r2 with the lead is above this.", 0.5)
    clump_kb: float = option("It must also be this near.", 250.0)

    def rules(self) -> list[tuple[bool, str]]:
        return [
            _replicates_rule(self.replicates, 2),
            (self.sampling != "pairs" or self.replicates % 2 == 0, "--replicates must be even, or --sampling halves"),
            _active_rule(self.max_active),
            (0 < self.false_selections < inf, "--false-selections must be above 0"),
            (0 <= self.clump_r2 <= 1, "--clump-r2 must be from 0 to 1"),
            (0 <= self.clump_kb <= 1e7, "--clump-kb must be from 0 to 10,000,000"),
        ]


@dataclass(frozen=True, kw_only=True)
class Resampling(Options):
    replicates: int = option("Resamples.", 100)
    lambda_: float | None = option("The penalty, on glmnet's scale.", None)
    max_active: int | None = option("Or the lambda at which all samples give this many variants. Default: 50.", None)
    level: float = option("Of the intervals.", 0.95)

    def rules(self) -> list[tuple[bool, str]]:
        return [
            _replicates_rule(self.replicates, 2),
            (self.lambda_ is None or 0 < self.lambda_ < inf, "--lambda must be above 0"),
            (not (self.lambda_ and self.max_active), "give --lambda or --max-active, not both"),
            _active_rule(self.max_active),
            (0 < self.level < 1, "--level must be above 0 and below 1"),
        ]


@dataclass(frozen=True, kw_only=True)
class TablesOrModel(Tables):
    pheno: Paths = option("A table of traits, with a column of sample IDs. May be repeated.", None)
    model: Path | None = option("Instead, the output folder of `fit`: permutes what its LOCO predictions leave.", None)

    def rules(self) -> list[tuple[bool, str]]:
        return [
            (bool(self.pheno or self.model), "give --pheno or --model"),
            (
                not (self.model and set(self.flags_of_tables) - {"--missing"}),
                "--model has its own traits and covariates; leave out --pheno, --covar and their options",
            ),
        ]


@dataclass(frozen=True, kw_only=True)
class Permuting(Options):
    replicates: int = option("Permutations.", 1000)
    statistic: str = option("A single-variant z, or the lasso's entry lambda.", "score", ("score", "lasso"))

    def rules(self) -> list[tuple[bool, str]]:
        return [_replicates_rule(self.replicates, 1)]


_INPUTS = (Genotypes, Tables, Filters, Candidates, Relatives)
_FILES = "--geno cohort --pheno traits.tsv --out results"
COMMANDS = {
    "lasso": Command(
        "Fit the lasso, or the sparse group lasso, to all variants at once.",
        f"{_FILES} --cv 10",
        (*_INPUTS, LassoPath, Common),
    ),
    "stability": Command(
        "Find the variants that the lasso selects in most half-samples.",
        _FILES,
        (*_INPUTS, Ancestry, Subsampling, Batching, Splitting, Common),
    ),
    "bootstrap": Command(
        "Give the lasso's coefficients intervals and selection frequencies.",
        f"{_FILES} --max-active 50",
        (*_INPUTS, Resampling, Batching, Splitting, Common),
    ),
    "permute": Command(
        "Find family-wise p-values and genome-wide thresholds by permutation.",
        _FILES,
        (Genotypes, TablesOrModel, Filters, Candidates, Relatives, Ancestry, Permuting, Batching, Splitting, Common),
    ),
}
MONTE_CARLO = Command("Run a routine of one's own.", "", (*_INPUTS, Ancestry, Batching, Common))
