"""Cross-validation of a lasso path. A fold is a replicate."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gwas_mpi.montecarlo.driver import Replicate, Subject, run_replicates
from gwas_mpi.penalised.problem import Fit, Path
from gwas_mpi.penalised.solver import solve
from gwas_mpi.progress import Progress

STAGES = (200, 800, 3000)
"""Unless told how far to go, a path is taken to each of these numbers of active variants until its error turns up."""
_PAST_THE_BEST = 3


@dataclass(frozen=True)
class Validation:
    """One entry a point of the path; NaN where some fold has no solution."""

    error: np.ndarray
    """The mean loss of held-out samples."""
    standard_error: np.ndarray
    converged: np.ndarray

    def best(self, within_one_error: bool = False) -> int:
        best = int(np.nanargmin(self.error)) if np.isfinite(self.error).any() else 0
        allowed = self.error[best] + within_one_error * self.standard_error[best]
        return int(np.argmax(self.error <= allowed))


def cross_validate(subject: Subject, fit: Fit, n_folds: int, progress: Progress) -> tuple[Path, Validation]:
    """Collective: the path that `fit` asks for, and its errors."""
    for max_active in STAGES if fit.relative and not fit.max_active else [fit.max_active]:
        path = solve(subject.regression, [replace(fit, max_active=max_active)])[0]
        if not path.points:
            return path, Validation(*np.zeros((3, 0)))
        routine = partial(_fold, lambdas=[point.lambda_ for point in path.points], n_folds=n_folds)
        results = run_replicates(subject, routine, n_folds, progress)
        losses, converged, sizes = (np.array([result[key] for result in results]) for key in ("loss", "converged", "n"))
        error = np.average(losses, axis=0, weights=sizes)
        variance = np.average((losses - error) ** 2, axis=0, weights=sizes) / (n_folds - 1)
        validation = Validation(error, np.sqrt(variance), converged.min(axis=0))
        if (
            validation.best() + _PAST_THE_BEST < len(error)
            or path.points[-1].lambda_ <= fit.lambdas[-1] * path.lambda_max * 1.0001
        ):
            break
    return path, validation


def _fold(replicate: Replicate, lambdas: list[float], n_folds: int) -> Generator[Fit, Any, dict[str, Any]]:
    held_out = replicate.subject.families.split(replicate.rng_of(0), n_folds) == replicate.index
    path = yield Fit(weights=~held_out, lambdas=lambdas, held_out=held_out)
    loss, converged = np.full(len(lambdas), np.nan), np.ones(len(lambdas), bool)
    for k, point in enumerate(path.points):
        loss[k], converged[k] = point.held_out_loss, point.converged
    return {"loss": loss, "converged": converged, "n": held_out.sum()}
