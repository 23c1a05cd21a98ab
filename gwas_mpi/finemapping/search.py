"""Where IBSS starts: the best set of causal variants that an exact stepwise search finds.

IBSS moves one effect while it holds the others' sizes. So where a variant tags two causal ones, it may take the tag and
never let go, and report it with confidence. Here every step fits all sizes again, under the prior u ~ N(0, t I).
"""

from typing import NamedTuple

import numpy as np

from gwas_mpi.finemapping.likelihoods import Likelihood

_LOG_SHAPE_PRIOR = np.log([[0.75], [0.25]])
"""That an effect is additive, and that it has dominance too."""
_LEAST_VARIANCE = 20
"""The prior variance t is half the largest |z|^2, but at least this, so that a weak locus pays for each variant."""
_IN_LD = 0.1
"""A chosen variant is challenged if it is this correlated with another chosen one, or with the best of the rest."""
_NEAR_COPY = 0.95
"""Variants this correlated with a challenged one are barred with it, since they would bring the same optimum back."""
_LEAST_GAIN = 1e-3
"""In log posterior odds. A smaller gain may be rounding, on which the search could go round in circles."""


class _Choice(NamedTuple):
    variant: int
    n_features: int


def starting_effects(likelihood: Likelihood, z: np.ndarray, n_effects: int) -> list[tuple[int, np.ndarray]]:
    """Up to `n_effects` variants, each with its effect u [2], from the marginal `z`."""
    search = _Search(likelihood, z, n_effects)
    best = search.climb([])
    challenged = set[int]()
    while True:
        suspect = next((choice for choice in search.in_ld(best) if choice.variant not in challenged), None)
        if suspect is None:
            break
        challenged.add(suspect.variant)
        others = [choice for choice in best if choice != suspect]
        rival = search.climb(search.climb(others, without=suspect.variant))
        if search.log_odds(rival) > search.log_odds(best) + _LEAST_GAIN:
            best = rival
    means = iter(search.fit(best).mean)
    return [
        (variant, np.array([next(means) if feature < n_features else 0 for feature in range(2)]))
        for variant, n_features in best
    ]


class _Fit(NamedTuple):
    rows: np.ndarray  # [n_chosen_features, 2 n_variants]: correlations with every feature, decorrelated
    scores: np.ndarray  # the same of z
    mean: np.ndarray
    cost: float
    """Half the log determinant, less the log prior."""


