"""Which traits can be analysed at all."""

import logging
from collections.abc import Sequence

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import transformed, whitener, with_intercept
from gwas_mpi.core.records import Cause, Failure
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import few

log = logging.getLogger(__name__)
MIN_DEGREES_OF_FREEDOM = 20
"""With fewer, the residual variance is too uncertain for a score test's normal tails."""


def unusable_traits(
    device: Device, traits: Sequence[Trait], covariates: Array, names: Sequence[str] = ()
) -> dict[str, Failure]:
    """The traits that cannot be analysed with these covariates, which have no intercept.

    The last of them have `names`, and the log says which of those each usable trait drops.
    """
    covariates = with_intercept(device.to_device(covariates))
    whiteners: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

    def why_unusable(trait: Trait) -> str | None:
        n_samples = int(trait.observed.sum())
        if n_samples <= MIN_DEGREES_OF_FREEDOM:
            return f"only {n_samples} samples have it, with genotypes and every covariate"
        if trait.n_cases in (0, n_samples):
            return f"it has no {'controls' if trait.n_cases else 'cases'} among its {n_samples:,} samples"
        if np.nanmin(trait.values) == np.nanmax(trait.values):
            return "it has the same value in every sample"
        sample_set = np.packbits(trait.observed).tobytes()
        trait = trait.on(device)
        if sample_set not in whiteners:
            whiteners[sample_set] = whitener(covariates, trait.observed)
        transform, is_kept = whiteners[sample_set]
        if n_samples - len(transform) < MIN_DEGREES_OF_FREEDOM:
            return f"its {n_samples} samples are too few for {len(transform) - 1} covariates"
        reason = trait.family.why_unusable(trait.family.fit_one(trait, transformed(transform, covariates)))
        named = zip(names, is_kept[len(is_kept) - len(names) :], strict=True)
        if not reason and (dropped := [name for name, stays in named if not stays]):
            log.info("%s: dropped constant or collinear covariates %s", trait.name, few(dropped, 20))
        return reason

    reasons = zip(traits, device.map(why_unusable, traits), strict=True)
    return {trait.name: Failure(Cause.UNUSABLE, reason) for trait, reason in reasons if reason}
