"""Whether a column is a quantitative trait or a binary one, and which value is a case."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few
from gwas_mpi.study.columns import Column

_PLINK_MISSING = -9
_STATUSES = (
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("f", "t"),
    ("control", "case"),
    ("controls", "cases"),
    ("ctrl", "case"),
    ("unaffected", "affected"),
    ("negative", "positive"),
    ("absent", "present"),
    ("falsch", "wahr"),
    ("faux", "vrai"),
    ("falso", "verdadero"),
)
"""The words for a control and a case, in lower case. Excel translates FALSE and TRUE."""
_STATUS_WORDS = {word for pair in _STATUSES for word in pair}
_GLANCE = 1000
"""Cells that are searched for one of them, which spares a column of numbers the rest."""


def read_trait(column: Column, analysed: np.ndarray, is_quantitative: bool, is_binary: bool) -> tuple[Trait, str]:
    """The trait in the `analysed` samples, and its kind in words. The flags say what the user has declared.

    A trait with two values is binary, with the larger as the case. PLINK's codes for missing are understood.
    """
    name = column.name
    if status := _status_in_words(column):
        values, control, case = status
        trait = Trait(name, values, GAUSSIAN if is_quantitative else BINOMIAL).only_in(analysed)
        return trait, f"quantitative, with {case} as 1" if is_quantitative else _binary(control, case)
    values = np.where(analysed, column.numbers(), np.nan)
    codes = set(_levels(values)) - {_PLINK_MISSING}
    if not is_quantitative and codes <= {0, 1, 2}:
        values = np.where(values == _PLINK_MISSING, np.nan, values)
        if is_binary:
            return Trait(name, np.where(values > 0, values - 1, np.nan), BINOMIAL), _binary(1, 2) + "; 0 is missing"
        if len(codes) == 3:
            raise GwasError(
                f"{column} has the values 0, 1 and 2; pass --quantitative {name} if they are amounts, "
                f"or --binary {name} if 0 is missing, 1 a control and 2 a case"
            )
    column.refuse_codes(values, may_be_binary=not is_quantitative)
    levels = _levels(values)
    if len(levels) == 2 and not is_quantitative:
        cases = np.where(np.isnan(values), np.nan, values == levels[1])
        return Trait(name, cases, BINOMIAL), _binary(f"{levels[0]:g}", f"{levels[1]:g}")
    if is_binary and len(levels) > 2:
        raise GwasError(f"--binary: {column} has more than two values")
    return Trait(name, values, GAUSSIAN), "quantitative"


def _levels(values: np.ndarray) -> list[float]:
    """The lowest five, which is one more than PLINK's -9, 0, 1 and 2."""
    return np.unique(values[~np.isnan(values)])[:5].tolist()


def _binary(control: object, case: object) -> str:
    return f"binary, with {case} as a case and {control} as a control"


def _status_in_words(column: Column) -> tuple[np.ndarray, str, str] | None:
    """1 for a case and 0 for a control, with the two words; or None if the column has no such words."""
    first = column.table.text(column.name, column.missing.of(column.name)).drop_null()[:_GLANCE].to_pylist()
    if not _STATUS_WORDS.intersection(map(str.lower, first)) or not column.is_text():
        return None
    cells = pc.utf8_lower(column.cells())
    words = set(pc.unique(cells).drop_null().to_pylist())
    control, case = max(_STATUSES, key=lambda pair: len(words.intersection(pair)))
    if others := sorted(words - {control, case}):
        if not {control, case} <= words:
            return None  # as M and F
        codes = ",".join(f"{column.name}:{word}" for word in others[:5])
        raise GwasError(
            f"{column} has {few(others)} beside {control} and {case}; pass --missing='{codes}' if that means "
            "missing, or write 1 for a case and 0 for a control"
        )
    return pc.equal(cells, case).cast(pa.float64()).to_numpy(zero_copy_only=False), control, case
