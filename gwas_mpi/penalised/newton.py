"""One model on its working set: greedy descent on a quadratic, an exact gradient, and so on until they agree."""

import numpy as np

from gwas_mpi.penalised.hessian import Hessians
from gwas_mpi.penalised.problem import TOLERANCE
from gwas_mpi.penalised.workspace import Slot, Steps

LEAST_TOLERANCE = 5e-7
"""For an outcome of unit variance. Single precision can promise no smaller gradient."""
_MAX_STEPS, _MAX_HALVINGS, _MAX_AIMS = 100, 30, 5
_FINEST = 1.0005
"""Lambdas closer than this ratio are not told apart."""
_LOSS_NOISE = 2e-6


class Newton:
    """The slot always holds the evaluation of its current effects and coefficients."""

    def __init__(self, slot: Slot, hessians: Hessians, is_logistic: bool) -> None:
        self.slot, self._hessians, self._is_logistic = slot, hessians, is_logistic
        self.lambda_, self.violation, self.converged = 0.0, 0.0, False
        self._contraction = 0.01
        """Of the violation in a step. The quadratic is not worth solving much better than it fits."""

    @property
    def n_active(self) -> int:
        return int(np.count_nonzero(self.slot.effects))

    def start(self) -> Steps:
        yield "evaluate"
        self._profile = self.slot.workspace.refresh_hessian(self.slot, self._hessians, afresh=False)

    def solve(self, lambda_: float) -> Steps:
        slot, tolerance = self.slot, max(TOLERANCE * lambda_, LEAST_TOLERANCE)
        self.lambda_, self.violation, age = lambda_, self._violation(lambda_), 1
        for _ in range(_MAX_STEPS):
            if self.violation <= tolerance:
                break
            self._expand()
            slot.settings[:] = lambda_, max(0.2 * tolerance, 0.3 * self._contraction * self.violation)
            yield "descend"
            yield from self._step(lambda_)
            before, self.violation, age = self.violation, self._violation(lambda_), age + 1
            if self.violation > tolerance:
                self._contraction = min(max(self.violation / before, 0.01), 0.1)
            if self._is_logistic and age > 2 and self.violation > max(0.5 * before, tolerance):
                self._profile, age = slot.workspace.refresh_hessian(slot, self._hessians, afresh=True), 0
        self.converged = self.violation <= tolerance

    def aim(self, n_active: int, guess: float, low: float, high: float) -> Steps:
        """Solves at a lambda from `low` to `high` with `n_active` variants, or with fewer where the count jumps."""
        for _ in range(_MAX_AIMS):
            yield from self._search(n_active, guess, low, high)
            guess, expected = self.slot.settings[0], np.count_nonzero(self.slot.state[0])
            yield from self._step(guess)
            if self.n_active != n_active or not self._is_logistic or self._violation(guess) < 0.003 * guess:
                yield from self.solve(guess)
                if self.n_active == n_active or (self.n_active == expected < n_active and not self._is_logistic):
                    return
        yield from self.solve(guess)
        ratio = _FINEST
        while self.n_active > n_active and self.lambda_ < high:
            yield from self.solve(min(self.lambda_ * ratio, high))
            ratio *= ratio
        if self.n_active > n_active:  # a group opens just at `high`, and from below it is left ajar
            self.slot.effects[:] = 0
            yield "evaluate"
            yield from self.solve(high)

    def _search(self, n_active: int, lambda_: float, low: float, high: float) -> Steps:
        """Brackets and bisects in the quadratic alone, and leaves its solution in the slot's state."""
        slot, ratio, too_low, too_high = self.slot, 1.01, 0.0, np.inf
        self._expand()
        while True:
            slot.settings[:] = lambda_, max(0.3 * TOLERANCE * lambda_, LEAST_TOLERANCE)
            yield "descend"
            count = np.count_nonzero(slot.state[0])
            if count == n_active or lambda_ == too_high or lambda_ == (low if count < n_active else high):
                return
            too_low, too_high = (too_low, lambda_) if count < n_active else (lambda_, too_high)
            if too_high < _FINEST * too_low:
                lambda_ = too_high
            elif too_low and too_high < np.inf:
                lambda_ = np.sqrt(too_low * too_high)
            else:
                lambda_, ratio = min(max(lambda_ * ratio if too_low else lambda_ / ratio, low), high), ratio**2

    def _expand(self) -> None:
        """Sets the slot's state to the quadratic about the current point."""
        slot, profile = self.slot, self._profile
        slot.state[0], slot.state[1] = slot.effects, slot.gradient - slot.covariate_gradient @ profile.slopes
        # The carriers of a rare variant with a large effect soon have other weights than the Hessian was made with.
        slot.state[2] = np.sqrt(np.maximum(slot.squares / np.maximum(profile.squares, 1e-300), 1e-4))

    def _step(self, lambda_: float) -> Steps:
        """Moves towards the solution in the slot's state, as far as lowers the objective."""
        slot, profile, value = self.slot, self._profile, self.slot.penalty.value
        effects, coefficients, (loss, curvature) = slot.effects.copy(), slot.coefficients.copy(), slot.totals
        move, penalty = slot.state[0] - effects, value(effects)
        follow = profile.inverse @ slot.covariate_gradient / curvature - profile.slopes @ move
        slope = slot.gradient @ move + slot.covariate_gradient @ follow
        for halvings in range(_MAX_HALVINGS):
            share = 0.5**halvings
            slot.effects[:], slot.coefficients[:] = effects + share * move, coefficients + share * follow
            yield "evaluate"
            change = slot.totals[0] - loss
            if abs(change) < 100 * _LOSS_NOISE:  # the trapezium rule then gives it better than the difference
                change = -share * (slope + slot.gradient @ move + slot.covariate_gradient @ follow) / 2
            if change + lambda_ * (value(slot.effects) - penalty) <= 1e-14:
                return

    def _violation(self, lambda_: float) -> float:
        slot = self.slot
        breach = slot.penalty.violation(slot.effects, slot.gradient, lambda_, slot.totals[1])
        return max(breach, float(np.abs(slot.covariate_gradient).max()))
