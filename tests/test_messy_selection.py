"""`permute` and the lasso's commands on the traits and calls of `test_messy_traits`. Every variant is null."""

import numpy as np
import pytest
from support import read_table

import gwas_mpi

OPTIONS = {"device": "cpu", "quiet": True}
ALONE = {"no_relatives": True, "no_ancestry": True}
N, M = 2000, 1500


def messy(kind):
    """Inputs in which a third of the variants, the first, have scores that overstate."""
    rng = np.random.default_rng(0)
    minority = np.arange(N) < N // 5
    frequency = np.full((N, M), 0.3)
    values = rng.standard_normal((N, 4))
    if kind == "variance":
        frequency[~minority, : M // 3] = 0.002
        values[minority] *= 3
    elif kind == "skew":
        frequency[:, : M // 3] = 0.003
        values = np.exp(1.3 * values)
    dosages = rng.binomial(2, frequency) * 1.0
    if kind == "calls":
        cases = rng.random(N) < 0.1
        values = np.tile(cases[:, None], 4) * 1.0
        values[rng.random(values.shape) < 0.02] = 1
        dosages[~cases & (rng.random(N) < 0.85), : M // 3] = np.nan
    return {"geno": gwas_mpi.Cohort(dosages, ["1"] * M), "pheno": values, "covar": minority[:, None] * 1.0}


@pytest.mark.parametrize("kind", ["variance", "calls"])
def test_permute_keeps_its_error_rate(tmp_path, kind):
    result = gwas_mpi.permute(**messy(kind), replicates=199, out=tmp_path, **ALONE, **OPTIONS)
    tables = [read_table(path) for path in result.tables.values()]
    assert np.mean([table["z"][: M // 3] ** 2 for table in tables]) == pytest.approx(1, abs=0.2)
    assert sum((table["family_wise_p_value"] <= 0.05).sum() for table in tables) <= 2


@pytest.mark.parametrize("kind", ["variance", "calls"])
def test_the_lasso_does_not_favour_variants_whose_scores_vary_more(tmp_path, kind):
    result = gwas_mpi.lasso(**messy(kind), max_active=20, out=tmp_path, **OPTIONS)
    positions = np.concatenate([read_table(path)["base_pair_location"] for path in result.weights.values()])
    assert np.mean(positions <= M // 3) < 0.55


def stability_tables(kind, folder):
    result = gwas_mpi.stability(**messy(kind), replicates=40, max_active=25, out=folder, **ALONE, **OPTIONS)
    return [read_table(path) for path in result.tables.values()]


@pytest.mark.parametrize("kind", ["variance", "calls"])
def test_nor_does_stability_selection(tmp_path, kind):
    probabilities = sum(table["selection_probability"] for table in stability_tables(kind, tmp_path))
    assert probabilities[: M // 3].sum() < 0.55 * probabilities.sum()


def test_outliers_do_not_make_rare_variants_stable(tmp_path):
    assert sum(table["stable"][: M // 3].sum() for table in stability_tables("skew", tmp_path)) <= 1
