"""Traits that are tiny, rare or determined by one variant: each is fitted or named, and costs no other its results."""

import numpy as np
import pytest
from support import read_table, run, write_bed, write_table, z_scores

import gwas_mpi
from gwas_mpi.errors import GwasError


def write_cohort(folder, dosages):
    """From `dosages` [n_samples, n_variants], on five chromosomes."""
    n_variants = dosages.shape[1]
    return write_bed(folder / "g", dosages.T.astype(float), np.arange(n_variants) * 5 // n_variants + 1)


def run_on(folder, dosages, traits, **options):
    pheno = write_table(folder / "p.tsv", traits)
    return run(folder / "out", geno=write_cohort(folder, dosages), pheno=pheno, keep_going=True, **options)


def six_populations(rng, population, n_variants=1500):
    shared = rng.uniform(0.1, 0.9, n_variants)
    return rng.binomial(2, rng.beta(3 * shared, 3 * (1 - shared), (6, n_variants))[population])


def only_first(count, values):
    return np.where(np.arange(len(values)) < count, values, np.nan)


@pytest.mark.parametrize("n_few", [24, 45, 49, 52])
def test_a_tiny_trait_in_a_structured_cohort_is_fitted(tmp_path, n_few):
    rng = np.random.default_rng(n_few)
    dosages = six_populations(rng, rng.integers(6, size=300))
    traits = {
        "whole": rng.normal(size=300),
        "few": only_first(n_few, rng.normal(size=300)),
        "few_cases": only_first(n_few, np.arange(300) % 2),
    }
    result = run_on(tmp_path, dosages, traits)
    assert not result.failed
    for name in traits:
        assert 0.7 < np.nanmean(z_scores(result.tables[name]) ** 2) < 1.3


def test_a_group_without_model_variants_fails_alone(tmp_path):
    rng = np.random.default_rng(1)
    dosages = rng.binomial(2, 0.3, (300, 500)).astype(float)
    dosages[:40, 100:] = np.nan  # these were typed on one chromosome
    traits = {"whole": rng.normal(size=300), "few": only_first(40, rng.normal(size=300))}
    result = run_on(tmp_path, dosages, traits, model_call_rate=0.8)
    assert list(result.tables) == list(result.traits) == ["whole"]
    assert result.failed["few"].startswith("in the 40 samples of its group, after --model-maf and --model-call-rate")


def test_a_trait_too_small_for_ess_fails_alone(tmp_path):
    rng = np.random.default_rng(2)
    dosages = rng.binomial(2, 0.3, (300, 500))
    traits = {"whole": rng.normal(size=300), "few": only_first(45, rng.normal(size=300))}
    result = run_on(tmp_path, dosages, traits, calibration="ess")
    assert list(result.tables) == ["whole"]
    assert "unrelated samples with few are too few" in result.failed["few"]
    with pytest.raises(GwasError, match="no trait can be fitted; few: --calibration ess"):
        run_on(tmp_path, dosages, {"few": traits["few"]}, calibration="ess", overwrite=True)


def test_a_trait_that_ancestry_determines_is_named(tmp_path):
    rng = np.random.default_rng(3)
    population = rng.integers(6, size=300)
    traits = {"whole": rng.normal(size=300), "origin": population % 2}
    result = run_on(tmp_path, six_populations(rng, population), traits)
    assert list(result.tables) == ["whole"]
    assert result.failed["origin"].startswith("with the principal components, the covariates separate")


def test_a_status_that_clones_share_is_calibrated(tmp_path):
    rng = np.random.default_rng(3)
    line = np.arange(260) // 15
    dosages = rng.binomial(2, rng.uniform(0.1, 0.9, 600), (260, 600))[line]
    result = run_on(tmp_path, dosages, {"whole": rng.normal(size=260), "by_line": line % 2})
    assert not result.failed
    assert 0.8 < np.nanmean(z_scores(result.tables["by_line"]) ** 2) < 1.2


def test_a_few_clonal_lines_have_results(tmp_path):
    rng = np.random.default_rng(3)
    dosages = 2 * rng.integers(2, size=(5, 600))[np.arange(400) // 80]
    z = z_scores(run_on(tmp_path, dosages, {"y": rng.normal(size=400)}).tables["y"])
    assert np.array_equal(np.isnan(z), dosages.std(axis=0) == 0)
    assert np.nanmax(np.abs(z)) < 3.5


def test_covariates_may_outnumber_four_fifths_of_the_samples(tmp_path):
    rng = np.random.default_rng(0)
    covar = write_table(tmp_path / "c.tsv", {f"c{k}": rng.normal(size=110) for k in range(88)})
    result = run_on(tmp_path, rng.binomial(2, 0.3, (110, 600)), {"y": rng.normal(size=110)}, covar=covar)
    assert 0.7 < np.nanmean(z_scores(result.tables["y"]) ** 2) < 1.3


@pytest.mark.parametrize("engine", ["cavi", "svi"])
def test_noise_has_no_held_out_r2_with_many_batches(tmp_path, engine):
    rng = np.random.default_rng(4)
    geno = write_cohort(tmp_path, rng.binomial(2, 0.3, (2000, 300)))
    pheno = write_table(tmp_path / "p.tsv", {f"y{n}": (rng.permutation(2000) < n) * 1 for n in (12, 30, 80)})
    covar = write_table(tmp_path / "c.tsv", {"batch": [f"b{k}" for k in rng.integers(50, size=2000)]})
    result = gwas_mpi.fit(
        out=tmp_path / "out", geno=geno, pheno=pheno, covar=covar, engine=engine, device="cpu", quiet=True
    )
    assert [summary.held_out_r2 for summary in result.traits.values()] == pytest.approx([0, 0, 0], abs=0.03)


@pytest.mark.parametrize(("n_samples", "engine"), [(300, "cavi"), (1000, "cavi"), (1000, "svi")])
def test_a_trait_that_one_variant_determines_is_mapped(tmp_path, n_samples, engine):
    rng = np.random.default_rng(5)
    dosages = rng.binomial(2, rng.uniform(0.01, 0.5, 1500), (n_samples, 1500))
    dosages[:, 20] = causal = rng.binomial(2, 0.3, n_samples)
    traits = {"recessive": (causal == 2) * 1, "dominant": (causal > 0) * 1}
    result = run_on(tmp_path, dosages, traits, engine=engine)
    assert not result.failed
    for name in traits:
        evidence = read_table(result.tables[name])["neg_log_10_p_value"]
        assert evidence[20] > 15
        assert np.nanmax(np.delete(evidence, 20)) < 5
