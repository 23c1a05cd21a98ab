"""Step 2 where a trait is not normal, its variance differs between samples, or calls are not missing at random."""

import numpy as np
import pytest
import reference
from scipy import stats
from scipy.special import expit
from support import codes_of, read_table

import gwas_mpi
from gwas_mpi.assoc.base import AssociationOptions
from gwas_mpi.assoc.choice import TEST_OF
from gwas_mpi.assoc.columns import GenotypeCoding
from gwas_mpi.assoc.weighted import WeightedTest
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import LEVEL, pack, pad_samples
from gwas_mpi.core.covariates import orthonormal_basis, with_intercept
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.traits import Trait
from gwas_mpi.core.variance import relative_variances

SHAPES = {
    "log-normal": lambda rng, n: rng.lognormal(size=n),
    "mostly zero": lambda rng, n: (rng.random(n) < 0.1) * rng.geometric(0.3, n) * 1.0,
    "heavy in both tails": lambda rng, n: rng.standard_t(3, n),
    "one outlier": lambda rng, n: np.append(rng.standard_normal(n - 1), -25),
}


def results(dosages, values, covariates=None, *, backend=None, as_levels=False, family=GAUSSIAN, ratio=1.0, **options):
    """Of each row of `values`."""
    covariates = np.zeros((0, dosages.shape[1])) if covariates is None else covariates
    traits = [Trait(str(t), row * 1.0, family) for t, row in enumerate(np.atleast_2d(values))]
    test = TEST_OF[family](backend or CpuBackend(), traits, AssociationOptions(GenotypeCoding(as_levels), **options))
    test.set_covariates(covariates * 1.0)
    test.set_offsets([LocoOffset(np.zeros(dosages.shape[1]), ratio)] * len(traits))
    if not as_levels:
        return test.run(pack(codes_of(dosages)))
    levels = pad_samples(np.nan_to_num(np.rint(dosages * LEVEL), nan=-1), np.int16)
    hets = np.maximum(LEVEL - np.abs(levels - LEVEL), 0).astype(np.int16)
    return test.run(Dosages(levels, hets, np.zeros(len(levels), bool), bool(np.isnan(dosages).any())))


def z_of(found):
    return found.beta / found.standard_error


def with_count(rng, n_variants, n_samples, count):
    dosages = np.zeros((n_variants, n_samples), np.int8)
    for row in dosages:
        row[rng.choice(n_samples, count, replace=False)] = 1
    return dosages


@pytest.mark.parametrize(("shape", "count"), [*zip(SHAPES, [5, 100, 100, 5], strict=True), ("log-normal", 100)])
def test_a_p_value_is_the_share_of_permutations_that_score_as_high(shape, count):
    rng, n = np.random.default_rng(0), 2000
    y = SHAPES[shape](rng, n) + 0.05 * rng.standard_normal(n)
    dosages = with_count(rng, 30_000, n, count)
    found = results(dosages, y)[0]
    size = np.abs(dosages @ (y - y.mean()))
    # The variants are their own permutations: the 30th and the 300th highest have p = 0.001 and 0.01.
    for rank, error in ((30, 1.8), (300, 1.3)):
        variant = np.argsort(-size)[rank - 1]
        normal = 2 * stats.norm.sf(size[variant] / np.mean(size**2) ** 0.5)  # no p-value is made smaller than this
        assert 1 / error < 10 ** -found.neg_log10_p[variant] / max(rank / len(size), normal) < 1.25 * error
    assert (found.more["test"][np.argsort(-size)[:30]] == b"spa").all()
    np.testing.assert_allclose(
        found.beta[:50], reference.score_test(dosages[:50] * 1.0, y, np.zeros((0, n)))[0], 1e-3, 1e-5
    )


def test_imputed_rare_variants_of_a_skewed_trait_stay_null():
    rng, n = np.random.default_rng(1), 1500
    dosages = with_count(rng, 8000, n, 6) * rng.uniform(0.3, 1, (8000, n)) + rng.exponential(0.005, (8000, n))
    found = results(dosages, rng.lognormal(size=n), as_levels=True)[0]
    assert 2 <= (found.neg_log10_p > 3).sum() <= 18  # 8 are expected, and the normal tail gives over 100


