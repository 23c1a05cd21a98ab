"""What every association test takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.distributions import normal_tails, student_tails

if TYPE_CHECKING:
    from gwas_mpi.assoc.columns import SampleSets


@dataclass(frozen=True)
class NullModel:
    """What step 1 found for one trait and the chromosome under test."""

    prediction: np.ndarray
    variance_ratio: float
    response: float


@dataclass(frozen=True)
class Reading:
    """How a test takes genotypes."""

    dosages: bool = False
    """Whether they come as `Dosages`, and not as packed rows."""
    coding: str = "additive"
    """Or "dominant" or "recessive", in ALT."""
    haploid: np.ndarray | None = None
    """Samples that may have one copy, although coded 0 or 2. Allele counts and frequencies then count it once."""


@dataclass(frozen=True)
class Associations:
    """One trait's results, per ALT allele; NaN where a variant cannot be tested."""

    beta: np.ndarray
    standard_error: np.ndarray
    frequency: np.ndarray
    n: np.ndarray
    """Samples with both the trait and a call."""
    minor_count: np.ndarray
    info: np.ndarray | None = None
    degrees_of_freedom: np.ndarray | None = None
    """Of beta / standard error, if that is Student's t and not normal."""
    more: dict[str, np.ndarray] = field(default_factory=dict)
    """The test's own `columns`."""

    @staticmethod
    def join(parts: Sequence["Associations"]) -> "Associations":
        def joined(arrays: Sequence[Any]) -> Any:
            if isinstance(arrays[0], dict):
                return {name: joined([part[name] for part in arrays]) for name in arrays[0]}
            return None if arrays[0] is None else np.concatenate(arrays)

        return Associations(**joined([vars(part) for part in parts]))

    @property
    def neg_log10_p(self) -> np.ndarray:
        z = np.abs(self.beta / self.standard_error)
        if self.degrees_of_freedom is not None:
            return student_tails(z, np.maximum(self.degrees_of_freedom, 1).astype(float))
        return normal_tails(z)


class AssociationTest(Protocol):
    """Tests many traits in each product. It is made for those traits and their covariates."""

    sets: "SampleSets"

    def set_nulls(self, nulls: Sequence[NullModel]) -> None:
        """Takes each trait's null model for the variants that follow. A shallow copy keeps its own."""

    def run(self, genotypes: np.ndarray | Dosages) -> list[Associations]:
        """Tests a run of variants for each trait. Several threads may call this at once."""
