"""Which traits can be analysed at all."""

import logging
from collections.abc import Sequence

import numpy as np

from gwas_mpi.covariates import project_out, whitener, with_intercept
from gwas_mpi.errors import GwasError, few
from gwas_mpi.logistic import expit, fit_logistic
from gwas_mpi.traits import Trait

log = logging.getLogger(__name__)
MIN_DEGREES_OF_FREEDOM = 20
MIN_CASES = 10


def unusable_traits(traits: Sequence[Trait], covariates: np.ndarray, names: Sequence[str]) -> dict[str, str]:
    """The traits that cannot be analysed, with the reasons. Logs the covariates that each of the others drops."""
    covariates, failed = with_intercept(covariates), {}
    whiteners: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
    for trait in traits:
        observed, n = trait.observed, int(trait.observed.sum())
        if n <= MIN_DEGREES_OF_FREEDOM:
            failed[trait.name] = f"only {n} samples have it, with genotypes and every covariate"
            continue
        if (key := np.packbits(observed).tobytes()) not in whiteners:
            whiteners[key] = whitener(covariates, observed)
        transform, kept = whiteners[key]
        if reason := why_unusable(trait, transform @ covariates):
            failed[trait.name] = reason
        elif not kept.all():
            dropped = [name for name, stays in zip(names, kept[1:], strict=True) if not stays]
            log.info("%s: dropped constant or collinear covariates %s", trait.name, few(dropped, 20))
    return failed


def report_unusable(failed: dict[str, str], n_traits: int, source: object) -> None:
    """Warns of each trait that `failed`, and stops if they all did. `source` is their file."""
    if len(failed) == n_traits:
        raise GwasError(f"{source}: no trait can be analysed; {few([f'{k}: {why}' for k, why in failed.items()], 2)}")
    for name, reason in failed.items():
        log.warning("%s is left out: %s", name, reason)


def why_unusable(trait: Trait, basis: np.ndarray) -> str | None:
    """`basis` spans the covariates, and is orthonormal on the trait's samples."""
    values, basis = trait.values[trait.observed], basis[:, trait.observed]
    if np.ptp(values) == 0:
        return "it has the same value in every sample"
    if len(values) - len(basis) < MIN_DEGREES_OF_FREEDOM:
        return f"its {len(values)} samples are too few for {len(basis) - 1} covariates"
    if not trait.binary:
        explained = project_out(values - values.mean(), basis).var() < 1e-10 * values.var()
        return "the covariates explain all of it" if explained else None
    n_cases = int(values.sum())
    if min(n_cases, len(values) - n_cases) < MIN_CASES:
        return f"it has {n_cases:,} cases and {len(values) - n_cases:,} controls, and needs {MIN_CASES} of each"
    p = expit(fit_logistic(values, np.zeros(len(values)), basis, np.ones(len(values), bool)))
    if p @ (1 - p) < MIN_CASES / 4:
        return "the covariates separate its cases from its controls"
    if n_separated := int((p * (1 - p) < 1e-6).sum()):
        log.warning("%s: the covariates separate %d samples, which thus carry no weight", trait.name, n_separated)
    return None
