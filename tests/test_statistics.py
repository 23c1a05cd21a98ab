"""Quick checks of calibration, power and what is learned. benchmarks/ has the long studies."""

import numpy as np
import pytest
import reference
from support import correlation, read_bed, read_table, run, simulate, value_columns, write_table, z_scores


def analyse(folder, **design):
    study = simulate(folder / "study", **design)
    return study, run(folder / "out", geno=study.geno, pheno=study.pheno, covar=study.covar)


def null_mean(result):
    tables = [read_table(path) for path in result.tables.values()]
    return np.nanmean([(t["beta"] / t["standard_error"])[t["chromosome"] % 2 == 0] ** 2 for t in tables])


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    design = {"samples": 4000, "variants": 8000, "chromosomes": 10, "populations": 3, "fst": 0.05, "siblings": 0.9}
    return analyse(tmp_path_factory.mktemp("families"), **design, n_traits=16, polygenicity=[0.005, 0.1])


def test_siblings_and_ancestry_do_not_inflate(families):
    assert null_mean(families[1]) == pytest.approx(1, abs=0.035)
    assert max(summary.variance_ratio for summary in families[1].traits.values()) < 0.99  # siblings are weighted


def slope_and_gains(study, result, n_populations):
    """Of estimated on true marginal effects; and each trait's chi-square at its causes, over plain regression's."""
    (dosages, chromosome), truth = read_bed(study.geno[0]), read_table(study.effects)
    population = read_table(study.samples)["population"] == np.arange(n_populations - 1)[:, None]
    x = reference.adjusted(reference.centred(dosages), population)[0]
    squares, moments, gains = (x * x).sum(axis=1), np.zeros(2), []
    for (trait, path), y in zip(result.tables.items(), value_columns(study.pheno), strict=True):
        table, effects = read_table(path), np.zeros(len(x))
        effects[np.isin(table["rsid"], truth["rsid"][truth["trait"] == trait])] = truth["beta"][truth["trait"] == trait]
        for own in (chromosome == c for c in np.unique(chromosome) if int(c) % 2):
            marginal = x[own] @ (effects[own] @ x[own]) / np.maximum(squares[own], 1e-9)
            moments += np.nansum(squares[own] * marginal * [table["beta"][own], marginal], axis=1)
        plain = reference.score_test(dosages[effects != 0], y, np.vstack([population, value_columns(study.covar)]))[1]
        gains.append(np.nanmean(z_scores(path)[effects != 0] ** 2) / np.nanmean(plain**2))
    return moments[0] / moments[1], gains


@pytest.mark.slow
def test_effects_are_unbiased_and_more_precise_than_plain_regression(families):
    slope, gains = slope_and_gains(*families, 3)
    assert slope == pytest.approx(1, abs=0.03)
    assert np.mean(gains[::2]) > 1.1  # although plain regression is inflated here


def test_adjusting_for_ancestry_keeps_the_effects_whole_when_markers_are_few(tmp_path):
    design = {"samples": 2000, "variants": 4400, "populations": 4, "fst": 0.05, "siblings": 0}
    study, result = analyse(tmp_path, **design, n_traits=16)
    assert slope_and_gains(study, result, 4)[0] == pytest.approx(1, abs=0.025)


def test_heritability_and_sparsity_are_learned(families):
    summaries = list(families[1].traits.values())
    h2, errors = np.array([[summary.h2, summary.h2_standard_error] for summary in summaries]).T
    assert h2.mean() == pytest.approx(0.4 / 0.95, abs=0.04)
    assert 0.3 < np.std((h2 - 0.4 / 0.95) / errors) < 1.5
    assert max(summary.sparsity for summary in summaries[::2]) < np.median([s.sparsity for s in summaries[1::2]])


def test_the_maf_exponent_is_learned(tmp_path):
    learned = []
    for exponent in (-1.5, 0.5):
        design = {"samples": 5000, "variants": 3000, "chromosomes": 4, "polygenicity": 0.3, "h2": 0.6}
        result = analyse(tmp_path / str(exponent), **design, maf_exponent=exponent)[1]
        learned.append(np.mean([summary.maf_exponent for summary in result.traits.values()]))
    assert learned[0] < -0.7
    assert learned[1] > learned[0] + 0.5


@pytest.mark.slow
def test_many_small_populations_with_their_own_environments_do_not_inflate(tmp_path):
    design = {"samples": 2500, "variants": 12_000, "chromosomes": 6, "populations": 36, "fst": 0.06, "siblings": 0}
    result = analyse(tmp_path, **design, ancestry_variance=0.2, h2=0.3)[1]
    assert "is dense" in (tmp_path / "out/run.log").read_text()
    assert null_mean(result) == pytest.approx(1, abs=0.08)


@pytest.mark.public_data
@pytest.mark.slow
def test_traits_simulated_on_the_mice_are_calibrated(mice, tmp_path):
    assert null_mean(analyse(tmp_path, geno=mice, n_traits=12, polygenicity=[0.01, 0.1])[1]) == pytest.approx(
        1, abs=0.07
    )
    assert "dense" in (tmp_path / "out/run.log").read_text()


@pytest.mark.public_data
@pytest.mark.slow
def test_the_mice_cd8_signal_agrees_with_an_exact_mixed_model(mice, tmp_path):
    fam = [line.split() for line in mice.with_suffix(".fam").read_text().splitlines()]
    pheno = write_table(tmp_path / "traits.tsv", {"CD8": [row[5] for row in fam]}, [row[1] for row in fam])
    path = run(tmp_path / "out", geno=mice, pheno=pheno).tables["CD8"]
    table, y, (dosages, chromosome) = read_table(path), read_table(pheno)["CD8"], read_bed(mice)
    top = np.nanargmax(table["neg_log_10_p_value"])
    assert table["chromosome"][top] == 17
    assert table["neg_log_10_p_value"][top] > 18
    x = reference.centred(dosages[:, ~np.isnan(y)])
    standardised = x / np.maximum(x.std(axis=1, keepdims=True), 0.1)
    names = np.array([line.split()[1] for line in mice.with_suffix(".bim").read_text().splitlines()])
    found, expected, z_of = [], [], dict(zip(table["rsid"], z_scores(path), strict=True))
    for own in (chromosome == c for c in ("1", "2", "17")):
        expected.append(
            reference.mixed_model_z(x[own], y[~np.isnan(y)], standardised[~own].T @ standardised[~own] / (~own).sum())
        )
        found.append([z_of[name] for name in names[own]])
    assert correlation(np.concatenate(found), np.concatenate(expected)) > 0.95
