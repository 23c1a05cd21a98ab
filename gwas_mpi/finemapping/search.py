"""Where IBSS starts: the best set of causal variants that an exact stepwise search finds.

IBSS moves one effect while it holds the others' sizes. So where a variant tags two causal ones, it may take the tag and
never let go, and report it with confidence. Here every step fits all sizes again, under the prior u ~ N(0, t I).
"""

from typing import NamedTuple

import numpy as np

from gwas_mpi.finemapping.likelihoods import Likelihood

_LOG_SHAPE_PRIOR = np.log([[0.75], [0.25]])
_ENTANGLED = 0.1
"""A chosen variant is challenged if it is this correlated with another chosen one, or with the best of the rest."""
_LEAST_GAIN = 1e-3


class Choice(NamedTuple):
    variant: int
    n_features: int


def starting_effects(likelihood: Likelihood, z: np.ndarray, n_effects: int) -> list[tuple[int, np.ndarray]]:
    """Up to `n_effects` variants, each with its effect u [2], from the marginal `z`."""
    search = _Search(likelihood, z, n_effects)
    best, challenged = search.climb([]), set[int]()
    while suspects := [choice for choice in search.entangled(best) if choice.variant not in challenged]:
        challenged.add(suspects[0].variant)
        rival = search.climb(search.climb([c for c in best if c != suspects[0]], without=suspects[0].variant))
        if search.value(rival) > search.value(best) + _LEAST_GAIN:
            best = rival
    sizes = iter(search.fit(best).mean)
    return [(c.variant, np.array([next(sizes) if f < c.n_features else 0 for f in range(2)])) for c in best]


class _Fit(NamedTuple):
    rows: np.ndarray  # [n_chosen_features, 2 n_variants]: correlations with every feature, decorrelated
    scores: np.ndarray  # the same of z
    mean: np.ndarray
    cost: float
    """Half the log determinant, less the log prior."""


class _Search:
    def __init__(self, likelihood: Likelihood, z: np.ndarray, n_effects: int) -> None:
        self._likelihood, self._z, self._n_effects = likelihood, z, n_effects
        self._usable = likelihood.root.first > 0, likelihood.root.second > 0
        self._variance = max((z * z).sum(axis=0).max() / 2, 20)
        self._log_prior = _LOG_SHAPE_PRIOR - np.log(self._usable[0].sum())
        self._rows: dict[tuple[int, int], np.ndarray] = {}
        self._known: dict[frozenset[Choice], np.ndarray] = {}

    def _row(self, variant: int, feature: int) -> np.ndarray:
        if (variant, feature) not in self._rows:
            self._rows[variant, feature] = self._likelihood.correlations(variant, feature).ravel()
        return self._rows[variant, feature]

    def fit(self, chosen: list[Choice]) -> _Fit:
        features = [(c.variant, f) for c in chosen for f in range(c.n_features)]
        places = [f * self._z.shape[1] + variant for variant, f in features]
        rows = np.array([self._row(*feature) for feature in features]).reshape(-1, self._z.size)
        values, vectors = np.linalg.eigh(rows[:, places])
        values = np.maximum(values, 0) + 1 / self._variance
        whitener = (vectors / np.sqrt(values)).T
        scores = whitener @ self._z.ravel()[places]
        cost = np.log(values * self._variance).sum() / 2 - sum(self._log_prior[c.n_features - 1, 0] for c in chosen)
        return _Fit(whitener @ rows, scores, scores @ whitener, float(cost))

    def value(self, chosen: list[Choice]) -> float:
        """The log of the posterior odds against no effect."""
        fit = self.fit(chosen)
        return float(self._likelihood.log_likelihood_gain(fit.scores @ fit.scores)) - fit.cost

    def _extensions(self, chosen: list[Choice]) -> np.ndarray:
        """[2, n_variants]: the `value` with each variant added, with one feature or both."""
        if (key := frozenset(chosen)) not in self._known:
            fit, ridge = self.fit(chosen), 1 / self._variance
            a, d = np.split(fit.rows, 2, axis=1)
            left_a, left_d = self._z - (fit.scores @ fit.rows).reshape(2, -1)
            aa = np.maximum(1 - np.einsum("kj,kj->j", a, a), 0) + ridge
            slope = -np.einsum("kj,kj->j", a, d) / aa
            dd = np.maximum(1 - np.einsum("kj,kj->j", d, d) - slope**2 * aa, 0) + ridge
            explained = (
                np.cumsum([left_a**2 / aa, (left_d - slope * left_a) ** 2 / dd], axis=0) + fit.scores @ fit.scores
            )
            cost = np.cumsum(np.log(np.array([aa, dd]) * self._variance), axis=0) / 2 - self._log_prior + fit.cost
            values = np.where(self._usable, self._likelihood.log_likelihood_gain(explained) - cost, -np.inf)
            values[:, [c.variant for c in chosen]] = -np.inf
            self._known = dict(list(self._known.items())[-2 * self._n_effects :]) | {key: values}
        return self._known[key]

    def _best_extension(self, chosen: list[Choice], without: int | None) -> tuple[float, list[Choice]]:
        values = self._extensions(chosen).copy()
        if without is not None:
            # Its near copies would only bring the same optimum back.
            values[:, np.abs(self._row(without, 0)[: values.shape[1]]) > 0.95] = -np.inf
        shape, variant = np.unravel_index(values.argmax(), values.shape)
        return float(values[shape, variant]), [*chosen, Choice(int(variant), int(shape) + 1)]

    def _swapped(self, value: float, chosen: list[Choice], without: int | None) -> tuple[float, list[Choice]]:
        """Replaces or drops each choice in turn, until a whole round gains nothing."""
        n_idle = 0
        while n_idle < len(chosen):
            others = chosen[1:]
            best, rival = max(self._best_extension(others, without), (self.value(others), others))
            if best > value + _LEAST_GAIN and set(rival) != set(chosen):
                value, chosen, n_idle = best, rival, int(len(rival) == len(chosen))
            else:
                chosen, n_idle = [*others, chosen[0]], n_idle + 1
        return value, chosen

    def climb(self, chosen: list[Choice], without: int | None = None) -> list[Choice]:
        """Adds variants while that gains, counting what replacing the others then gains."""
        value, chosen = self._swapped(self.value(chosen), chosen, without)
        while len(chosen) < self._n_effects:
            extended, rival = self._best_extension(chosen, without)
            if extended == -np.inf:
                break
            extended, rival = self._swapped(extended, rival, without)
            if extended <= value + _LEAST_GAIN:
                break
            value, chosen = extended, rival
        return chosen

    def entangled(self, chosen: list[Choice]) -> list[Choice]:
        variants = [c.variant for c in self._best_extension(chosen, None)[1]]
        return [c for c in chosen if np.sort(np.abs(self._row(c.variant, 0)[variants]))[-2] > _ENTANGLED]
