"""What every association test takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.distributions import normal_tails, student_tails

if TYPE_CHECKING:
    from gwas_mpi.assoc.columns import SampleSets


@dataclass(frozen=True)
class LocoOffset:
    """What step 1 found for one trait and the chromosome under test."""

    prediction: Array
    variance_ratio: float
    response: float


@dataclass(frozen=True)
class GenotypeCoding:
    """How a test takes genotypes."""

    dosages: bool = False
    """Whether they come as `Dosages`, and not as packed rows."""
    coding: str = "additive"
    """Or "dominant" or "recessive", in ALT."""
    haploid: np.ndarray | None = None
    """Samples that may have one copy, although coded 0 or 2. Allele counts and frequencies then count it once."""


@dataclass(frozen=True)
class Associations:
    """Results per ALT allele; NaN where a variant cannot be tested.

    Arrays are [n_traits, n_variants]. Indexing, or iterating, gives one trait's.
    """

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

    def __getitem__(self, trait: int) -> "Associations":
        return _merged([self], lambda arrays: arrays[0][trait])

    @staticmethod
    def join(parts: Sequence["Associations"]) -> "Associations":
        """Of consecutive runs of variants."""
        return parts[0] if len(parts) == 1 else _merged(parts, lambda arrays: np.concatenate(arrays, axis=-1))

    @property
    def neg_log10_p(self) -> np.ndarray:
        z = np.abs(self.beta / self.standard_error).ravel()
        if self.degrees_of_freedom is None:
            return normal_tails(z).reshape(self.beta.shape)
        return student_tails(z, np.maximum(self.degrees_of_freedom, 1).astype(float).ravel()).reshape(self.beta.shape)


def _merged(parts: Sequence[Associations], merge: Callable[[Sequence[np.ndarray]], np.ndarray]) -> Associations:
    """Applies `merge` to the parts' arrays of each name."""

    def merged(arrays: Sequence[Any]) -> Any:
        if isinstance(arrays[0], dict):
            return {name: merged([part[name] for part in arrays]) for name in arrays[0]}
        return None if arrays[0] is None else merge(arrays)

    return Associations(**merged([vars(part) for part in parts]))


class AssociationTest(Protocol):
    """Tests many traits in each product. It is made for those traits, and then told the rest, in this order.

    A shallow copy keeps its own covariates and null models. Arrays may be on the host or on the device.
    """

    sets: "SampleSets"

    def set_covariates(self, covariates: Array) -> None:
        """Takes [n_covariates, n_samples], without an intercept."""

    def set_nulls(self, nulls: Sequence[LocoOffset]) -> None:
        """Takes each trait's null model for the variants that follow."""

    def run(self, genotypes: np.ndarray | Dosages) -> Associations:
        """Tests a run of variants for each trait, and waits for the device once. Several threads may do so at once."""
