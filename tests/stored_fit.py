"""The fit whose snapshot is in stored/snapshot-v1. It was stopped after its fourth pass."""

import numpy as np
from support import operator_for

from gwas_mpi.core.designs import make_designs
from gwas_mpi.core.families import BINOMIAL
from gwas_mpi.mixed.cavi import CoordinateAscent
from gwas_mpi.mixed.models import Models, Prior
from gwas_mpi.mixed.outcomes import Outcomes
from gwas_mpi.parallel import Ranks, Task
from gwas_mpi.progress import Progress
from gwas_mpi.runtime.checkpoint_log import CheckpointLog
from gwas_mpi.runtime.snapshots import StoredCheckpoints
from gwas_mpi.streams import hashed
from gwas_mpi.structure.ld import block_correlations


def fit(folder):
    """Two models of a binary trait. The data are hashes, which no release of NumPy will change."""
    n, first = 200, np.zeros(2, int)
    draws = np.array([hashed(np.uint32(1), np.uint32(i)) % 3 for i in range(13 * n)], float).reshape(13, n)
    genotypes, cases = operator_for(draws[:12], np.arange(12) // 6), draws[[0, 7, 12]].sum(axis=0) > 3
    values, weights = cases[None].astype(np.float32), np.full((1, n), 0.25, np.float32)
    designs = make_designs(genotypes, np.ones((1, n)), weights.astype(float))
    everyone = make_designs(genotypes, np.ones((1, n)), np.ones((1, n)))
    optimiser = CoordinateAscent(genotypes, block_correlations(genotypes, everyone, Progress()), Progress())
    optimiser.checkpoints = StoredCheckpoints(CheckpointLog(folder, Ranks(), Task()), Ranks())
    outcomes = Outcomes(BINOMIAL, values, 0 * values, weights, np.ones(1))
    models = Models.cold(optimiser, outcomes, first, first, [Prior(0.2, -0.5, 0.5), Prior(1.0, -0.5, 0.3)])
    optimiser.fit(models, designs, 1e-4)
    return models
