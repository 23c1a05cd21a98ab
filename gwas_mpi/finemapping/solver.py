"""From genotypes and traits to posteriors.

A locus is first fitted as it is. That shows which far variants rival its effects, and whose missing calls matter. If
there are any, it is fitted again with them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import Array
from gwas_mpi.checkpoints import Arrays
from gwas_mpi.core.null_model import NullModel
from gwas_mpi.finemapping.effects import DOMINANCE, SUSIE, SingleEffectModel
from gwas_mpi.finemapping.encodings import features_of
from gwas_mpi.finemapping.esnn import SingleEffectNetwork
from gwas_mpi.finemapping.features import Features
from gwas_mpi.finemapping.ibss import Ensemble, fit_ensembles
from gwas_mpi.finemapping.imputation import contenders, imputations
from gwas_mpi.finemapping.likelihoods import Likelihood
from gwas_mpi.finemapping.missing import Missingness
from gwas_mpi.finemapping.posterior import Posterior, summarise
from gwas_mpi.finemapping.rivals import Rivalry
from gwas_mpi.options.finemapping import Finemapping

_MOST_WIDENINGS = 2
_MOST_IMPUTATIONS = 3
"""Fits of a locus that follow from new rivals, and from new imputations. One of each is usually enough."""
_LEAST_BLOCK = 256
"""Far variants are read, and join a locus, as many at a time as it has itself, but at least this many."""
_LEAST_IN_CORE = 0.01
"""An effect with less probability in the core is another locus's, and its rivals do not matter."""


class Problem(NamedTuple):
    """One trait at one locus. Variants are in order of position."""

    read: Callable[[np.ndarray], Array]
    """Gives any variants' genotypes on the device: packed rows, or int16 levels."""
    variants: np.ndarray
    null: NullModel
    core: slice = slice(None)
    """Those of interest. The others are there to take the signals that are theirs."""
    before: np.ndarray = np.zeros(0, int)
    after: np.ndarray = np.zeros(0, int)
    """The far variants on each side, which may be rivals."""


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
        fits = [_Fit(self._backend, problem, self._eligible) for problem in problems]
        waiting = fits
        while waiting:
            # Rivals bring signals of their own, which must not take the places of the locus's.
            sizes = [int(self._options.max_effects) * (2 if fit.has_rivals else 1) for fit in waiting]
            ensembles = fit_ensembles([fit.likelihood for fit in waiting], self._model, sizes)
            waiting = [fit for fit, ensemble in zip(waiting, ensembles, strict=True) if fit.revise(ensemble)]
        return [
            Solution(fit.variants, fit.core, summarise(fit.likelihood, fit.ensemble, fit.core, self._options))
            for fit in fits
        ]

    def _eligible(self, features: Features) -> np.ndarray:
        maf = np.minimum(features.frequency, 1 - features.frequency)
        return (np.rint(2 * features.n_called * maf) >= self._min_mac) & (maf >= self._min_maf - 1e-9)


class _Fit:
    """A problem, as its fits so far have revised it."""

    ensemble: Ensemble

    def __init__(self, backend: Backend, problem: Problem, eligible: Callable[[Features], np.ndarray]) -> None:
        self._backend = backend
        self._problem = problem
        self._eligible = eligible
        self._far = np.concatenate([problem.before, problem.after])
        self._candidates = np.arange(len(self._far))
        self._rivals = np.zeros(0, int)
        """Both are places in `_far`."""
        self._n_widenings = 0
        self._load()

    @property
    def has_rivals(self) -> bool:
        return len(self._rivals) > 0

    def _features_of(self, variants: np.ndarray) -> Features:
        return features_of(self._backend, self._problem.read(variants), self._problem.null.trait.observed)

    def _load(self) -> None:
        problem = self._problem
        n_before = int(np.searchsorted(self._rivals, len(problem.before)))
        self.variants = np.insert(self._far[self._rivals], n_before, problem.variants)
        start, stop, _ = problem.core.indices(len(problem.variants))
        self.core = slice(n_before + start, n_before + stop)
        self._features = self._features_of(self.variants)
        self._missingness = Missingness(self._features, problem.null)
        self._n_imputations = 0
        self._restart()

    def _restart(self) -> None:
        features = self._features
        called = self._missingness.called()
        self.likelihood = Likelihood.of(features, self._problem.null, called, self._eligible(features))

    def revise(self, ensemble: Ensemble) -> bool:
        """Takes the fit of `likelihood`, and returns whether there is a new one to fit."""
        if self._n_imputations:  # a variant's own test stays that of its calls
            ensemble = replace(ensemble, marginal=self.ensemble.marginal)
        self.ensemble = ensemble
        return self._widen() or self._impute()

    def _widen(self) -> bool:
        fits = [one.fit for one in self.ensemble.effects if one.alpha[self.core].sum() > _LEAST_IN_CORE]
        fits = [fit for fit in fits if fit.any()]
        candidates = self._candidates
        if not fits or not len(candidates) or self._n_widenings == _MOST_WIDENINGS:
            return False
        rivalry = Rivalry(self.likelihood, fits)
        size = max(_LEAST_BLOCK, len(self._problem.variants))
        strength = np.zeros(len(candidates))
        is_live = np.zeros(len(candidates), bool)
        for start in range(0, len(candidates), size):
            block = slice(start, start + size)
            features = self._features_of(self._far[candidates[block]])
            strength[block], is_live[block] = self._eligible(features) * np.array(rivalry(features))
        chosen = np.argsort(-strength, kind="stable")[: min(size, np.count_nonzero(strength))]
        is_live[chosen] = False
        self._candidates = candidates[is_live]
        if not len(chosen):
            return False
        self._rivals = np.union1d(self._rivals, candidates[chosen])
        self._n_widenings += 1
        self._load()
        return True

    def _impute(self) -> bool:
        features = self._features
        index = contenders(features, self._missingness, self.ensemble)
        if not len(index) or self._n_imputations == _MOST_IMPUTATIONS:
            return False
        leads = np.array([effect.alpha.argmax() for effect in self.ensemble.effects])
        features.impute(list(imputations(features, self._problem.null, index, leads, self._missingness.informative)))
        self._n_imputations += 1
        self._restart()
        return True
