"""`demo`: every analysis on a simulated cohort, and what each found against the truth."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import gwas_mpi
from gwas_mpi.commands.base import command
from gwas_mpi.commands.simulate import Simulation
from gwas_mpi.io.results.findings import read_findings, working_folder
from gwas_mpi.io.results.reading import read_columns, read_rows
from gwas_mpi.io.results.record import RECORD
from gwas_mpi.options.common import Common
from gwas_mpi.parallel import world
from gwas_mpi.reporting.statistics import Quantiles

_COMPILER = logging.getLogger("gwas_mpi.jit")
"""What it says is passed on, although the commands are quiet."""
_COHORT = {"samples": 6000, "variants": 24_000, "chromosomes": 12}
_TRAITS = {"n_traits": 3, "h2": 0.4, "polygenicity": (0.001, 0.01, 0.0005), "prevalence": (0, 0, 0.25)}
_KINDS = {"Y1": "few loci", "Y2": "polygenic", "Y3": "disease"}
_LASSO_TRAITS = ("Y1", "Y3")
_FLANK = 3_000_000
"""LD in the simulated genome reaches about this far."""


@dataclass(frozen=True)
class Verdict:
    """One trait's results against the truth."""

    n_causal: int
    h2: float
    null_lambda_gc: float
    """On the even chromosomes, which have no causal variant."""
    n_loci: int
    n_null_loci: int
    n_sets: int
    n_sets_with_causal: int
    n_stable: int | None
    n_stable_causal: int | None


@dataclass(frozen=True)
class DemoResult:
    page: Path
    traits: dict[str, Verdict]
    failed: dict[str, str]


@command
def demo(common: Common) -> DemoResult:
    """Writes a cohort to `out`/cohort and its analyses to `out`/results. `out` is ./demo unless given."""
    out = common.out / "results"
    failed: dict[str, str] = {}
    shared: dict[str, Any] = asdict(common) | {"out": out, "quiet": True}

    def say(text: str) -> None:
        if world().rank == 0 and not common.quiet:
            print(text, flush=True)

    def announce(record: logging.LogRecord) -> bool:
        say(f"{record.getMessage()}.")
        return True

    def step(name: str, purpose: str, **own: Any) -> Any:
        start = time.perf_counter()
        _COMPILER.addFilter(announce)
        try:
            result = getattr(gwas_mpi, name)(**shared | own)
        finally:
            _COMPILER.removeFilter(announce)
        failed.update(getattr(result, "failed", {}))
        say(f"  {name:<10} {purpose:<62} {time.perf_counter() - start:5.1f} s")
        return result

    say("Running every analysis on a simulated cohort.\n")
    size = "{samples:,} samples x {variants:,} variants".format(**_COHORT)
    study = step("simulate", f"{size}, with siblings and ancestry", out=common.out / "cohort", **_COHORT, **_TRAITS)
    shared["overwrite"] |= world().on_first(lambda: _holds_a_demo(out, study))
    inputs = {"geno": study.geno, "pheno": study.pheno, "covar": study.covar}
    fitted = step("run", "the mixed model, and a test of every variant", no_report=True, **inputs)
    step("score", "polygenic scores", geno=study.geno, model=out)
    step("finemap", "credible sets around the hits", geno=study.geno, hits=out, flank=_FLANK)
    step("permute", "genome-wide thresholds", geno=study.geno, model=out, traits=_LASSO_TRAITS, replicates=500)
    inputs["traits"] = _LASSO_TRAITS
    step("lasso", "a sparse model, chosen by cross-validation", cv=5, **inputs)
    step("stability", "the variants selected in most half-samples", max_active=25, **inputs)
    step("bootstrap", "intervals for the lasso's coefficients", max_active=20, replicates=50, **inputs)
    page = step("report", "one page, with its figures and loci").page
    verdicts = {name: _judge(name, trait.h2, study, out) for name, trait in fitted.traits.items() if name not in failed}
    say("\n".join(_table(verdicts)))
    say(f"\nOpen {page.resolve()} in a browser.")
    return DemoResult(page, verdicts, failed)


def _holds_a_demo(folder: Path, study: Simulation) -> bool:
    """Whether all that was analysed into `folder` is the simulated cohort, which has just been written again."""
    if not (folder / RECORD).exists():
        return False
    return all(
        ((working_folder(record) or Path()) / name).resolve() == Path(study.geno[0]).resolve()
        for record in read_findings([folder]).records
        for name in record["options"].get("geno", ())
    )


def _judge(trait: str, h2: float, study: Simulation, out: Path) -> Verdict:
    causal = {row["rsid"] for row in read_rows(study.effects) if row["trait"] == trait}
    tests = read_columns(out / f"{trait}.assoc.tsv.gz", {"chromosome": pa.int64(), "neg_log_10_p_value": pa.float32()})
    null = tests["neg_log_10_p_value"].to_numpy()[tests["chromosome"].to_numpy() % 2 == 0]
    locus_chromosomes = [row["chromosome"] for row in read_rows(out / "loci.tsv") if row["trait"] == trait]
    sets = [row["variants"].split(",") for row in read_rows(out / f"{trait}.credible_sets.tsv")]
    stable = None
    if trait in _LASSO_TRAITS:
        stable = {row["rsid"] for row in read_rows(out / f"{trait}.stability.tsv.gz") if row["stable"]}
    return Verdict(
        n_causal=len(causal),
        h2=h2,
        null_lambda_gc=Quantiles.of("", null[~np.isnan(null)]).lambda_gc,
        n_loci=len(locus_chromosomes),
        n_null_loci=sum(chromosome % 2 == 0 for chromosome in locus_chromosomes),
        n_sets=len(sets),
        n_sets_with_causal=sum(not causal.isdisjoint(members) for members in sets),
        n_stable=None if stable is None else len(stable),
        n_stable_causal=None if stable is None else len(stable & causal),
    )


def _table(verdicts: dict[str, Verdict]) -> Iterator[str]:
    found = verdicts.values()
    rows = {
        "Against the truth": [f"{name}, {_KINDS[name]}" for name in verdicts],
        "  Causal variants, all on odd chromosomes": [str(v.n_causal) for v in found],
        f"  Heritability (truly {_TRAITS['h2']}; about half as 0/1)": [f"{v.h2:.2f}" for v in found],
        "  Lambda GC on even chromosomes (truly 1)": [f"{v.null_lambda_gc:.2f}" for v in found],
        "  Loci on odd chromosomes": [str(v.n_loci - v.n_null_loci) for v in found],
        "  False loci, on even ones": [str(v.n_null_loci) for v in found],
        "  Credible sets that hold a causal variant": [f"{v.n_sets_with_causal} of {v.n_sets}" for v in found],
        "  Stable variants that are themselves causal": [
            "not run" if v.n_stable is None else f"{v.n_stable_causal} of {v.n_stable}" for v in found
        ],
    }
    yield ""
    yield from (label.ljust(45) + "".join(cell.rjust(15) for cell in cells) for label, cells in rows.items())
