"""One pass of coordinate ascent: each rank's sweep of its blocks, and the first rank's work between passes."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from gwas_mpi.backend.base import MAX_SLICES, SweepModels, SweepVariants, slices_for
from gwas_mpi.backend.layout import Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Arrays, with_prefix, without_prefix
from gwas_mpi.logistic import expit
from gwas_mpi.mixed.designs import Designs
from gwas_mpi.mixed.models import WHOLE_GENOME, Models

MAX_PASSES = 200
_SWEEPS = 2
_PRECISION = 0.05
"""The rounding step of the residuals, relative to a typical one. It adds about 0.01 of noise to a z-score."""
_COARSE_PASSES = 8
"""Later passes take one more slice, so that this noise cannot keep a model from converging."""
_SWINGING = -0.5
"""If two passes in a row move the predictor with a cosine below this, the model's steps are shortened."""
_OVERSHOOT = 1.2
_ALONG, _ACROSS = 0.5, 2.0
"""Tolerances by which a last pass may move along `Models.lost`, relative to that; and may then move in all."""


@dataclass(frozen=True)
class Panel:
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
        backend, plan = genotypes.backend, genotypes.plan
        self._genotypes, self._correlations = genotypes, correlations
        self.effects = backend.to_device(models.effects)
        self._weights = genotypes.upload(designs.weights)
        about = (genotypes.mean, np.log(plan.variance[genotypes.shard]), designs.norm, designs.loadings)
        self._variants = SweepVariants(*(backend.to_device(array, np.float32) for array in about))
        self._index = np.column_stack([np.arange(len(models)), models.design, models.left_out])
        self._prior = models.kernel_priors(plan)
        self._before = self.effects.copy() if models.outcomes.binary else None
        one_each = np.unique(models.outcome, return_index=True)[1]
        self._n_slices = slices_for(np.array([models.residual(model, designs) for model in one_each]), _PRECISION)

    def snapshot(self) -> Arrays:
        arrays = {"effects": self.effects} | ({} if self._before is None else {"before": self._before})
        return {name: self._genotypes.backend.to_host(array) for name, array in arrays.items()}

    def restore(self, saved: Arrays) -> None:
        self.effects = self._genotypes.backend.to_device(saved["effects"])
        self._before = self._genotypes.backend.to_device(saved["before"]) if "before" in saved else None

    def sweep(self, panel: Panel) -> None:
        genotypes, backend = self._genotypes, self._genotypes.backend
        if self._before is not None:
            rows, taken = backend.to_device(panel.members), backend.to_device(panel.taken[:, None], np.float32)
            self._before[rows] += taken * (self.effects[rows] - self._before[rows])
            self.effects[rows] = self._before[rows]
        index = backend.to_device(self._index[panel.members], np.int32)
        design = backend.to_device(self._index[panel.members, 1], np.int32)
        prior = backend.to_device(np.column_stack([self._prior[panel.members], panel.step]), np.float32)
        models = SweepModels(self.effects, panel.drift, index, prior)
        n_slices = min(self._n_slices + (panel.n_passes >= _COARSE_PASSES), MAX_SLICES)
        for block, correlation in zip(genotypes.blocks, self._correlations, strict=True):
            codes, tables, segment = genotypes.rows(block), genotypes.tables[block], int(genotypes.segment[block.start])
            digits = backend.quantize(panel.residuals, n_slices, self._weights, design)
            sums = backend.dot_digits(codes, tables, digits.digits)
            update = backend.sweep(sums, digits, correlation, self._variants, models, block.start, segment, _SWEEPS)
            backend.add_digits(codes, tables, update, panel.residuals)


