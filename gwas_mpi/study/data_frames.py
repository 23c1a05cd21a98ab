"""Arrays and data frames as the text of tables and lists."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from gwas_mpi.errors import GwasError
from gwas_mpi.io.tables.ids import IID_NAMES, KnownIds, is_named_like_ids
from gwas_mpi.io.tables.sample_table import FIRST_ROWS
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.base import Names, convert, whole_names
from gwas_mpi.options.common import Tables
from gwas_mpi.study.terms import columns_of, parse_terms


def is_frame(value: Any) -> bool:
    """Whether it has named columns."""
    return isinstance(value, Mapping) or hasattr(value, "columns")


def table_text(
    value: Any, option: str, stem: str, options: dict[str, Any], samples: Callable[[], Samples]
) -> pa.Buffer:
    """The table of an `option`, with IDs. Covariates of a categorical type are added to the command's `options`."""
    ids = []
    if is_frame(value):
        first_rows = value.iloc[:FIRST_ROWS] if hasattr(value, "iloc") else value
        heads = _as_table(first_rows, option, stem)[:FIRST_ROWS]
        ids = _id_candidates(heads, convert(options.get("id_column"), Names), samples)
        if hasattr(value, "iloc") and (used := _used(heads.column_names, option, options)):
            value = value.loc[:, [name in used or name in ids or name.lower() == "fid" for name in heads.column_names]]
    table = _as_table(value, option, stem)
    ids = [name for name in ids if _holds_ids(table, name, options, samples)]
    if option == "covar" or (option == "pheno" and options.get("covar") is None and options.get("covariates")):
        coded = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
        if categorical := [name for name in coded if name not in ids and name.lower() != "fid"]:
            options["categorical"] = [*convert(options.get("categorical"), Names), *categorical]
    return _as_text(_with_ids(table, value, option, ids, samples))


def list_text(value: Any, option: str) -> bytes | pa.Buffer:
    """From a data frame, from IDs, or from pairs of FID and IID."""
    if hasattr(value, "columns"):
        return _as_text(_as_table(value, option, option))
    lines = (" ".join(map(str, item)) if isinstance(item, tuple | list | np.ndarray) else item for item in value)
    return "".join(f"{line}\n" for line in lines).encode()


def _as_text(table: pa.Table) -> pa.Buffer:
    text = pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, text, pyarrow.csv.WriteOptions(delimiter="\t"))
    return text.getvalue()


def _used(names: list[str], option: str, options: dict[str, Any]) -> set[str] | None:
    """The columns that a plan with `covariates` names; or None where it takes all, or they cannot be told here."""
    if not options.get("covariates") or option == "weights" or (option == "pheno" and not options.get("traits")):
        return None
    given = (convert(options.get(item.name), Names) for item in fields(Tables) if item.type == Names)
    items = [item for own in given for item in whole_names(own, names)]
    used = {part for item in items for part in (item, item.rpartition(":")[0])}
    if option == "covar" or options.get("covar") is None:
        try:
            used.update(columns_of(parse_terms(convert(options["covariates"], Names), names, option)))
        except GwasError:  # some are in another table, or else are refused when this one is read
            return None
    has_traits = {*whole_names(convert(options.get("traits"), Names), names)} <= {*names}
    return used if has_traits or option == "covar" else None


def _as_table(value: Any, option: str, stem: str) -> pa.Table:
    """Without an index. Unnamed columns are numbered after `stem`, and truth values are 0 and 1."""
    try:
        if hasattr(value, "iloc"):
            frame = value.to_frame(stem + "1" if value.name is None else value.name) if value.ndim == 1 else value
            table = pa.table([_from_pandas(column) for _, column in frame.items()], list(map(str, frame.columns)))
        elif isinstance(value, Mapping) or hasattr(value, "__arrow_c_stream__"):
            table = pa.table(value)
        else:
            rows: np.ndarray = np.atleast_2d(np.ma.filled(np.ma.asarray(value, float), np.nan).T)
            table = pa.table({f"{stem}{c + 1}": column for c, column in enumerate(rows)})
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise GwasError(f"{option}: not a path, an array or a table: {error}") from None
    return table.cast(pa.schema([f.with_type(pa.int8()) if f.type == pa.bool_() else f for f in table.schema]))


def _from_pandas(column: Any) -> pa.Array:
    """Mixed or nested values become text, which is refused only if it is used."""
    try:
        array = pa.array(column)
        if not pa.types.is_nested(array.type):
            return array
    except pa.ArrowException:
        pass
    return pa.array(column.astype(str).mask(column.isna()), pa.string())


def _is_declared(name: str, given: Sequence[str]) -> bool:
    return name in given or name.lower().lstrip("#") in IID_NAMES


def _id_candidates(heads: pa.Table, given: Sequence[str], samples: Callable[[], Samples]) -> list[str]:
    """The columns that may hold IDs, by their names or their first rows."""
    known = KnownIds(samples().iid)
    found = []
    for name, column in zip(heads.column_names, heads.columns, strict=True):
        cells = list(map(str, column.to_pylist()))
        is_named = is_named_like_ids(name) and 2 * len(set(cells)) > len(cells)
        if _is_declared(name, given) or is_named or (known.may_fill(cells) and name.lower() != "fid"):
            found.append(name)
    return found


def _holds_ids(table: pa.Table, name: str, options: dict[str, Any], samples: Callable[[], Samples]) -> bool:
    """A trait of whole numbers can hold many of the IDs of samples that are numbered, but not each once."""
    if _is_declared(name, convert(options.get("id_column"), Names)) or is_named_like_ids(name):
        return True
    known = KnownIds(samples().iid)
    held = [cell for cell in map(str, table[name].to_pylist()) if cell in known]
    return table.num_columns > 1 and len(set(held)) == len(held) and 2 * len(held) > min(len(table), len(samples()))


def _with_ids(table: pa.Table, value: Any, option: str, own: Sequence[str], samples: Callable[[], Samples]) -> pa.Table:
    """With IDs, if the columns `own` do not have them: a data frame's index, or else the genotypes', row for row."""
    if any(_is_declared(name, ()) for name in own):
        return table
    if hasattr(value, "iloc"):
        index = value.index
        if index.nlevels == 1 and (index.name is not None or index.dtype.kind not in "iu"):
            # A column headed ID must agree with any other that holds IDs, where IID would overrule it.
            return table.add_column(0, "ID" if own else "IID", pa.array(list(map(str, index))))
        if not own and (index.nlevels > 1 or not np.array_equal(index, np.arange(len(index)))):
            raise GwasError(f"{option}: its index may be IDs or row numbers; name it IID, or add an IID column")
    if own:
        return table
    if len(table) != len(samples()):
        raise GwasError(f"{option} has {len(table):,} rows and no IDs, but there are {len(samples()):,} samples")
    table = table.add_column(0, "IID", pa.array(samples().iid))
    return table.add_column(0, "FID", pa.array(samples().fid)) if samples().fid else table
