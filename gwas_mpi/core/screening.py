"""Which traits can be analysed at all."""

import logging
from collections.abc import Sequence

import numpy as np

from gwas_mpi.backend.arrays import namespace
from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import project_out, transformed, whitener, with_intercept
from gwas_mpi.core.logistic import expit, fit_logistic
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few

log = logging.getLogger(__name__)
MIN_DEGREES_OF_FREEDOM = 20
MIN_CASES = 10


def unusable_traits(
    device: Device, traits: Sequence[Trait], covariates: np.ndarray, names: Sequence[str]
) -> dict[str, str]:
    """The traits that cannot be analysed, with the reasons. Logs the covariates that each of the others drops."""
    covariates = with_intercept(device.to_device(covariates))
    whiteners: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

    def screen(trait: Trait) -> str | None:
        if (n := int(trait.observed.sum())) <= MIN_DEGREES_OF_FREEDOM:
            return f"only {n} samples have it, with genotypes and every covariate"
        key, trait = np.packbits(trait.observed).tobytes(), trait.on(device)
        if key not in whiteners:
            whiteners[key] = whitener(covariates, trait.observed)
        transform, kept = whiteners[key]
        reason = why_unusable(trait, transformed(transform, covariates))
        if not reason and not kept.all():
            dropped = [name for name, stays in zip(names, kept[1:], strict=True) if not stays]
            log.info("%s: dropped constant or collinear covariates %s", trait.name, few(dropped, 20))
        return reason

    return {trait.name: reason for trait, reason in zip(traits, device.map(screen, traits), strict=True) if reason}


def report_unusable(failed: dict[str, str], n_traits: int, source: object) -> None:
    """Warns of each trait that `failed`, and stops if they all did. `source` is their file."""
    if len(failed) == n_traits:
        raise GwasError(f"{source}: no trait can be analysed; {few([f'{k}: {why}' for k, why in failed.items()], 2)}")
    for name, reason in failed.items():
        log.warning("%s is left out: %s", name, reason)


def why_unusable(trait: Trait, basis: Array) -> str | None:
    """`basis` spans the covariates, and is orthonormal on the trait's samples."""
    xp = namespace(basis)
    samples = xp.flatnonzero(trait.observed)
    values, basis = trait.values[samples], xp.take(basis, samples, axis=1)
    if values.min() == values.max():
        return "it has the same value in every sample"
    if len(values) - len(basis) < MIN_DEGREES_OF_FREEDOM:
        return f"its {len(values)} samples are too few for {len(basis) - 1} covariates"
    if not trait.binary:
        explained = project_out(values - values.mean(), basis).var() < 1e-10 * values.var()
        return "the covariates explain all of it" if explained else None
    n_cases = int(values.sum())
    if min(n_cases, len(values) - n_cases) < MIN_CASES:
        return f"it has {n_cases:,} cases and {len(values) - n_cases:,} controls, and needs {MIN_CASES} of each"
    p = expit(fit_logistic(values, xp.zeros(len(values)), basis, xp.ones(len(values), bool)))
    if p @ (1 - p) < MIN_CASES / 4:
        return "the covariates separate its cases from its controls"
    if n_separated := int((p * (1 - p) < 1e-6).sum()):
        log.warning("%s: the covariates separate %d samples, which thus carry no weight", trait.name, n_separated)
    return None
