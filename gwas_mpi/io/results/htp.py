"""REGENIE's HTP layout, which REMETA reads: the native columns as its rows, and back."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.core.distributions import NOMINAL_Z

HEADER = (
    "Name Chr Pos Ref Alt Trait Cohort Model Effect LCI_Effect UCI_Effect Pval AAF "
    "Num_Cases Cases_Ref Cases_Het Cases_Alt Num_Controls Controls_Ref Controls_Het Controls_Alt Info"
).replace(" ", "\t")
GENOTYPE_COUNTS = "genotype_counts"
"""The further results that it needs: [1 or 2, 3, n_variants] a trait, as `Tally.genotype_counts` gives them."""
KINDS = (
    dict.fromkeys(("Name", "Chr", "Ref", "Alt", "Info"), pa.string())
    | dict.fromkeys(("Pos", "Num_Cases", "Num_Controls"), pa.int64())
    | dict.fromkeys(("Effect", "Pval", "AAF"), pa.float64())
)
"""The columns that `as_native` takes."""
_LARGEST_LOG_ODDS = 690
"""The odds ratio is then about 1e300."""


def cells(columns: Mapping[str, np.ndarray], labels: tuple[str, str, str]) -> list[tuple[str, np.ndarray]]:
    """One trait's columns from Effect on, each with the text before it. `labels` are Trait, Cohort and Model.

    SCORE and SKATV are the score and its variance that give beta, its standard error and so the corrected p-value.
    """
    beta, error = columns["beta"], columns["standard_error"]
    groups = columns[GENOTYPE_COUNTS]
    is_binary = len(groups) == 2
    effects = np.stack([beta, beta - NOMINAL_Z * error, beta + NOMINAL_Z * error])
    if is_binary:
        effects = np.exp(np.clip(effects, -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS))
    counts = [count for group in groups for count in (group.sum(axis=0), *group)]
    plain = [*effects, columns["p_value"], columns["effect_allele_frequency"], *counts]
    info = {
        "REGENIE_BETA": beta if is_binary else None,
        "REGENIE_SE": error,
        "INFO": columns.get("info"),
        "MAC": columns["mac"],
        "SCORE": beta / error**2,
        "SKATV": 1 / error**2,
        "LOG10P": columns["neg_log_10_p_value"],
    }
    (first_key, first_value), *others = ((key, value) for key, value in info.items() if value is not None)
    opening = "".join("\t" + re.sub(r"[\t\r\n]", " ", label) for label in labels)
    no_controls = "" if is_binary else "\tNA" * 4
    return [
        (f"{opening}\t", plain[0]),
        *(("\t", column) for column in plain[1:]),
        (f"{no_controls}\t{first_key}=", first_value),
        *((f";{key}=", value) for key, value in others),
    ]


def as_native(table: pa.Table) -> pa.Table:
    """The leading native columns, with `rsid`, `n`, any `info`, and `mac`."""

    def entry(key: str) -> pa.ChunkedArray:
        found = pc.extract_regex(table["Info"], f"(?:^|;){key}=(?P<value>[-0-9][^;]*)")
        return pc.struct_field(found, "value").cast(pa.float64())

    is_binary = pc.is_valid(table["Num_Controls"])
    columns = {
        "chromosome": table["Chr"],
        "base_pair_location": table["Pos"],
        "effect_allele": table["Alt"],
        "other_allele": table["Ref"],
        "beta": pc.if_else(is_binary, entry("REGENIE_BETA"), table["Effect"]),
        "standard_error": entry("REGENIE_SE"),
        "effect_allele_frequency": table["AAF"],
        "p_value": table["Pval"],
        "neg_log_10_p_value": entry("LOG10P"),
        "rsid": table["Name"],
        "n": pc.add(table["Num_Cases"], table["Num_Controls"].fill_null(0)),
    }
    if len(table) and ";INFO=" in table["Info"][0].as_py():
        columns["info"] = entry("INFO")
    return pa.table(columns | {"mac": entry("MAC")})
