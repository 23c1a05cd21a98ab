"""Polygenic score files: one weight a variant, per copy of its effect allele."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from gwas_mpi.errors import GwasError
from gwas_mpi.io.results import writing
from gwas_mpi.io.tables.table import Table
from gwas_mpi.io.tables.variants import Variants

SUFFIX = ".pgs.tsv.gz"


def write_weights(path: Path, variants: writing.RowWriter, effects: np.ndarray) -> None:
    path.write_bytes(writing.header(["beta", "rsid"]) + variants.rows([effects]) + writing.END_OF_FILE)


def read_weights(path: Path) -> tuple[Variants, np.ndarray]:
    """The variants, with the effect allele as ALT, and their weights."""
    table = Table.headed(path, ("effect_allele",))
    table.require([*writing.VARIANT_COLUMNS, "beta", "rsid"], "a score file needs the columns that `fit` writes")
    table.load(name for name in (*writing.VARIANT_COLUMNS, "beta", "rsid", "lambda") if name in table.names)
    if "lambda" in table.names and len(set(table.labels("lambda"))) > 1:
        raise GwasError(f"{path} holds a whole lasso path; give the chosen model, which ends in .lasso{SUFFIX}")
    names = ("chromosome", "rsid", "effect_allele", "other_allele")
    chromosome, rsid, alt, ref = (pa.array(table.labels(name), pa.large_string()) for name in names)
    position = np.nan_to_num(table.numbers("base_pair_location")).astype(np.int64)
    weights = table.numbers("beta")
    if np.isnan(weights).any():
        raise GwasError(f"{path}: {rsid[int(np.isnan(weights).argmax())]} has no beta")
    return Variants(chromosome, pa.array(position), rsid, alt, ref), weights
