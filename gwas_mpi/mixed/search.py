"""Learning each trait's prior from held-out samples: a grid, then steps in all three parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gwas_mpi.backend.arrays import namespace, on_host
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.designs import Designs, designs_for
from gwas_mpi.mixed.models import Models, Optimiser, Prior
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.streams import stream

SPARSITIES = (1e-4, 1e-3, 1e-2, 0.05, 0.2, 1.0)
_BINARY_GRID = [(a, h2) for a in (1e-3, 0.02, 0.4) for h2 in (0.01, 0.25, 0.5, 0.75)]
_FIRST_EXPONENT = -0.5
_EXPONENTS = (-1.0, 0.5)
_H2 = (0.01, 0.9)
_TOLERANCE, _GRID_TOLERANCE = 0.1, 0.3
"""The grid has only to find the neighbourhood: its winner goes on, beside its neighbours."""
_ROUNDS = 4
_HELD_OUT = 2000
"""Samples to hold out, if a tenth is fewer: a small cohort holds out up to `_MAX_FOLDS` fifths in turn."""
_MAX_FOLDS = 3
Step = tuple[str, bool]
"""A field of the prior, and whether it goes up."""
_STEPS = [(name, up) for name in ("sparsity", "exponent", "h2") for up in (False, True)]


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


def search_priors(
    optimiser: Optimiser, everyone: Designs, outcomes: Outcomes, h2: Sequence[float], seed: int
) -> list[ChosenPrior]:
    """For each of `outcomes`. A quantitative trait starts from its `h2`, and a binary one from a grid."""
    backend, (n_traits, n_samples) = optimiser.genotypes.backend, outcomes.values.shape
    n_parts, n_folds = _parts_and_folds(n_samples)
    folds = backend.to_device(stream(seed, "folds").permutation(n_samples) % n_parts == np.arange(n_folds)[:, None])
    held_out = (outcomes.curvature[:, None] > 0) & folds
    cells = [backend.xp.flatnonzero(mask) for mask in held_out]
    designs, design = designs_for(optimiser.genotypes, everyone, outcomes.curvature[:, None] * ~folds)

    def loss_of_covariates(t: int) -> float:
        fits = [outcomes.refit(t, outcomes.baseline[t], designs.basis(d), designs.weights[d]) for d in design[t]]
        return float(outcomes.loss(t, backend.xp.concatenate(fits)[None], cells[t]).sum())

    null_loss = backend.map(loss_of_covariates, range(n_traits))

    trials = {t: _first_priors(outcomes.family.is_logistic, h2[t]) for t in range(n_traits)}
    tried = {(t, prior) for t, priors in trials.items() for prior in priors}
    best, steps = dict[int, ChosenPrior](), dict[int, list[Step]]()
    for _ in range(1 + _ROUNDS):
        listed = [(t, prior, fold) for t, priors in trials.items() for prior in priors for fold in range(n_folds)]
        if not listed:
            break
        trait_of, priors, fold_of = zip(*listed, strict=True)
        models = Models.cold(optimiser, outcomes, np.array(trait_of), design[trait_of, fold_of], priors)
        for model, (t, _, fold) in enumerate(listed if best else ()):
            models.start_from(model, best[t].models, fold)
        optimiser.fit(models, designs, _TOLERANCE if best else _GRID_TOLERANCE)

        for t, own in list(trials.items()):
            members = np.flatnonzero(models.outcome == t).reshape(-1, n_folds)
            predictors = models.predictor[members.min() : members.max() + 1].reshape(len(members), -1)
            losses = outcomes.loss(t, predictors, cells[t])
            gains = _gains(losses, has_incumbent=t in best)
            winner = int(gains.argmax())
            r2 = 1 - float(losses[winner].sum()) / max(null_loss[t], 1e-30)
            onward = _onward(steps[t], gains[1:]) if t in best else _STEPS
            best[t] = ChosenPrior(models.take(members[winner]), held_out[t], r2)
            fresh = {prior: step for step in onward if (t, prior := _moved(own[winner], *step)) not in tried}
            tried.update((t, prior) for prior in fresh)
            # The incumbent goes on too, so that its rivals do not win just by having had more passes.
            trials[t], steps[t] = [own[winner], *fresh], list(fresh.values())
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
    grid = _BINARY_GRID if is_logistic else [(a, round(float(np.clip(h2, 0.05, 0.8)), 2)) for a in SPARSITIES]
    return [Prior(sparsity, _FIRST_EXPONENT, share) for sparsity, share in grid]


def _onward(steps: Sequence[Step], gains: np.ndarray) -> list[Step]:
    """What to try from a round's winner: the steps that gained, and the exponent's, whose gain theirs may hide."""
    gained = [step for step, gain in zip(steps, gains, strict=True) if gain > 0]
    return gained + [step for step in _STEPS if step[0] == "exponent" and gained and step[0] not in dict(gained)]


def _gains(losses: Array, has_incumbent: bool) -> np.ndarray:
    """Of each row over the first. If that is an incumbent, a gain counts only above half its standard error."""
    xp = namespace(losses)
    losses = xp.where(xp.isfinite(losses), losses, 1e30)
    gains = losses[0] - losses
    total = gains.sum(axis=1)
    if has_incumbent and gains.size:
        total = xp.where(total > gains.std(axis=1) * (gains.shape[1] ** 0.5 / 2), total, 0)
    return on_host(total)


def _moved(prior: Prior, name: str, up: bool) -> Prior:
    odds = prior.h2 / (1 - prior.h2) * (2 if up else 0.5)
    value, low, high = {
        "sparsity": (prior.sparsity * (2.5 if up else 0.4), SPARSITIES[0], 1),
        "exponent": (prior.exponent + (0.5 if up else -0.5), *_EXPONENTS),
        "h2": (odds / (1 + odds), *_H2),
    }[name]
    return replace(prior, **{name: float(f"{min(max(value, low), high):.3g}")})
