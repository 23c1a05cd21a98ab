"""Cross-validation of a lasso path. A fold is a replicate."""

from collections.abc import Generator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from gwas_mpi.montecarlo.driver import Replicate, Result, TraitData, run_replicates
from gwas_mpi.penalised.problem import Fit, Path, Point
from gwas_mpi.penalised.solver import solve
from gwas_mpi.progress import Progress

_FIRST_STRETCH, MOST_ACTIVE = 200, 3000
_PAST_THE_BEST = 3
_POINT = [field.name for field in fields(Point)]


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


def cross_validate(subject: TraitData, fit: Fit, n_folds: int, progress: Progress) -> tuple[Path, Validation]:
    """Collective: the path that `fit` asks for, and its errors.

    A relative path with no `max_active` is followed a stretch at a time, until its error has turned up.
    """
    open_ended, regression = fit.relative and not fit.max_active, subject.regression
    stretch = replace(fit, max_active=_FIRST_STRETCH) if open_ended else fit
    points: list[Point] = []
    folds: list[list[Result]] = []
    path = solve(regression, [stretch])[0]
    grid = np.array(fit.lambdas) * path.lambda_max
    while True:
        new = path.points
        if open_ended:  # the point at which `max_active` stopped it is off the grid
            new = [point for point in new if np.isclose(point.lambda_, grid[len(points) :], 1e-9, 0).any()]
        if new:
            routine = partial(_fold, lambdas=[point.lambda_ for point in new], n_folds=n_folds, earlier=folds[-1:])
            folds.append(run_replicates(subject, routine, range(n_folds), progress))
        points, validation = points + new, _summarise(folds)
        ahead = grid[len(points) :][: _steps_ahead(validation)].tolist()
        was_stopped = len(new) < len(stretch.lambdas)
        if not open_ended or path.cut_short or not ahead or (was_stopped and stretch.max_active == MOST_ACTIVE):
            return replace(path, points=points), validation
        stretch = Fit(lambdas=ahead, max_active=min((stretch.max_active or 0) * (1 + was_stopped), MOST_ACTIVE))
        path = solve(regression, [replace(stretch, start=points[-1])])[0]


def _summarise(stretches: list[list[Result]]) -> Validation:
    if not stretches:
        return Validation(*np.zeros((3, 0)))
    losses, converged = (
        np.hstack([[fold[key] for fold in folds] for folds in stretches]) for key in ("losses", "flags")
    )
    sizes = [fold["n"] for fold in stretches[0]]
    error = np.average(losses, axis=0, weights=sizes)
    variance = np.average((losses - error) ** 2, axis=0, weights=sizes) / (len(sizes) - 1)
    return Validation(error, np.sqrt(variance), converged.min(axis=0))


def _steps_ahead(validation: Validation) -> int | None:
    """How many more lambdas should take the path past its least error, if that is in sight."""
    error = validation.error
    if validation.best() + _PAST_THE_BEST < len(error) or np.isnan(error).any():
        return 0
    if len(error) < 3 or (bend := error[-1] - 2 * error[-2] + error[-3]) <= 0:
        return None
    return _PAST_THE_BEST + int(np.clip((error[-2] - error[-1]) / bend + 0.5, 0, 1e6))


def _fold(
    replicate: Replicate, lambdas: list[float], n_folds: int, earlier: list[list[Result]]
) -> Generator[Fit, Any, dict[str, Any]]:
    held_out = replicate.subject.families.split(replicate.rng_of(0), n_folds) == replicate.index
    start = Point(**{name: earlier[0][replicate.index][name] for name in _POINT}) if earlier else None  # type: ignore[arg-type]
    path = yield Fit(weights=~held_out, lambdas=lambdas, held_out=held_out, start=start)
    losses, flags = np.full(len(lambdas), np.nan), np.ones(len(lambdas), bool)
    for k, point in enumerate(path.points):
        losses[k], flags[k] = point.held_out_loss, point.converged
    return {"losses": losses, "flags": flags, "n": held_out.sum()} | (vars(path.points[-1]) if path.points else {})
