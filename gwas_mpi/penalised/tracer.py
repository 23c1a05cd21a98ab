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

_MAX_DEPTH = 12
"""The most lambdas between two passes."""
_LEAST_LAMBDA = 1e-3
"""As a share of the largest, in the search for a number of active variants."""
_REACH = 0.6
"""As a share of the highest entry lambda outside the working set. Below it, a solution costs much and says little."""
_MAX_STALLS = 20
"""Rounds in a row without progress, after which the path is cut short."""


@dataclass(frozen=True)
class Trial:
    """A solution on a working set, which the next pass will check."""

    point: Point
    effects: np.ndarray
    coefficients: np.ndarray
    residual: np.ndarray
    on_path: bool
    """False for one that only serves to choose the next working set."""
    is_last: bool


class Tracer:
    """Scales the outcome to unit variance, and lambdas with it, except in a `Point`."""

    def __init__(self, regression: Regression, fit: Fit) -> None:
        self._regression = regression
        self._fit = fit
        self.frontier = Frontier(regression.genome.penalty, fit)
        basis = regression.basis
        values = regression.trait.values if fit.values is None else fit.values
        weights = np.ones(len(values)) if fit.weights is None else fit.weights
        self.weights = (weights / weights.sum()).astype(np.float32)
        self._unit = 1.0
        self._removed = np.zeros(len(basis))
        """The coefficients of the basis that were taken out of the outcome."""
        coefficients = np.zeros(len(basis))
        if regression.trait.family.is_logistic:
            prevalence = np.clip(self.weights @ values, 1e-9, 1 - 1e-9)
            coefficients[0] = np.log(prevalence / (1 - prevalence))
        else:
            self._removed = basis @ values / len(values)
            values = values - self._removed @ basis
            self._unit = float(values.std()) or 1.0
        self.outcomes = (values / self._unit).astype(np.float32)
        self.hessians = Hessians(regression)
        self.trials: list[Trial] = []
        self.path: Path | None = None
        self._points: list[Point] = []
        self._null = self._start = (np.zeros(0, np.int64), np.zeros(0), coefficients)
        """Variants, their effects and the coefficients: of the null model, and of the next warm start."""
        self._lambda_max = self._guess = np.inf
        self._depth = _MAX_DEPTH
        if fit.start and len(fit.start.variants):
            self._resume(fit.start)

    def _resume(self, point: Point) -> None:
        genome = self._regression.genome
        covariates = point.covariates.copy()
        covariates[0] += point.beta @ genome.mean[point.variants]
        coefficients = np.linalg.lstsq(self._regression.transform.T, covariates)[0] - self._removed
        effects = point.beta / genome.scale[point.variants]
        self._start = (point.variants, effects / self._unit, coefficients / self._unit)
        self._lambda_max = point.lambda_ / self._unit
        self.frontier.groups = np.unique(genome.penalty.group_of(point.variants))

    def advance(self, slot: Slot) -> Steps:
        """Makes the next `trials`."""
        fit = self._fit
        frontier = self.frontier
        newton = Newton(slot, self.hessians, self._regression.trait.family.is_logistic)
        self.trials = []
        at_null = self._lambda_max == np.inf or (fit.relative and not self._points)
        variants, effects, slot.coefficients[:] = self._null if at_null else self._start
        slot.effects[np.searchsorted(slot.variants, variants)] = effects
        yield from newton.start()
        if frontier.highest_outside == np.inf:  # the first pass needs only a residual
            yield from newton.solve(0.0 if at_null else self._lambda_max)
            self._null = (slot.variants, slot.effects.copy(), slot.coefficients.copy())
            return self._add_trial(newton, on_path=False)
        if at_null:
            self._lambda_max = max(slot.penalty.entry_lambdas(slot.gradient).max(), LEAST_TOLERANCE)
        lambdas = np.array(fit.lambdas, float) * (self._lambda_max if fit.relative else 1 / self._unit)
        reach = _REACH * frontier.highest_outside
        max_active = fit.max_active or MAX_ACTIVE
        high = self._points[-1].lambda_ / self._unit if self._points else self._lambda_max
        if not len(lambdas):
            low = _LEAST_LAMBDA * high
            guess = min(max(self._guess, low), high)
            yield from newton.solve_for_count(max_active, guess, low=min(max(low, reach), high), high=high)
            on_path = newton.lambda_ > reach or newton.n_active == max_active
            return self._add_trial(newton, on_path=on_path, is_last=True)

        # Once the open groups take 40% of the set's room, the next lambda probably needs variants from outside it.
        crowded = 0.6 * frontier.n_in_open_groups + 0.4 * len(slot.variants) if frontier.highest_outside else np.inf
        n_done = len(self._points)
        for k in range(n_done, min(n_done + self._depth, len(lambdas))):
            if lambdas[k] < reach and self.trials:
                return
            yield from newton.solve(max(lambdas[k], reach))
            if fit.max_active and newton.n_active > max_active:
                yield from newton.solve_for_count(max_active, guess=newton.lambda_, low=newton.lambda_, high=high)
                return self._add_trial(newton, on_path=True, is_last=True)
            on_path = lambdas[k] >= reach
            is_last = k == len(lambdas) - 1 or newton.n_active == fit.max_active
            self._add_trial(newton, on_path=on_path, is_last=is_last)
            if is_last or not on_path or frontier.n_in_groups_of(self.trials[-1].point.variants) > crowded:
                return
            high = lambdas[k]

    def _add_trial(self, newton: Newton, *, on_path: bool, is_last: bool = False) -> None:
        slot = newton.slot
        genome = self._regression.genome
        unit = self._unit
        active = np.flatnonzero(slot.effects)
        variants = slot.variants[active]
        beta = unit * slot.effects[active] * genome.scale[variants]
        covariates = (unit * slot.coefficients + self._removed) @ self._regression.transform
        covariates[0] -= beta @ genome.mean[variants]
        held_out_loss = np.nan
        if self._fit.held_out is not None:
            held_out = self._fit.held_out > 0
            if held_out.any():
                predictors = slot.row("predictors")[held_out].astype(np.float64)
                held_out_loss = self._regression.trait.family.loss(self.outcomes[held_out], predictors).mean()
        point = Point(
            lambda_=float(unit * newton.lambda_),
            variants=variants,
            beta=beta,
            covariates=covariates,
            loss=float(unit**2 * slot.loss),
            objective=float(unit**2 * (slot.loss + newton.lambda_ * slot.penalty.value(slot.effects))),
            held_out_loss=float(unit**2 * held_out_loss),
            violation=float(newton.violation / (newton.lambda_ or 1)),
            converged=bool(newton.converged),
        )
        residual = slot.row("residuals")
        self.trials.append(Trial(point, slot.effects[active], slot.coefficients.copy(), residual, on_path, is_last))

    def review(self, found: list[Best]) -> None:
        """Takes a pass's findings for each of the `trials`. Either sets `path`, or chooses the next working set."""
        frontier = self.frontier
        n_before = len(self._points)
        is_first_pass = frontier.highest_outside == np.inf
        unsettled = [(best, trial.point.lambda_ / self._unit) for best, trial in zip(found, self.trials, strict=True)]
        for trial, best in zip(self.trials, found, strict=True):
            point = trial.point
            self._start = (point.variants, trial.effects, trial.coefficients)
            highest = best.scores[~np.isin(best.groups, frontier.groups)].max(initial=0) * self._unit
            settled = trial.on_path and highest <= point.lambda_ * (1 + TOLERANCE)
            # An unsettled solution may yet lose some variants to those outside the working set.
            if len(point.variants) > MAX_ACTIVE * (1 if settled else 1.1):
                return self._finish(f"by lambda {point.lambda_:.4g}, it needs over {MAX_ACTIVE:,} active variants")
            if not settled:
                break
            if not self._points or point.lambda_ < self._points[-1].lambda_ * (1 - 1e-9):
                self._points.append(replace(point, violation=max(point.violation, highest / point.lambda_ - 1)))
            if trial.is_last:
                return self._finish(cut_short=None)
            if len(unsettled) > 1:  # the last one guides the next working set, even if it stands
                del unsettled[0]

        active = np.unique(np.concatenate([trial.point.variants for trial in self.trials]))
        n_settled = len(self._points) - n_before
        frontier.advance(active, unsettled, progressed=n_settled > 0)
        if not is_first_pass:  # what is solved beyond a failure is wasted
            depth = 2 * self._depth if settled else max(n_settled + 1, self._depth // 2)
            self._depth = min(depth, _MAX_DEPTH)
        n_open = frontier.n_in_open_groups
        if n_open > MAX_WORKING - MAX_GROUP:
            return self._finish(f"by lambda {point.lambda_:.4g}, its open groups hold {n_open:,} variants")
        if frontier.n_stalls > _MAX_STALLS:
            return self._finish(f"at lambda {point.lambda_:.4g}, the KKT check of the genome kept failing")
        _, self._guess = unsettled[-1]
        if is_first_pass and not len(active):
            enough = np.cumsum(self._regression.genome.penalty.sizes[best.groups]) > (self._fit.max_active or 0)
            self._guess = best.scores[enough].max(initial=0)

    def _finish(self, cut_short: str | None) -> None:
        self.path = Path(self._points, float(self._unit * self._lambda_max), cut_short)
        self.trials = []
        self.hessians = Hessians(self._regression)  # frees what they remember
