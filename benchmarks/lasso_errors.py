"""False selections of `stability` against its bound, and the family-wise rate of `permute`, on simulated nulls.

    python benchmarks/lasso_errors.py --work DIR stability|permute

Cohorts have two populations, which the covariates do not tell of. A *null* trait has no genetic effect, but 5% of its
variance goes with the population and half is shared by siblings. A *heritable* one has none on even chromosomes.
"""

import argparse
from pathlib import Path

import numpy as np
from lasso_speed import row
from tools import product, read_table, simulate

SHAPE = {"samples": 2000, "variants": 4400, "seed": 7}
NULL, HERITABLE = {"h2": 0, "shared_environment": 0.5}, {"h2": 0.4, "polygenicity": 0.005}
UNRELATED, SIBLINGS = {"siblings": 0}, {"siblings": 0.9}
STABILITY = {
    "Unrelated, null": (UNRELATED | NULL, {}),
    "Unrelated, null, `--sampling halves`": (UNRELATED | NULL, {"sampling": "halves"}),
    "Unrelated, heritable": (UNRELATED | HERITABLE, {}),
    "Siblings, null": (SIBLINGS | NULL, {}),
    "Siblings, null, binary": (SIBLINGS | NULL | {"prevalence": 0.2}, {}),
    "Siblings, heritable": (SIBLINGS | HERITABLE, {}),
    "Siblings, null, `--no-relatives`": (SIBLINGS | NULL, {"no_relatives": True}),
}
PERMUTE = {
    "Unrelated, null": (UNRELATED | NULL, {}),
    "Unrelated, null, 5% cases": (UNRELATED | NULL | {"prevalence": 0.05}, {}),
    "Siblings, null": (SIBLINGS | NULL, {}),
    "Siblings, null, 10% cases": (SIBLINGS | NULL | {"prevalence": 0.1}, {}),
    "Siblings, null, `--statistic lasso`": (SIBLINGS | NULL, {"statistic": "lasso"}),
    "Siblings, null, `--model`": (SIBLINGS | NULL, {"model": True}),
    "Siblings, heritable, `--model`": (SIBLINGS | HERITABLE, {"model": True}),
    "Siblings, null, `--no-relatives`": (SIBLINGS | NULL, {"no_relatives": True}),
}


def inputs(work, n_traits, design):
    job = simulate(work / "errors", **SHAPE, **design, n_traits=n_traits)
    return {"geno": job.geno, "pheno": job.pheno, "covar": job.covar, "overwrite": True, "quiet": True, "device": "cpu"}


def is_null(table, design):
    return (table["chromosome"].astype(int) % 2 == 0) | (design["h2"] == 0)


def mean_and_error(values):
    return f"{np.mean(values):.3f} ({np.std(values) / np.sqrt(len(values)):.3f})"


def stability(work, n_traits, design, options):
    """The bound for the null chromosomes, the false selections there, and the stable variants elsewhere."""
    result = product.stability(**inputs(work, n_traits or 40, design), **options, out=work / "out")
    assert not result.failed, result.failed
    tables = [read_table(path) for path in result.tables.values()]
    null = is_null(tables[0], design)
    bound = read_table(result.summaries["Y1"])["false_selections_bound"][0] * null.mean()
    return bound, *(mean_and_error([table["stable"][own].sum() for table in tables]) for own in (null, ~null))


def permute(work, n_traits, design, options):
    """The share of traits with a family-wise p-value of at most 0.1, 0.05 and 0.01 on any null chromosome."""
    about = inputs(work, n_traits or (300 if "model" in options else 600), design)
    if "model" in options:
        options = {"model": product.fit(**about, out=work / "model").model}
        del about["pheno"], about["covar"]
    result = product.permute(**about, **options, replicates=99, out=work / "out")
    assert not result.failed, result.failed
    least = np.array(
        [np.nanmin(t["family_wise_p_value"][is_null(t, design)]) for t in map(read_table, result.tables.values())]
    )
    return len(least), *(mean_and_error(least <= alpha + 1e-6) for alpha in (0.1, 0.05, 0.01))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["stability", "permute"])
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--traits", type=int)
    parser.add_argument("--only", default="", help="the rows whose names contain this")
    options = parser.parse_args()
    if options.command == "stability":
        measure, cases = stability, STABILITY
        row("Cohort and trait", "Bound", "False selections", "Stable elsewhere")
    else:
        measure, cases = permute, PERMUTE
        row("Cohort and trait", "Traits", "At 0.1", "At 0.05", "At 0.01")
    for name, case in cases.items():
        if options.only in name:
            row(name, *measure(options.work, options.traits, *case))


if __name__ == "__main__":
    main()
