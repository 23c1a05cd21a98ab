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
"""As in susieR."""
_MERGING_SWEEPS = 20
"""Twin effects are merged only in these first sweeps, so that a pair that keeps splitting again can still settle."""
_TWIN_GAIN = 3
"""The log Bayes factor that both twins must exceed. Weak effects overlap just by being diffuse."""
_TWIN_OVERLAP = 0.7
"""The share of their alphas that twins must have in common."""
SURE_GAIN = 10
"""An effect with this log Bayes factor is no chance extreme of the noise, whose tails are then judged without it."""
_TYPICAL_CHI_SQUARE = 400
"""If the noise changes by a factor r, a z-score moves by about z log(r) / 2. This z^2 stands for every effect's."""


class Fitted(NamedTuple):
    """One effect of an ensemble."""

    alpha: np.ndarray
    beta: np.ndarray  # [2, n_variants]: the additive and dominance effects, given that the effect is the variant's
    gain: float
    fit: np.ndarray
    """[n_samples]: its posterior mean in each sample, less the covariates' part."""
    uncertainty: float
    """The posterior variance, summed over the samples."""
    chi_square: np.ndarray
    """[n_variants]: |z|^2, given the other effects."""


@dataclass(frozen=True)
class Ensemble:
    effects: list[Fitted]
    marginal: np.ndarray
    """[2, n_variants]: z without any effect."""
    n_sweeps: int
    converged: bool


def fit_ensembles(likelihoods: Sequence[Likelihood], model: SingleEffectModel, sizes: Sequence[int]) -> list[Ensemble]:
    """Fits each problem with up to its size of effects. They advance together, so that `model` takes many at a time."""
    runs = [_ibss(likelihood, model, size) for likelihood, size in zip(likelihoods, sizes, strict=True)]
    posteriors: dict[int, Effect | None] = dict.fromkeys(range(len(runs)))
    finished: dict[int, Ensemble] = {}
    while True:
        evidence = {}
        for k, posterior in posteriors.items():
            try:
                evidence[k] = runs[k].send(posterior)
            except StopIteration as stop:
                finished[k] = stop.value
        if not evidence:
            return [finished[k] for k in range(len(runs))]
        posteriors = dict(zip(evidence, model.fit(list(evidence.values())), strict=True))


def _ibss(
    likelihood: Likelihood, model: SingleEffectModel, n_effects: int
) -> Generator[Evidence, Effect | None, Ensemble]:
    """Yields the evidence for each single effect, and is sent its posterior."""
    marginal = likelihood.marginal
    if not likelihood.root.first.any():
        return Ensemble([], marginal.z, n_sweeps=0, converged=True)
    effects: list[Fitted | None] = [None] * min(n_effects, len(likelihood.root.first))
    if model.searches:
        start = _start(likelihood, len(effects))
        effects[: len(start)] = start
    # How far the other effects and the noise have moved since each effect was fitted, in squared z-scores.
    drift = np.full(len(effects), np.inf)
    limit = model.tolerance**2
    sweep = 0
    n_sure = 0
    while (drift > limit).any() and sweep < MAX_SWEEPS:
        for k, old in enumerate(effects):
            if drift[k] <= limit:
                continue
            before = old.fit if old else 0.0
            if old and model.searches and sweep < _MERGING_SWEEPS:
                for place, other in enumerate(effects):
                    if other and place != k and _are_twins(old, other):
                        before = before + other.fit
                        effects[place] = None
            likelihood.add(-before)
            is_first = sweep == 0 and k == 0 and not old
            evidence = marginal if is_first else likelihood.evidence(model.n_features)
            effect = yield evidence
            effects[k] = new = _in_samples(likelihood, evidence, effect) if effect else None
            after = new.fit if new else 0.0
            likelihood.add(after)
            drift += likelihood.squared_length(after - before)
            if new:
                drift[k] = 0
            else:  # every empty place would see the same evidence, and so stay empty too
                drift[[place for place, other in enumerate(effects) if not other]] = 0
        sweep += 1
        old_noise = likelihood.noise
        likelihood.estimate_noise(sum(one.uncertainty for one in effects if one))
        if any(effects):
            drift += _TYPICAL_CHI_SQUARE / 4 * np.log(likelihood.noise / old_noise) ** 2
        sure = [one.fit for one in effects if one and one.gain > SURE_GAIN]
        if len(sure) > n_sure:
            n_sure = len(sure)
            if likelihood.judge_tails(sure):
                drift[:] = np.inf
        # Rounding alone moves a fit in proportion to its z-score, whose square is about twice its gain.
        limit = model.tolerance**2 + likelihood.precision**2 * sum(2 * one.gain for one in effects if one)
    return Ensemble([one for one in effects if one], marginal.z, sweep, converged=bool((drift <= limit).all()))


def _start(likelihood: Likelihood, n_effects: int) -> list[Fitted]:
    evidence = likelihood.score_test
    effects = []
    for variant, u in starting_effects(likelihood, evidence.z, n_effects):
        effects.append(certain_effect(likelihood, evidence, variant, u))
        likelihood.add(effects[-1].fit)
    if effects:
        likelihood.estimate_noise(0.0)
    return effects


def certain_effect(likelihood: Likelihood, evidence: Evidence, variant: int, u: np.ndarray) -> Fitted:
    alpha = np.zeros(evidence.z.shape[1])
    alpha[variant] = 1
    return _in_samples(likelihood, evidence, Effect(alpha, mean=np.outer(u, alpha), square=u @ u, gain=np.inf))


def _are_twins(one: Fitted, other: Fitted) -> bool:
    """Whether two effects have settled on the same variants, and only split one effect's size."""
    return min(one.gain, other.gain) > _TWIN_GAIN and np.minimum(one.alpha, other.alpha).sum() > _TWIN_OVERLAP


def _in_samples(likelihood: Likelihood, evidence: Evidence, effect: Effect) -> Fitted:
    beta = evidence.root.inverse().times(effect.mean)
    fit = likelihood.fit_of(effect.alpha * beta)
    uncertainty = likelihood.noise * max(effect.square - likelihood.squared_length(fit), 0)
    return Fitted(effect.alpha, beta, effect.gain, fit, uncertainty, (evidence.z**2).sum(axis=0))
