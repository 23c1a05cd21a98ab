"""Traits and covariates, read and aligned with the genotyped samples, as an analysis plan says."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gwas_mpi.core.covariates import well_conditioned
from gwas_mpi.core.families import GAUSSIAN
from gwas_mpi.core.records import Count, samples_left
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables.sample_table import SampleTable
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.base import each
from gwas_mpi.options.common import Tables
from gwas_mpi.study.columns import Column, Columns, Missing
from gwas_mpi.study.kinds import read_trait
from gwas_mpi.study.terms import Term, columns_of, evaluate, parse_terms, read_covariate

log = logging.getLogger(__name__)
MAX_STRATA = 50
"""Of one column of `--by`. More are a measurement's values."""


@dataclass(frozen=True)
class Study:
    """Arrays run over the genotyped samples. A sample that lacks a covariate lacks every trait."""

    traits: list[Trait]
    covariates: np.ndarray  # [n_covariates, n_samples], without an intercept
    covariate_names: list[str]
    counts: list[Count]
    ranked: set[str]
    """The traits that are normal scores."""


class _Plan:
    """Which columns the options choose, from the headers alone."""

    def __init__(self, samples: Samples, options: Tables) -> None:
        opened: dict[Path, SampleTable] = {}
        for stem, paths in (("PHENO", options.pheno), ("COVAR", options.covar)):
            for path in (path for path in each(paths) if path.resolve() not in opened):
                opened[path.resolve()] = SampleTable(path, samples, options.id_column, stem)
        self.tables = list(opened.values())
        if options.id_column and not any(table.id_column in options.id_column for table in self.tables):
            self.tables[0].require(options.id_column, "--id-column")
        missing = Missing(options.missing, [name for table in self.tables for name in table.names])
        self.pheno = Columns([opened[path.resolve()] for path in each(options.pheno)], missing)
        covar = [opened[path.resolve()] for path in each(options.covar)]
        self.covar = Columns(covar, missing) if covar else self.pheno
        self.by = Columns(self.tables, missing).named(options.by, "--by")
        self.quantitative = self.pheno.named(options.quantitative, "--quantitative")
        self.binary = self.pheno.named(options.binary, "--binary")
        self.to_rank = self.pheno.named(options.inverse_normal_traits, "--inverse-normal-traits")
        self.categorical = self.covar.named(options.categorical, "--categorical")
        self.traits = self.pheno.named(options.traits, "--traits")
        self.terms = self._terms(options)
        not_traits = {*self.by, *(columns_of(self.terms) if options.covariates else ())}
        self.traits = self.traits or [name for name in self.pheno.names if name not in not_traits]
        if not self.traits:
            raise GwasError(f"{self.pheno}: --covariates and --by leave no column to be a trait")

    def _terms(self, options: Tables) -> list[Term]:
        if options.covariates:
            return parse_terms(options.covariates, self.covar.names, self.covar)
        if not options.covar:
            if self.categorical:
                raise GwasError("--categorical names covariates, but there is no --covar or --covariates")
            return []
        if not self.traits and set(self.pheno.tables) <= set(self.covar.tables):
            raise GwasError(f"{self.pheno} is both --pheno and --covar; choose with --traits or --covariates")
        # A table that holds every chosen trait is a whole study's. In another, one trait may be the rest's covariate.
        chosen = self.traits if all(name in self.covar for name in self.traits) else []
        shared = [name for table in self.covar.tables if table in self.pheno.tables for name in table.names]
        left_out = {*chosen, *set(shared).intersection(self.traits)}
        if left_out:
            log.info("%s: chosen as traits, and so not covariates", few(sorted(left_out), 20))
        return [((name, 1),) for name in self.covar.names if name not in left_out]

    def load(self) -> None:
        """Reads each table once."""
        covariates = columns_of(self.terms)
        for table in self.tables:
            strata = [name for name in self.by if name in table.names]
            table.load([*self.pheno.of(table, self.traits), *self.covar.of(table, covariates), *strata])

    def stratifier(self, name: str) -> Column:
        return self.covar[name] if name in self.covar else self.pheno[name]


