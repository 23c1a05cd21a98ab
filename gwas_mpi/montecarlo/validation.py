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

_FIRST_STRETCH = 200
"""Active variants at which an open-ended path first pauses. The number doubles each time that it is reached."""
_MAX_STRETCH = 3000
"""Active variants at which it ends, since the work between passes grows with their square."""
_PAST_THE_BEST = 3
"""Lambdas after the one of least error that show that the error has turned up."""


@dataclass(frozen=True)
class Validation:
    """One entry a point of the path; NaN where some fold has no solution."""

    error: np.ndarray
    """The mean loss of held-out samples."""
    standard_error: np.ndarray
    converged: np.ndarray

    def best(self, within_one_error: bool = False) -> int:
        best = int(np.nanargmin(self.error)) if np.isfinite(self.error).any() else 0
        allowed = self.error[best] + (self.standard_error[best] if within_one_error else 0)
        return int(np.argmax(self.error <= allowed))


def cross_validate(subject: TraitData, fit: Fit, n_folds: int, progress: Progress) -> tuple[Path, Validation]:
    """Collective: the path that `fit` asks for, and its errors.

    A relative path with no `max_active` is followed a stretch at a time, until its error has turned up.
    """
    regression = subject.regression
    open_ended = fit.relative and not fit.max_active
    max_active = _FIRST_STRETCH
    stretch = replace(fit, max_active=max_active) if open_ended else fit
    points: list[Point] = []
    folds: list[list[Result]] = []
    path = solve(regression, [stretch])[0]
    grid = np.array(fit.lambdas) * path.lambda_max
    while True:
        new = path.points
        if open_ended:  # the point at which `max_active` stopped it is off the grid
            remaining = grid[len(points) :]
            new = [point for point in new if np.isclose(point.lambda_, remaining, rtol=1e-9, atol=0).any()]
        if new:
            earlier = folds[-1] if folds else None
            routine = partial(_fold, lambdas=[point.lambda_ for point in new], n_folds=n_folds, earlier=earlier)
            folds.append(run_replicates(subject, routine, range(n_folds), progress))
        points += new
        validation = _summarise(folds)
        ahead = grid[len(points) :][: _steps_ahead(validation)].tolist()
        was_stopped = len(new) < len(stretch.lambdas)
        if not open_ended or path.cut_short or not ahead or (was_stopped and max_active == _MAX_STRETCH):
            return replace(path, points=points), validation
        if was_stopped:
            max_active = min(2 * max_active, _MAX_STRETCH)
        stretch = Fit(lambdas=ahead, max_active=max_active)
        path = solve(regression, [replace(stretch, start=points[-1])])[0]


def _summarise(stretches: list[list[Result]]) -> Validation:
    if not stretches:
        return Validation(*np.zeros((3, 0)))
    losses = np.hstack([[fold["losses"] for fold in folds] for folds in stretches])
    converged = np.hstack([[fold["flags"] for fold in folds] for folds in stretches])
    sizes = [fold["n"] for fold in stretches[0]]
    error = np.average(losses, axis=0, weights=sizes)
    variance = np.average((losses - error) ** 2, axis=0, weights=sizes) / (len(sizes) - 1)
    return Validation(error, np.sqrt(variance), converged.min(axis=0))


def _steps_ahead(validation: Validation) -> int | None:
    """How many more lambdas should take the path past its least error, by a parabola; None if that is not in sight."""
    error = validation.error
    if validation.best() + _PAST_THE_BEST < len(error) or np.isnan(error).any():
        return 0
    bend = error[-1] - 2 * error[-2] + error[-3] if len(error) >= 3 else 0
    if bend <= 0:
        return None
    return _PAST_THE_BEST + int(np.clip((error[-2] - error[-1]) / bend + 0.5, 0, 1e6))


def _fold(
    replicate: Replicate, lambdas: list[float], n_folds: int, earlier: list[Result] | None
) -> Generator[Fit, Any, dict[str, Any]]:
    """The result holds the fields of the last `Point`, so that the next stretch can start from its `earlier` one."""
    held_out = replicate.subject.families.split(replicate.rng_of(0), n_folds) == replicate.index
    start = None
    if earlier:
        saved: dict[str, Any] = earlier[replicate.index]
        start = Point(**{field.name: saved[field.name] for field in fields(Point)})
    path = yield Fit(weights=~held_out, lambdas=lambdas, held_out=held_out, start=start)
    losses = np.full(len(lambdas), np.nan)
    converged = np.ones(len(lambdas), bool)
    for k, point in enumerate(path.points):
        losses[k] = point.held_out_loss
        converged[k] = point.converged
    last_point = vars(path.points[-1]) if path.points else {}
    return {"losses": losses, "flags": converged, "n": held_out.sum()} | last_point
