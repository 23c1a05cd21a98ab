"""Learning each trait's prior from held-out samples: a grid, then steps in all three parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.designs import Designs, designs_for
from gwas_mpi.mixed.models import Models, Optimiser, Prior
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.streams import stream

SPARSITIES = (1e-4, 1e-3, 1e-2, 0.05, 0.2, 1.0)
"""The grid of a quantitative trait, whose h2 starts at its estimate."""
_FIRST_H2 = (0.05, 0.8)
"""That estimate is noisy, and may even lie outside 0 to 1, so it is clipped to this range."""
_BINARY_GRID = [(a, h2) for a in (1e-3, 0.02, 0.4) for h2 in (0.01, 0.25, 0.5, 0.75)]
"""The estimate of h2 is on the observed scale and the prior's on that of liability, so here the grid covers h2 too."""
_FIRST_EXPONENT = -0.5
"""Midway between equal effects per allele, at 0, and equal effects per standard deviation, at -1."""
_BOUNDS = {"sparsity": (SPARSITIES[0], 1), "exponent": (-1.0, 0.5), "h2": (0.01, 0.9)}
_TOLERANCE, _GRID_TOLERANCE = 0.1, 0.3
"""The grid has only to find the neighbourhood: its winner goes on, beside its neighbours."""
_ROUNDS = 4
"""Of steps after the grid, at most. Each is one more fit."""
_HELD_OUT = 2000
"""Samples to hold out, if a tenth is fewer: a small cohort holds out up to `_MAX_FOLDS` fifths in turn."""
_MAX_FOLDS = 3
_UNSETTLED = 3.0
"""In log odds. Holding out a fold moves the covariates' fit this far only where the other samples cannot settle it, as
in a batch whose every case is held out. Such a sample's loss tells how far a fit has run off, and nothing of genes."""


class Step(NamedTuple):
    field: str  # of `Prior`
    up: bool


_STEPS = [Step(field, up) for field in _BOUNDS for up in (False, True)]


@dataclass(frozen=True)
class ChosenPrior:
    """A trait's best prior so far, with its models, one a fold."""

    models: Models
    held_out: Array  # [n_folds, n_samples], on the device
    held_out_r2: float
    """One less the held-out loss (squared error or log loss) over that of the covariates alone."""

    @property
    def prior(self) -> Prior:
        return self.models.priors[0]


@dataclass(frozen=True)
class _Yardstick:
    """Where a trait's models are judged, and how the covariates alone do there."""

    cells: Array
    """Of [n_folds * n_samples]: held out, and with a covariates' part that the other samples settle."""
    loss: float
    unsettled_loss: float
    """Of the other held-out samples, at the baseline. Every model is taken to do the same there."""

    @staticmethod
    def of(outcomes: Outcomes, outcome: int, designs: Designs, design: np.ndarray, held_out: Array) -> "_Yardstick":
        """`design` and `held_out` have a row for each fold."""
        xp = namespace(held_out)
        baseline = outcomes.baseline[outcome]
        fits = xp.stack([outcomes.refit(outcome, baseline, designs.basis(d), designs.weights[d]) for d in design])
        # A linear model reaches its covariates' fit in one pass, so it never lags behind `fits`.
        limit = _UNSETTLED if outcomes.family.is_logistic else np.inf
        is_settled = xp.abs(fits - baseline) < limit
        cells = xp.flatnonzero(held_out & is_settled)
        others = xp.flatnonzero(held_out & ~is_settled)
        predictors = xp.where(is_settled, fits, baseline).reshape(1, -1)
        loss, unsettled_loss = (float(outcomes.loss(outcome, predictors, own).sum()) for own in (cells, others))
        return _Yardstick(cells, loss, unsettled_loss)

    def r2(self, loss: float) -> float:
        """Of a model with this `loss` in the cells; 0 if there are none."""
        return (self.loss - loss) / max(self.loss + self.unsettled_loss, 1e-30)


