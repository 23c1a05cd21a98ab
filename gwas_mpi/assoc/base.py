"""What every association test takes and does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np

from gwas_mpi.assoc.columns import GenotypeCoding, SampleSets
from gwas_mpi.assoc.host import SharedBasis, on_demand
from gwas_mpi.assoc.results import Associations
from gwas_mpi.backend.base import Backend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis, with_intercept
from gwas_mpi.core.null_model import LocoOffset, NullModel
from gwas_mpi.core.schema import Schema
from gwas_mpi.core.traits import Trait


@dataclass(frozen=True)
class AssociationOptions:
    coding: GenotypeCoding = field(default_factory=GenotypeCoding)
    correction: str = "firth"
    """Or "spa": for a binary trait's tails."""
    exact: bool = False
    """Whether a quantitative trait gets the t-test of least squares, with the full model's residual variance."""
    corrects_tails: bool = True
    may_weight: bool = True
    """Whether samples count by their residual variance, where that gains. If not, the score stays the plain one."""


class AssociationTest(ABC):
    """Tests many traits of one family in each product. It is told their covariates, and then their offsets.

    A shallow copy keeps its own of both. Arrays may be on the host or on the device.
    """

    schema: ClassVar[Schema] = {}
    """Its own columns, which it gives as `Associations.more`."""

    def __init__(self, backend: Backend, traits: Sequence[Trait], options: AssociationOptions) -> None:
        self._backend = backend
        self._options = options
        self._dosages = options.coding.dosages
        self._traits = [trait.on(backend) for trait in traits]
        masks = [trait.observed for trait in traits] + self._further_masks(traits)
        self.sets = SampleSets(backend, masks, options.coding)
        self._set_of = self.sets.index[: len(traits)]
        self._weights = backend.to_device(self.sets.masks[: self._set_of.max() + 1]).astype(float)
        """Of the samples in each of the traits' sets."""

    @staticmethod
    def _further_masks(traits: Sequence[Trait]) -> list[np.ndarray]:
        """Other samples whose calls it counts. In `sets.index` they follow the traits' own."""
        return []

    def set_covariates(self, covariates: Array) -> None:
        """Takes [n_covariates, n_samples], without an intercept."""
        covariates = with_intercept(self._backend.to_device(covariates))
        self._bases = self._backend.map(lambda weights: orthonormal_basis(covariates, weights), list(self._weights))
        self._shared = on_demand(partial(SharedBasis.of, covariates, self._weights, self._bases))

    @abstractmethod
    def set_offsets(self, offsets: Sequence[LocoOffset]) -> None:
        """Fits each trait's null model, for the variants that follow."""

    @abstractmethod
    def run(self, genotypes: np.ndarray | Dosages, is_masked: np.ndarray | bool = False) -> Associations:
        """Tests a run of variants for each trait, and waits for the device once. Several threads may do so at once.

        A variant that `is_masked` lacks calls on purpose, and those samples must stay out of its test.
        """

    def _fit_nulls(self, offsets: Sequence[LocoOffset]) -> list[NullModel]:
        """Of all traits; those with the same samples together."""
        nulls: dict[int, NullModel] = {}
        for s in range(len(self._bases)):
            members = np.flatnonzero(self._set_of == s).tolist()
            nulls.update(zip(members, self._fit_some(members, offsets), strict=True))
        return [nulls[t] for t in range(len(offsets))]

    def _fit_some(self, members: Sequence[int], offsets: Sequence[LocoOffset]) -> list[NullModel]:
        """Of some traits that have the same samples."""
        s = self._set_of[members[0]]
        traits = [self._traits[t] for t in members]
        own = [replace(offsets[t], prediction=self._backend.to_device(offsets[t].prediction)) for t in members]
        return traits[0].family.fit(traits, self._bases[s], self._weights[s], own)