def test_a_tag_that_differs_from_a_covariate_in_few_samples_is_as_skewed_as_a_rare_variant():
    rng, n = np.random.default_rng(2), 1000
    lead = rng.binomial(1, 0.03, n)
    dosages = np.tile(lead, (6000, 1))
    dosages[np.arange(6000)[:, None], rng.choice(np.flatnonzero(lead), (6000, 2))] = 0
    y = rng.lognormal(size=n)
    y[np.flatnonzero(lead)[0]] = 25
    assert np.nanmax(results(dosages, y, lead[None])[0].neg_log10_p) < 3.5


@pytest.mark.parametrize("exact", [False, True])
def test_a_normal_trait_keeps_the_plain_test(exact):
    rng, n = np.random.default_rng(3), 3000
    dosages = rng.binomial(2, rng.uniform(0.001, 0.5, (400, 1)), (400, n))
    covariates, values = rng.standard_normal((6, n)), rng.standard_normal((10, n))
    found = results(dosages, values, covariates, exact=exact)
    assert set(found.more["test"].ravel()) - {b"NA"} == {b"t" if exact else b"score"}
    for y, beta in zip(values, found.beta, strict=True):
        np.testing.assert_allclose(beta, reference.score_test(dosages * 1.0, y, covariates)[0], atol=1e-4)


def test_a_strong_variant_is_not_weakened_by_the_skew_that_it_causes():
    rng, n = np.random.default_rng(14), 3000
    dosages = with_count(rng, 1, n, 60)
    y = 3 * dosages[0] + rng.standard_normal(n)
    np.testing.assert_allclose(
        z_of(results(dosages, y))[0], reference.score_test(dosages * 1.0, y, dosages[:0])[1], 1e-4
    )


def variances_of(values, covariates):
    basis = orthonormal_basis(with_intercept(covariates * 1.0), ~np.isnan(values) * 1.0)
    return relative_variances([GAUSSIAN.fit_one(Trait("y", values, GAUSSIAN), basis)])[0]


@pytest.mark.parametrize("ratio", [0.05, 1.5, 100])
def test_the_variance_model_finds_one_batch_among_many(ratio):
    rng, n = np.random.default_rng(4), 20_000
    batch = rng.integers(20, size=n)
    values = rng.standard_normal(n) * np.where(batch == 7, ratio**0.5, 1)
    values[:100] = np.nan
    variances = variances_of(values, np.eye(20)[1:, batch])[100:]
    is_odd = batch[100:] == 7
    assert variances.mean() == pytest.approx(1)
    assert variances[is_odd].mean() / variances[~is_odd].mean() == pytest.approx(ratio, rel=0.2)


def test_the_variance_model_sees_through_heavy_tails_and_invents_nothing():
    rng, n = np.random.default_rng(5), 6000
    covariates = np.vstack([np.arange(n) < 900, rng.standard_normal((15, n))])
    assert sum(variances_of(rng.lognormal(size=n), covariates) is not None for _ in range(30)) <= 4
    assert all(variances_of(rng.lognormal(size=n) * (1 + covariates[0] / 2), covariates) is not None for _ in range(15))


@pytest.mark.parametrize("as_levels", [False, True])
@pytest.mark.parametrize(("minority_sd", "ratio", "is_weighted"), [(1.6, 1, True), (1.6, 0.6, False), (0.2, 1, False)])
def test_unequal_variances_give_the_weighted_or_the_sandwich_test(backend, as_levels, minority_sd, ratio, is_weighted):
    rng, n = np.random.default_rng(6), 3000
    minority = np.arange(n) < 600
    dosages = rng.binomial(2, rng.uniform(0.01, 0.5, (40, 2))[:, minority * 1]) * 1.0
    dosages[0] = minority * dosages[0]
    covariates = np.vstack([minority, rng.standard_normal((2, n)), np.where(rng.random(n) < 0.01, 1, dosages[1])])
    y = rng.standard_normal(n) * np.where(minority, minority_sd, 1)
    found = results(
        dosages, [rng.standard_normal(n), y], covariates, backend=backend, as_levels=as_levels, ratio=ratio
    )[1]
    variances = variances_of(y, covariates)
    weights = 1 / variances if is_weighted else np.ones(n)
    design = with_intercept(covariates)
    x, r = (a - a * weights @ design.T @ np.linalg.solve(design * weights @ design.T, design) for a in (dosages, y))
    beta = x @ (weights * r) / (x**2 @ weights)
    dispersion = (weights * r) @ (weights * r) / (weights**2 @ variances) * n / (n - 5)
    z = x @ (weights * r) / np.sqrt(ratio * dispersion * x**2 @ (weights**2 * variances))
    plain = found.more["test"] == b"score"
    np.testing.assert_allclose(found.beta, beta, rtol=0.02, atol=1e-4)
    np.testing.assert_allclose(z_of(found)[plain], z[plain], rtol=0.015, atol=1e-3)


