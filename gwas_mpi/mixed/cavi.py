"""Block coordinate ascent on the ELBO of the spike-and-slab model, for many models in each pass.

For each block, one product gives X'R, sweeps settle the block's effects inside its correlation matrix, and one
product updates R. X'R is exact at every visit, so the shared correlation matrices affect only the speed of
convergence, not its end. A binary trait uses the same loop on the working residual (y - p) / W, with W fixed.

Across ranks the models are split into panels that travel round a ring. Each model thus meets the same blocks in the
same order as on one rank. (Updating shards side by side against a stale residual diverges in related cohorts.)
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gwas_mpi.backend.layout import Array, aligned_empty
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.checkpoints import Arrays, Checkpoints, with_prefix, without_prefix
from gwas_mpi.mixed.designs import Designs
from gwas_mpi.mixed.models import Models
from gwas_mpi.mixed.passes import Keeper, Panel, Sweeper
from gwas_mpi.progress import Progress


class CoordinateAscent:
    has_latent = False
    checkpoints = Checkpoints()

    def __init__(self, genotypes: GenotypeOperator, correlations: Array, progress: Progress) -> None:
        self.genotypes, self.correlations, self.progress = genotypes, correlations, progress

    def fit(self, models: Models, designs: Designs, tolerance: float) -> None:
        """See `Optimiser`. A model that is not done after `passes.MAX_PASSES` is marked as not converged."""
        genotypes, backend, ranks = self.genotypes, self.genotypes.backend, self.genotypes.ranks
        sweeper = Sweeper(genotypes, self.correlations, models, designs)
        keeper = Keeper(genotypes, models, designs, tolerance) if ranks.rank == 0 else None
        # Dealt out in turn, since neighbours converge together and panels should shrink evenly.
        groups = [np.arange(first, len(models), ranks.size) for first in range(min(len(models), ranks.size))]
        panel: Panel | None = None
        n_started = 0

        def state() -> Arrays:
            arrays = with_prefix("sweeper", sweeper.snapshot()) | {"started": n_started}
            arrays |= with_prefix("panel", _on_each_array(panel, backend.to_host) if panel else {})
            return arrays | with_prefix("keeper", keeper.snapshot() if keeper else {})

        with self.checkpoints.loop(models.identity) as loop:
            if saved := loop.resumed:
                sweeper.restore(without_prefix("sweeper", saved))
                n_started, held = int(saved["started"]), without_prefix("panel", saved)
                panel = Panel(**_on_each_array(Panel(**held), backend.to_device)) if held else None
                if keeper:
                    keeper.restore(without_prefix("keeper", saved))
            while True:
                if keeper:
                    members = keeper.finish_pass(panel) if panel else np.zeros(0, int)
                    if n_started < len(groups) and not len(members):
                        members, n_started = groups[n_started], n_started + 1
                    panel = None  # its residuals make room for the next one's
                    panel = keeper.start_pass(members) if len(members) else None
                    self.progress.update(keeper.share_done(), 1)
                if not any(ranks.gather(panel is not None)):
                    break
                if panel:
                    sweeper.sweep(panel)
                panel = self._pass_on(panel)
                loop.turn(state)
            loop.finish(state, models.effects.nbytes + models.predictor.nbytes)
        models.converged[:] = ranks.broadcast(keeper and keeper.converged())
        if ranks.size > 1:
            models.predictor[:] = backend.to_device(ranks.on_first(lambda: backend.to_host(models.predictor)))

    def _pass_on(self, panel: Panel | None) -> Panel | None:
        backend, ranks = self.genotypes.backend, self.genotypes.ranks
        if ranks.size == 1:
            return panel
        direct, sent = ranks.takes_device_arrays, None
        if panel:
            sent = backend.for_mpi(panel.residuals, direct)
            panel = replace(panel, residuals=panel.residuals.shape, drift=backend.to_host(panel.drift))
        panel = ranks.pass_on(panel)
        received = panel and (backend.empty if direct else aligned_empty)(panel.residuals, np.float32)
        ranks.pass_on_array(sent, None if received is None else backend.for_mpi(received, direct=True))
        return panel and replace(panel, residuals=backend.to_device(received), drift=backend.to_device(panel.drift))


def _on_each_array(panel: Panel, move: Callable[[Array], Array]) -> Arrays:
    return vars(panel) | {"residuals": move(panel.residuals), "drift": move(panel.drift)}
