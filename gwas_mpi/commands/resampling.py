"""`stability` and `bootstrap`, and `monte_carlo` for a routine of one's own."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.commands.frames import TraitTables
from gwas_mpi.commands.per_trait import Analysis, TraitJob
from gwas_mpi.errors import GwasError
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.montecarlo.bootstrap import Bootstrap, intervals
from gwas_mpi.montecarlo.driver import Result, Routine, run_replicates
from gwas_mpi.montecarlo.stability import plan_stability, tally
from gwas_mpi.options import parse
from gwas_mpi.options.penalised import MAX_REPLICATES, MONTE_CARLO, Batching, Resampling, Subsampling
from gwas_mpi.penalised.problem import Fit, TraitError
from gwas_mpi.penalised.solver import solve
from gwas_mpi.runtime.session import Session, open_session

log = logging.getLogger(__name__)
STABILITY = (".stability.tsv.gz", ".stability.summary.tsv")
BOOTSTRAP = (".bootstrap.tsv.gz", ".bootstrap.summary.tsv")
_USUAL_ACTIVE = 50


@dataclass(frozen=True)
class ResamplingResult(TraitTables):
    tables: dict[str, Path]
    """One row a variant."""
    summaries: dict[str, Path]
    failed: dict[str, str]
    """Why a trait has no tables, or has tables in which some replicates did not converge."""


@dataclass(frozen=True)
class MonteCarloResult:
    replicates: dict[str, list[Result]]
    """What the routine returned, for each trait."""
    variants: dict[str, Variants]
    """What the numbers of variants stand for, for each trait."""
    failed: dict[str, str]


def stability(**options: Any) -> ResamplingResult:
    """Stability selection for each trait. Needs `geno`, `pheno` and `out`."""
    source, tables, filters, candidates, relatives, ancestry, own, batching, _, common = groups = parse(
        "stability", options
    )
    with open_session("stability", common, *groups[:-1]) as session:
        analysis = Analysis(session, source, filters, candidates, relatives)
        study = analysis.read_study(tables)
        analysis.use([], ancestry, own)
        files = analysis.run(
            study, STABILITY, lambda job: _stability(session, job, own, batching), ancestry=not ancestry.no_ancestry
        )
        return ResamplingResult(files[STABILITY[0]], files[STABILITY[1]], analysis.failed)


def bootstrap(**options: Any) -> ResamplingResult:
    """Bootstraps each trait's lasso at one lambda. Needs `geno`, `pheno` and `out`."""
    source, tables, filters, candidates, relatives, own, batching, _, common = groups = parse("bootstrap", options)
    with open_session("bootstrap", common, *groups[:-1]) as session:
        analysis = Analysis(session, source, filters, candidates, relatives)
        study = analysis.read_study(tables)
        analysis.use([], own)
        files = analysis.run(study, BOOTSTRAP, lambda job: _bootstrap(session, job, own, batching))
        return ResamplingResult(files[BOOTSTRAP[0]], files[BOOTSTRAP[1]], analysis.failed)


def monte_carlo(routine: Routine, replicates: int, **options: Any) -> MonteCarloResult:
    """Runs `routine` this many times for each trait. Takes the inputs of `stability`; `out` gets the log alone."""
    source, tables, filters, candidates, relatives, ancestry, batching, common = groups = MONTE_CARLO.parse(options)
    if not 1 <= replicates <= MAX_REPLICATES:
        raise GwasError(f"replicates must be from 1 to {MAX_REPLICATES:,}")
    with open_session("monte_carlo", common, *groups[:-1]) as session:
        analysis, found, variants = Analysis(session, source, filters, candidates, relatives), {}, {}

        def analyse(job: TraitJob) -> None:
            name = job.subject.trait.name
            with session.progress.stage("Running replicates"):
                found[name] = run_replicates(job.subject, routine, range(replicates), session.progress, batching.batch)
            variants[name] = job.variants.take(job.index)

        analysis.run(analysis.read_study(tables), (), analyse, ancestry=not ancestry.no_ancestry)
        return MonteCarloResult(found, variants, analysis.failed)


def _stability(session: Session, job: TraitJob, options: Subsampling, batching: Batching) -> str | None:
    genome, pairs = job.subject.regression.genome, options.sampling == "pairs"
    plan = plan_stability(options.max_active, len(genome), options.replicates, pairs, options.false_selections)
    with session.progress.stage("Fitting half-samples"):
        results = job.replicates(plan.routine, options.replicates, batching.batch)
    places = (job.variants.chromosomes[1][job.index], job.variants.position.to_numpy()[job.index])
    found = tally(results, genome, *places, options.clump_r2, int(1000 * options.clump_kb))
    stable = found.probability >= plan.threshold
    if job.paths:
        leads = np.array([name.encode() for name in job.variants.rsid.take(job.index[found.lead]).to_pylist()], "S")
        columns: dict[str, np.ndarray] = {
            "selection_probability": np.zeros(len(genome), np.float32),
            "stable": np.zeros(len(genome), np.int8),
            "clump_probability": np.full(len(genome), np.nan, np.float32),
            "clump": np.full(len(genome), b"NA", f"S{max(2, leads.itemsize)}"),
        }
        for column, values in zip(
            columns.values(), (found.probability, stable, found.clump_probability, leads), strict=True
        ):
            column[found.variants] = values
        job.write_variants(STABILITY[0], np.arange(len(genome)), columns)
    summary = {
        "replicates": len(results),
        "sampling": options.sampling,
        "n_variants": len(genome),
        "max_active": plan.q,
    }
    summary |= {
        "mean_selected": found.probability.sum(),
        "threshold": plan.threshold,
        "false_selections_bound": plan.bound,
    }
    log.info(
        "%s: %d stable variants, selected in at least %.0f%% of half-samples; at most %.2g are expected by chance",
        *(job.subject.trait.name, stable.sum(), 100 * plan.threshold, plan.bound),
    )
    return _summarise(job, STABILITY[1], summary | {"n_stable": int(stable.sum())}, results)


def _bootstrap(session: Session, job: TraitJob, options: Resampling, batching: Batching) -> str | None:
    fit = Fit(lambdas=[options.lambda_]) if options.lambda_ else Fit(max_active=options.max_active or _USUAL_ACTIVE)
    with session.progress.stage("Fitting the lasso"):
        path = solve(job.subject.regression, [fit])[0]
    if not path.converged:
        raise TraitError(path.cut_short or "its fit to all samples did not converge")
    estimate = path.points[0]
    with session.progress.stage("Fitting resamples"):
        routine = Bootstrap(estimate.lambda_).routine
        results = job.replicates(routine, options.replicates, batching.batch)
    if n_unsolved := sum(not result["solved"] for result in results):
        raise TraitError(f"{n_unsolved} resamples need more active variants than a fit can hold; raise lambda")
    job.write_variants(BOOTSTRAP[0], *intervals(estimate, results, options.level))
    summary: dict[str, Any] = {"replicates": len(results), "lambda": estimate.lambda_, "level": options.level}
    summary |= {"n_active": len(estimate.beta), "mean_active": np.mean([len(result["beta"]) for result in results])}
    return _summarise(job, BOOTSTRAP[1], summary, results)


def _summarise(job: TraitJob, suffix: str, summary: dict[str, Any], results: Sequence[Result]) -> str | None:
    n_unconverged = sum(not result["converged"] for result in results)
    job.write_plain(suffix, {name: [value] for name, value in (summary | {"n_unconverged": n_unconverged}).items()})
    return f"{n_unconverged} of its {len(results)} replicates did not converge" if n_unconverged else None