def test_variants_of_a_noisy_group_stay_null_and_others_gain():
    rng, n = np.random.default_rng(7), 3000
    minority = np.arange(n) < 600
    dosages = rng.binomial(2, np.where(minority, 0.3, 0.01), (4000, n))
    y = rng.standard_normal(n) * (1 + minority)
    assert np.mean(z_of(results(dosages, y, minority[None])) ** 2) == pytest.approx(1, abs=0.08)
    dosages = rng.binomial(2, 0.3, (200, n))
    plain = reference.score_test(dosages * 1.0, y, minority[None])
    assert np.mean(results(dosages, y, minority[None]).standard_error ** 2) < 0.8 * np.mean((plain[0] / plain[1]) ** 2)


@pytest.mark.parametrize("as_levels", [False, True])
@pytest.mark.parametrize("sparse_share", [0, 1])
def test_a_batch_that_lacks_calls_and_differs_is_left_out(backend, as_levels, sparse_share):
    backend.sparse_share = sparse_share
    rng, n = np.random.default_rng(8), 2000
    sex, batch = rng.random((2, n)) < 0.5
    dosages = rng.binomial(2, rng.uniform(0.1, 0.9, (30, 1)), (30, n)) * 1.0
    dosages[::2, batch] = dosages[1::2, batch | sex] = np.nan  # sex is then constant among the called
    dosages[rng.random(dosages.shape) < 0.02] = np.nan
    covariates = np.vstack([sex, rng.standard_normal((2, n))])
    values = np.array([rng.standard_normal(n) * (1 - batch / 2), rng.standard_normal(n) + 0.5 * batch])
    values[1, :150] = np.nan
    for y, found in zip(
        values, results(dosages, values, covariates, backend=backend, as_levels=as_levels), strict=True
    ):
        beta, z = reference.score_test_in_called(dosages, y, covariates)
        plain = found.more["test"] == b"score"
        np.testing.assert_allclose(found.beta, beta, atol=1e-4)
        np.testing.assert_allclose(z_of(found)[plain], z[plain], atol=1e-3)


@pytest.mark.parametrize("as_levels", [False, True])
def test_a_disease_is_tested_in_the_samples_that_have_a_call(backend, as_levels):
    rng, n = np.random.default_rng(9), 4000
    covariates = np.vstack([rng.random(n) < 0.4, rng.standard_normal(n)])
    dosages = rng.binomial(2, rng.uniform(0.1, 0.5, (24, 1)) + 0.2 * covariates[0]) * 1.0
    dosages[3::4] = rng.binomial(2, 0.02, (6, n))
    cases = rng.random(n) < expit(covariates.sum(axis=0) + 1.2 * dosages[0] + 1.5 * dosages[3] - 4)
    outside = ~cases & (rng.random(n) < 0.8)
    dosages[:12, outside] = dosages[12:23, outside & (covariates[0] == 1)] = dosages[23, cases] = np.nan
    found = results(dosages, cases, covariates, backend=backend, as_levels=as_levels, family=BINOMIAL)[0]
    assert found.more["test"][[0, 3, 23]].tolist() == [b"firth", b"firth", b"NA"]
    for j, row in enumerate(dosages[:23]):
        called = ~np.isnan(row)
        x, y, design = row[called], cases[called], with_intercept(covariates[:, called])
        p = reference.logistic_fit(design, y)[1]
        left = x - x * p * (1 - p) @ design.T @ np.linalg.solve(design * p * (1 - p) @ design.T, design)
        z = left @ (y - p) / np.sqrt(left**2 @ (p * (1 - p)))
        if found.more["test"][j] == b"firth":
            beta, statistic = reference.exact_firth(x, y, design, 0.0)
            assert found.beta[j] == pytest.approx(beta, rel=0.03)
            z = np.sign(beta) * statistic**0.5
        assert z_of(found)[j] == pytest.approx(z, rel=0.03, abs=0.02)