class _Search:
    def __init__(self, likelihood: Likelihood, z: np.ndarray, n_effects: int) -> None:
        self._likelihood = likelihood
        self._z = z
        self._n_effects = n_effects
        self._usable = likelihood.root.usable
        self._variance = max((z * z).sum(axis=0).max() / 2, _LEAST_VARIANCE)
        self._log_prior = _LOG_SHAPE_PRIOR - np.log(self._usable[0].sum())
        self._rows: dict[tuple[int, int], np.ndarray] = {}
        self._recent: dict[frozenset[_Choice], np.ndarray] = {}
        self._log_odds: dict[frozenset[_Choice], float] = {frozenset(): 0.0}

    def _row(self, variant: int, feature: int) -> np.ndarray:
        if (variant, feature) not in self._rows:
            self._rows[variant, feature] = self._likelihood.correlations(variant, feature).ravel()
        return self._rows[variant, feature]

    def fit(self, chosen: list[_Choice]) -> _Fit:
        features = [(variant, feature) for variant, n_features in chosen for feature in range(n_features)]
        places = [feature * self._z.shape[1] + variant for variant, feature in features]
        rows = np.array([self._row(variant, feature) for variant, feature in features]).reshape(-1, self._z.size)
        values, vectors = np.linalg.eigh(rows[:, places])
        values = np.maximum(values, 0) + 1 / self._variance
        whitener = (vectors / np.sqrt(values)).T
        scores = whitener @ self._z.ravel()[places]
        log_prior = sum(self._log_prior[choice.n_features - 1, 0] for choice in chosen)
        cost = np.log(values * self._variance).sum() / 2 - log_prior
        return _Fit(whitener @ rows, scores, scores @ whitener, float(cost))

    def log_odds(self, chosen: list[_Choice]) -> float:
        """The log of the posterior odds against no effect."""
        key = frozenset(chosen)
        if key not in self._log_odds:
            fit = self.fit(chosen)
            self._log_odds[key] = float(self._likelihood.log_likelihood_gain(fit.scores @ fit.scores)) - fit.cost
        return self._log_odds[key]

    def _extensions(self, chosen: list[_Choice]) -> np.ndarray:
        """[2, n_variants]: the `log_odds` with each variant added, with one feature or both."""
        key = frozenset(chosen)
        if key in self._recent:
            return self._recent[key]
        fit = self.fit(chosen)
        ridge = 1 / self._variance
        # What is left of the scores and variances of the features a and d, given the chosen; and of d's, given a too.
        a, d = np.split(fit.rows, 2, axis=1)
        left_a, left_d = self._z - (fit.scores @ fit.rows).reshape(2, -1)
        aa = np.maximum(1 - np.einsum("kj,kj->j", a, a), 0) + ridge
        slope = -np.einsum("kj,kj->j", a, d) / aa
        dd = np.maximum(1 - np.einsum("kj,kj->j", d, d) - slope**2 * aa, 0) + ridge
        explained = np.cumsum([left_a**2 / aa, (left_d - slope * left_a) ** 2 / dd], axis=0) + fit.scores @ fit.scores
        cost = np.cumsum(np.log(np.array([aa, dd]) * self._variance), axis=0) / 2 - self._log_prior + fit.cost
        log_odds = np.where(self._usable, self._likelihood.log_likelihood_gain(explained) - cost, -np.inf)
        log_odds[:, [choice.variant for choice in chosen]] = -np.inf
        self._recent = dict(list(self._recent.items())[-2 * self._n_effects :]) | {key: log_odds}
        return log_odds

    def _best_extension(self, chosen: list[_Choice], without: int | None) -> tuple[float, list[_Choice]]:
        log_odds = self._extensions(chosen).copy()
        if without is not None:
            log_odds[:, np.abs(self._row(without, 0)[: log_odds.shape[1]]) > _NEAR_COPY] = -np.inf
        shape, variant = np.unravel_index(log_odds.argmax(), log_odds.shape)
        return float(log_odds[shape, variant]), [*chosen, _Choice(int(variant), int(shape) + 1)]

    def _swapped(self, log_odds: float, chosen: list[_Choice], without: int | None) -> tuple[float, list[_Choice]]:
        """Replaces or drops each choice in turn, until a whole round gains nothing."""
        n_idle = 0
        while n_idle < len(chosen):
            others = chosen[1:]
            best, rival = max(self._best_extension(others, without), (self.log_odds(others), others))
            if best > log_odds + _LEAST_GAIN and set(rival) != set(chosen):
                n_idle = 1 if len(rival) == len(chosen) else 0  # a replacement has just had its turn
                log_odds, chosen = best, rival
            else:
                n_idle += 1
                chosen = [*others, chosen[0]]
        return log_odds, chosen

    def climb(self, chosen: list[_Choice], without: int | None = None) -> list[_Choice]:
        """Adds variants while that gains, counting what replacing the others then gains."""
        log_odds, chosen = self._swapped(self.log_odds(chosen), chosen, without)
        while len(chosen) < self._n_effects:
            extended, rival = self._best_extension(chosen, without)
            if extended == -np.inf:
                break
            extended, rival = self._swapped(extended, rival, without)
            if extended <= log_odds + _LEAST_GAIN:
                break
            log_odds, chosen = extended, rival
        return chosen

    def in_ld(self, chosen: list[_Choice]) -> list[_Choice]:
        """The choices to challenge. Each one's largest correlation is with itself, so the second largest counts."""
        _, extended = self._best_extension(chosen, without=None)
        variants = [choice.variant for choice in extended]
        return [choice for choice in chosen if np.sort(np.abs(self._row(choice.variant, 0)[variants]))[-2] > _IN_LD]
