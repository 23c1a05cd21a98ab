"""The designs of `simulate`, one a module. `gwas_mpi.options.simulation.DESIGNS` names them."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.options.simulation import TraitDesign
from gwas_mpi.runtime.session import Session
from gwas_mpi.simulation.cohort import Pedigree


@dataclass(frozen=True)
class Truth:
    effects: np.ndarray  # [n_traits, n_variants], per ALT allele
    genetic: np.ndarray  # [n_traits, n_samples], centred
    traits: list[np.ndarray]
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The columns of each of the design's own TABLES."""


class DesignModule(Protocol):
    TABLES: tuple[str, ...]
    """The files that this design alone writes."""

    def draw(
        self, session: Session, files: GenotypeFiles, pedigree: Pedigree, covariates: np.ndarray, design: TraitDesign
    ) -> Truth:
        """Collective."""
