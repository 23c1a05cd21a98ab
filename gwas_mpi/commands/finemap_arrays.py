"""Fine-mapping of plain arrays."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import threadpoolctl
from numpy.typing import ArrayLike

from gwas_mpi.backend import open_backend
from gwas_mpi.backend.device import Device
from gwas_mpi.backend.networks import exercise
from gwas_mpi.backend.selfcheck import verify
from gwas_mpi.commands.signatures import with_options
from gwas_mpi.core.covariates import orthonormal_basis, with_intercept
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.screening import unusable_traits
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError
from gwas_mpi.finemapping.baseline import Baseline
from gwas_mpi.finemapping.posterior import Posterior
from gwas_mpi.finemapping.revision import Problem
from gwas_mpi.finemapping.solver import Solver
from gwas_mpi.io.genotypes.matrix import encode
from gwas_mpi.options.finemapping import Finemapping

_threadpools = functools.cache(threadpoolctl.ThreadpoolController)


@with_options(Finemapping)
def finemap_arrays(
    genotypes: ArrayLike,
    trait: ArrayLike,
    /,
    *,
    covariates: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    binary: bool | None = None,
    seed: int = 0,
    device: str = "auto",
    **options: Any,
) -> Posterior:
    """Fine-maps one locus in this process, and writes nothing.

    `genotypes` is [n_samples, n_variants], `covariates` is [n_samples, n_covariates] without an intercept, and `offset`
    is a prediction of the trait, in its units or in log odds. NaN is missing anywhere. A trait with two values is
    binary, with the larger as the case, unless `binary` is False.
    """
    settings = Finemapping(**options)
    matrix = _numbers(genotypes, "the genotypes")
    if matrix.ndim != 2 or not matrix.size:
        raise GwasError(f"the genotypes must be a matrix of samples by variants, but have the shape {matrix.shape}")
    if device not in ("auto", "cpu", "cuda") or seed < 0:
        raise GwasError("device must be one of auto, cpu, cuda, and seed must not be negative")
    n_samples = len(matrix)
    values = _by_sample(trait, "the trait", n_samples, n_columns=1)[0]
    columns = np.zeros((0, n_samples)) if covariates is None else _by_sample(covariates, "the covariates", n_samples)
    prediction = np.zeros(n_samples) if offset is None else _by_sample(offset, "the offset", n_samples, n_columns=1)[0]
    values[np.isnan(columns).any(axis=0) | np.isnan(prediction)] = np.nan
    outcome = _trait(values, binary)
    columns = np.nan_to_num(columns)
    # The kernels own the cores: idle BLAS threads would spin against them.
    with _threadpools().limit(limits=1, user_api="blas"):
        if failures := unusable_traits(Device(), [outcome], columns, [str(k) for k in range(len(columns))]):
            raise GwasError(f"the trait cannot be analysed: {failures[outcome.name].message}")
        basis = orthonormal_basis(with_intercept(columns), outcome.observed)
        null = outcome.family.fit_one(outcome, basis, LocoOffset(np.nan_to_num(prediction)))
        encoded, alleles = encode(matrix)
        backend = open_backend(device)
        with backend.explaining_errors():
            verify(backend, exercise)
            problem = Problem(lambda _: backend.to_device(encoded), np.arange(len(encoded)), Baseline.of(null))
            [(_, _, found)] = Solver(backend, settings, seed).solve([problem])
    return replace(
        found, additive_effect=found.additive_effect * alleles, dominance_effect=found.dominance_effect * alleles
    )


def _numbers(values: ArrayLike, name: str) -> np.ndarray:
    try:
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.filled(values.astype(float), np.nan)
        array = np.asarray(values)
        return array if array.dtype.kind in "fiu" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise GwasError(f"{name} must be numbers: {error}") from None


def _by_sample(values: ArrayLike, name: str, n_samples: int, n_columns: int | None = None) -> np.ndarray:
    """A float64 copy, [n_columns, n_samples]."""
    array = _numbers(values, name)
    rows = np.array(np.atleast_2d(array.T), float, order="C")
    if rows.ndim != 2 or rows.shape != (n_columns or len(rows), n_samples):
        raise GwasError(
            f"the genotypes have {n_samples:,} samples in their rows, but {name} has the shape {array.shape}"
        )
    if np.isinf(rows).any():
        raise GwasError(f"{name} has an infinite value, in row {np.isinf(rows).any(axis=0).argmax()}")
    return rows


def _trait(values: np.ndarray, binary: bool | None) -> Trait:
    levels = np.unique(values[~np.isnan(values)])
    if binary and len(levels) > 2:
        raise GwasError(f"the trait is said to be binary, but has {len(levels):,} values")
    if len(levels) == 2 and binary is not False:
        return Trait("trait", np.where(np.isnan(values), np.nan, values == levels[1]), BINOMIAL)
    return Trait("trait", values, GAUSSIAN)