class Keeper:
    """The first rank's work between passes: it holds the predictors, refits the covariates and decides who is done."""

    def __init__(self, genotypes: GenotypeOperator, models: Models, designs: Designs, tolerance: float) -> None:
        self._backend, self._models, self._tolerance = genotypes.backend, models, tolerance
        self._n_samples = genotypes.n_samples
        self._predictor, self._outcomes = genotypes.upload(models.predictor), genotypes.upload(models.outcomes.values)
        self._covariates, self._weights = genotypes.upload(designs.covariates), genotypes.upload(designs.weights)
        self._inverses = self._backend.to_device(designs.whiteners.swapaxes(1, 2) @ designs.whiteners)
        self._lost = None if models.lost is None else self._backend.to_device(models.lost)
        self._started: deque[Array] = deque()
        self._last_moves: dict[int, Array] = {}
        self._passes, self._step = np.zeros(len(models), int), np.ones(len(models))
        self._change, self._taken = np.full(len(models), np.inf), np.ones(len(models))

    def snapshot(self) -> Arrays:
        arrays = with_prefix("started", {str(i): rows for i, rows in enumerate(self._started)})
        arrays |= with_prefix("move", {str(model): row for model, row in self._last_moves.items()})
        arrays = {
            name: self._backend.to_host(array) for name, array in (arrays | {"predictor": self._predictor}).items()
        }
        return arrays | {"passes": self._passes, "step": self._step, "change": self._change, "taken": self._taken}

    def restore(self, saved: Arrays) -> None:
        put = self._backend.to_device
        self._predictor, self._started = (
            put(saved["predictor"]),
            deque(map(put, without_prefix("started", saved).values())),
        )
        self._last_moves = {int(model): put(row) for model, row in without_prefix("move", saved).items()}
        self._passes, self._step, self._change, self._taken = (saved[n] for n in ("passes", "step", "change", "taken"))

    def _rows(self, array: Array, index: np.ndarray) -> Array:
        return array[self._backend.to_device(index)]

    def _runs(self, count: int) -> list[slice]:
        """Of a panel's members, so that what is made from their rows stays in a CPU's cache."""
        size = max(8, self._backend.cells_at_a_time // self._n_samples)
        return [slice(start, start + size) for start in range(0, count, size)]

    def _take_out_covariates(self, residuals: Array, weights: Array, members: np.ndarray) -> None:
        moments = (residuals * weights) @ self._covariates.T
        coefficients = (self._rows(self._inverses, self._models.design[members]) * moments[:, None, :]).sum(axis=2)
        residuals -= coefficients.astype(np.float32) @ self._covariates

    def start_pass(self, members: np.ndarray) -> Panel:
        xp, outcomes = self._backend.xp, self._models.outcomes
        residuals, started = (
            self._backend.empty((len(members), self._outcomes.shape[1]), np.float32) for _ in range(2)
        )
        for run in self._runs(len(members)):
            own = self._rows(self._outcomes, self._models.outcome[members[run]])
            own -= outcomes.mean(self._rows(self._predictor, members[run]), xp)
            weights = self._rows(self._weights, self._models.design[members[run]])
            if outcomes.binary:
                own *= (weights > 0) / xp.maximum(weights, 1e-20)
            started[run] = own
            self._take_out_covariates(own, weights, members[run])
            residuals[run] = own
        self._started.append(started)
        drift = xp.zeros((len(members), len(self._covariates)), np.float32)
        return Panel(
            members, self._step[members], self._taken[members], int(self._passes[members[0]]), residuals, drift
        )

    def finish_pass(self, panel: Panel) -> np.ndarray:
        """Takes in a panel's pass, and returns the members that need another."""
        started, runs = self._started.popleft(), self._runs(len(panel.members))
        return np.concatenate([self._finish(panel.members[run], panel.residuals[run], started[run]) for run in runs])

    def _finish(self, members: np.ndarray, residuals: Array, moved: Array) -> np.ndarray:
        weights = self._rows(self._weights, self._models.design[members])
        self._take_out_covariates(residuals, weights, members)
        moved -= residuals
        squares = [self._backend.to_host((weights * rows * rows).sum(axis=1)) for rows in (moved, residuals)]
        change = np.sqrt(squares[0] / np.maximum(squares[1], 1e-30)) / self._step[members]
        if self._lost is not None:
            lost = self._rows(self._lost, members)
            weighted = weights[:, : self._n_samples] * lost
            along, whole = (
                self._backend.to_host((weighted * rows[:, : self._n_samples]).sum(axis=1)) for rows in (moved, lost)
            )
            along = np.abs(along) / np.maximum(whole, 1e-30) / self._step[members]
            change = np.clip(along / _ALONG, change / _ACROSS, change)
        self._passes[members] += 1
        # One pass leaves part of a left-out segment's signal overfitted, however little it moves.
        early = (self._passes[members] < 2) & (self._models.left_out[members] != WHOLE_GENOME)
        going_on = ((change >= self._tolerance) | early) & (self._passes[members] < MAX_PASSES)
        self._damp_swings(members, moved, weights, squares[0], going_on)
        if self._models.outcomes.binary:
            self._taken[members] = np.where(going_on, self._safe_share(members, moved, weights, squares[0]), 1)
            moved *= self._backend.to_device(self._taken[members, None], np.float32)
        self._predictor[self._backend.to_device(members)] += moved
        self._change[members] = change
        return members[going_on]

    def _damp_swings(
        self, members: np.ndarray, moved: Array, weights: Array, sizes: np.ndarray, going_on: np.ndarray
    ) -> None:
        for row, model in enumerate(members.tolist()):
            last = self._last_moves.pop(model, None)
            if going_on[row] and self._passes[model] > 2:
                self._last_moves[model] = moved[row] / float(np.sqrt(sizes[row]) + 1e-30)
                if (
                    last is not None
                    and float(self._backend.to_host((weights[row] * last * self._last_moves[model]).sum())) < _SWINGING
                ):
                    self._step[model] *= 0.6

    def _safe_share(self, members: np.ndarray, moved: Array, weights: Array, assumed: np.ndarray) -> np.ndarray:
        """How much of a pass to take, so that the likelihood bends no more along it than the fixed weights `assumed`.

        It bends far more where a large effect meets a rare trait.
        """
        backend, predictor = self._backend, self._rows(self._predictor, members)
        start, direction, share = expit(predictor, backend.xp), moved * (weights > 0), np.ones(len(members))
        for _ in range(20):
            tried = expit(predictor + backend.to_device(share[:, None], np.float32) * moved, backend.xp)
            too_far = backend.to_host((direction * (tried - start)).sum(axis=1)) > _OVERSHOOT * assumed
            if not too_far.any():
                break
            share[too_far] *= 0.7
        return share

    def share_done(self) -> float:
        """A guess: the change falls about geometrically from 1 to the tolerance."""
        return float(np.clip(np.log(np.clip(self._change, 1e-9, 1)) / np.log(self._tolerance), 0, 1).mean())

    def results(self) -> tuple[np.ndarray, np.ndarray]:
        return self._backend.to_host(self._predictor)[:, : self._n_samples], self._change < self._tolerance
