"""The options that several methods share."""

import re
from dataclasses import dataclass
from pathlib import Path

from gwas_mpi.options.base import Files, Names, Options, option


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
    pheno: Path = option("A table of traits, with a header that names an IID column.")
    covar: Path | None = option("A table of covariates, in the same form.", None)
    traits: Names = option("The traits to analyse, as A,B. Default: every column.", ())
    categorical: Names = option("Covariates whose numbers are category codes. Text is always categorical.", ())
    quantitative: Names = option("Traits to take as amounts, although they look binary.", ())
    binary: Names = option("Traits coded 0 for missing, 1 for a control and 2 for a case.", ())
    missing: Names = option("More spellings of a missing value, such as -9.", ())
    inverse_normal: bool = option("Replace each quantitative trait with the normal scores of its ranks.", False)


@dataclass(frozen=True, kw_only=True)
class Filters(Options):
    keep: Path | None = option("Use only the samples in this file: one a line, as IID or as FID IID.", None)
    remove: Path | None = option("Leave out the samples in this file.", None)
    extract: Path | None = option("Use only the variants whose IDs are in this file.", None)
    exclude: Path | None = option("Leave out the variants whose IDs are in this file.", None)

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.keep, self.remove, self.extract, self.exclude) if path]
