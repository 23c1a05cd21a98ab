"""What an association test gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gwas_mpi.assoc.tally import Tally
from gwas_mpi.core.distributions import normal_tails, student_tails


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
    inflation: np.ndarray | None = None
    """Of the score's variance, by unequal variances and missing calls; exactly 1 where neither was allowed for."""
    more: dict[str, np.ndarray] = field(default_factory=dict)
    """The columns of the test's own `schema`."""
    tally: Tally | None = None
    """By set of samples, so one trait's results have none."""

    def __getitem__(self, trait: int) -> "Associations":
        return _merged([replace(self, tally=None)], lambda arrays: arrays[0][trait])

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
        if isinstance(arrays[0], Tally):
            return Tally(*map(merge, zip(*arrays, strict=True)))
        return None if arrays[0] is None else merge(arrays)

    return Associations(**merged([vars(part) for part in parts]))
