"""What a run reports besides its results: counts of samples and variants, and why a trait failed."""

from dataclasses import dataclass
from enum import StrEnum


class Counted(StrEnum):
    SAMPLES = "samples"
    VARIANTS = "variants"
    OTHER = "other"


@dataclass(frozen=True)
class Count:
    label: str
    """As the log gives it, after the number."""
    n: int
    of: Counted = Counted.OTHER
    reason: str = ""
    """If the count follows a filter: why the rest went."""
    group: str = ""
    """The traits or the file that it is about, if not all."""
    trait: str = ""
    """If given, `n` counts the rows that this trait's table leaves out, for the `reason`."""


def samples_left(label: str, n: int, reason: str = "") -> Count:
    return Count(label, int(n), Counted.SAMPLES, reason)


def variants_left(label: str, n: int, reason: str = "") -> Count:
    return Count(label, int(n), Counted.VARIANTS, reason)


class Cause(StrEnum):
    UNUSABLE = "unusable"
    """The trait's values or samples allow no analysis."""
    NOT_CONVERGED = "not converged"
    BEYOND_LIMITS = "beyond limits"
    """The analysis that was asked for cannot be done, or not to its end."""


@dataclass(frozen=True)
class Failure:
    """Why a trait has no results, or has results that are not whole."""

    cause: Cause
    message: str
