"""Traits that share their samples and what they are adjusted for, aligned with the genotyped samples."""

from dataclasses import dataclass

import numpy as np

from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.io.tables.samples import Samples


@dataclass(frozen=True, eq=False)
class TraitGroup:
    """One of a stored model's groups. Without a model, all traits are one group."""

    number: int
    traits: list[str]
    rows: np.ndarray
    """Where each genotyped sample is in the group's arrays, or -1 if it is not in the group or is filtered out."""
    size: int
    """The length of those arrays."""

    @property
    def has_sample(self) -> np.ndarray:
        return self.rows >= 0

    @property
    def is_whole(self) -> bool:
        """Whether all the samples that it was fitted on are left."""
        return int(self.has_sample.sum()) == self.size


def align_model(model: ModelReader, samples: Samples | None) -> list[TraitGroup]:
    """The model's groups, over `samples`, of which there may be none."""
    place = model.samples.find_in(samples) if samples else np.full(len(model.samples), -1)
    groups = []
    for number in range(model.n_groups):
        traits, members = model.members(number)
        own = place[members]
        rows = np.full(len(samples or ()), -1)
        rows[own[own >= 0]] = np.flatnonzero(own >= 0)
        groups.append(TraitGroup(number, traits, rows, len(members)))
    return groups
