"""`lasso`: one lambda, a path, or cross-validation."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gwas_mpi.commands.base import Call, command
from gwas_mpi.commands.frames import TraitTables
from gwas_mpi.commands.per_trait import PerTrait, TraitJob
from gwas_mpi.core.records import Cause, Failure
from gwas_mpi.io.results import pgs
from gwas_mpi.montecarlo.validation import Validation, cross_validate
from gwas_mpi.options.penalised import LassoPath
from gwas_mpi.penalised import problem
from gwas_mpi.penalised.problem import Fit, TraitError
from gwas_mpi.penalised.solver import solve
from gwas_mpi.runtime.session import Session

log = logging.getLogger(__name__)
TABLE = ".lasso.tsv.gz"
PATH = ".lasso.path.tsv"
COVARIATES = ".lasso.covariates.tsv"
WEIGHTS = ".lasso" + pgs.SUFFIX
SUFFIXES = (TABLE, PATH, COVARIATES, WEIGHTS)
_DEFAULT_MAX_ACTIVE = 200
"""Where a path ends, unless --max-active or cross-validation ends it."""


@dataclass(frozen=True)
class LassoResult(TraitTables):
    tables: dict[str, Path]
    """Each trait's non-zero effects, at every lambda."""
    paths: dict[str, Path]
    """One row a lambda."""
    covariates: dict[str, Path]
    weights: dict[str, Path]
    """The chosen lambda's effects, for `score`."""
    failed: dict[str, str]
    """Why a trait has no tables, or has tables that stop short or did not converge."""


@command
def lasso(session: Session, call: Call, options: LassoPath) -> LassoResult:
    """Fits each trait's lasso over all variants. `--lambda` is `lambda_`."""
    files = PerTrait(session, call, options).run(
        SUFFIXES, partial(_fit_path, options=options), relatives=options.cv > 0
    )
    return LassoResult(files[TABLE], files[PATH], files[COVARIATES], files[WEIGHTS], session.failed)


def _fit_path(job: TraitJob, options: LassoPath) -> Failure | None:
    job = job.with_fair_penalties()
    session = job.session
    subject = job.subject
    validation = None
    if options.lambda_:
        fit = Fit(lambdas=sorted(set(options.lambda_), reverse=True))
    else:
        max_active = options.max_active or (None if options.cv else _DEFAULT_MAX_ACTIVE)
        ratios = np.geomspace(1, options.lambda_ratio, options.n_lambdas).tolist()
        fit = Fit(lambdas=ratios, relative=True, max_active=max_active)
    with session.progress.stage("Fitting the lasso"):
        if not options.cv:
            path = solve(subject.regression, [fit])[0]
        elif len(subject.families) < options.cv:
            raise TraitError(f"its {len(subject.families)} families are too few for {options.cv} folds")
        else:
            path, validation = cross_validate(subject, fit, options.cv, session.progress)
    if not path.points:
        raise TraitError(str(path.cut_short))
    chosen = validation.best(options.cv_rule == "1se") if validation else len(path.points) - 1
    point = path.points[chosen]
    name = subject.trait.name
    log.info("%s: %d active variants at lambda %.6g", name, len(point.variants), point.lambda_)
    if validation and 0 < validation.best() == np.isfinite(validation.error).sum() - 1:
        log.warning("%s: the cross-validated error is still falling where the path ends", name)
    converged = np.array([point.converged for point in path.points])
    if validation:
        converged &= validation.converged
    _write(job, path, validation, converged, chosen)
    if path.cut_short:
        return Failure(Cause.BEYOND_LIMITS, f"its path stops short: {path.cut_short}")
    if n_unconverged := (~converged).sum():
        return Failure(Cause.NOT_CONVERGED, f"its fit did not converge at {n_unconverged} lambda(s)")
    return None


def _write(
    job: TraitJob, path: problem.Path, validation: Validation | None, converged: np.ndarray, chosen: int
) -> None:
    points = path.points
    steps = np.arange(1, len(points) + 1)
    lambdas = np.array([point.lambda_ for point in points])
    n_active = np.array([len(point.beta) for point in points])
    effects = {
        "lambda": lambdas.repeat(n_active),
        "beta": np.concatenate([point.beta for point in points]),
        "step": steps.repeat(n_active),
    }
    job.write_variants(TABLE, np.concatenate([point.variants for point in points]), effects, part=effects["step"])
    job.write_variants(WEIGHTS, points[chosen].variants, {"beta": points[chosen].beta})
    unknown = np.full(len(points), np.nan)
    by_lambda = {
        "step": steps,
        "lambda": lambdas,
        "n_active": n_active,
        "loss": np.array([point.loss for point in points]),
        "objective": np.array([point.objective for point in points]),
        "cv_error": validation.error if validation else unknown,
        "cv_standard_error": validation.standard_error if validation else unknown,
        "kkt_violation": np.array([point.violation for point in points]),
        "converged": converged.astype(int),
        "chosen": (steps == chosen + 1).astype(int),
    }
    job.write_plain(PATH, by_lambda)
    terms = ["(intercept)", *job.dataset.covariate_names]
    covariate_effects = {
        "step": steps.repeat(len(terms)),
        "lambda": lambdas.repeat(len(terms)),
        "covariate": terms * len(points),
        "beta": np.concatenate([point.covariates for point in points]),
    }
    job.write_plain(COVARIATES, covariate_effects)
