"""Iterative Bayesian stepwise selection: each effect in turn is fitted to what the others leave."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gwas_mpi.finemapping.effects import Effect, SingleEffectModel
from gwas_mpi.finemapping.evidence import Evidence
from gwas_mpi.finemapping.likelihoods import Likelihood
from gwas_mpi.finemapping.search import starting_effects

MAX_SWEEPS = 100
_MERGING_SWEEPS = 20


class Fitted(NamedTuple):
    """One effect of an ensemble."""

    alpha: np.ndarray
    beta: np.ndarray  # [2, n_variants]: the additive and dominance effects, given that the effect is the variant's
    gain: float
    fit: np.ndarray
    uncertainty: float
    """The posterior variance, summed over the samples."""


@dataclass(frozen=True)
class Ensemble:
    effects: list[Fitted]
    marginal: np.ndarray
    """[2, n_variants]: z without any effect."""
    n_sweeps: int
    converged: bool


def fit_ensembles(likelihoods: Sequence[Likelihood], model: SingleEffectModel, n_effects: int) -> list[Ensemble]:
    """Fits up to `n_effects` in each problem. They advance together, so that `model` takes many at a time."""
    runs = [_ibss(likelihood, model, n_effects) for likelihood in likelihoods]
    answers: dict[int, Effect | None] = dict.fromkeys(range(len(runs)))
    finished: dict[int, Ensemble] = {}
    while answers:
        questions = {}
        for k, answer in answers.items():
            try:
                questions[k] = runs[k].send(answer)
            except StopIteration as stop:
                finished[k] = stop.value
        answers = dict(zip(questions, model.fit(list(questions.values())), strict=True)) if questions else {}
    return [finished[k] for k in range(len(runs))]


def _ibss(
    likelihood: Likelihood, model: SingleEffectModel, n_effects: int
) -> Generator[Evidence, Effect | None, Ensemble]:
    """Yields the evidence for each single effect, and is sent its posterior."""
    first = likelihood.evidence(2)
    if not likelihood.root.first.any():
        return Ensemble([], first.z, 0, True)
    effects: list[Fitted | None] = [None] * min(n_effects, len(likelihood.root.first))
    if model.careful:
        start = _start(likelihood, len(effects))
        effects[: len(start)] = start
    # How far the other effects and the noise have moved since each effect was fitted, in squared z-scores.
    drift, limit, sweep = np.full(len(effects), np.inf), model.tolerance**2, 0
    while (drift > limit).any() and sweep < MAX_SWEEPS:
        for k, old in enumerate(effects):
            if drift[k] <= limit:
                continue
            before = old.fit if old else 0.0
            for twin in _twins(effects, k) if model.careful and sweep < _MERGING_SWEEPS else ():
                before, effects[twin] = before + effects[twin].fit, None  # type: ignore[union-attr]
            likelihood.add(-before)
            evidence = likelihood.evidence(model.n_features) if sweep or k or old else first
            effect = yield evidence
            effects[k] = new = _in_samples(likelihood, evidence, effect) if effect else None
            after = new.fit if new else 0.0
            likelihood.add(after)
            drift += likelihood.squared_length(after - before)
            # Every empty place would see the same evidence, and so stay empty too.
            drift[k if new else [place for place, other in enumerate(effects) if not other]] = 0
        noise, sweep = likelihood.noise, sweep + 1
        likelihood.estimate_noise(sum(one.uncertainty for one in effects if one))
        drift += 100 * np.log(likelihood.noise / noise) ** 2 * any(effects)
        limit = model.tolerance**2 + likelihood.precision**2 * sum(2 * one.gain for one in effects if one)
    return Ensemble([one for one in effects if one], first.z, sweep, bool((drift <= limit).all()))


def _start(likelihood: Likelihood, n_effects: int) -> list[Fitted]:
    evidence, effects = likelihood.score_test(), []
    for variant, u in starting_effects(likelihood, evidence.z, n_effects):
        alpha = (np.arange(evidence.z.shape[1]) == variant).astype(float)
        effects.append(_in_samples(likelihood, evidence, Effect(alpha, np.outer(u, alpha), u @ u, np.inf)))
        likelihood.add(effects[-1].fit)
    if effects:
        likelihood.estimate_noise(0.0)
    return effects


def _twins(effects: Sequence[Fitted | None], k: int) -> list[int]:
    """The other effects that have settled on the same variants as effect `k`, and only split its size with it."""
    own = effects[k]
    return [
        m
        for m, other in enumerate(effects)
        if own and other and m != k and min(own.gain, other.gain) > 3 and np.minimum(own.alpha, other.alpha).sum() > 0.7
    ]


def _in_samples(likelihood: Likelihood, evidence: Evidence, effect: Effect) -> Fitted:
    beta = evidence.root.inverse().times(effect.mean)
    fit = likelihood.fit_of(effect.alpha * beta)
    uncertainty = likelihood.noise * max(effect.square - likelihood.squared_length(fit), 0)
    return Fitted(effect.alpha, beta, effect.gain, fit, uncertainty)
