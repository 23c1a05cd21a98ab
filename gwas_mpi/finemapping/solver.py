"""From genotypes and traits to posteriors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.checkpoints import Arrays
from gwas_mpi.finemapping.effects import DOMINANCE, SUSIE, SingleEffectModel
from gwas_mpi.finemapping.esnn import SingleEffectNetwork
from gwas_mpi.finemapping.features import Features
from gwas_mpi.finemapping.ibss import fit_ensembles
from gwas_mpi.finemapping.posterior import Posterior, summarise
from gwas_mpi.finemapping.revision import LocusFit, Problem
from gwas_mpi.options.finemapping import Finemapping


class Solution(NamedTuple):
    variants: np.ndarray
    """The problem's, and their rivals."""
    core: slice
    posterior: Posterior

    def to_arrays(self) -> Arrays:
        core = np.array([self.core.start, self.core.stop])
        return {"variants": self.variants, "core": core, **self.posterior.to_arrays()}

    @staticmethod
    def from_arrays(arrays: Arrays) -> "Solution":
        return Solution(arrays["variants"], slice(*arrays["core"].tolist()), Posterior.from_arrays(arrays))


class Solver:
    def __init__(self, backend: Backend, options: Finemapping, seed: int, min_mac: int = 0, min_maf: float = 0) -> None:
        self._backend = backend
        self._options = options
        self._min_mac = min_mac
        self._min_maf = min_maf
        self._model: SingleEffectModel = SUSIE if options.method == "susie" else DOMINANCE
        if options.method == "esnn":
            self._model = SingleEffectNetwork(backend, [int(width) for width in options.hidden], seed)

    def solve(self, problems: Sequence[Problem]) -> list[Solution]:
        """No result depends on the other problems."""
        fits = [LocusFit(self._backend, problem, self._eligible) for problem in problems]
        waiting = fits
        while waiting:
            # Rivals bring signals of their own, which must not take the places of the locus's.
            sizes = [int(self._options.max_effects) * (2 if fit.has_rivals else 1) for fit in waiting]
            ensembles = fit_ensembles([fit.likelihood for fit in waiting], self._model, sizes)
            waiting = [fit for fit, ensemble in zip(waiting, ensembles, strict=True) if fit.revise(ensemble)]
        return [
            Solution(
                fit.variants, fit.core, summarise(fit.likelihood, fit.ensemble, fit.tests, fit.core, self._options)
            )
            for fit in fits
        ]

    def _eligible(self, features: Features) -> np.ndarray:
        maf = np.minimum(features.frequency, 1 - features.frequency)
        return (np.rint(2 * features.n_called * maf) >= self._min_mac) & (maf >= self._min_maf - 1e-9)