def search_priors(
    optimiser: Optimiser, everyone: Designs, outcomes: Outcomes, h2: Sequence[float], seed: int
) -> list[ChosenPrior]:
    """For each of `outcomes`. A quantitative trait starts from its `h2`, and a binary one from a grid."""
    backend = optimiser.genotypes.backend
    n_traits, n_samples = outcomes.values.shape
    n_parts, n_folds = _parts_and_folds(n_samples)
    folds = backend.to_device(stream(seed, "folds").permutation(n_samples) % n_parts == np.arange(n_folds)[:, None])
    held_out = (outcomes.curvature[:, None] > 0) & folds
    designs, design = designs_for(optimiser.genotypes, everyone, outcomes.curvature[:, None] * ~folds)

    yardsticks = backend.map(lambda t: _Yardstick.of(outcomes, t, designs, design[t], held_out[t]), range(n_traits))

    trials = {t: _first_priors(outcomes.family.is_logistic, h2[t]) for t in range(n_traits)}
    tried = {(t, prior) for t, priors in trials.items() for prior in priors}
    best: dict[int, ChosenPrior] = {}
    steps: dict[int, list[Step]] = {}  # those that led from a trait's incumbent, its first trial, to the others
    for _ in range(1 + _ROUNDS):
        listed = [(t, prior, fold) for t, priors in trials.items() for prior in priors for fold in range(n_folds)]
        if not listed:
            break
        trait_of, priors, fold_of = zip(*listed, strict=True)
        models = Models.cold(optimiser, outcomes, np.array(trait_of), design[trait_of, fold_of], priors)
        if best:
            for model, (t, _, fold) in enumerate(listed):
                models.start_from(model, best[t].models, fold)
        optimiser.fit(models, designs, _TOLERANCE if best else _GRID_TOLERANCE)

        for t, own in list(trials.items()):
            members = np.flatnonzero(models.outcome == t).reshape(-1, n_folds)
            predictors = models.predictor[members.min() : members.max() + 1].reshape(len(members), -1)
            losses = outcomes.loss(t, predictors, yardsticks[t].cells)
            gains = _gains(losses, has_incumbent=t in best)
            winner = int(gains.argmax())
            r2 = yardsticks[t].r2(float(losses[winner].sum()))
            onward = _next_steps(steps[t], gains[1:]) if t in best else _STEPS
            best[t] = ChosenPrior(models.take(members[winner]), held_out[t], r2)
            neighbours = {_neighbour(own[winner], step): step for step in onward}
            fresh = {prior: step for prior, step in neighbours.items() if (t, prior) not in tried}
            tried.update((t, prior) for prior in fresh)
            # The incumbent goes on too, so that its rivals do not win just by having had more passes.
            trials[t] = [own[winner], *fresh]
            steps[t] = list(fresh.values())
            if not fresh:
                del trials[t]
    return [best[t] for t in range(n_traits)]


def _parts_and_folds(n_samples: int) -> tuple[int, int]:
    """Into how many parts the samples are split, and how many of those are held out in turn."""
    n_parts = int(np.clip(n_samples // _HELD_OUT, 5, 10))
    return n_parts, int(np.clip(round(_HELD_OUT * n_parts / n_samples), 1, _MAX_FOLDS))


def search_size(n_samples: int) -> tuple[int, int]:
    """The most models, and the most designs, that a trait holds at once: its largest round, and the winners."""
    n_folds = _parts_and_folds(n_samples)[1]
    return (len(_BINARY_GRID) + len(_STEPS) + 2) * n_folds, n_folds


def _first_priors(is_logistic: bool, h2: float) -> list[Prior]:
    grid = _BINARY_GRID if is_logistic else [(a, round(float(np.clip(h2, *_FIRST_H2)), 2)) for a in SPARSITIES]
    return [Prior(sparsity, _FIRST_EXPONENT, share) for sparsity, share in grid]


def _next_steps(steps: Sequence[Step], gains: np.ndarray) -> list[Step]:
    """What to try from a round's winner: the steps that gained, and the exponent's, whose gain theirs may hide."""
    gained = [step for step, gain in zip(steps, gains, strict=True) if gain > 0]
    if gained and not any(step.field == "exponent" for step in gained):
        gained += [step for step in _STEPS if step.field == "exponent"]
    return gained


def _gains(losses: Array, has_incumbent: bool) -> np.ndarray:
    """Of each row over the first. If that is an incumbent, a gain counts only above half its standard error."""
    xp = namespace(losses)
    losses = xp.where(xp.isfinite(losses), losses, 1e30)
    gains = losses[0] - losses
    total = gains.sum(axis=1)
    if has_incumbent and gains.size:
        total = xp.where(total > gains.std(axis=1) * (gains.shape[1] ** 0.5 / 2), total, 0)
    return on_host(total)


def _neighbour(prior: Prior, step: Step) -> Prior:
    """One step away, and rounded to three digits so that a step back meets the prior that was already tried."""
    if step.field == "sparsity":
        value = prior.sparsity * (2.5 if step.up else 0.4)
    elif step.field == "exponent":
        value = prior.exponent + (0.5 if step.up else -0.5)
    else:
        odds = prior.h2 / (1 - prior.h2) * (2 if step.up else 0.5)
        value = odds / (1 + odds)
    low, high = _BOUNDS[step.field]
    return replace(prior, **{step.field: float(f"{min(max(value, low), high):.3g}")})
