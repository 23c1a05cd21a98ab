"""The options of `report` and `demo`."""

from dataclasses import dataclass
from pathlib import Path

from gwas_mpi.options.base import Command, Files, Names, Options, option
from gwas_mpi.options.common import Common, Genotypes

FIGURE_KINDS = ("svg", "png", "pdf")


@dataclass(frozen=True, kw_only=True)
class LdGenotypes(Genotypes):
    geno: Files = option("Genotypes for LD. Default: those that the results came from.", ())

    def rules(self) -> list[tuple[bool, str]]:
        return [(bool(self.geno) or not (self.sample or self.ref_last), "--sample and --ref-last need --geno")]


@dataclass(frozen=True, kw_only=True)
class Reporting(Options):
    results: Files = option("An output folder to report on. May be repeated. Default: --out.", ())
    traits: Names = option("The traits to show, as A,B. Default: all.", ())
    hit_p: float = option("A variant is significant if its p-value is at most this.", 5e-8)
    clump_r2: float = option("A significant variant joins a locus if its r2 with the lead is above this.", 0.1)
    clump_kb: float | None = option("It must also be this near. Default: 1,000, or more if markers are sparse.", None)
    ld_samples: int = option("LD is measured in at most this many samples.", 5000)
    locus_plots: int | None = option("The most for each trait. Default: 20, or fewer beyond 100 traits.", None)
    figures: Names = option("The kinds of file for figures: any of svg, png and pdf; or none.", ("svg",))

    def rules(self) -> list[tuple[bool, str]]:
        return [
            (0 < self.hit_p <= 0.01, "--hit-p must be above 0 and at most 0.01"),
            (0 <= self.clump_r2 <= 1, "--clump-r2 must be from 0 to 1"),
            (self.clump_kb is None or 0 <= self.clump_kb <= 1e7, "--clump-kb must be from 0 to 10,000,000"),
            (self.ld_samples >= 10, "--ld-samples must be at least 10"),
            (0 <= (self.locus_plots or 0) <= 1000, "--locus-plots must be from 0 to 1,000"),
            (
                set(self.figures) <= set(FIGURE_KINDS) or self.figures == ("none",),
                "--figures takes any of svg, png and pdf, as svg,pdf; or none",
            ),
        ]


@dataclass(frozen=True, kw_only=True)
class DemoCommon(Common):
    out: Path = option("The output folder.", Path("demo"))


COMMANDS = {
    "report": Command(
        "Write one page of figures, loci and diagnoses from the results of any commands.",
        "--out results --figures png,pdf",
        (Reporting, LdGenotypes, Common),
    ),
    "demo": Command(
        "Run every analysis on a simulated cohort, and compare the results with the truth.",
        "--out demo",
        (DemoCommon,),
    ),
}
