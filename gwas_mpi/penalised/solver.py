"""Fits many models in rounds, each of which ends in one pass over the genome for all of them."""

from collections.abc import Sequence
from itertools import chain, islice

import numpy as np

from gwas_mpi.penalised.hessian import LARGE
from gwas_mpi.penalised.problem import Fit, Path, Regression
from gwas_mpi.penalised.tracer import Tracer
from gwas_mpi.penalised.workspace import Workspace

_REMEMBERED_BYTES = 2**29
"""Of the float32 Gram matrices that a rank keeps from one round to the next."""


def solve(regression: Regression, fits: Sequence[Fit]) -> list[Path]:
    """Collective. Variants are shared among the ranks for the passes, and models for the work between them.

    A model's path depends on no other model, and not on the number of ranks or threads.
    """
    genome = regression.genome
    ranks = genome.ranks
    n_samples = genome.n_samples
    own = [Tracer(regression, fit) for fit in fits[ranks.rank :: ranks.size]]
    precise = False  # the first pass has no solution to check
    while True:
        running = [tracer for tracer in own if not tracer.path]
        sizes = np.array([tracer.frontier.size for tracer in running], int)
        for tracer, size, n_bytes in zip(running, sizes, np.cumsum(4 * sizes**2), strict=True):
            tracer.hessians.may_remember = size > LARGE and n_bytes <= _REMEMBERED_BYTES
        batches = _batches(running, n_samples * ranks.size, genome.backend.workspace_bytes)
        n_batches = max(ranks.allgather(len(batches)))
        if not n_batches:
            break
        batches += [[] for _ in range(n_batches - len(batches))]  # every rank must help to make each workspace
        for batch in batches:
            outcomes = np.array([tracer.outcomes for tracer in batch]).reshape(-1, n_samples)
            weights = np.array([tracer.weights for tracer in batch]).reshape(-1, n_samples)
            workspace = Workspace(regression, [tracer.frontier.groups for tracer in batch], outcomes, weights)
            workspace.run([tracer.advance(slot) for tracer, slot in zip(batch, workspace.slots, strict=True)])
            workspace.slots.clear()  # they refer back to it, and it is too large to wait for the collector

        requests = [(trial.residual, tracer.frontier.n_best) for tracer in running for trial in tracer.trials]
        by_rank = ranks.allgather(requests)
        residuals, n_best = map(np.array, zip(*chain.from_iterable(by_rank), strict=True))
        first_own = sum(map(len, by_rank[: ranks.rank]))
        found = iter(genome.screen(residuals, n_best, precise)[first_own:])
        for tracer in running:
            tracer.review(list(islice(found, len(tracer.trials))))
        precise = True
    paths = ranks.allgather([tracer.path for tracer in own if tracer.path])
    return [paths[i % ranks.size][i // ranks.size] for i in range(len(fits))]


def _batches(tracers: Sequence[Tracer], n_samples: int, most_bytes: int) -> list[list[Tracer]]:
    """Runs of `tracers` whose Hessians, packed rows and five float32 `Responses` are worth holding at once."""
    batches: list[list[Tracer]] = []
    taken = 0
    for tracer in tracers:
        size = tracer.frontier.size
        needed = size * (4 * size + n_samples // 4) + 20 * n_samples
        if not batches or taken + needed > most_bytes:
            batches.append([])
            taken = 0
        batches[-1].append(tracer)
        taken += needed
    return batches
