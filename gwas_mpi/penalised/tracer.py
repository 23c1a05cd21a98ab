"""One model's way along its path: which lambdas to solve next, on which working set, and which solutions stand."""

from dataclasses import dataclass, replace

import numpy as np

from gwas_mpi.logistic import log_loss
from gwas_mpi.options.penalised import MAX_ACTIVE
from gwas_mpi.penalised.genome import Best
from gwas_mpi.penalised.newton import LEAST_TOLERANCE, Newton
from gwas_mpi.penalised.problem import TOLERANCE, Fit, Path, Point, Regression
from gwas_mpi.penalised.workspace import Slot, Steps

_ROOM = 128
"""The fewest inactive variants in a working set."""
_MAX_WORKING = 3 * MAX_ACTIVE
_DEPTH = 12
"""The most lambdas between two passes."""
_LEAST_LAMBDA = 1e-4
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
        self._regression, self._fit, self._penalty = regression, fit, regression.genome.penalty
        basis, values = regression.basis, regression.trait.values if fit.values is None else fit.values
        weights = np.ones(len(values)) if fit.weights is None else fit.weights
        self.weights = (weights / weights.sum()).astype(np.float32)
        self._unit, self._removed, start = 1.0, np.zeros(len(basis)), np.zeros(len(basis))
        if regression.trait.binary:
            share = np.clip(self.weights @ values, 1e-9, 1 - 1e-9)
            start[0] = np.log(share / (1 - share))
        else:
            self._removed = basis @ values / len(values)
            values = values - self._removed @ basis
            self._unit = float(values.std()) or 1.0
        self.outcomes = (values / self._unit).astype(np.float32)
        self.groups = np.zeros(0, np.int64)
        """The working set."""
        self.trials: list[Trial] = []
        self.path: Path | None = None
        self._points: list[Point] = []
        self._null = self._start = (self.groups, np.zeros(0), start)
        self._lambda_max = self._outside = np.inf
        """`_outside` is the highest entry lambda left out of the working set."""
        self._guess, self._n_members, self._stalls = np.inf, 0, 0

    @property
    def size(self) -> int:
        return int(self._penalty.sizes[self.groups].sum())

    @property
    def n_best(self) -> int:
        """How many groups a pass should name. The best that is outside the working set is always among them."""
        return len(self.groups) + 2 * self._room() + 1

    def advance(self, slot: Slot) -> Steps:
        """Makes the next `trials`."""
        fit, newton, self.trials = self._fit, Newton(slot, self._regression.trait.binary), []
        at_null = self._lambda_max == np.inf or (fit.relative and not self._points)
        variants, effects, slot.coefficients[:] = self._null if at_null else self._start
        slot.effects[np.searchsorted(slot.variants, variants)] = effects
        yield from newton.start()
        if not len(slot.variants):
            yield from newton.solve(0.0)
            self._null = (self.groups, slot.effects.copy(), slot.coefficients.copy())
            return self._note(newton, wanted=False)
        if at_null:
            self._lambda_max = max(slot.penalty.entry_lambdas(slot.gradient).max(), LEAST_TOLERANCE)
        lambdas = np.array(fit.lambdas, float) * (self._lambda_max if fit.relative else 1 / self._unit)
        # Far below what the working set can vouch for, a solution would cost much and say little.
        reach, n_done, most = 0.6 * self._outside, len(self._points), fit.max_active or MAX_ACTIVE
        high = self._points[-1].lambda_ / self._unit if n_done else self._lambda_max
        if not len(lambdas):
            low = _LEAST_LAMBDA * high
            yield from newton.aim(most, min(max(self._guess, low), high), min(max(low, reach), high), high)
            final = newton.lambda_ > reach or newton.n_active == most
            return self._note(newton, wanted=final, last=True)
        crowded = self._n_members + (len(slot.variants) - self._n_members) / 2 if self._outside else np.inf
        for k in range(n_done, min(n_done + _DEPTH, len(lambdas))):
            if lambdas[k] < reach and self.trials:
                return
            yield from newton.solve(max(lambdas[k], reach))
            if fit.max_active and newton.n_active > most:
                yield from newton.aim(most, newton.lambda_, newton.lambda_, high)
                return self._note(newton, last=True)
            self._note(newton, lambdas[k] >= reach, k == len(lambdas) - 1 or newton.n_active == fit.max_active)
            if not self.trials[-1].wanted or self.trials[-1].last or self._members(self.trials[-1]) > crowded:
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
            losses = log_loss(outcomes, predictors) if regression.trait.binary else (outcomes - predictors) ** 2 / 2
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
        n_before, outsiders = len(self._points), [~np.isin(best.groups, self.groups) for best in found]
        for trial, best, outside in zip(self.trials, found, outsiders, strict=True):
            point, highest = trial.point, best.scores[outside].max(initial=0) * self._unit
            self._start = (point.variants, trial.effects, trial.coefficients)
            if not trial.wanted or highest > point.lambda_ * (1 + TOLERANCE):
                break
            if len(point.variants) > MAX_ACTIVE:
                return self._finish(f"lambda {point.lambda_:.4g} needs over {MAX_ACTIVE:,} active variants")
            if not self._points or point.lambda_ < self._points[-1].lambda_ * (1 - 1e-9):
                self._points.append(replace(point, violation=max(point.violation, highest / point.lambda_ - 1)))
            if trial.last:
                return self._finish(None)

        n_members, self._n_members = self._n_members, max(map(self._members, self.trials))
        if len(point.variants) > 1.2 * MAX_ACTIVE or self._n_members > _MAX_WORKING - _ROOM:
            return self._finish(f"lambda {point.lambda_:.4g} needs over {MAX_ACTIVE:,} active variants")
        self._stalls = 0 if len(self._points) > n_before else self._stalls + (self._n_members <= 1.25 * n_members)
        if self._stalls > _MAX_STALLS:
            return self._finish(f"at lambda {point.lambda_:.4g}, the KKT check of the genome kept failing")
        self._choose(found[-1], best.groups[outside & (best.scores * self._unit > point.lambda_)])

    def _choose(self, deepest: Best, violators: np.ndarray) -> None:
        """The open groups, some of the `violators`, and those that are next to open at the last trial."""
        sizes, first = self._penalty.sizes, not len(self.groups)
        opened = np.unique(self._penalty.group_of(np.concatenate([trial.point.variants for trial in self.trials])))
        room = min(self._room(), _MAX_WORKING - int(sizes[opened].sum()))
        closed = ~np.isin(deepest.groups, opened)
        candidates, scores = deepest.groups[closed], deepest.scores[closed]
        # Many violators mean that the model is about to grow fast.
        room = min(2 * room, max(room, 2 * int(sizes[violators].sum()) * (not first)), _MAX_WORKING)
        n_next, n_violators = (1 + int(np.searchsorted(np.cumsum(sizes[x]), room)) for x in (candidates, violators))
        n_next = max(n_next, self._room() // 8)
        self.groups = np.unique(np.concatenate([opened, candidates[:n_next], violators[: n_violators * (not first)]]))
        self._outside = scores[n_next] if n_next < len(scores) else 0.0
        self._guess = self.trials[-1].point.lambda_ / self._unit
        if first and len(scores):
            self._guess = scores[
                min(int(np.searchsorted(np.cumsum(sizes[candidates]), self._fit.max_active or 0)), len(scores) - 1)
            ]
        if not len(self.groups):  # no variant is at all correlated with the residual
            self.groups = np.zeros(1, np.int64)

    def _room(self) -> int:
        expected = self._n_members if len(self._fit.lambdas) else max(self._n_members, 3 * (self._fit.max_active or 0))
        return min(max(_ROOM, min(expected, 500 + expected // 2)) << self._stalls // 2, MAX_ACTIVE)

    def _members(self, trial: Trial) -> int:
        """Variants in open groups."""
        if self._penalty.is_plain:
            return len(trial.point.variants)
        return int(self._penalty.sizes[np.unique(self._penalty.group_of(trial.point.variants))].sum())

    def _finish(self, cut_short: str | None) -> None:
        self.path, self.trials = Path(self._points, float(self._unit * self._lambda_max), cut_short), []
