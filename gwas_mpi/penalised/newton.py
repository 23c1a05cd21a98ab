"""One model on its working set: greedy descent on a quadratic, an exact gradient, and so on until they agree."""

from collections.abc import Generator

import numpy as np

from gwas_mpi.penalised.hessian import Hessians
from gwas_mpi.penalised.problem import TOLERANCE
from gwas_mpi.penalised.workspace import Kernel, Slot, Steps

LEAST_TOLERANCE = 5e-7
"""For an outcome of unit variance. Single precision can promise no smaller gradient."""
_MAX_STEPS = 100
"""Newton steps at one lambda, after which the fit is reported as not converged."""
_MAX_HALVINGS = 30
"""In a line search. They leave next to nothing of the step."""
_MAX_SEARCHES = 5
"""Quadratics in which a lambda is sought for a number of active variants, before a smaller number is accepted."""
_FINEST_RATIO = 1.0005
"""Lambdas closer than this ratio are not told apart."""
_LOSS_NOISE = 2e-6
"""The rounding error of a loss in single precision."""


class Newton:
    """The slot always holds the evaluation of its current effects and coefficients."""

    def __init__(self, slot: Slot, hessians: Hessians, is_logistic: bool) -> None:
        self.slot = slot
        self._hessians = hessians
        self._is_logistic = is_logistic
        self.lambda_ = 0.0
        self.violation = 0.0
        self.converged = False
        self._contraction = 0.01
        """The share of the violation that a step leaves. The quadratic is not worth solving much better than that."""

    @property
    def n_active(self) -> int:
        return int(np.count_nonzero(self.slot.effects))

    def start(self) -> Steps:
        yield "evaluate"
        self._profile = self.slot.workspace.refresh_hessian(self.slot, self._hessians, afresh=False)

    def solve(self, lambda_: float) -> Steps:
        slot = self.slot
        tolerance = max(TOLERANCE * lambda_, LEAST_TOLERANCE)
        self.lambda_ = lambda_
        self.violation = self._violation(lambda_)
        hessian_age = 1
        for _ in range(_MAX_STEPS):
            if self.violation <= tolerance:
                break
            self._set_quadratic()
            yield from slot.descend(lambda_, tolerance=max(0.2 * tolerance, 0.3 * self._contraction * self.violation))
            yield from self._line_search(lambda_)
            before = self.violation
            self.violation = self._violation(lambda_)
            hessian_age += 1
            if self.violation > tolerance:
                self._contraction = min(max(self.violation / before, 0.01), 0.1)
            # Logistic weights move with the effects. A step that fails to halve the violation suggests stale ones.
            if self._is_logistic and hessian_age > 2 and self.violation > max(0.5 * before, tolerance):
                self._profile = slot.workspace.refresh_hessian(slot, self._hessians, afresh=True)
                hessian_age = 0
        self.converged = self.violation <= tolerance

    def solve_for_count(self, n_active: int, guess: float, low: float, high: float) -> Steps:
        """Solves at a lambda from `low` to `high` with `n_active` variants, or with fewer where the count jumps."""
        for _ in range(_MAX_SEARCHES):
            guess = yield from self._bisect(n_active, guess, low, high)
            expected = np.count_nonzero(self.slot.proposal)
            yield from self._line_search(guess)
            # Far from a logistic optimum the count may yet change, and the next quadratic is a better guide.
            if self._is_logistic and self.n_active == n_active and self._violation(guess) >= 0.003 * guess:
                continue
            yield from self.solve(guess)
            count_jumps = self.n_active == expected < n_active and not self._is_logistic
            if self.n_active == n_active or count_jumps:
                return
        yield from self.solve(guess)
        ratio = _FINEST_RATIO
        while self.n_active > n_active and self.lambda_ < high:
            yield from self.solve(min(self.lambda_ * ratio, high))
            ratio *= ratio
        if self.n_active > n_active:  # a group opens just at `high`, and from below it never quite closes
            self.slot.effects[:] = 0
            yield "evaluate"
            yield from self.solve(high)

    def _bisect(self, n_active: int, lambda_: float, low: float, high: float) -> Generator[Kernel, None, float]:
        """Brackets and bisects in the quadratic alone. Returns a lambda, whose solution is the slot's proposal."""
        ratio = 1.01
        too_low, too_high = 0.0, np.inf
        self._set_quadratic()
        while True:
            yield from self.slot.descend(lambda_, tolerance=max(0.3 * TOLERANCE * lambda_, LEAST_TOLERANCE))
            count = np.count_nonzero(self.slot.proposal)
            limit = low if count < n_active else high
            if count == n_active or lambda_ in (too_high, limit):
                return lambda_
            if count < n_active:
                too_high = lambda_
            else:
                too_low = lambda_
            if too_high < _FINEST_RATIO * too_low:
                lambda_ = too_high
            elif too_low and too_high < np.inf:
                lambda_ = np.sqrt(too_low * too_high)
            else:
                lambda_ = lambda_ * ratio if too_low else lambda_ / ratio
                lambda_ = min(max(lambda_, low), high)
                ratio = ratio**2

    def _set_quadratic(self) -> None:
        """Sets the slot's state to the quadratic about the current point."""
        slot = self.slot
        effects, gradient, stretch = slot.state
        effects[:] = slot.effects
        gradient[:] = slot.gradient - slot.covariate_gradient @ self._profile.slopes
        # The carriers of a rare variant with a large effect soon have other weights than the Hessian was made with.
        stretch[:] = np.sqrt(np.maximum(slot.squares / np.maximum(self._profile.squares, 1e-300), 1e-4))

    def _line_search(self, lambda_: float) -> Steps:
        """Moves towards the slot's proposal, as far as lowers the objective."""
        slot = self.slot
        profile = self._profile
        effects = slot.effects.copy()
        coefficients = slot.coefficients.copy()
        loss = slot.loss
        penalty = slot.penalty.value(effects)
        move = slot.proposal - effects
        covariate_move = profile.inverse @ slot.covariate_gradient / slot.curvature - profile.slopes @ move
        slope = slot.gradient @ move + slot.covariate_gradient @ covariate_move
        for halvings in range(_MAX_HALVINGS):
            share = 0.5**halvings
            slot.effects[:] = effects + share * move
            slot.coefficients[:] = coefficients + share * covariate_move
            yield "evaluate"
            change = slot.loss - loss
            if abs(change) < 100 * _LOSS_NOISE:  # the trapezium rule then gives it better than the difference
                change = -share * (slope + slot.gradient @ move + slot.covariate_gradient @ covariate_move) / 2
            if change + lambda_ * (slot.penalty.value(slot.effects) - penalty) <= 1e-14:
                return

    def _violation(self, lambda_: float) -> float:
        slot = self.slot
        of_variants = slot.penalty.violation(slot.effects, slot.gradient, lambda_, slot.curvature)
        return max(of_variants, float(np.abs(slot.covariate_gradient).max()))
