"""One pass of coordinate ascent: each rank's sweep of its blocks, and the first rank's work between passes."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.base import MAX_SLICES, Backend, Residuals, SweepBlock, SweepModels, SweepVariants
from gwas_mpi.backend.layout import Array, padded
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Arrays, with_prefix, without_prefix
from gwas_mpi.core.designs import Designs
from gwas_mpi.core.logistic import expit
from gwas_mpi.mixed.models import WHOLE_GENOME, Models, share_converged
from gwas_mpi.mixed.outcomes import Outcomes

MAX_PASSES = 200
_SWEEPS = 2
"""Over a block at each visit. They need only its correlations, so a second one costs no product with the genotypes."""
_PRECISION = 0.05
"""The rounding step of the residuals, relative to a typical one. It adds about 0.01 of noise to a z-score."""
_COARSE_PASSES = 8
"""Later passes take one more slice, so that this noise cannot keep a model from converging."""
_OSCILLATING = -0.5
"""A model oscillates if two passes in a row move its predictor with a cosine below this."""
_DAMPING = 0.6
"""The factor on the steps of a model that oscillates."""
_OVERSHOOT = 1.2
"""A binary trait's pass is cut short where the likelihood bends this much more than the fixed weights assume."""
_BACKTRACK, _MAX_BACKTRACKS = 0.7, 20
"""The factor of each such cut, and their number; together they can shorten a pass a thousandfold."""
_ALONG, _ACROSS = 0.5, 2.0
"""A pass may move by `_ACROSS` tolerances and still be the last, if it moves along `Models.lost` by under `_ALONG`
tolerances of that."""
_LEAST_RESIDUAL = 0.1
"""Of the covariates' own squared residual. Where variants determine a binary trait, the residual shrinks as fast as the
moves do, so a move is measured against at least this. An ordinary binary trait keeps far more."""


@dataclass(frozen=True)
class ModelBatch:
    """Models on their way round the ring."""

    members: np.ndarray
    step: np.ndarray
    taken: np.ndarray
    """The share of each member's last pass that the first rank accepted."""
    n_passes: int
    residuals: Array  # float32 [n_members, n_padded]
    drift: Array  # float32 [n_members, n_covariates]


class Sweeper:
    """A rank's part of a pass: its own blocks, in order, all on the device."""

    def __init__(self, genotypes: GenotypeOperator, correlations: Array, models: Models, designs: Designs) -> None:
        backend = genotypes.backend
        self._genotypes = genotypes
        self._correlations = correlations
        self._effects = models.effects
        self._weights = backend.to_padded(designs.weights)
        self._variants = SweepVariants(
            mean=backend.to_device(genotypes.mean, np.float32),
            log_variance=backend.to_device(np.log(genotypes.plan.variance[genotypes.shard]), np.float32),
            norm=backend.to_device(designs.norm, np.float32),
            loadings=backend.to_device(designs.loadings, np.float32),
        )
        self._index = np.column_stack([np.arange(len(models)), models.design, models.left_out])
        self._prior = models.kernel_priors(genotypes.plan)
        self._before = models.effects.copy() if models.outcomes.family.is_logistic else None
        self._n_slices = models.slices_needed(designs, _PRECISION)

    def _state(self) -> dict[str, Array]:
        return {"effects": self._effects} | ({} if self._before is None else {"before": self._before})

    def snapshot(self) -> Arrays:
        return {name: self._genotypes.backend.to_host(array) for name, array in self._state().items()}

    def restore(self, saved: Arrays) -> None:
        for name, array in self._state().items():
            array[:] = self._genotypes.backend.to_device(saved[name])

    def sweep(self, batch: ModelBatch) -> None:
        genotypes, backend = self._genotypes, self._genotypes.backend
        if self._before is not None:
            self._shorten_last_pass(batch, self._before)
        index = backend.to_device(self._index[batch.members], np.int32)
        design = backend.to_device(self._index[batch.members, 1], np.int32)
        prior = backend.to_device(np.column_stack([self._prior[batch.members], batch.step]), np.float32)
        n_slices = self._n_slices if batch.n_passes < _COARSE_PASSES else min(self._n_slices + 1, MAX_SLICES)
        parts = zip(genotypes.blocks, genotypes.rows.each(genotypes.blocks), self._correlations, strict=True)
        blocks = (
            SweepBlock(codes, genotypes.tables[block], correlation, block.start, int(genotypes.segment[block.start]))
            for block, codes, correlation in parts
        )
        residuals = Residuals(batch.residuals, self._weights, design, n_slices)
        models = SweepModels(self._effects, batch.drift, index, prior)
        backend.sweep_blocks(blocks, residuals, self._variants, models, _SWEEPS)

    def _shorten_last_pass(self, batch: ModelBatch, before: Array) -> None:
        """To the share of it that was taken."""
        backend = self._genotypes.backend
        for run in _runs(backend, len(batch.members), before.shape[1]):
            rows = backend.to_device(batch.members[run])
            taken = backend.to_device(batch.taken[run, None], np.float32)
            start = before[rows]
            before[rows] = self._effects[rows] = start + taken * (self._effects[rows] - start)


