"""Fits many models in rounds, each of which ends in one pass over the genome for all of them."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from gwas_mpi.penalised.hessian import LARGE
from gwas_mpi.penalised.problem import Fit, Path, Regression
from gwas_mpi.penalised.tracer import Tracer
from gwas_mpi.penalised.workspace import Workspace

_REMEMBERED_BYTES = 2**29


def solve(regression: Regression, fits: Sequence[Fit]) -> list[Path]:
    """Collective. Variants are shared among the ranks for the passes, and models for the work between them.

    A model's path depends on no other model, and not on the number of ranks or threads.
    """
    genome, ranks, n_samples = regression.genome, regression.genome.ranks, regression.genome.n_samples
    mine = [Tracer(regression, fit) for fit in fits[ranks.rank :: ranks.size]]
    first = True
    while True:
        running = [tracer for tracer in mine if not tracer.path]
        waves = _waves(running, n_samples * ranks.size, genome.backend.workspace_bytes)
        sizes = np.array([tracer.frontier.size for tracer in running], int)
        for tracer, size, taken in zip(running, sizes, np.cumsum(4 * sizes**2), strict=True):
            tracer.hessians.may_remember = size > LARGE and taken <= _REMEMBERED_BYTES
        if not (n_waves := max(ranks.allgather(len(waves)))):
            break
        for wave in waves + [[]] * (n_waves - len(waves)):
            outcomes = np.array([tracer.outcomes for tracer in wave]).reshape(-1, n_samples)
            weights = np.array([tracer.weights for tracer in wave]).reshape(-1, n_samples)
            workspace = Workspace(regression, [tracer.frontier.groups for tracer in wave], outcomes, weights)
            workspace.run([tracer.advance(slot) for tracer, slot in zip(wave, workspace.slots, strict=True)])
            workspace.slots.clear()  # they refer back to it, and it is too large to wait for the collector
        asked = ranks.allgather(
            [(trial.residual, tracer.frontier.n_best) for tracer in running for trial in tracer.trials]
        )
        residuals, n_best = map(np.array, zip(*(row for part in asked for row in part), strict=True))
        # The first pass has no solution to check.
        found = iter(genome.screen(residuals, n_best, precise=not first)[sum(map(len, asked[: ranks.rank])) :])
        for tracer in running:
            tracer.review(list(islice(found, len(tracer.trials))))
        first = False
    paths = ranks.allgather([tracer.path for tracer in mine if tracer.path])
    return [paths[i % ranks.size][i // ranks.size] for i in range(len(fits))]


def _waves(tracers: Sequence[Tracer], n_samples: int, most_bytes: int) -> list[list[Tracer]]:
    """Runs of `tracers` whose Hessians and packed rows are worth holding at once."""
    waves: list[list[Tracer]] = []
    taken = most_bytes
    for tracer in tracers:
        size = tracer.frontier.size
        needed = size * (4 * size + n_samples // 4) + 20 * n_samples
        if taken + needed > most_bytes:
            waves.append([])
            taken = 0
        waves[-1].append(tracer)
        taken += needed
    return waves
