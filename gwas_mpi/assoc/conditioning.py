"""Tags of a conditioned variant that lacks calls.

As a covariate, that variant takes its mean where it has no call. In those samples its effect stays in the residual, and
a tag would find it. So a tag is tested without them. Other variants keep every sample.
"""

import numpy as np

from gwas_mpi.assoc.batch import batch_of
from gwas_mpi.assoc.columns import Bundle, Columns, GenotypeCoding, SampleSets
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import MISSING, Array, pack
from gwas_mpi.core.covariates import (
    LEAST_LEFT,
    orthonormal_basis,
    project_out,
    transformed,
    weighted_gram,
    with_intercept,
)

_LARGEST_EFFECT = 0.5
"""In residual standard deviations, per standard deviation of a conditioned variant. Few effects are larger."""
_MOST_LEAK = 0.1
"""The z that such an effect may leave at a tag. It adds 1% to a null mean."""
_CLEAR_Z = 4.0
"""A variant's regression on a conditioned one must be this clear to be LD."""
_ALL_BITS = 3


class ConditionedCalls:
    def __init__(
        self,
        backend: Backend,
        dosages: np.ndarray,
        missing: np.ndarray,
        covariates: Array,
        used: np.ndarray,
        coding: GenotypeCoding,
    ) -> None:
        """`dosages` and `missing` are [n_conditioned, n_samples]. `covariates` are the others, on the device."""
        self._backend = backend
        self._missing = missing
        self._missing_shares = missing[:, used].mean(axis=1, keepdims=True)
        weights = backend.to_device(used, float)
        basis = orthonormal_basis(with_intercept(covariates), weights)
        adjusted = project_out(backend.to_device(dosages), basis, weights) * weights
        self._gram = weighted_gram(adjusted, weights)
        self._inverse = np.linalg.pinv(self._gram, LEAST_LEFT**2, hermitian=True)
        first_set = np.zeros(len(dosages), int)
        self._columns = Columns(backend, transformed(self._inverse, adjusted), first_set, 2, coding.dosages)
        self._bundle = Bundle(backend, SampleSets(backend, [used], coding), [self._columns])

    def mask(self, genotypes: np.ndarray | Dosages) -> tuple[np.ndarray | Dosages, np.ndarray]:
        """The genotypes, in which each tag lacks the calls that its conditioned variants lack; and which are tags."""
        is_tagged = self._is_tagged(genotypes)
        is_tag: np.ndarray = is_tagged.sum(axis=0) > 0
        if not is_tag.any():
            return genotypes, is_tag
        absent = [self._missing[tagged].any(axis=0) for tagged in is_tagged.T[is_tag]]
        if isinstance(genotypes, Dosages):
            levels, hets = self._copy(genotypes.levels), self._copy(genotypes.hets)
            for variant, samples in zip(np.flatnonzero(is_tag), map(np.flatnonzero, absent), strict=True):
                levels[variant, samples] = -1
                hets[variant, samples] = 0
            return genotypes._replace(levels=levels, hets=hets, any_missing=True), is_tag
        codes = self._copy(genotypes)
        marks = pack(np.array(absent, np.uint8))
        codes[is_tag] = codes[is_tag] & ~(_ALL_BITS * marks) | MISSING * marks
        return codes, is_tag

    def _is_tagged(self, genotypes: np.ndarray | Dosages) -> np.ndarray:
        """[n_conditioned, n_variants], from each variant's regression on all the conditioned ones."""
        batch = batch_of(self._backend, genotypes, self._bundle)
        slopes = batch.dot(self._columns)
        explained = (self._gram @ slopes * slopes).sum(axis=0)
        left = np.maximum(batch.squares - explained, LEAST_LEFT * batch.squares)
        variance = left / np.maximum(batch.called, 1)
        leaks = _LARGEST_EFFECT * self._missing_shares * np.abs(slopes) * np.sqrt(np.diag(self._gram))[:, None]
        is_clear = slopes**2 > _CLEAR_Z**2 * variance * np.diag(self._inverse)[:, None]
        return is_clear & (leaks > _MOST_LEAK * np.sqrt(variance)) & (variance > 0)

    def _copy(self, array: np.ndarray) -> np.ndarray:
        copy = self._backend.staging(array.shape, array.dtype)
        copy[:] = array
        return copy
