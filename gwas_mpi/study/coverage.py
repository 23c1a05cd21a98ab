"""Testing a chromosome whose files lack some samples on those that they have.

As missing calls, the others would still count towards the null model. A trait that varies more in males would then
have p-values that are too small on a Y of males alone.
"""

from collections.abc import Sequence

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.screening import unusable_traits
from gwas_mpi.core.traits import Trait
from gwas_mpi.io.genotypes.files import GenotypeFiles

Holders = tuple[int, ...]
"""The numbers of the files that hold a chromosome, if each lacks some samples; and otherwise none."""


class Coverage:
    def __init__(self, files: GenotypeFiles, is_read: np.ndarray) -> None:
        """Traits run over the samples that `is_read` marks."""
        self._has_sample = {number: has_sample[is_read] for number, has_sample in files.partial.items()}
        self._holders: dict[str, Holders] = {}
        for number, survey in enumerate(files.genome.surveys if files.partial else ()):
            for name in map(files.genome.spelt, survey):
                self._holders[name] = (*self._holders.get(name, ()), number)

    def holders(self, chromosome: str) -> Holders:
        own = self._holders.get(chromosome, ())
        return own if all(number in self._has_sample for number in own) else ()

    def restrict(self, device: Device, traits: Sequence[Trait], covariates: Array, holders: Holders) -> list[Trait]:
        """Each trait in the samples of those files. One that these alone allow no null model stays as it is."""
        has_sample = np.any([self._has_sample[number] for number in holders], axis=0)
        restricted = [trait.only_in(has_sample) for trait in traits]
        failures = unusable_traits(device, restricted, covariates)
        return [whole if whole.name in failures else part for whole, part in zip(traits, restricted, strict=True)]
