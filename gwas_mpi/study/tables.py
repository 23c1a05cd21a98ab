"""Traits and covariates, read and aligned with the genotyped samples."""

import logging
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.records import Count, samples_left
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.table import SampleTable
from gwas_mpi.options.common import Tables

log = logging.getLogger(__name__)
MAX_COVARIATES = 1000
_PLINK_MISSING = -9


@dataclass(frozen=True)
class Study:
    """Arrays run over the genotyped samples. A sample that lacks a covariate lacks every trait."""

    traits: list[Trait]
    covariates: np.ndarray  # [n_covariates, n_samples], without an intercept
    covariate_names: list[str]
    counts: list[Count]


def read_study(samples: Samples, options: Tables, allowed: np.ndarray | bool = True) -> Study:
    """`allowed` marks the samples that may be analysed."""
    table = SampleTable(options.pheno, options.missing)
    covar = options.covar
    for option in ("traits", "quantitative", "binary"):
        table.require(getattr(options, option), f"--{option}")
    rows = samples.find_in(table.samples)
    rows = np.where(allowed, rows, -1)
    if (rows < 0).all():
        raise GwasError(f"{options.pheno} has none of the samples that the filters leave")
    counts = [samples_left("samples in the trait table too", (rows >= 0).sum(), "not in the trait table")]
    names: list[str] = []
    covariates = np.zeros((0, len(samples)))
    complete = rows >= 0
    if covar is not None:
        names, covariates = _read_covariates(samples, SampleTable(covar, options.missing), options)
        complete &= ~np.isnan(covariates).any(axis=0)
        counts.append(samples_left("samples with every covariate too", complete.sum(), "lacking a covariate"))
        if not complete.any():
            raise GwasError(f"{covar}: no sample with genotypes and traits has a value for every covariate")
    elif options.categorical:
        raise GwasError("--categorical names covariates, but there is no --covar")
    traits = [
        _trait(table, name, np.where(complete, table.numbers(name)[rows], np.nan), options)
        for name in dict.fromkeys(options.traits or table.names)
    ]
    if options.inverse_normal:
        traits = [trait.normal_scores() if trait.family is GAUSSIAN else trait for trait in traits]
    return Study(traits, np.nan_to_num(covariates), names, counts)


def read_sample_weights(path: Path, samples: Samples) -> np.ndarray:
    """Each sample's weight, from a table with one column of them; 0 where it has none."""
    table = SampleTable(path)
    if len(table.names) > 1:
        raise GwasError(f"--weights: {path} must have one column besides the IDs, but has {few(table.names)}")
    rows = samples.find_in(table.samples)
    weights = np.where(rows >= 0, np.nan_to_num(table.numbers(table.names[0]))[rows], 0)
    if weights.min() < 0:
        raise GwasError(
            f"--weights: {path} gives {samples.iid[weights.argmin()]} the negative weight {weights.min():g}"
        )
    if not weights.any():
        raise GwasError(f"--weights: {path} gives no genotyped sample a positive weight")
    return weights


def _trait(table: SampleTable, name: str, values: np.ndarray, options: Tables) -> Trait:
    """A trait with two values is binary, with the larger as the case. PLINK's codes for missing are understood."""
    levels = set(np.unique(values[~np.isnan(values)])[:5].tolist())  # one more than PLINK's -9, 0, 1 and 2
    codes = levels - {_PLINK_MISSING}
    if name not in options.quantitative:
        if codes == {0, 1, 2} and name not in options.binary:
            raise GwasError(
                f"{table.path}: {name} has the values 0, 1 and 2; pass --quantitative {name} if they are amounts, "
                f"or --binary {name} if 0 is missing, 1 a control and 2 a case"
            )
        if codes <= {0, 1, 2}:
            absent = [_PLINK_MISSING, 0] if codes == {0, 1, 2} else [_PLINK_MISSING]
            values = np.where(np.isin(values, absent), np.nan, values)
            levels -= set(absent)
        if len(levels) == 2:
            return Trait(name, np.where(np.isnan(values), np.nan, values == max(levels)), BINOMIAL)
        if name in options.binary and len(levels) > 2:
            raise GwasError(f"--binary: {name} in {table.path} has more than two values")
    _refuse_lone_minus_nine(table, name, values, options)
    return Trait(name, values, GAUSSIAN)


def _refuse_lone_minus_nine(table: SampleTable, name: str, values: np.ndarray, options: Tables) -> None:
    """-9 is PLINK's missing value, and can also be a measurement. Stops where it does not look like one."""
    others = values[~np.isnan(values) & (values != _PLINK_MISSING)]
    count = int((values == _PLINK_MISSING).sum())
    if "NA" in map(str.upper, options.missing) or not count or not len(others):
        return
    _, repeats = np.unique(others, return_counts=True)
    apart = others.min() >= 0 or others.min() - _PLINK_MISSING > others.std()
    too_frequent = count > 2 + 2 * repeats.max()
    if apart or too_frequent:
        raise GwasError(
            f"{table.path}: {name} is -9 for {count:,} samples, apart from its other values; "
            "pass --missing=-9 if that means missing, or --missing=NA if it is a measurement"
        )


def _read_covariates(samples: Samples, table: SampleTable, options: Tables) -> tuple[list[str], np.ndarray]:
    table.require(options.categorical, "--categorical")
    rows = samples.find_in(table.samples)
    names: list[str] = []
    columns: list[np.ndarray] = []
    for name in table.names:
        if name in options.categorical or table.is_text(name):
            cells = table.text(name)
            levels = sorted(pc.unique(cells.take(rows[rows >= 0])).drop_null().to_pylist())
            if len(names) + len(levels) > MAX_COVARIATES or len(levels) > max(2, (rows >= 0).sum() / 4):
                raise GwasError(f"{table.path}: {name} has too many categories for a covariate: {few(levels, 3)}")
            _refuse_two_spellings(table, name, levels)
            log.info("Covariate %s is categorical: %s", name, few(levels))
            level = pc.index_in(cells, pc.cast(levels, cells.type)).to_numpy(zero_copy_only=False)[rows].astype(float)
            # The first level is the reference. A lone level keeps its column, which marks who lacks the covariate.
            for i in range(min(1, len(levels) - 1), len(levels)):
                names.append(f"{name}={levels[i]}")
                columns.append(np.where(np.isnan(level), np.nan, level == i))
        else:
            names.append(name)
            columns.append(table.numbers(name)[rows])
            _refuse_lone_minus_nine(table, name, columns[-1][rows >= 0], options)
        if np.isnan(columns[-1][rows >= 0]).all():
            raise GwasError(f"{table.path}: {name} is missing for every genotyped sample; remove the column")
    if len(names) > MAX_COVARIATES:
        raise GwasError(f"{table.path}: {len(names):,} covariates, but the limit is {MAX_COVARIATES:,}")
    return names, np.where(rows >= 0, np.array(columns), np.nan)


def _refuse_two_spellings(table: SampleTable, name: str, levels: list[str]) -> None:
    seen: dict[str, str] = {}
    for level in levels:
        earlier = seen.setdefault(unicodedata.normalize("NFKC", level).casefold().rstrip("."), level)
        if earlier != level:
            raise GwasError(f"{table.path}: {name} has both {earlier!r} and {level!r}; spell each category one way")
