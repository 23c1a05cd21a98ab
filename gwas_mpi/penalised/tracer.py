"""One model's way along its path: which lambdas to solve next, on which working set, and which solutions stand."""

from dataclasses import dataclass, replace

import numpy as np

from gwas_mpi.options.penalised import MAX_ACTIVE
from gwas_mpi.penalised.frontier import MAX_WORKING, Frontier
from gwas_mpi.penalised.genome import Best
from gwas_mpi.penalised.hessian import Hessians
from gwas_mpi.penalised.newton import LEAST_TOLERANCE, Newton
from gwas_mpi.penalised.problem import MAX_GROUP, TOLERANCE, Fit, Path, Point, Regression
from gwas_mpi.penalised.workspace import Slot, Steps

_DEPTH = 12
"""The most lambdas between two passes."""
_LEAST_LAMBDA = 1e-3
"""As a share of the largest, in the search for a number of active variants."""
_MAX_STALLS = 20


@dataclass(frozen=True)
class Trial:
    """A solution on a working set, which the next pass will check."""

    point: Point
    effects: np.ndarray
    coefficients: np.ndarray
    residual: np.ndarray
    wanted: bool
    """False for one that only scouts for a working set."""
    last: bool


class Tracer:
    """Scales the outcome to unit variance, and lambdas with it, except in a `Point`."""

    def __init__(self, regression: Regression, fit: Fit) -> None:
        self._regression, self._fit, self.frontier = regression, fit, Frontier(regression.genome.penalty, fit)
        basis, values = regression.basis, regression.trait.values if fit.values is None else fit.values
        weights = np.ones(len(values)) if fit.weights is None else fit.weights
        self.weights = (weights / weights.sum()).astype(np.float32)
        self._unit, self._removed, start = 1.0, np.zeros(len(basis)), np.zeros(len(basis))
        if regression.trait.family.is_logistic:
            share = np.clip(self.weights @ values, 1e-9, 1 - 1e-9)
            start[0] = np.log(share / (1 - share))
        else:
            self._removed = basis @ values / len(values)
            values = values - self._removed @ basis
            self._unit = float(values.std()) or 1.0
        self.outcomes = (values / self._unit).astype(np.float32)
        self.hessians = Hessians(regression)
        self.trials: list[Trial] = []
        self.path: Path | None = None
        self._points: list[Point] = []
        self._null = self._start = (np.zeros(0, np.int64), np.zeros(0), start)
        self._lambda_max = self._guess = np.inf
        self._depth = _DEPTH
        if fit.start and len(fit.start.variants):
            self._resume(fit.start)

    def _resume(self, point: Point) -> None:
        genome, covariates = self._regression.genome, point.covariates.copy()
        covariates[0] += point.beta @ genome.mean[point.variants]
        coefficients = np.linalg.lstsq(self._regression.transform.T, covariates)[0] - self._removed
        self._start = (
            point.variants,
            point.beta / genome.scale[point.variants] / self._unit,
            coefficients / self._unit,
        )
        self._lambda_max = point.lambda_ / self._unit
        self.frontier.groups = np.unique(genome.penalty.group_of(point.variants))

    def advance(self, slot: Slot) -> Steps:
        """Makes the next `trials`."""
        fit, frontier, newton, self.trials = (
            self._fit,
            self.frontier,
            Newton(slot, self.hessians, self._regression.trait.family.is_logistic),
            [],
        )
        at_null = self._lambda_max == np.inf or (fit.relative and not self._points)
        variants, effects, slot.coefficients[:] = self._null if at_null else self._start
        slot.effects[np.searchsorted(slot.variants, variants)] = effects
        yield from newton.start()
        if frontier.outside == np.inf:  # the first pass needs only a residual
            yield from newton.solve(0.0 if at_null else self._lambda_max)
            self._null = (slot.variants, slot.effects.copy(), slot.coefficients.copy())
            return self._note(newton, wanted=False)
        if at_null:
            self._lambda_max = max(slot.penalty.entry_lambdas(slot.gradient).max(), LEAST_TOLERANCE)
        lambdas = np.array(fit.lambdas, float) * (self._lambda_max if fit.relative else 1 / self._unit)
        # Far below what the working set can vouch for, a solution would cost much and say little.
        reach, n_done, most = 0.6 * frontier.outside, len(self._points), fit.max_active or MAX_ACTIVE
        high = self._points[-1].lambda_ / self._unit if n_done else self._lambda_max
        if not len(lambdas):
            low = _LEAST_LAMBDA * high
            yield from newton.aim(most, min(max(self._guess, low), high), min(max(low, reach), high), high)
            final = newton.lambda_ > reach or newton.n_active == most
            return self._note(newton, wanted=final, last=True)
        crowded = 0.6 * frontier.n_members + 0.4 * len(slot.variants) if frontier.outside else np.inf
        for k in range(n_done, min(n_done + self._depth, len(lambdas))):
            if lambdas[k] < reach and self.trials:
                return
            yield from newton.solve(max(lambdas[k], reach))
            if fit.max_active and newton.n_active > most:
                yield from newton.aim(most, newton.lambda_, newton.lambda_, high)
                return self._note(newton, last=True)
            self._note(newton, lambdas[k] >= reach, k == len(lambdas) - 1 or newton.n_active == fit.max_active)
            trial = self.trials[-1]
            if trial.last or not trial.wanted or frontier.members(trial.point.variants) > crowded:
                return
            high = lambdas[k]

    def _note(self, newton: Newton, wanted: bool = True, last: bool = False) -> None:
        slot, regression, unit, genome = newton.slot, self._regression, self._unit, self._regression.genome
        active = np.flatnonzero(slot.effects)
        variants, beta = slot.variants[active], unit * slot.effects[active] * genome.scale[slot.variants[active]]
        covariates = (unit * slot.coefficients + self._removed) @ regression.transform
        covariates[0] -= beta @ genome.mean[variants]
        held_out = np.nan
        if self._fit.held_out is not None and (mask := self._fit.held_out > 0).any():
            outcomes, predictors = self.outcomes[mask], slot.row("predictors")[mask].astype(np.float64)
            losses = regression.trait.family.loss(outcomes, predictors)
            held_out = losses.mean()
        losses = np.array(
            [slot.totals[0], slot.totals[0] + newton.lambda_ * slot.penalty.value(slot.effects), held_out]
        )
        loss, objective, held_out = (unit**2 * losses).tolist()
        status = (float(newton.violation / (newton.lambda_ or 1)), bool(newton.converged))
        point = Point(float(unit * newton.lambda_), variants, beta, covariates, loss, objective, held_out, *status)
        self.trials.append(
            Trial(point, slot.effects[active], slot.coefficients.copy(), slot.row("residuals"), wanted, last)
        )

    def review(self, found: list[Best]) -> None:
        """Takes a pass's findings for each of the `trials`. Either sets `path`, or chooses the next working set."""
        frontier, n_before, first = self.frontier, len(self._points), self.frontier.outside == np.inf
        unsettled = [(best, trial.point.lambda_ / self._unit) for best, trial in zip(found, self.trials, strict=True)]
        for trial, best in zip(self.trials, found, strict=True):
            point, highest = (
                trial.point,
                best.scores[~np.isin(best.groups, frontier.groups)].max(initial=0) * self._unit,
            )
            self._start = (point.variants, trial.effects, trial.coefficients)
            settled = trial.wanted and highest <= point.lambda_ * (1 + TOLERANCE)
            if len(point.variants) > MAX_ACTIVE * (1 if settled else 1.1):
                return self._finish(f"by lambda {point.lambda_:.4g}, it needs over {MAX_ACTIVE:,} active variants")
            if not settled:
                break
            if not self._points or point.lambda_ < self._points[-1].lambda_ * (1 - 1e-9):
                self._points.append(replace(point, violation=max(point.violation, highest / point.lambda_ - 1)))
            if trial.last:
                return self._finish(None)
            unsettled = unsettled[1:] or unsettled

        active = np.unique(np.concatenate([trial.point.variants for trial in self.trials]))
        n_settled = len(self._points) - n_before
        frontier.advance(active, unsettled, n_settled > 0)
        if not first:  # what is solved beyond a failure is wasted
            self._depth = min(2 * self._depth if settled else max(n_settled + 1, self._depth // 2), _DEPTH)
        if frontier.n_members > MAX_WORKING - MAX_GROUP:
            return self._finish(f"by lambda {point.lambda_:.4g}, its open groups hold {frontier.n_members:,} variants")
        if frontier.stalls > _MAX_STALLS:
            return self._finish(f"at lambda {point.lambda_:.4g}, the KKT check of the genome kept failing")
        self._guess = unsettled[-1][1]
        if first and not len(active):
            enough = np.cumsum(self._regression.genome.penalty.sizes[best.groups]) > (self._fit.max_active or 0)
            self._guess = best.scores[enough].max(initial=0)

    def _finish(self, cut_short: str | None) -> None:
        self.path, self.trials = Path(self._points, float(self._unit * self._lambda_max), cut_short), []
        self.hessians = Hessians(self._regression)  # frees what they remember
