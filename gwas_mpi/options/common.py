"""The options that several methods share."""

import re
from dataclasses import dataclass, fields
from pathlib import Path

from gwas_mpi.errors import GwasError
from gwas_mpi.options.base import Files, Names, Options, Paths, each, flag, option


@dataclass(frozen=True, kw_only=True)
class Common(Options):
    out: Path = option("The output folder.")
    seed: int = option("Seeds every random draw.", 0)
    threads: int | None = option("Threads a rank. Default: the affinity mask, shared among a node's ranks.", None)
    device: str = option("auto takes a GPU where CuPy sees one.", "auto", ("auto", "cpu", "cuda"))
    memory: str | None = option(
        "What a rank's genotypes may take in a fit, as 500M or 8G. Default: what is free.", None
    )
    overwrite: bool = option("Replace results that came from other inputs or options.", False)
    keep_going: bool = option("Exit with status 0 although some traits failed, so that later jobs run.", False)
    quiet: bool = option("Print errors only. run.log is written all the same.", False)

    def rules(self) -> list[tuple[bool, str]]:
        return [
            (self.threads is None or self.threads >= 1, "--threads must be at least 1"),
            (self.seed >= 0, "--seed must not be negative"),
            (self.memory is None or self.memory_bytes is not None, "--memory needs a number and a unit, as 500M or 8G"),
        ]

    @property
    def memory_bytes(self) -> int | None:
        size = re.fullmatch(r"(\d+\.?\d*) ?([KMGT])I?B?", str(self.memory).upper())
        return size and int(float(size[1]) * 1024 ** " KMGT".index(size[2]))


@dataclass(frozen=True, kw_only=True)
class Splitting(Options):
    task: str | None = option("Do part I/N of the work, for `merge` to join.", None)

    def rules(self) -> list[tuple[bool, str]]:
        parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", self.task or "1/1")
        return [(bool(parts and 1 <= int(parts[1]) <= int(parts[2])), "--task must be I/N with I from 1 to N, as 3/20")]


@dataclass(frozen=True, kw_only=True)
class Genotypes(Options):
    geno: Files = option("A .bed, .pgen or .bgen file, a store, or a prefix. May be repeated, or be a quoted glob.")
    sample: Path | None = option("The .sample file of every BGEN. Default: the one beside it, else its own IDs.", None)
    ref_last: bool = option("A BGEN's last allele is REF, as PLINK 2 writes by default; not its first.", False)

    def rules(self) -> list[tuple[bool, str]]:
        return [(bool(self.geno), "--geno is required")]


@dataclass(frozen=True, kw_only=True)
class Tables(Options):
    pheno: Paths = option("A table of traits, with a column of sample IDs. May be repeated.")
    covar: Paths = option("A table of covariates, in the same form. May be repeated.", None)
    traits: Names = option("The traits to analyse, as A,B. Default: every column.", ())
    covariates: Names = option(
        "As age,age^2,age:sex,PC1-PC10, from --covar or else --pheno. Default: all of --covar.", (), added=True
    )
    by: Names = option("Also analyse each stratum of this column, as traits named TRAIT.COLUMN_VALUE.", (), added=True)
    id_column: Names = option("The column of sample IDs. Default: the one that holds the genotypes'.", (), added=True)
    categorical: Names = option("Covariates whose numbers are category codes. Text is always categorical.", ())
    quantitative: Names = option("Traits to take as amounts, although they look binary.", ())
    binary: Names = option("Traits coded 0 for missing, 1 for a control and 2 for a case.", ())
    missing: Names = option("More spellings of a missing value, as -9; or in one column, as height:-9.", ())
    inverse_normal: bool = option("Replace each quantitative trait with the normal scores of its ranks.", False)
    inverse_normal_traits: Names = option("The same for these traits alone.", (), added=True)
    inverse_normal_residuals: bool = option(
        "Rank what the covariates leave of those traits, or of all, and then adjust again.", False, added=True
    )

    @property
    def paths(self) -> list[Path]:
        return [*each(self.pheno), *each(self.covar)]

    @property
    def flags_of_tables(self) -> list[str]:
        """The options given that mean nothing without a table."""
        return [flag(item.name) for item in fields(Tables) if item.name != "traits" and getattr(self, item.name)]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inverse_normal and self.inverse_normal_traits:
            raise GwasError("--inverse-normal takes every trait; give it or --inverse-normal-traits, not both")


@dataclass(frozen=True, kw_only=True)
class Filters(Options):
    keep: Paths = option("Use only the samples in this file, as IID or as FID IID. Repeats add up.", None)
    remove: Paths = option("Leave out the samples in this file. Repeats add up.", None)
    extract: Paths = option("Use only the variants whose IDs are in this file. Repeats add up.", None)
    exclude: Paths = option("Leave out the variants whose IDs are in this file. Repeats add up.", None)

    @property
    def paths(self) -> list[Path]:
        return [path for paths in (self.keep, self.remove, self.extract, self.exclude) for path in each(paths)]