def _runs(backend: Backend, n_rows: int, length: int) -> list[slice]:
    """Of rows, so that what is made from them stays in a CPU's cache, and takes little of a GPU's memory."""
    size = max(8, backend.cells_at_a_time // max(1, length))
    return [slice(start, start + size) for start in range(0, n_rows, size)]


def _least_residual_squares(backend: Backend, outcomes: Outcomes) -> np.ndarray:
    """[n_outcomes]: what a pass's squared move is measured against, at least."""
    if not outcomes.family.is_logistic:
        return np.full(len(outcomes.values), 1e-30)
    xp = backend.xp
    squares = [
        ((values - expit(baseline)) ** 2 * (weights > 0) / xp.maximum(weights, 1e-20)).sum()
        for values, baseline, weights in zip(outcomes.values, outcomes.baseline, outcomes.curvature, strict=True)
    ]
    return _LEAST_RESIDUAL * backend.to_host(xp.stack(squares))


class Coordinator:
    """The first rank's work between passes: it moves the predictors, refits the covariates and decides who is done."""

    def __init__(self, genotypes: GenotypeOperator, models: Models, designs: Designs, tolerance: float) -> None:
        self._backend = genotypes.backend
        self._models = models
        self._tolerance = tolerance
        self._n_samples = genotypes.n_samples
        self._covariates = self._backend.to_device(designs.covariates, np.float32)
        self._weights = self._backend.to_device(designs.weights, np.float32)
        self._inverses = self._backend.to_device(designs.whiteners.swapaxes(1, 2) @ designs.whiteners)
        self._started: deque[Array] = deque()
        """The residuals with which each batch on the ring set out, oldest first."""
        self._last_moves: dict[int, Array] = {}
        """Of the models that have had more than two passes, with a weighted length of 1."""
        self._passes = np.zeros(len(models), int)
        self._step = np.ones(len(models))
        self._change = np.full(len(models), np.inf)
        self._taken = np.ones(len(models))
        self._least_squares = _least_residual_squares(self._backend, models.outcomes)[models.outcome]

    def snapshot(self) -> Arrays:
        arrays = with_prefix("started", {str(i): rows for i, rows in enumerate(self._started)})
        arrays |= with_prefix("move", {str(model): row for model, row in self._last_moves.items()})
        arrays |= {"predictor": self._models.predictor}
        arrays = {name: self._backend.to_host(array) for name, array in arrays.items()}
        return arrays | {"passes": self._passes, "step": self._step, "change": self._change, "taken": self._taken}

    def restore(self, saved: Arrays) -> None:
        def put(rows: np.ndarray) -> Array:
            return self._backend.to_device(rows[..., : self._n_samples])  # a snapshot's rows may be padded

        self._models.predictor[:] = put(saved["predictor"])
        self._started = deque(map(put, without_prefix("started", saved).values()))
        self._last_moves = {int(model): put(row) for model, row in without_prefix("move", saved).items()}
        self._passes = saved["passes"]
        self._step = saved["step"]
        self._change = saved["change"]
        self._taken = saved["taken"]

    def _rows(self, array: Array, index: np.ndarray) -> Array:
        return array[self._backend.to_device(index)]

    def _weights_of(self, members: np.ndarray) -> Array:
        return self._rows(self._weights, self._models.design[members])

    def _take_out_covariates(self, residuals: Array, weights: Array, members: np.ndarray) -> None:
        moments = (residuals * weights) @ self._covariates.T
        coefficients = (self._rows(self._inverses, self._models.design[members]) * moments[:, None, :]).sum(axis=2)
        residuals -= coefficients.astype(np.float32) @ self._covariates

    def start_pass(self, members: np.ndarray) -> ModelBatch:
        backend, xp = self._backend, self._backend.xp
        outcomes = self._models.outcomes
        started = backend.empty((len(members), self._n_samples), np.float32)
        residuals = backend.empty((len(members), padded(self._n_samples)), np.float32)
        residuals[:, self._n_samples :] = 0
        for run in _runs(backend, len(members), self._n_samples):
            own = self._rows(outcomes.values, self._models.outcome[members[run]])
            own -= outcomes.family.mean(self._rows(self._models.predictor, members[run]))
            weights = self._weights_of(members[run])
            if outcomes.family.is_logistic:  # the working residual
                own *= (weights > 0) / xp.maximum(weights, 1e-20)
            started[run] = own
            self._take_out_covariates(own, weights, members[run])
            residuals[run, : self._n_samples] = own
        self._started.append(started)
        drift = xp.zeros((len(members), len(self._covariates)), np.float32)
        n_passes = int(self._passes[members[0]])
        return ModelBatch(members, self._step[members], self._taken[members], n_passes, residuals, drift)

    def finish_pass(self, batch: ModelBatch) -> np.ndarray:
        """Takes in a batch's pass, and returns the members that need another."""
        backend = self._backend
        members = batch.members
        residuals = batch.residuals[:, : self._n_samples]
        moved = self._started.popleft()
        runs = _runs(backend, len(members), self._n_samples)
        measures = [self._measure(members[run], residuals[run], moved[run]) for run in runs]
        sums = backend.to_host(backend.xp.concatenate(measures, axis=1))
        move_squares, residual_squares, along_last, along_lost, lost_squares = sums
        residual_squares = np.maximum(residual_squares, self._least_squares[members])
        change = np.sqrt(move_squares / residual_squares) / self._step[members]
        if self._models.lost is not None:
            along = np.abs(along_lost) / np.maximum(lost_squares, 1e-30) / self._step[members]
            change = np.clip(along / _ALONG, change / _ACROSS, change)
        self._change[members] = change
        self._passes[members] += 1
        # One pass leaves part of a left-out segment's signal overfitted, however little it moves.
        early = (self._passes[members] < 2) & (self._models.left_out[members] != WHOLE_GENOME)
        going_on = ((change >= self._tolerance) | early) & (self._passes[members] < MAX_PASSES)
        length = np.sqrt(move_squares) + 1e-30
        self._step[members[going_on & (along_last / length < _OSCILLATING)]] *= _DAMPING
        for row in np.flatnonzero(going_on & (self._passes[members] > 2)).tolist():
            self._last_moves[int(members[row])] = moved[row] / float(length[row])
        for run in runs:
            self._move(members[run], moved[run], move_squares[run], going_on[run])
        return members[going_on]

    def _measure(self, members: np.ndarray, residuals: Array, moved: Array) -> Array:
        """Turns `moved` from the residuals before a pass into the predictors' move, and gives five rows of sums.

        They are the weighted products of: the move with itself; the residual with itself; the move with the last
        move; the move with `Models.lost`; and that with itself. One that does not apply is 0.
        """
        xp = self._backend.xp
        weights = self._weights_of(members)
        self._take_out_covariates(residuals, weights, members)
        moved -= residuals
        weighted = weights * moved
        sums = xp.zeros((5, len(members)), np.float32)
        sums[0] = (weighted * moved).sum(axis=1)
        sums[1] = (weights * residuals * residuals).sum(axis=1)
        if self._last_moves.keys() & members.tolist():
            none = xp.zeros(self._n_samples, np.float32)
            last = xp.stack([self._last_moves.pop(model, none) for model in members.tolist()])
            sums[2] = (weighted * last).sum(axis=1)
        if self._models.lost is not None:
            lost = self._rows(self._models.lost, members)
            sums[3] = (weighted * lost).sum(axis=1)
            sums[4] = (weights * lost * lost).sum(axis=1)
        return sums

    def _move(self, members: np.ndarray, moved: Array, move_squares: np.ndarray, going_on: np.ndarray) -> None:
        self._taken[members] = 1
        if self._models.outcomes.family.is_logistic and going_on.any():
            self._taken[members] = np.where(going_on, self._safe_share(members, moved, move_squares), 1)
            moved *= self._backend.to_device(self._taken[members, None], np.float32)
        self._models.predictor[self._backend.to_device(members)] += moved

    def _safe_share(self, members: np.ndarray, moved: Array, assumed: np.ndarray) -> np.ndarray:
        """How much of a pass to take, so that the likelihood bends no more along it than the fixed weights `assumed`.

        It bends far more where a large effect meets a rare trait.
        """
        backend = self._backend
        predictor = self._rows(self._models.predictor, members)
        start = expit(predictor)
        direction = moved * (self._weights_of(members) > 0)
        share = np.ones(len(members))
        for _ in range(_MAX_BACKTRACKS):
            tried = expit(predictor + backend.to_device(share[:, None], np.float32) * moved)
            too_far = backend.to_host((direction * (tried - start)).sum(axis=1)) > _OVERSHOOT * assumed
            if not too_far.any():
                break
            share[too_far] *= _BACKTRACK
        return share

    def share_done(self) -> float:
        return share_converged(self._change, self._tolerance)

    def converged(self) -> np.ndarray:
        return self._change < self._tolerance
