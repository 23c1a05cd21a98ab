"""What the page says of a trait's tests: their quantiles, their inflation, and the gain from the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from gwas_mpi.core.covariates import orthonormal_basis, project_out, with_intercept
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.traits import Trait
from gwas_mpi.reporting.track import MAF_LABELS, Track

TAIL = 4
"""The -log10 p at which a tail is counted."""
_BINARY_SEGMENTS = 4
"""A binary trait's gain is taken at only this many LOCO segments, since each needs a logistic fit."""


@dataclass(frozen=True)
class Quantiles:
    """Of the -log10 p of some variants."""

    label: str
    n: int
    lambda_gc: float
    n_in_tail: int
    expected: np.ndarray
    observed: np.ndarray
    """Every one of the largest, and enough of the rest to draw."""

    @property
    def has_lambda(self) -> bool:
        """Whether there are enough variants for their median to be worth showing."""
        return self.n >= 200

    @classmethod
    def of(cls, label: str, values: np.ndarray) -> "Quantiles":
        n = len(values)
        ordered = np.sort(values)[::-1]
        ranks = np.unique(np.concatenate([np.arange(min(n, 500)), np.geomspace(1, n, 1000).astype(int) - 1]))
        median_p = max(10 ** -float(ordered[(n - 1) // 2] / 2 + ordered[n // 2] / 2), 1e-300)
        lambda_gc = (NormalDist().inv_cdf(median_p / 2) / NormalDist().inv_cdf(0.25)) ** 2
        return cls(label, n, lambda_gc, int((values >= TAIL).sum()), -np.log10((ranks + 0.5) / n), ordered[ranks])


def by_frequency(track: Track) -> dict[int, Quantiles]:
    """For each class of minor allele frequency that has variants."""
    classes = ((c, label, track.value[track.maf_class == c]) for c, label in enumerate(MAF_LABELS))
    return {c: Quantiles.of(label, values) for c, label, values in classes if len(values)}


def null_band(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Expected -log10 p of `n` independent null tests, and about the pointwise 95% limits (Wilson and Hilferty)."""
    rank = np.geomspace(1, n, 60)
    half = 1.96 * np.sqrt((1 - rank / (n + 1)) / (9 * rank))
    low, high = (-np.log10(np.minimum(rank / n * (1 - 1 / (9 * rank) + side * half) ** 3, 1)) for side in (1, -1))
    return -np.log10((rank - 0.5) / n), low, high


def effective_gain(trait: Trait, covariates: np.ndarray, offsets: Sequence[LocoOffset]) -> float:
    """How many unrelated samples plain regression would need for the same power, over the samples here, less 1.

    The mean is taken over the `offsets`, one for each LOCO segment.
    """
    if trait.family.is_logistic:
        offsets = [offsets[i] for i in np.unique(np.linspace(0, len(offsets) - 1, _BINARY_SEGMENTS).astype(int))]
    basis = orthonormal_basis(with_intercept(covariates), trait.observed)
    plain = trait.family.fit_one(trait, basis).expected_squares
    gains = []
    for offset in offsets:
        mixed = trait.family.fit_one(trait, basis, offset).expected_squares
        gains.append(plain * offset.attenuation**2 / (mixed * offset.variance_ratio))
    return float(np.mean(gains) - 1)


def adjusted(trait: Trait, covariates: np.ndarray) -> np.ndarray:
    """The trait as if all samples had the mean covariates; NaN where it is missing."""
    basis = orthonormal_basis(with_intercept(covariates), trait.observed)
    residual = project_out(np.nan_to_num(trait.values), basis, trait.observed)
    return np.where(trait.observed, residual + np.nanmean(trait.values), np.nan)
