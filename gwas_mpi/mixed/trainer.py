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
"""The rounding step of the residuals, relative to a typical one."""


class Trainer:
    """The state of the models that are still being fitted, on the device."""

    def __init__(self, genotypes: GenotypeOperator, models: Models, designs: Designs, offsets: Array) -> None:
        backend, xp = genotypes.backend, genotypes.backend.xp
        plan = genotypes.plan
        self._genotypes = genotypes
        self._is_logistic = models.outcomes.family.is_logistic
        # Only the models' descriptions are kept, so that `take` copies nothing large.
        self._models = replace(
            models, effects=models.effects[:, :0], latent=models.latent[:, :0], predictor=offsets[:, :0]
        )
        self._values = backend.to_padded(models.outcomes.values)
        self._masks = backend.to_padded(designs.weights > 0)
        self._weights = backend.to_padded(designs.weights)
        self._covariates = backend.to_padded(designs.covariates)
        self._whiteners = backend.to_device(designs.whiteners, np.float32)
        self._loadings = designs.loadings
        self._slabs = [
            slice(start, min(start + SLAB, genotypes.n_variants)) for start in range(0, genotypes.n_variants, SLAB)
        ]
        self._n_slices = models.slices_needed(designs, _PRECISION)

        # X^2 is the same packed matrix under other tables. They are coarse, so each variant is rescaled to its norm.
        squares = (plan.tables[genotypes.shard] / UNIT - genotypes.mean[:, None]) ** 2
        self._squares = backend.to_device(np.rint(2 * UNIT * squares / squares.max(axis=1, keepdims=True)), np.uint8)
        totals = self._dot(self._squares, None, self._weights, n_slices=2, first_sample=0)
        self._inverse_norm = backend.to_device((designs.norm > 0) / np.maximum(designs.norm, 1e-12))
        self._square_scale = (totals > 0) / xp.maximum(totals, 1e-12)

        priors = models.kernel_priors(plan)
        ratio = designs.norm[models.design] ** 2
        for row, (_, slab, exponent, noise), left_out in zip(ratio, priors, models.left_out, strict=True):
            row *= slab / noise * plan.variance[genotypes.shard] ** exponent
            row[genotypes.segment == left_out] = 0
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
        backend.adam_step(self.state, zeros, zeros, xp.zeros(len(models), np.float32), step=0)
        self._n_steps = 0
        self._offsets = backend.to_padded(offsets)
        self._last = xp.zeros(self._offsets.shape, np.float32)  # the predictors of the last epoch
        self._average_mean = self._average_centre = zeros

    def _of_design(self, array: Array) -> Array:
        return array[self._genotypes.backend.to_device(self._models.design)]

    def _by_design(self) -> list[tuple[int, Array]]:
        design = self._models.design
        return [(d, self._genotypes.backend.to_device(np.flatnonzero(design == d))) for d in np.unique(design).tolist()]

    def _dot(self, tables: Array, centre: Array | None, rows: Array, n_slices: int, first_sample: int) -> Array:
        """rows @ (X - centre), with X read through `tables`, on the samples from `first_sample` on."""
        genotypes, backend = self._genotypes, self._genotypes.backend
        digits = backend.to_digits(rows, n_slices)
        out = backend.empty((len(rows), genotypes.n_variants), np.float32)
        for slab, codes in zip(self._slabs, genotypes.rows.each(self._slabs), strict=True):
            part = None if centre is None else centre[slab]
            out[:, slab] = backend.dot(codes, tables[slab], digits, part, first_sample)
        return out

    def predict(self, batch: slice) -> tuple[Array, Array]:
        """The mean and variance of each model's predictor on a batch, without the offsets."""
        genotypes = self._genotypes
        backend, xp = genotypes.backend, genotypes.backend.xp
        effects = self.state.mean * self._of_design(self._inverse_norm)
        spread = self.state.variance * self._of_design(self._square_scale)
        out = xp.zeros((2, len(effects), batch.stop - batch.start), np.float32)
        for slab, codes in zip(self._slabs, genotypes.rows.each(self._slabs), strict=True):
            centre = genotypes.centre[slab]
            backend.add_product(codes, genotypes.tables[slab], centre, effects[:, slab] / UNIT, 2, out[0], batch.start)
            if self._is_logistic:  # otherwise the variance cancels within each antithetic pair
                backend.add_product(codes, self._squares[slab], 0 * centre, spread[:, slab], 2, out[1], batch.start)
        for d, own in self._by_design():
            out[0][own] -= effects[own] @ self._loadings[d].T @ self._whiteners[d] @ self._covariates[:, batch]
        out = genotypes.sum_on_device(out)
        return out[0], out[1]

    def gradients(self, batch: slice, mean: Array, variance: Array, key: int) -> tuple[Array, Array, Array, Array]:
        """One draw's residuals [n_models, batch] and their loadings on the covariates; and, per unit of each variant's
        norm, the gradient and the curvature of the batch's log-likelihood, times the residual variance."""
        genotypes = self._genotypes
        backend, xp = genotypes.backend, genotypes.backend.xp
        models = self._models
        # Rivals in the search, and a fit and its twin, share their draws, so that their differences are not luck.
        index = backend.to_device(np.column_stack([models.outcome, models.design, models.left_out]), np.int32)
        residuals, curvatures = backend.draw_gradients(
            mean + self._offsets[:, batch],
            variance,
            self._values,
            self._masks,
            index,
            batch.start,
            key,
            self._is_logistic,
        )
        gradient = self._dot(genotypes.tables, genotypes.centre, residuals, self._n_slices, batch.start) / UNIT
        loadings = xp.zeros((len(models), len(self._covariates)), np.float32)
        for d, own in self._by_design():
            loadings[own] = residuals[own] @ self._covariates[:, batch].T @ self._whiteners[d].T
            gradient[own] -= loadings[own] @ self._loadings[d]
        gradient *= self._of_design(self._inverse_norm)
        curvature = self._dot(self._squares, None, curvatures, n_slices=1, first_sample=batch.start)
        return residuals, loadings, gradient, curvature * self._of_design(self._square_scale)

    def epoch(self, batches: list[slice], n_batches: int, rate: np.ndarray, key: int) -> np.ndarray:
        """Steps through `batches`, of which `n_batches` cover the samples. Returns each model's relative change."""
        backend, xp = self._genotypes.backend, self._genotypes.backend.xp
        device_rate = backend.to_device(rate, np.float32)
        weights = self._of_design(self._weights)
        predictors = xp.zeros(self._last.shape, np.float32)
        residual_squares = xp.zeros(len(rate))
        covariate_scores = xp.zeros((len(rate), len(self._covariates)), np.float32)
        self._average_mean = xp.zeros(self.state.mean.shape, np.float32)
        self._average_centre = xp.zeros(self.state.mean.shape, np.float32)
        for batch in batches:
            mean, variance = self.predict(batch)
            residuals, loadings, gradient, curvature = self.gradients(batch, mean, variance, key)
            self._n_steps += 1
            backend.adam_step(self.state, n_batches * gradient, n_batches * curvature, device_rate, self._n_steps)
            predictors[:, batch] = mean + self._offsets[:, batch]
            residual_squares += (residuals * residuals / xp.maximum(weights[:, batch], 1e-12)).sum(axis=1)
            covariate_scores += loadings
            self._average_mean += self.state.mean / len(batches)
            self._average_centre += self.state.centre / len(batches)
        # The covariates have no prior, and take half a Newton step an epoch.
        step = n_batches / len(batches) / 2
        for d, own in self._by_design():
            self._offsets[own] += covariate_scores[own] @ self._whiteners[d] @ self._covariates * step
        moved = predictors - self._last
        self._last = predictors
        if self._n_steps == len(batches):  # the first epoch has none to compare with
            return np.full(len(rate), np.inf)
        ratio = (weights * moved * moved).sum(axis=1) / xp.maximum(residual_squares, 1e-30) * (len(batches) / n_batches)
        return np.sqrt(backend.to_host(ratio))

    def snapshot(self) -> Arrays:
        arrays = self.state._asdict() | {"offsets": self._offsets, "last": self._last}
        arrays = {name: self._genotypes.backend.to_host(array) for name, array in arrays.items()}
        return arrays | {"steps": self._n_steps}

    def restore(self, saved: Arrays, members: np.ndarray) -> None:
        """From a `snapshot` taken when these of the models were left."""
        put = self._genotypes.backend.to_device
        self.state = AdamState(*(put(saved[name]) for name in AdamState._fields))
        self._models = self._models.take(members)
        self._offsets = put(saved["offsets"])
        self._last = put(saved["last"])
        self._n_steps = int(saved["steps"])

    def release(self, done: np.ndarray) -> tuple[Array, Array, Array]:
        """Drops the models that are `done`, and returns their effects, latent centres and offsets."""
        backend = self._genotypes.backend
        gone = backend.to_device(np.flatnonzero(done))
        kept = backend.to_device(np.flatnonzero(~done))
        effects = (self._average_mean * self._of_design(self._inverse_norm))[gone]
        offsets = self._offsets[gone][:, : self._genotypes.n_samples]
        self.state = AdamState(*(array[kept] for array in self.state))
        self._offsets = self._offsets[kept]
        self._last = self._last[kept]
        self._models = self._models.take(np.flatnonzero(~done))
        return effects, self._average_centre[gone], offsets
