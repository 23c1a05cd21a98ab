"""What IBSS asks of a single-effect model, and the models that have a closed form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gwas_mpi.finemapping.evidence import Evidence

_LEAST_VARIANCE = 1e-3
"""Where the search for the prior variance t begins. Under so small a one, a Bayes factor is next to 1."""
_GRID_POINTS = (12, 7)
"""Of the coarse and the fine grid of log t."""


class Effect(NamedTuple):
    """The posterior of one effect, in the coordinates u of its `Evidence`."""

    alpha: np.ndarray  # [n_variants]: the probability that it is each variant's
    mean: np.ndarray  # [2, n_variants]: of u, given that it is
    square: float  # the expectation of |u|^2
    gain: float  # in the ELBO, over no effect; the log Bayes factor where the posterior is exact


class SingleEffectModel(Protocol):
    @property
    def n_features(self) -> int:
        """1 if effects are additive, else 2."""

    @property
    def tolerance(self) -> float:
        """An effect is not fitted again until the others have moved this far, as a z-score."""

    @property
    def searches(self) -> bool:
        """Whether IBSS starts from a search, and merges twin effects. SuSiE as published does neither."""

    def fit(self, evidence: Sequence[Evidence]) -> list[Effect | None]:
        """For each problem on its own, in which some variant is usable; None where an effect gains too little."""


def normalised(log_odds: np.ndarray) -> tuple[np.ndarray, float]:
    """Probabilities, and the log of the total odds."""
    odds = np.exp(log_odds - log_odds.max())
    return odds / odds.sum(), float(log_odds.max() + np.log(odds.sum()))


@dataclass(frozen=True)
class ClosedForm:
    """The single-effect regression: u ~ N(0, t diag(shape)), with the prior variance t of highest marginal likelihood.

    As u is standardised, a variant's expected share of the variance does not depend on its frequency.
    """

    shapes: tuple[tuple[float, float], ...]
    """The prior is a mixture of these relative variances of the additive and the dominance effect."""
    weights: tuple[float, ...]
    least_gain: float
    """The log Bayes factor that an effect must exceed."""
    tolerance: float
    searches: bool

    @property
    def n_features(self) -> int:
        return 2 if any(dominance for _, dominance in self.shapes) else 1

    def fit(self, evidence: Sequence[Evidence]) -> list[Effect | None]:
        return [self._fit(one) for one in evidence]

    def _fit(self, evidence: Evidence) -> Effect | None:
        z, root = evidence
        usable = root.usable
        terms = np.concatenate([z * z, usable])[:, usable[0]]
        variance = self._best_variance(terms)
        posterior = np.zeros((len(self.shapes), z.shape[1]))
        posterior[:, usable[0]], gain = normalised(self._log_odds(np.array([variance]), terms)[0])
        if gain <= self.least_gain:
            return None
        alpha = posterior.sum(axis=0)
        shrinkage = 1 - 1 / (1 + variance * np.array(self.shapes).T)
        shrunk = shrinkage @ posterior
        square = (np.where(usable, shrunk, 0) + shrinkage**2 @ posterior * z * z).sum()
        return Effect(alpha, z * shrunk / np.maximum(alpha, 1e-300), float(square), gain)

    def _log_odds(self, variances: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """[n_variances, n_shapes, n_variants]: the log of the prior probability times the Bayes factor.

        `terms` [4, n_variants] has each feature's z^2, and then 1 for each feature that is usable.
        """
        prior = variances[:, None, None] * np.array(self.shapes)
        factors = np.concatenate([prior / (1 + prior), -np.log1p(prior)], axis=2) / 2
        log_odds = (factors.reshape(-1, 4) @ terms).reshape(*prior.shape[:2], -1)
        log_odds += np.log(np.array(self.weights) / terms.shape[1])[:, None]
        return log_odds

    def _best_variance(self, terms: np.ndarray) -> float:
        """By a coarse grid, a fine one about its best point, and a parabola."""
        chi_square = terms[: self.n_features].sum(axis=0)
        largest = chi_square.max()
        if largest > 200:  # a variant that trails by 150 has next to no weight, and would only take time
            terms = terms[:, chi_square > largest - 150]
        low = np.log(max(_LEAST_VARIANCE, self.least_gain / 10))
        high = np.log(2 * largest + 2)  # twice what the strongest variant alone would choose, and more
        for n_points in _GRID_POINTS:
            grid = np.linspace(low, high, n_points)
            log_odds = self._log_odds(np.exp(grid), terms).reshape(n_points, -1)
            peak = log_odds.max(axis=1, keepdims=True)
            log_odds -= peak
            np.maximum(log_odds, -50, out=log_odds)  # anything smaller is lost in the sum
            gains = peak[:, 0] + np.log(np.exp(log_odds, out=log_odds).sum(axis=1))
            best = int(np.clip(gains.argmax(), 1, n_points - 2))
            low, high = grid[best - 1], grid[best + 1]
        before, middle, after = gains[best - 1 : best + 2]
        offset = np.clip((after - before) / max(2 * (2 * middle - before - after), 1e-300), -1, 1)
        return float(np.exp(grid[best] + offset * (high - low) / 2))


SUSIE = ClosedForm(shapes=((1, 0),), weights=(1,), least_gain=0, tolerance=0.01, searches=False)
DOMINANCE = ClosedForm(
    shapes=((1, 0), (1, 1), (0, 1)), weights=(0.7, 0.2, 0.1), least_gain=0.5, tolerance=0.03, searches=True
)
"""The method `auto`: an effect is additive, has both parts, or is purely dominant."""
