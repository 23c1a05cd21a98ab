"""One epoch of stochastic VI on the device; `gwas_mpi.mixed.svi` describes the method."""

from dataclasses import replace

import numpy as np

from gwas_mpi.backend.base import SLAB, AdamState
from gwas_mpi.backend.layout import UNIT, Array
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Arrays
from gwas_mpi.core.designs import Designs
from gwas_mpi.mixed.models import Models

_PRECISION = 0.005


class Trainer:
    """The state of the models that are still being fitted, on the device."""

    def __init__(self, genotypes: GenotypeOperator, models: Models, designs: Designs, offsets: Array) -> None:
        backend, xp, plan = genotypes.backend, genotypes.backend.xp, genotypes.plan
        self._genotypes, self._outcomes = genotypes, models.outcomes
        self._models = replace(
            models, effects=models.effects[:, :0], latent=models.latent[:, :0], predictor=offsets[:, :0]
        )
        self._values, self._masks = backend.to_padded(models.outcomes.values), backend.to_padded(designs.weights > 0)
        self._weights, self._covariates = backend.to_padded(designs.weights), backend.to_padded(designs.covariates)
        self._whiteners = backend.to_device(designs.whiteners, np.float32)
        self._loadings = designs.loadings
        self._slabs = [
            slice(start, min(start + SLAB, genotypes.n_variants)) for start in range(0, genotypes.n_variants, SLAB)
        ]
        self._n_slices = models.slices_needed(designs, _PRECISION)

        # X^2 is the same packed matrix under other tables. They are coarse, so each variant is rescaled to its norm.
        squares = (plan.tables[genotypes.shard] / UNIT - genotypes.mean[:, None]) ** 2
        self._squares = backend.to_device(np.rint(2 * UNIT * squares / squares.max(axis=1, keepdims=True)), np.uint8)
        totals = self._transposed(self._squares, None, self._weights, 2, 0)
        self._inverse_norm = backend.to_device((designs.norm > 0) / np.maximum(designs.norm, 1e-12))
        self._square_scale = (totals > 0) / xp.maximum(totals, 1e-12)

        priors, ratio = models.kernel_priors(plan), designs.norm[models.design] ** 2
        for row, (_, slab, exponent, noise), left_out in zip(ratio, priors, models.left_out, strict=True):
            row *= slab / noise * plan.variance[genotypes.shard] ** exponent * (genotypes.segment != left_out)
        self.state = AdamState(
            centre=models.latent.copy(),
            precision=xp.ones(ratio.shape, np.float32),
            moments=xp.zeros((len(models), 4, genotypes.n_variants), np.float32),
            ratio=backend.to_device(ratio),
            prior=backend.to_device(priors[:, [0, 3]], np.float32),
            mean=xp.zeros(ratio.shape, np.float32),
            variance=xp.zeros(ratio.shape, np.float32),
        )
        zeros = xp.zeros(ratio.shape, np.float32)
        backend.adam_step(self.state, zeros, zeros, xp.zeros(len(models), np.float32), 0)
        self._n_steps, self._offsets = 0, backend.to_padded(offsets)
        self._last, self._averages = xp.zeros(self._offsets.shape, np.float32), [zeros, zeros]

    def _of_design(self, array: Array) -> Array:
        return array[self._genotypes.backend.to_device(self._models.design)]

    def _by_design(self) -> list[tuple[int, Array]]:
        design, backend = self._models.design, self._genotypes.backend
        return [(d, backend.to_device(np.flatnonzero(design == d))) for d in np.unique(design).tolist()]

    def _transposed(self, tables: Array, centre: Array | None, rows: Array, n_slices: int, first_sample: int) -> Array:
        genotypes, backend = self._genotypes, self._genotypes.backend
        digits, out = backend.to_digits(rows, n_slices), backend.empty((len(rows), genotypes.n_variants), np.float32)
        for slab, codes in zip(self._slabs, genotypes.rows.each(self._slabs), strict=True):
            part = None if centre is None else centre[slab]
            out[:, slab] = backend.dot(codes, tables[slab], digits, part, first_sample)
        return out

    def predict(self, batch: slice) -> tuple[Array, Array]:
        """The mean and variance of each model's predictor on a batch, without the offsets."""
        genotypes, backend, xp = self._genotypes, self._genotypes.backend, self._genotypes.backend.xp
        effects = self.state.mean * self._of_design(self._inverse_norm)
        spread = self.state.variance * self._of_design(self._square_scale)
        out = xp.zeros((2, len(effects), batch.stop - batch.start), np.float32)
        for slab, codes in zip(self._slabs, genotypes.rows.each(self._slabs), strict=True):
            centre = genotypes.centre[slab]
            backend.add_product(codes, genotypes.tables[slab], centre, effects[:, slab] / UNIT, 2, out[0], batch.start)
            if self._outcomes.family.is_logistic:  # otherwise the variance cancels within each antithetic pair
                backend.add_product(codes, self._squares[slab], 0 * centre, spread[:, slab], 2, out[1], batch.start)
        for d, own in self._by_design():
            out[0][own] -= effects[own] @ self._loadings[d].T @ self._whiteners[d] @ self._covariates[:, batch]
        out = genotypes.sum_on_device(out)
        return out[0], out[1]

    def gradients(self, batch: slice, mean: Array, variance: Array, key: int) -> tuple[Array, Array, Array, Array]:
        """One draw's residuals [n_models, batch] and their loadings on the covariates; and, per unit of each variant's
        norm, the gradient and the curvature of the batch's log-likelihood, times the residual variance."""
        backend, xp, models = self._genotypes.backend, self._genotypes.backend.xp, self._models
        # Rivals in the search, and a fit and its twin, share their draws, so that their differences are not luck.
        index = np.column_stack([models.outcome, models.design, models.left_out])
        about = (
            self._values,
            self._masks,
            backend.to_device(index, np.int32),
            batch.start,
            key,
            self._outcomes.family.is_logistic,
        )
        residuals, curvatures = backend.draw_gradients(mean + self._offsets[:, batch], variance, *about)
        gradient = (
            self._transposed(self._genotypes.tables, self._genotypes.centre, residuals, self._n_slices, batch.start)
            / UNIT
        )
        loadings = xp.zeros((len(models), len(self._covariates)), np.float32)
        for d, own in self._by_design():
            loadings[own] = residuals[own] @ self._covariates[:, batch].T @ self._whiteners[d].T
            gradient[own] -= loadings[own] @ self._loadings[d]
        gradient *= self._of_design(self._inverse_norm)
        curvature = self._transposed(self._squares, None, curvatures, 1, batch.start)
        return residuals, loadings, gradient, curvature * self._of_design(self._square_scale)

    def epoch(self, batches: list[slice], n_batches: int, rate: np.ndarray, key: int) -> np.ndarray:
        """Steps through `batches`, of which `n_batches` cover the samples. Returns each model's relative change."""
        backend, xp = self._genotypes.backend, self._genotypes.backend.xp
        on_device, weights = backend.to_device(rate, np.float32), self._of_design(self._weights)
        now, misfit = xp.zeros(self._last.shape, np.float32), xp.zeros(len(rate))
        pull = xp.zeros((len(rate), len(self._covariates)), np.float32)
        self._averages = [xp.zeros(self.state.mean.shape, np.float32) for _ in range(2)]
        for batch in batches:
            mean, variance = self.predict(batch)
            residuals, loadings, gradient, curvature = self.gradients(batch, mean, variance, key)
            self._n_steps += 1
            backend.adam_step(self.state, n_batches * gradient, n_batches * curvature, on_device, self._n_steps)
            now[:, batch] = mean + self._offsets[:, batch]
            misfit += (residuals * residuals / xp.maximum(weights[:, batch], 1e-12)).sum(axis=1)
            pull += loadings
            for average, value in zip(self._averages, (self.state.mean, self.state.centre), strict=True):
                average += value / len(batches)
        # The covariates have no prior, and take half a Newton step an epoch.
        for d, own in self._by_design():
            self._offsets[own] += pull[own] @ self._whiteners[d] @ self._covariates * (n_batches / len(batches) / 2)
        moved, self._last = now - self._last, now
        if self._n_steps == len(batches):
            return np.full(len(rate), np.inf)
        ratio = (weights * moved * moved).sum(axis=1) / xp.maximum(misfit, 1e-30) * (len(batches) / n_batches)
        return np.sqrt(backend.to_host(ratio))

    def snapshot(self) -> Arrays:
        arrays = self.state._asdict() | {"offsets": self._offsets, "last": self._last}
        return {name: self._genotypes.backend.to_host(array) for name, array in arrays.items()} | {
            "steps": self._n_steps
        }

    def restore(self, saved: Arrays, members: np.ndarray) -> None:
        """From a `snapshot` taken when these of the models were left."""
        put = self._genotypes.backend.to_device
        self.state, self._models = (
            AdamState(*(put(saved[name]) for name in AdamState._fields)),
            self._models.take(members),
        )
        self._offsets, self._last, self._n_steps = put(saved["offsets"]), put(saved["last"]), int(saved["steps"])

    def release(self, done: np.ndarray) -> tuple[Array, Array, Array]:
        """Drops the models that are `done`, and returns their effects, latent centres and offsets."""
        backend, n_samples = self._genotypes.backend, self._genotypes.n_samples
        gone, kept = backend.to_device(np.flatnonzero(done)), backend.to_device(np.flatnonzero(~done))
        results = (self._averages[0] * self._of_design(self._inverse_norm), self._averages[1], self._offsets)
        effects, centre, offsets = (array[gone] for array in results)
        self.state = AdamState(*(array[kept] for array in self.state))
        self._offsets, self._last = self._offsets[kept], self._last[kept]
        self._models = self._models.take(np.flatnonzero(~done))
        return effects, centre, offsets[:, :n_samples]
