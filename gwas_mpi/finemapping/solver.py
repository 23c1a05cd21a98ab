"""From genotypes and traits to posteriors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.null_model import NullModel
from gwas_mpi.finemapping.effects import DOMINANCE, SUSIE, SingleEffectModel
from gwas_mpi.finemapping.esnn import SingleEffectNetwork
from gwas_mpi.finemapping.features import features_of
from gwas_mpi.finemapping.ibss import fit_ensembles
from gwas_mpi.finemapping.likelihoods import Likelihood
from gwas_mpi.finemapping.posterior import Posterior, summarise
from gwas_mpi.options.finemapping import Finemapping


class Problem(NamedTuple):
    """One trait at one locus."""

    genotypes: Array
    """On the device: packed rows, or int16 levels."""
    null: NullModel
    core: slice = slice(None)
    """The variants of interest. The others are there to take the signals that are theirs."""


class Solver:
    def __init__(self, backend: Backend, options: Finemapping, seed: int, min_mac: int = 0, min_maf: float = 0) -> None:
        self._backend = backend
        self._options = options
        self._min_mac = min_mac
        self._min_maf = min_maf
        self._model: SingleEffectModel = SUSIE if options.method == "susie" else DOMINANCE
        if options.method == "esnn":
            self._model = SingleEffectNetwork(backend, [int(width) for width in options.hidden], seed)

    def solve(self, problems: Sequence[Problem]) -> list[Posterior]:
        """No result depends on the other problems."""
        likelihoods = [self._likelihood(problem) for problem in problems]
        ensembles = fit_ensembles(likelihoods, self._model, int(self._options.max_effects))
        return [
            summarise(likelihood, ensemble, problem.core, self._options)
            for problem, likelihood, ensemble in zip(problems, likelihoods, ensembles, strict=True)
        ]

    def _likelihood(self, problem: Problem) -> Likelihood:
        features = features_of(self._backend, problem.genotypes, problem.null.trait.observed)
        maf = np.minimum(features.frequency, 1 - features.frequency)
        eligible = (np.rint(2 * features.n_called * maf) >= self._min_mac) & (maf >= self._min_maf - 1e-9)
        return Likelihood.of(features, problem.null, eligible)