def read_study(samples: Samples, options: Tables, allowed: np.ndarray | bool = True) -> Study:
    """`allowed` marks the samples that may be analysed."""
    plan = _Plan(samples, options)
    plan.load()
    complete = np.any([table.rows >= 0 for table in plan.pheno.tables], axis=0) & allowed
    if not complete.any():
        raise GwasError(f"{plan.pheno} has none of the samples that the filters leave")
    counts = [samples_left("samples in the trait table too", complete.sum(), "not in the trait table")]
    values = {name: read_covariate(plan.covar[name], name in plan.categorical) for name in columns_of(plan.terms)}
    by_name = evaluate(plan.terms, values)
    covariates = np.reshape(list(by_name.values()), (len(by_name), len(samples)))
    if by_name:
        complete &= ~np.isnan(covariates).any(axis=0)
        counts.append(samples_left("samples with every covariate too", complete.sum(), "lacking a covariate"))
        if not complete.any():
            raise GwasError(f"{plan.covar}: no sample with genotypes and traits has a value for every covariate")
        covariates = well_conditioned(np.nan_to_num(covariates, copy=False), complete)
    whole = _read_traits(plan, complete)
    to_rank = _to_rank(plan, whole, options)
    strata = {label: kept for name in plan.by for label, kept in _strata(plan.stratifier(name), complete).items()}
    traits: dict[str, Trait] = {}
    ranked = set()
    for trait in whole:
        for part in (trait, *_parts(trait, strata)):
            if part.name in traits:
                raise GwasError(f"--by: two traits would be named {part.name}; rename a column")
            if trait.name in to_rank:
                part = (part.residual(covariates) if options.inverse_normal_residuals else part).normal_scores()
                ranked.add(part.name)
            traits[part.name] = part
    return Study(list(traits.values()), covariates, list(by_name), counts, ranked)


def _read_traits(plan: _Plan, analysed: np.ndarray) -> list[Trait]:
    traits = []
    names_by_kind: dict[str, list[str]] = {}
    for name in plan.traits:
        trait, kind = read_trait(plan.pheno[name], analysed, name in plan.quantitative, name in plan.binary)
        traits.append(trait)
        names_by_kind.setdefault(kind, []).append(name)
    for kind, names in names_by_kind.items():
        log.info("%s %s %s", ", ".join(names), "is" if len(names) == 1 else "are", kind)
    return traits


def _to_rank(plan: _Plan, traits: Sequence[Trait], options: Tables) -> set[str]:
    quantitative = {trait.name for trait in traits if trait.family is GAUSSIAN}
    if binary := [name for name in plan.to_rank if name in plan.traits and name not in quantitative]:
        raise GwasError(f"--inverse-normal-traits: {few(binary)} is binary, and has no normal scores")
    return set(plan.to_rank) or (quantitative if options.inverse_normal or options.inverse_normal_residuals else set())


def _strata(column: Column, analysed: np.ndarray) -> dict[str, np.ndarray]:
    """The samples of each, by a label such as sex_F."""
    found = column.categories()
    present = np.unique(found.level[analysed & ~np.isnan(found.level)]).astype(int).tolist()
    if not 0 < len(present) <= MAX_STRATA:
        raise GwasError(f"--by: {column} has {len(present):,} values, but must have from 1 to {MAX_STRATA}")
    strata = {f"{column.name}_{found.levels[i]}": analysed & (found.level == i) for i in present}
    log.info("Strata: %s", "; ".join(f"{label} has {kept.sum():,} samples" for label, kept in strata.items()))
    return strata


def _parts(trait: Trait, strata: dict[str, np.ndarray]) -> list[Trait]:
    """The trait in each stratum in which anyone has it."""
    parts = [replace(trait.only_in(kept), name=f"{trait.name}.{label}") for label, kept in strata.items()]
    return [part for part in parts if part.observed.any()]


def read_sample_weights(path: Path, samples: Samples) -> np.ndarray:
    """Each sample's weight, from a table with one column of them; 0 where it has none."""
    table = SampleTable(path, samples)
    if len(table.names) > 1:
        raise GwasError(f"--weights: {path} must have one column besides the IDs, but has {few(table.names)}")
    weights = np.nan_to_num(Column(table, table.names[0], Missing((), ())).numbers())
    if weights.min() < 0:
        raise GwasError(
            f"--weights: {path} gives {samples.iid[weights.argmin()]} the negative weight {weights.min():g}"
        )
    if not weights.any():
        raise GwasError(f"--weights: {path} gives no genotyped sample a positive weight")
    return weights
