"""What a group's traits are adjusted for on each chromosome, over the samples that an analysis reads."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis, with_intercept
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.null_model import LocoOffset, NullModel
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed.models import WHOLE_GENOME
from gwas_mpi.study.groups import TraitGroup

if TYPE_CHECKING:
    from gwas_mpi.study.dataset import Dataset

_HAPLOID_CHROMOSOMES = ("Y", "MT")


class Haploid(Enum):
    """Who may have one copy of a chromosome."""

    NOBODY = auto()
    MALES = auto()
    EVERYONE = auto()


class Stratum(NamedTuple):
    """Chromosomes of one stratum have the same null models."""

    segment: int = WHOLE_GENOME
    haploid: Haploid = Haploid.NOBODY


class GroupView:
    """Arrays run over the genotyped samples that `keep` marks. Those outside the group hold any finite value."""

    def __init__(self, dataset: "Dataset", group: TraitGroup, keep: np.ndarray, device: Device) -> None:
        """Covariates and offsets are put on the `device`."""
        self._dataset = dataset
        self._keep = keep
        self._device = device
        self._rows = group.rows[keep]
        self._stored = dataset.model.group(group.number) if dataset.model else None
        self._rows_on_device = device.to_device(self._rows)
        self._shared = device.to_device(np.vstack([dataset.covariates, dataset.conditioned])[:, keep])
        if self._stored:
            self._shared = device.xp.concatenate([self._from_stored(self._stored.covariates), self._shared])

    def _from_stored(self, rows: np.ndarray) -> Array:
        return self._device.xp.take(self._device.to_device(rows), self._rows_on_device, axis=-1)

    @property
    def n_segments(self) -> int:
        """Of the model, each of which is left out in turn."""
        return len(self._stored.loco_components) - 1 if self._stored else 0

    @property
    def n_components(self) -> int:
        """The covariates that differ from segment to segment."""
        return self._stored.loco_components.shape[1] if self._stored else 0

    @property
    def n_covariates(self) -> int:
        """On an autosome."""
        return len(self._shared) + self.n_components

    def traits(self, names: Sequence[str]) -> list[Trait]:
        """On the host."""
        return [trait.take(self._keep) for trait in self._dataset.traits(names)]

    def kinship(self) -> Kinship:
        """The model's relatives. Every sample must be in the group."""
        return self._stored.kinship.take(self._rows) if self._stored else Kinship.unrelated(len(self._rows))

    def stratum(self, chromosome: str) -> Stratum:
        genome = self._dataset.files.genome
        species = genome.chromosome_set
        segment = self._stored.segment(genome.spelt(chromosome), species) if self._stored else WHOLE_GENOME
        if self._dataset.is_x(chromosome) and self._dataset.files.samples.male is not None:
            return Stratum(segment, Haploid.MALES)
        is_haploid = species.canonical(chromosome) in _HAPLOID_CHROMOSOMES
        return Stratum(segment, Haploid.EVERYONE if is_haploid else Haploid.NOBODY)

    def haploid_samples(self, haploid: Haploid) -> np.ndarray | None:
        male = self._dataset.files.samples.male
        if haploid is Haploid.MALES and male is not None:
            return male[self._keep]
        return np.ones(len(self._rows), bool) if haploid is Haploid.EVERYONE else None

    def covariates(self, stratum: Stratum, is_conditioned: bool = True) -> Array:
        """The model's, the table's and those of `--condition`; the components without the segment; and on X, sex."""
        parts = [self._shared if is_conditioned else self._shared[: len(self._shared) - len(self._dataset.conditioned)]]
        if self._stored and self.n_components:
            parts.append(self._from_stored(self._stored.loco_components[stratum.segment]))
        if stratum.haploid is Haploid.MALES:
            parts.append(self._device.to_device(self.haploid_samples(Haploid.MALES), float)[None])
        return self._device.xp.concatenate(parts)

    def offsets(self, names: Sequence[str], stratum: Stratum) -> list[LocoOffset]:
        if not self._dataset.model:
            return [LocoOffset()] * len(names)
        stored = self._dataset.model.offsets(names, stratum.segment)
        return [self._offset_from_stored(offset) for offset in stored]

    def _offset_from_stored(self, offset: LocoOffset) -> LocoOffset:
        absorption = offset.absorption
        if absorption:
            absorption = replace(absorption, directions=absorption.directions[:, self._rows])
        return replace(offset, prediction=self._from_stored(offset.prediction), absorption=absorption)

    def null_model(self, trait: Trait, stratum: Stratum, further_covariates: Array | None = None) -> NullModel:
        """For one of `traits`, once it is on the device."""
        covariates = with_intercept(self.covariates(stratum))
        if further_covariates is not None:
            covariates = self._device.xp.concatenate([covariates, further_covariates])
        [offset] = self.offsets([trait.name], stratum)
        return trait.family.fit_one(trait, orthonormal_basis(covariates, trait.observed), offset)
