"""The covariates of `--covariates`: columns, their powers and their products."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.tables.table import require
from gwas_mpi.options.base import whole_names
from gwas_mpi.study.columns import Categories, Column

log = logging.getLogger(__name__)
MAX_COVARIATES = 1000
_SAMPLES_A_CATEGORY = 4
"""With fewer on average, a column is of IDs or of free text."""

Term = tuple[tuple[str, int], ...]
"""The columns that are multiplied, each with its power."""


def parse_terms(given: Sequence[str], columns: Sequence[str], source: object) -> list[Term]:
    """From items such as age, age^2, age:sex and PC1-PC10. A column's whole name is tried first."""
    terms: dict[frozenset[tuple[str, int]], Term] = {}
    for item in whole_names(given, columns):
        for factors in itertools.product(*_factors(item, columns, source)):
            powers: Counter[str] = Counter()
            for name, power in factors:
                powers[name] += power
            terms.setdefault(frozenset(powers.items()), tuple(powers.items()))
            _check_count(len(terms))
    return list(terms.values())


def _factors(item: str, columns: Sequence[str], source: object) -> list[list[tuple[str, int]]]:
    """For each factor of a product, the columns that it stands for, with their power."""
    parts = item.split(":")
    for n_parts in range(len(parts), 0, -1):  # a name may hold colons
        factor = ":".join(parts[:n_parts]).strip()
        raised = re.fullmatch(r"(.*?) *\^ *([1-9])", factor)
        base, power = (raised[1], int(raised[2])) if raised and factor not in columns else (factor, 1)
        if names := [base] if base in columns else _range(base, columns, source):
            rest = _factors(":".join(parts[n_parts:]), columns, source) if parts[n_parts:] else []
            return [[(name, power) for name in names], *rest]
    raise GwasError(
        f"--covariates: {source} has no column {base}; it has {few(columns, 20)}. "
        "Write a power as age^2, a product as age:sex and a range as PC1-PC10"
    )


def _range(text: str, columns: Sequence[str], source: object) -> list[str]:
    """By number if its ends differ only in that, and else in the order of the columns. Empty if it is no range."""
    for dash in (match.start() for match in re.finditer("-", text)):
        first, last = text[:dash].strip(), text[dash + 1 :].strip()
        if first not in columns:
            continue
        numbered = re.fullmatch(r"(.*?)(\d+)", first)
        if numbered and re.fullmatch(r"\d{1,6}", end := last.removeprefix(numbered[1])) and numbered[1]:
            stem, start = numbered.groups()
            names = [f"{stem}{number:0{len(start)}}" for number in range(int(start), int(end) + 1)]
            require(names[: MAX_COVARIATES + 1], columns, "--covariates", source)
        elif last in columns:
            names = list(columns[columns.index(first) : columns.index(last) + 1])
        else:
            continue
        if not names:
            raise GwasError(f"--covariates: {text} runs backwards")
        return names
    return []


def columns_of(terms: Sequence[Term]) -> list[str]:
    return list(dict.fromkeys(name for term in terms for name, _ in term))


def read_covariate(column: Column, is_categorical: bool) -> np.ndarray | Categories:
    found: np.ndarray | Categories
    if is_categorical or column.is_text():
        found = column.categories()
        values = found.level
        if len(found.levels) > min(MAX_COVARIATES, max(2, (column.table.rows >= 0).sum() / _SAMPLES_A_CATEGORY)):
            raise GwasError(
                f"{column} has too many categories for a covariate: {few(found.levels, 3)}; choose with --covariates"
            )
        log.info("Covariate %s is categorical: %s", column.name, few(found.levels))
    else:
        found = values = column.numbers(is_covariate=True)
        column.refuse_codes(values)
    if np.isnan(values).all():
        raise GwasError(f"{column} is missing for every genotyped sample; remove it, or choose with --covariates")
    return found


def evaluate(terms: Sequence[Term], values: Mapping[str, np.ndarray | Categories]) -> dict[str, np.ndarray]:
    """Each covariate by its name, with NaN where a sample lacks it. A category is an indicator."""
    present = {frozenset(term) for term in [*terms, ()]}
    covariates = {}
    for term in terms:
        factors = [_rows(name, power, values[name], frozenset(term) - {(name, power)}, present) for name, power in term]
        for rows in itertools.product(*(factor.items() for factor in factors)):
            covariates[":".join(label for label, _ in rows)] = np.prod([row for _, row in rows], axis=0)
            _check_count(len(covariates))
    return covariates


def _rows(
    name: str, power: int, values: np.ndarray | Categories, others: frozenset, present: Collection[frozenset]
) -> dict[str, np.ndarray]:
    """Of one factor, which multiplies the `others`. The first category is the reference, if those are `present`."""
    if not isinstance(values, Categories):
        return {name if power == 1 else f"{name}^{power}": values**power}
    if power > 1:
        raise GwasError(f"--covariates: {name} is categorical, so it has no powers")
    # A lone category keeps its row, which marks who lacks the covariate.
    first = int(others in present and len(values.levels) > 1)
    numbered = list(enumerate(values.levels))[first:]
    return {f"{name}={level}": np.where(np.isnan(values.level), np.nan, values.level == i) for i, level in numbered}


def _check_count(n_covariates: int) -> None:
    if n_covariates > MAX_COVARIATES:
        raise GwasError(f"there are more covariates than the limit of {MAX_COVARIATES:,}; choose with --covariates")
