"""What a locus is fitted with: the far variants that rival its effects, its samples' weights, and imputed calls.

Each is found from a fit, which is then made again. The strongest variant alone usually shows them all beforehand.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.layout import Array
from gwas_mpi.finemapping.baseline import Baseline, is_constant
from gwas_mpi.finemapping.encodings import features_of
from gwas_mpi.finemapping.features import Features
from gwas_mpi.finemapping.gaussian import Gaussian
from gwas_mpi.finemapping.ibss import SURE_GAIN, Ensemble, certain_effect
from gwas_mpi.finemapping.imputation import contenders, imputations
from gwas_mpi.finemapping.likelihoods import Likelihood
from gwas_mpi.finemapping.logistic import Logistic
from gwas_mpi.finemapping.missing import Missingness
from gwas_mpi.finemapping.rivals import Rivalry

_SIGNIFICANT = 30
"""The chi-square from which the strongest variant is taken to foretell an effect."""
_MOST_WIDENINGS = 3
_MOST_REWEIGHTINGS = 2
_MOST_IMPUTATIONS = 4
"""Fits of a locus that follow from new rivals, weights and imputations. One of each is usually enough."""
_LEAST_OF_GENOTYPE = 0.2
"""Of a sample's variance. A genotype in which a trait is nearly always 0 must not take all the weight."""
_LEAST_BLOCK = 256
"""Far variants are read, and join a locus, as many at a time as it has itself, but at least this many."""
_LEAST_IN_CORE = 0.01
"""An effect with less probability in the core is another locus's, and its rivals do not matter."""


class Problem(NamedTuple):
    """One trait at one locus. Variants are in order of position."""

    read: Callable[[np.ndarray], Array]
    """Gives any variants' genotypes on the device: packed rows, or int16 levels."""
    variants: np.ndarray
    baseline: Baseline
    core: slice = slice(None)
    """Those of interest. The others are there to take the signals that are theirs."""
    before: np.ndarray = np.zeros(0, int)
    after: np.ndarray = np.zeros(0, int)
    """The far variants on each side, which may be rivals."""


class LocusFit:
    """A problem, as its fits so far have revised it."""

    ensemble: Ensemble

    def __init__(self, backend: Backend, problem: Problem, eligible: Callable[[Features], np.ndarray]) -> None:
        self._backend = backend
        self._problem = problem
        self._baseline = problem.baseline
        self._batches: list[np.ndarray] = []
        self._n_reweightings = 0
        self._eligible = eligible
        self._far = np.concatenate([problem.before, problem.after])
        self._candidates = np.arange(len(self._far))
        self._rivals = np.zeros(0, int)
        """Both are places in `_far`."""
        self._n_widenings = 0
        self._searched = set[int]()
        """The leading variants of the effects whose rivals have been looked for."""
        self._load()
        while self._anticipate() and not self._n_imputations:
            pass

    @property
    def has_rivals(self) -> bool:
        return len(self._rivals) > 0

    def _features_of(self, variants: np.ndarray) -> Features:
        return features_of(self._backend, self._problem.read(variants), self._baseline.null.trait.observed)

    def _load(self) -> None:
        problem = self._problem
        n_before = int(np.searchsorted(self._rivals, len(problem.before)))
        self.variants = np.insert(self._far[self._rivals], n_before, problem.variants)
        start, stop, _ = problem.core.indices(len(problem.variants))
        self.core = slice(n_before + start, n_before + stop)
        self._features = self._features_of(self.variants)
        self._missingness = Missingness(self._features, self._baseline)
        self._n_imputations = 0
        self._restart()
        self.tests = np.where(self.likelihood.root.usable, self.likelihood.tests, np.nan)
        """Of each variant alone, on its own calls."""

    def _restart(self) -> None:
        features = self._features
        called = self._missingness.called()
        kind = Logistic if self._baseline.null.trait.family.is_logistic else Gaussian
        self.likelihood: Likelihood = kind(features, self._baseline, called, self._eligible(features))

    def _anticipate(self) -> bool:
        """`revise`, for an effect of the strongest variant alone."""
        likelihood = self.likelihood
        features = self._features
        evidence = likelihood.marginal
        chi_square = (evidence.z**2).sum(axis=0)
        top = int(chi_square.argmax())
        is_complete = not len(self._candidates) and (features.n_called == features.n_samples).all()
        if is_complete or chi_square[top] < _SIGNIFICANT:
            return False
        effect = certain_effect(likelihood, evidence, top, evidence.z[:, top])
        likelihood.add(effect.fit)
        is_revised = self.revise(Ensemble([effect], evidence.z, n_sweeps=0, converged=False))
        likelihood.add(-effect.fit)
        return is_revised

    def revise(self, ensemble: Ensemble) -> bool:
        """Takes the fit of `likelihood`, and returns whether there is a new one to fit."""
        self.ensemble = ensemble
        return self._widen() or self._reweight() or self._impute()

    def _widen(self) -> bool:
        effects = [one for one in self.ensemble.effects if one.alpha[self.core].sum() > _LEAST_IN_CORE]
        leads = [int(self.variants[one.alpha.argmax()]) for one in effects]
        fits = [one.fit for one, lead in zip(effects, leads, strict=True) if lead not in self._searched]
        self._searched.update(leads)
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

    def _reweight(self) -> bool:
        """A batch that lacks calls may have a variance of its own. So may a genotype, if the trait is skewed."""
        baseline = self._baseline
        if baseline.null.trait.family.is_logistic or self._n_reweightings == _MOST_REWEIGHTINGS:
            return False
        sure = [one.fit for one in self.ensemble.effects if one.gain > SURE_GAIN]
        fit = np.sum(sure, axis=0)
        if self._missingness.informative.any():
            values = baseline.null.trait.values
            # Where the trait is constant, there are no effects to give the weight to.
            sides = ((batch, (values[batch], values[~batch])) for batch in self._missingness.batches())
            self._batches += [batch for batch, both in sides if not any(map(is_constant, both))]
        if not (self._batches or (sure and baseline.tails and not self._n_reweightings)):
            return False
        rows = np.vstack([*self._batches, fit] if sure else self._batches)
        reweighted = baseline.reweighted(rows, fit, floor=0 if self._batches else _LEAST_OF_GENOTYPE)
        if not reweighted:
            return False
        self._baseline = reweighted
        self._n_reweightings += 1
        self._load()
        return True

    def _impute(self) -> bool:
        features = self._features
        index = contenders(features, self._missingness, self.ensemble)
        if not len(index) or self._n_imputations == _MOST_IMPUTATIONS:
            return False
        leads = np.array([effect.alpha.argmax() for effect in self.ensemble.effects])
        null = self._baseline.null
        features.impute(list(imputations(features, null, index, leads, self._missingness.informative)))
        self._n_imputations += 1
        self._restart()
        return True
