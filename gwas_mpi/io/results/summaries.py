"""summary.tsv and heritability.tsv: what step 1 learned of each trait."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gwas_mpi.core.liability import liability_factor
from gwas_mpi.io.results import writing
from gwas_mpi.mixed.fit import TraitFit
from gwas_mpi.mixed.heritability import Heritability

log = logging.getLogger(__name__)
NAMES = ("summary.tsv", "heritability.tsv")


@dataclass(frozen=True)
class TraitSummary:
    """A row of summary.tsv. The prior's three fields are None for a trait that gets no predictor."""

    trait: str
    n: int
    n_cases: int | None
    h2: float
    h2_standard_error: float
    sparsity: float | None
    maf_exponent: float | None
    prior_h2: float | None
    held_out_r2: float
    variance_ratio: float
    response: float
    converged: bool
    prevalence: float | None = None
    """In the population, if the user gave it. The next two need it."""
    h2_liability: float | None = None
    h2_liability_standard_error: float | None = None


def summarise(fit: TraitFit, prevalence: float | None = None) -> TraitSummary:
    """Also logs it."""
    h2 = fit.heritability
    prior = fit.prior
    summary = TraitSummary(
        trait=fit.trait.name,
        n=int(fit.trait.observed.sum()),
        n_cases=fit.trait.n_cases,
        h2=h2.total,
        h2_standard_error=h2.standard_error,
        sparsity=prior.sparsity if prior else None,
        maf_exponent=prior.exponent if prior else None,
        prior_h2=prior.h2 if prior else None,
        held_out_r2=fit.held_out_r2,
        variance_ratio=float(fit.variance_ratio[:-1].mean()),
        response=float(fit.attenuation[-1]),
        converged=fit.converged,
    )
    size = f"n = {summary.n:,}" + (f" with {summary.n_cases:,} cases" if summary.n_cases is not None else "")
    learned = f"sparsity {prior.sparsity:g}, MAF exponent {prior.exponent:g}" if prior else "no predictor"
    line = f"{summary.trait}: {size}, h2 = {h2.total:.3f} (s.e. {h2.standard_error:.3f}), "
    if prevalence and summary.n_cases:
        factor = liability_factor(prevalence, summary.n_cases / summary.n)
        estimate, error = factor * h2.total, factor * h2.standard_error
        summary = replace(summary, prevalence=prevalence, h2_liability=estimate, h2_liability_standard_error=error)
        line += f"liability h2 = {estimate:.3f} (s.e. {error:.3f}) at a prevalence of {prevalence:g}, "
    line += f"held-out R2 = {fit.held_out_r2:.3f}, {learned}"
    if fit.failure:
        log.warning("%s; %s, so the trait is not tested", line, fit.failure.message)
    else:
        log.info("%s", line)
    return summary


def write_summaries(folder: Path, traits: Sequence[tuple[TraitSummary, Heritability]]) -> None:
    bins = [
        {"trait": summary.trait, "bin": name, "h2": share, "standard_error": error}
        for summary, h2 in traits
        for name, share, error in zip(
            [*h2.bins, "total"], [*h2.by_bin, h2.total], [*h2.by_bin_standard_error, h2.standard_error], strict=True
        )
    ]
    tables: list[list[dict[str, Any]]] = [[vars(summary) for summary, _ in traits], bins]
    for name, rows in zip(NAMES, tables, strict=True):
        writing.write_plain(folder / name, {column: [row[column] for row in rows] for column in rows[0]})
