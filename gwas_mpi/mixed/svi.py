"""Stochastic variational inference: Adam on minibatches of samples, for many models in each step.

A step draws each sample's predictor from N(X b, X^2 w), with b and w the effects' posterior means and variances
(local reparameterisation), as an antithetic pair. Two products then carry the gradient back to the effects.

The posterior of an effect is its prior times a Gaussian factor, whose centre and precision are the parameters: the
ELBO's optimum has this form, and `Backend.adam_step` follows the natural gradient, which is on one scale for all
variants. Batches are runs of samples, visited in a fixed order, and a sample keeps its draw from epoch to epoch. The
iterates then settle into a cycle, so that the change between epochs measures convergence, with no schedule of rates to
mimic it. Their mean over the last epoch is the result.

Ranks sum each batch's predictions, so the fit does not depend on their number.
"""

import numpy as np

from gwas_mpi.backend.layout import CHUNK, Array, padded
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Arrays, Checkpoints, Loop, with_prefix, without_prefix
from gwas_mpi.core.covariates import project_out
from gwas_mpi.core.designs import Designs
from gwas_mpi.mixed.models import Models, share_converged
from gwas_mpi.mixed.trainer import Trainer
from gwas_mpi.progress import Progress
from gwas_mpi.streams import stream

MAX_EPOCHS = 400
N_BATCHES = 8
_RATE = 0.08
"""The share of its natural gradient that a parameter moves in one step."""
_PATIENCE = 4
"""Epochs without a new least change, after which a model's rate is cut."""
_RATE_CUT, _LEAST_RATE = 0.7, 0.1
"""The factor of each cut, and the share of the first rate that always remains."""


class StochasticAscent:
    has_latent = True
    checkpoints = Checkpoints()

    def __init__(self, genotypes: GenotypeOperator, seed: int, progress: Progress) -> None:
        self.genotypes = genotypes
        self._seed = seed
        self._progress = progress
        n_chunks = padded(genotypes.n_samples) // CHUNK
        edges = CHUNK * np.unique(np.arange(N_BATCHES + 1) * n_chunks // N_BATCHES)
        order = stream(seed, "batches").permutation(len(edges) - 1)
        self.batches = [slice(int(edges[i]), int(edges[i + 1])) for i in order]

    def fit(self, models: Models, designs: Designs, tolerance: float) -> None:
        """See `Optimiser`. A model that is not done after MAX_EPOCHS is marked as not converged."""
        with self.checkpoints.loop(models.identity) as loop:
            self._fit(models, designs, tolerance, loop)

    def _fit(self, models: Models, designs: Designs, tolerance: float, loop: Loop) -> None:
        genotypes = self.genotypes
        offsets = models.predictor - adjusted_product(genotypes, designs, models.design, models.effects)
        trainer = Trainer(genotypes, models, designs, offsets)
        key = int(stream(self._seed, "draws").integers(2**31))
        epoch = 0
        members = np.arange(len(models))
        rate = np.ones(len(models))
        least = np.full(len(models), np.inf)  # change so far
        stale = np.zeros(len(models), int)  # epochs since then
        # Adam divides by the gradient's noise, which is about this in the units of the parameters, plus 1.
        adam_rate = _RATE * (np.sqrt(len(self.batches) - 1) + 1)
        n_rounds = N_BATCHES // len(self.batches)  # a tiny cohort has fewer batches, and repeats them
        on_host = {"rate": rate, "least": least, "stale": stale, "converged": models.converged}
        on_device = {"offsets": offsets, "effects": models.effects, "latent": models.latent}
        saved = loop.resumed
        if saved:
            epoch = int(saved["epoch"])
            members = saved["members"]
            trainer.restore(without_prefix("trainer", saved), members)
            for name, array in on_host.items():
                array[:] = saved[name]
            for name, array in on_device.items():
                array[:] = genotypes.backend.to_device(saved[name])

        def state() -> Arrays:
            arrays = on_host | {name: genotypes.backend.to_host(array) for name, array in on_device.items()}
            return arrays | {"epoch": epoch, "members": members} | with_prefix("trainer", trainer.snapshot())

        while len(members):
            change = trainer.epoch(self.batches * n_rounds, len(self.batches), adam_rate * rate[members], key)
            # An epoch covers about half of the way that is left.
            change = genotypes.ranks.broadcast(2 * change / rate[members])
            stale[members] = np.where(change < least[members], 0, stale[members] + 1)
            least[members] = np.minimum(least[members], change)
            stalled = members[stale[members] >= _PATIENCE]
            rate[stalled] = np.maximum(_RATE_CUT * rate[stalled], _LEAST_RATE)
            stale[stalled] = 0
            least[stalled] = np.inf
            models.converged[members] = change < tolerance
            done = models.converged[members] | (epoch == MAX_EPOCHS - 1)
            self._progress.update(share_converged(least, tolerance), 1)
            if done.any():
                finished = members[done]
                models.effects[finished], models.latent[finished], offsets[finished] = trainer.release(done)
                members = members[~done]
            epoch += 1
            loop.turn(state)
        loop.finish(state, sum(array.nbytes for array in on_device.values()))
        predictors = offsets + adjusted_product(genotypes, designs, models.design, models.effects)
        for model, (outcome, design) in enumerate(zip(models.outcome, models.design, strict=True)):
            basis = designs.basis(design)
            models.predictor[model] = models.outcomes.refit(outcome, predictors[model], basis, designs.weights[design])


def adjusted_product(genotypes: GenotypeOperator, designs: Designs, design: np.ndarray, effects: Array) -> Array:
    """X @ effects, less its part in each row's covariates."""
    product = genotypes.combine(effects, n_slices=3)
    for d in np.unique(design):
        own = np.flatnonzero(design == d)
        product[own] = project_out(product[own], designs.basis(d), designs.weights[d])
    return product
