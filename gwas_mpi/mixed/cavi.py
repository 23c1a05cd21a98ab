"""Block coordinate ascent on the ELBO of the spike-and-slab model, for many models in each pass.

For each block, one product gives X'R, sweeps settle the block's effects inside its correlation matrix, and one
product updates R. X'R is exact at every visit, so the shared correlation matrices affect only the speed of
convergence, not its end. A binary trait uses the same loop on the working residual (y - p) / W, with W fixed.

Across ranks the models are split into batches that travel round a ring. Each model thus meets the same blocks in the
same order as on one rank. (Updating shards side by side against a stale residual diverges in related cohorts.)
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gwas_mpi.backend.layout import Array, aligned_empty
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Arrays, Checkpoints, with_prefix, without_prefix
from gwas_mpi.core.designs import Designs
from gwas_mpi.mixed.models import Models
from gwas_mpi.mixed.passes import Coordinator, ModelBatch, Sweeper
from gwas_mpi.progress import Progress


class CoordinateAscent:
    has_latent = False
    checkpoints = Checkpoints()

    def __init__(self, genotypes: GenotypeOperator, correlations: Array, progress: Progress) -> None:
        self.genotypes = genotypes
        self.correlations = correlations
        self.progress = progress

    def fit(self, models: Models, designs: Designs, tolerance: float) -> None:
        """See `Optimiser`. A model that is not done after `passes.MAX_PASSES` is marked as not converged."""
        genotypes = self.genotypes
        backend, ranks = genotypes.backend, genotypes.ranks
        sweeper = Sweeper(genotypes, self.correlations, models, designs)
        coordinator = Coordinator(genotypes, models, designs, tolerance) if ranks.rank == 0 else None
        # Dealt out in turn, since neighbours converge together and batches should shrink evenly.
        groups = [np.arange(first, len(models), ranks.size) for first in range(min(len(models), ranks.size))]
        batch: ModelBatch | None = None
        n_started = 0

        def state() -> Arrays:
            """The keys are a format."""
            arrays = with_prefix("sweeper", sweeper.snapshot()) | {"started": n_started}
            arrays |= with_prefix("panel", _on_each_array(batch, backend.to_host) if batch else {})
            return arrays | with_prefix("keeper", coordinator.snapshot() if coordinator else {})

        with self.checkpoints.loop(models.identity) as loop:
            saved = loop.resumed
            if saved:
                sweeper.restore(without_prefix("sweeper", saved))
                n_started = int(saved["started"])
                held = without_prefix("panel", saved)
                if held:
                    batch = ModelBatch(**_on_each_array(ModelBatch(**held), backend.to_device))
                if coordinator:
                    coordinator.restore(without_prefix("keeper", saved))
            while True:
                if coordinator:
                    members = coordinator.finish_pass(batch) if batch else np.zeros(0, int)
                    if n_started < len(groups) and not len(members):
                        members = groups[n_started]
                        n_started += 1
                    batch = None  # its residuals make room for the next one's
                    batch = coordinator.start_pass(members) if len(members) else None
                    self.progress.update(coordinator.share_done(), 1)
                if not any(ranks.allgather(batch is not None)):
                    break
                if batch:
                    sweeper.sweep(batch)
                batch = self._ring_shift(batch)
                loop.turn(state)
            loop.finish(state, models.effects.nbytes + models.predictor.nbytes)
        models.converged[:] = ranks.broadcast(coordinator.converged() if coordinator else None)
        if ranks.size > 1:
            models.predictor[:] = backend.to_device(ranks.on_first(lambda: backend.to_host(models.predictor)))

    def _ring_shift(self, batch: ModelBatch | None) -> ModelBatch | None:
        backend, ranks = self.genotypes.backend, self.genotypes.ranks
        if ranks.size == 1:
            return batch
        direct = ranks.takes_device_arrays
        sent = None
        if batch:  # the residuals travel as a bare buffer, and the batch carries only their shape
            sent = backend.for_mpi(batch.residuals, direct)
            batch = replace(batch, residuals=batch.residuals.shape, drift=backend.to_host(batch.drift))
        batch = ranks.ring_shift(batch)
        if batch is None:
            ranks.ring_shift_array(sent, None)
            return None
        empty = backend.empty if direct else aligned_empty
        received = empty(batch.residuals, np.float32)
        ranks.ring_shift_array(sent, backend.for_mpi(received, direct=True))
        return replace(batch, residuals=backend.to_device(received), drift=backend.to_device(batch.drift))


def _on_each_array(batch: ModelBatch, move: Callable[[Array], Array]) -> Arrays:
    return vars(batch) | {"residuals": move(batch.residuals), "drift": move(batch.drift)}
