"""`bootstrap`: intervals and selection frequencies for the lasso's coefficients."""

from functools import partial

import numpy as np

from gwas_mpi.commands.base import Call, command
from gwas_mpi.commands.per_trait import PerTrait, ResamplingResult, TraitJob
from gwas_mpi.core.records import Cause, Failure
from gwas_mpi.montecarlo.bootstrap import Bootstrap, intervals
from gwas_mpi.options.penalised import Batching, Resampling
from gwas_mpi.penalised.problem import Fit, TraitError
from gwas_mpi.penalised.solver import solve
from gwas_mpi.runtime.session import Session

SUFFIXES = TABLE, SUMMARY = (".bootstrap.tsv.gz", ".bootstrap.summary.tsv")
_USUAL_ACTIVE = 50
"""Where neither a lambda nor a number of variants is given."""


@command
def bootstrap(session: Session, call: Call, options: Resampling, batching: Batching) -> ResamplingResult:
    """Bootstraps each trait's lasso at one lambda."""
    files = PerTrait(session, call, options).run(SUFFIXES, partial(_resample, options=options, batch=batching.batch))
    return ResamplingResult(files[TABLE], files[SUMMARY], session.failed)


def _resample(job: TraitJob, options: Resampling, batch: int | None) -> Failure | None:
    job = job.with_fair_penalties()
    fit = Fit(lambdas=[options.lambda_]) if options.lambda_ else Fit(max_active=options.max_active or _USUAL_ACTIVE)
    with job.session.progress.stage("Fitting the lasso"):
        [path] = solve(job.subject.regression, [fit])
    if path.cut_short:
        raise TraitError(path.cut_short)
    if not path.converged:
        raise TraitError("its fit to all samples did not converge", Cause.NOT_CONVERGED)
    estimate = path.points[0]
    with job.session.progress.stage("Fitting resamples"):
        results = job.replicates(Bootstrap(estimate.lambda_).routine, options.replicates, batch)
    if n_unsolved := sum(not result["solved"] for result in results):
        raise TraitError(f"{n_unsolved} resamples need more active variants than a fit can hold; raise lambda")
    variants, columns = intervals(estimate, results, options.level)
    job.write_variants(TABLE, variants, columns)
    summary = {
        "replicates": len(results),
        "lambda": estimate.lambda_,
        "level": options.level,
        "n_active": len(estimate.beta),
        "mean_active": np.mean([len(result["beta"]) for result in results]),
    }
    return job.write_summary(SUMMARY, summary, results)
