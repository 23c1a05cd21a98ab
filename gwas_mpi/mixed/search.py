"""Learning each trait's prior from held-out samples: a grid, then steps in all three parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gwas_mpi.mixed.designs import Designs, designs_for
from gwas_mpi.mixed.models import Models, Optimiser, Prior
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.streams import stream

SPARSITIES = (1e-4, 1e-3, 1e-2, 0.05, 0.2, 1.0)
_BINARY_GRID = [(a, h2) for a in (1e-3, 0.02, 0.4) for h2 in (0.01, 0.25, 0.5, 0.75)]
_FIRST_EXPONENT = -0.5
_EXPONENTS = (-1.0, 0.5)
_H2 = (0.01, 0.9)
_TOLERANCE, _GRID_TOLERANCE = 0.03, 0.15
"""The grid has only to find the neighbourhood: its winner goes on, beside its neighbours."""
_ROUNDS = 4
_N_PARTS = 10
_HELD_OUT = 2000
"""Small cohorts hold out several tenths in turn, to approach this many samples."""
_MAX_FOLDS = 5


@dataclass(frozen=True)
class Choice:
    """A trait's best prior so far, with its models, one a fold."""

    models: Models
    held_out: np.ndarray  # [n_folds, n_samples]
    held_out_r2: float
    """One less the held-out loss (squared error or log loss) over that of the covariates alone."""

    @property
    def prior(self) -> Prior:
        return self.models.priors[0]


def search_priors(
    optimiser: Optimiser, everyone: Designs, outcomes: Outcomes, h2: Sequence[float], seed: int
) -> list[Choice]:
    """For each of `outcomes`. A quantitative trait starts from its `h2`, and a binary one from a grid."""
    n_traits, n_samples = outcomes.values.shape
    n_folds = int(np.clip(round(_HELD_OUT * _N_PARTS / n_samples), 1, _MAX_FOLDS))
    folds = stream(seed, "folds").permutation(n_samples) % _N_PARTS == np.arange(n_folds)[:, None]
    held_out = (outcomes.curvature[:, None] > 0) & folds
    designs, design = designs_for(optimiser.genotypes, everyone, outcomes.curvature[:, None] * ~folds)
    null_loss = np.zeros(n_traits)
    for (t, fold), d in np.ndenumerate(design):
        predictor = outcomes.refit(t, outcomes.baseline[t], designs.basis(d), designs.weights[d])
        null_loss[t] += outcomes.loss(t, predictor)[held_out[t, fold]].sum()

    trials = {t: _first_priors(outcomes.binary, h2[t]) for t in range(n_traits)}
    tried = {(t, prior) for t, priors in trials.items() for prior in priors}
    best: dict[int, Choice] = {}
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
            losses = np.array([outcomes.loss(t, models.predictor[row])[held_out[t]] for row in members])
            winner = _winner(losses, has_incumbent=t in best)
            moved = t not in best or winner != 0
            r2 = 1 - float(losses[winner].sum()) / max(null_loss[t], 1e-30)
            best[t] = Choice(models.take(members[winner]), held_out[t], r2)
            fresh = [prior for prior in _neighbours(own[winner]) if moved and (t, prior) not in tried]
            tried.update((t, prior) for prior in fresh)
            # The incumbent goes on too, so that its rivals do not win just by having had more passes.
            trials[t] = [own[winner], *fresh]
            if not fresh:
                del trials[t]
    return [best[t] for t in range(n_traits)]


def _first_priors(binary: bool, h2: float) -> list[Prior]:
    grid = _BINARY_GRID if binary else [(a, round(float(np.clip(h2, 0.05, 0.8)), 2)) for a in SPARSITIES]
    return [Prior(sparsity, _FIRST_EXPONENT, share) for sparsity, share in grid]


def _winner(losses: np.ndarray, has_incumbent: bool) -> int:
    """The row with the least loss. Against an incumbent, in row 0, the gain must exceed half its standard error."""
    losses = np.nan_to_num(losses, nan=1e30, posinf=1e30)
    gains = losses[0] - losses
    total = gains.sum(axis=1)
    if has_incumbent and gains.size:
        total = np.where(total > gains.std(axis=1) * np.sqrt(gains.shape[1]) / 2, total, 0)
    return int(total.argmax())


def _neighbours(prior: Prior) -> list[Prior]:
    def within(value: float, low: float, high: float) -> float:
        return float(f"{min(max(value, low), high):.3g}")

    odds = prior.h2 / (1 - prior.h2)
    steps = [
        *(replace(prior, sparsity=within(prior.sparsity * k, SPARSITIES[0], 1)) for k in (0.4, 2.5)),
        *(replace(prior, exponent=within(prior.exponent + k, *_EXPONENTS)) for k in (-0.5, 0.5)),
        *(replace(prior, h2=within(odds * k / (1 + odds * k), *_H2)) for k in (0.5, 2)),
    ]
    return [step for step in dict.fromkeys(steps) if step != prior]