def test_a_few_calls_missing_in_cases_do_not_turn_ancestry_into_signal():
    rng, n = np.random.default_rng(10), 20_000
    ancestry = rng.random(n) < 0.3
    y = rng.standard_normal(n)
    dosages = rng.binomial(2, np.where(ancestry, 0.8, 0.1), (300, n)) * 1.0
    dosages[:, ancestry & (np.abs(y - 1) < 0.4)] = np.nan  # these vary as much as the rest
    assert np.mean(z_of(results(dosages, y, ancestry[None])) ** 2) == pytest.approx(1, abs=0.25)


def test_a_nominal_hit_has_firths_beta_too():
    rng, n = np.random.default_rng(15), 4000
    dosages, cases = rng.binomial(2, 0.1, (300, n)), rng.random(n) < 0.1
    found = results(dosages, cases, family=BINOMIAL)[0]
    hits = np.flatnonzero(np.abs(z_of(found)) > 2)
    assert len(hits) > 8
    exact = [reference.exact_firth(dosages[j] * 1.0, cases, np.ones((1, n)), 0.0)[0] for j in hits]
    np.testing.assert_allclose(found.beta[hits], exact, rtol=0.03)


def test_a_refitted_variant_does_not_depend_on_its_neighbours():
    rng, n = np.random.default_rng(11), 2000
    cases = rng.random(n) < 0.2
    dosages = rng.binomial(2, 0.3, (40, n)) * 1.0
    dosages[~cases & (rng.random((40, n)) < rng.uniform(0.2, 0.9, (40, 1)))] = np.nan
    covariates = rng.standard_normal((3, n))
    forward, backward = (results(rows, cases, covariates, family=BINOMIAL)[0] for rows in (dosages, dosages[::-1]))
    np.testing.assert_allclose(z_of(forward), z_of(backward)[::-1], atol=1e-5)


def test_weights_do_not_let_a_skewed_trait_through():
    rng, n = np.random.default_rng(12), 2000
    trait = Trait("y", rng.lognormal(size=n), GAUSSIAN)
    test = WeightedTest(CpuBackend(), [trait], AssociationOptions(), rng.uniform(1, 2, n), Kinship.unrelated(n))
    test.set_covariates(np.zeros((0, n)))
    test.set_offsets([LocoOffset(np.zeros(n))])
    assert (test.run(pack(codes_of(with_count(rng, 20_000, n, 40)))).neg_log10_p > 3).sum() <= 30


@pytest.mark.parametrize("kind", ["calls", "dosages"])
@pytest.mark.parametrize("is_binary", [False, True])
def test_tags_of_a_conditioned_variant_keep_no_signal_and_others_keep_their_samples(tmp_path, kind, is_binary):
    rng, n = np.random.default_rng(13), 6000
    dosages = rng.binomial(2, 0.3, (n, 40)) * 1.0
    for tag in range(2, 12):
        dosages[:, tag] = np.where(rng.random(n) < 0.03, dosages[:, tag], dosages[:, tag % 2])
    y = dosages[:, 0] + dosages[:, 1] + 0.3 * dosages[:, 20] + rng.standard_normal(n)
    dosages[:, :2][rng.random((n, 2)) < 0.08] = np.nan
    if kind == "dosages":
        dosages[:, 39] *= 0.9
    cohort = gwas_mpi.Cohort(dosages, ["1"] * 40)
    pheno = {"y": expit(y - 2) > rng.random(n) if is_binary else y}
    options = {"no_model": True, "device": "cpu", "quiet": True}
    names = read_table(gwas_mpi.test(geno=cohort, pheno=pheno, out=tmp_path / "a", **options).tables["y"])["rsid"]
    result = gwas_mpi.test(geno=cohort, pheno=pheno, out=tmp_path / "b", condition=list(names[:2]), **options)
    table = read_table(result.tables["y"])
    assert stats.chi2.sf(((table["beta"] / table["standard_error"])[2:12] ** 2).sum(), 10) > 1e-3
    np.testing.assert_array_equal(table["n"][2:12], np.tile(table["n"][:2], 5))
    assert set(table["n"][12:]) == {n}
    assert table["p_value"][20] < 1e-5
