"""Finds the variants beyond a locus that may be the cause of its effects.

A strong signal casts a shadow on its weak tags, megabases away. Fitted alone, their locus takes that for a signal of
its own.
"""

import numpy as np

from gwas_mpi.finemapping.evidence import Cholesky
from gwas_mpi.finemapping.features import Features
from gwas_mpi.finemapping.imputation import OUT_OF_REACH
from gwas_mpi.finemapping.likelihoods import MIN_GENOTYPE_COUNT, Likelihood

_OWN_SIGNAL = 12
"""The chi-square, given the locus's effects, from which a variant may have a signal of its own."""
_HARMLESS_SHADOW = 0.75
"""As a z-score. A shadow this faint makes no set, and moves no effect by more than its error."""
_TAG = 0.5
"""A variant that is this correlated with an effect, and about as significant, may be its cause."""


class Rivalry:
    """Of the fit that `likelihood` holds, some of whose effects have these `fits`."""

    def __init__(self, likelihood: Likelihood, fits: list[np.ndarray]) -> None:
        weights = likelihood.null.weights
        self._z = np.sqrt([likelihood.squared_length(fit) for fit in fits])
        rows = [likelihood.contributions(), *(fit * weights / z for fit, z in zip(fits, self._z, strict=True))]
        # Far variants are only sifted, so their information is taken without the covariates, at the mean weight.
        self._rows = np.array(rows) / np.sqrt(likelihood.noise * weights[likelihood.null.trait.observed].mean())

    def __call__(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """For each variant: its chi-square as a rival, or else 0; and whether it could be a rival of another fit."""
        counts = features.class_sums(np.zeros((2, 1, 1)), np.array([features.n_samples]))[..., 0]
        allowed = np.array([counts.any(axis=0), counts.min(axis=0) > MIN_GENOTYPE_COUNT - 0.5])
        root = Cholesky.of(features.squares, np.zeros((2, 0, counts.shape[1])), allowed)
        products = root.inverse().transposed_times(features.dot(self._rows, n_slices=2))
        left, correlations = products[:, :1], products[:, 1:]
        own = (left**2).sum(axis=0)
        casts_shadow = (own > _OWN_SIGNAL) & (np.abs((left * correlations).sum(axis=0)) > _HARMLESS_SHADOW)
        instead = ((left + correlations * self._z[:, None]) ** 2).sum(axis=0)
        is_tag = (correlations**2).sum(axis=0) > _TAG**2
        contends = is_tag & (instead > np.maximum(self._z[:, None] ** 2 - OUT_OF_REACH, _OWN_SIGNAL))
        is_live = np.maximum(own[0], instead.max(axis=0)) > _OWN_SIGNAL
        return np.where(casts_shadow | contends, np.maximum(instead, own), 0).max(axis=0), is_live
