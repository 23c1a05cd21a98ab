"""The association tests against float64 references."""

import numpy as np
import pytest
import reference
from scipy.special import expit
from scipy.stats import chi2
from scipy.stats import t as student
from support import codes_of, correlation, read_bed

from gwas_mpi.assoc.base import AssociationOptions
from gwas_mpi.assoc.linear import LinearTest
from gwas_mpi.assoc.logistic import LogisticTest
from gwas_mpi.assoc.results import Associations
from gwas_mpi.assoc.weighted import WeightedTest
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.layout import pack
from gwas_mpi.core.distributions import student_tails
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.traits import Trait


@pytest.mark.parametrize("sparse_share", [0, 1])
def test_each_trait_is_tested_on_its_own_samples(backend, sparse_share):
    backend.sparse_share = sparse_share
    rng, n = np.random.default_rng(0), 803
    dosages = rng.binomial(
        2, np.concatenate([[0.3, 0.003, 0.997], rng.uniform(0.01, 0.99, 30)])[:, None], (33, n)
    ).astype(float)
    dosages[rng.random(dosages.shape) < 0.05] = np.nan
    covariates = np.vstack([rng.standard_normal((2, n)), rng.random(n) < 0.5])
    dosages[3], dosages[4], dosages[5] = 2, np.nan, 2 * covariates[2]
    values = 100 + rng.standard_normal((4, n)) + covariates[0]
    values[1, dosages[0] > 0] = np.nan  # missing by genotype
    values[2, covariates[2] == 1] = np.nan  # a covariate is constant
    values[3, 5] = 1e4
    traits, prediction = [Trait(str(t), row, GAUSSIAN) for t, row in enumerate(values)], 0.3 * rng.standard_normal(n)
    test = LinearTest(backend, traits, AssociationOptions())
    test.set_covariates(covariates)
    test.set_offsets([LocoOffset(prediction, variance_ratio=1.21, attenuation=0.8) for trait in traits])
    for trait, found in zip(traits, test.run(pack(codes_of(dosages))), strict=True):
        with pytest.warns(RuntimeWarning, match="empty slice"):
            beta, z = reference.score_test(dosages, trait.values - prediction, covariates)
            frequency = np.nanmean(dosages[:, trait.observed], axis=1) / 2
        assert np.isnan(z[3:6]).all()
        if trait.name == "3":  # its outlier makes the called samples vary more or less than all do
            varies = ~np.isnan(z)
            in_called = reference.score_test_in_called(dosages[varies], trait.values - prediction, covariates)
            is_refitted = np.isclose(found.beta[varies] * 0.8, in_called[0], atol=1e-4, rtol=1e-4)
            beta[varies], z[varies] = np.where(is_refitted, in_called, [beta[varies], z[varies]])
        plain = found.more["test"] != b"spa"
        np.testing.assert_allclose((found.beta / found.standard_error)[plain], z[plain] / 1.1, atol=1e-4, rtol=1e-4)
        np.testing.assert_allclose(found.beta, beta / 0.8, atol=1e-4, rtol=1e-4)
        np.testing.assert_allclose(found.frequency, frequency)
        np.testing.assert_array_equal(found.n, (~np.isnan(dosages[:, trait.observed])).sum(axis=1))


def test_p_values_stay_finite():
    statistic = np.array([0, 3.84, 1000, 100_000])
    found = Associations(np.sqrt(statistic), *np.ones((4, 4))).neg_log10_p
    np.testing.assert_allclose(found[:3], -np.log10(chi2.sf(statistic[:3], 1)), atol=1e-12)
    assert found[3] == pytest.approx((50_000 + np.log(np.pi * 50_000) / 2) / np.log(10), rel=1e-8)


@pytest.mark.parametrize("degrees", [10.0, 20.0, 500.0, 1e6])
def test_the_tails_of_students_t(degrees):
    t = np.linspace(0, 35, 141)
    np.testing.assert_allclose(
        student_tails(t, np.full(141, degrees)), -np.log10(2 * student.sf(t, degrees)), rtol=1e-4
    )


def test_weighted_least_squares_with_the_sandwich_variance(backend):
    rng, n = np.random.default_rng(0), 700
    dosages = rng.binomial(2, rng.uniform(0.02, 0.98, (25, 1)), (25, n)).astype(float)
    dosages[rng.random(dosages.shape) < 0.03] = np.nan
    covariates, weights = rng.standard_normal((2, n)), 50 * rng.lognormal(size=n)
    values = rng.standard_normal((2, n))
    values[0] *= 1 + np.nan_to_num(dosages[0])
    values[1, :100] = np.nan
    traits, nobody = (
        [Trait("y", row, GAUSSIAN) for row in values],
        Kinship(np.ones(n), np.zeros((0, 2), int), np.zeros(0)),
    )
    test = WeightedTest(backend, traits, AssociationOptions(), weights, nobody)
    test.set_covariates(covariates)
    test.set_offsets([LocoOffset(np.zeros(n), 1.0, 1.0)] * 2)
    for trait, found in zip(traits, test.run(pack(codes_of(dosages))), strict=True):
        kept = trait.observed
        y, w, null = trait.values[kept], weights[kept], np.vstack([np.ones(n), covariates])[:, kept]
        residual = y - np.linalg.solve(null * w @ null.T, null * w @ y) @ null
        for j, x in enumerate(reference.centred(dosages[:, kept])):
            design = np.vstack([x, null])
            influence = np.linalg.solve(design * w @ design.T, design * w)[0]
            assert found.beta[j] == pytest.approx(influence @ y, abs=1e-4)
            sandwich = np.linalg.norm(influence * residual)
            pooled = np.linalg.norm(influence) * np.linalg.norm(w * residual) / np.linalg.norm(w)
            if trait is traits[0] and pooled > 0.97 * sandwich:  # that trait is not normal
                assert found.standard_error[j] == pytest.approx(max(pooled, sandwich), rel=0.03)
            else:
                assert found.standard_error[j] == pytest.approx(sandwich, rel=1e-3)


def logistic_results(backend, dosages, cases, covariates, offset, correction="firth"):
    test = LogisticTest(backend, [Trait("y", cases.astype(float), BINOMIAL)], AssociationOptions(correction=correction))
    test.set_covariates(covariates)
    test.set_offsets([LocoOffset(offset, 1.0, 1.0)])
    return test.run(pack(codes_of(dosages)))[0]


def test_the_logistic_score_test(backend):
    rng, n = np.random.default_rng(0), 1500
    dosages = rng.binomial(2, rng.uniform(0.2, 0.8, (30, 1)), (30, n)).astype(float)
    dosages[rng.random(dosages.shape) < 0.03], dosages[0] = np.nan, 1
    covariates, offset = rng.standard_normal((2, n)), rng.standard_normal(n) / 2
    cases = np.where(np.arange(n) < 77, np.nan, rng.random(n) < expit(offset + covariates[0] / 2 - 0.5))
    found = logistic_results(backend, dosages, cases, covariates, offset)
    design, y, x = np.vstack([np.ones(n), covariates])[:, 77:], cases[77:], reference.centred(dosages[1:, 77:])
    p = reference.logistic_fit(design, y, offset[77:])[1]
    x -= x * p * (1 - p) @ design.T @ np.linalg.solve(design * p * (1 - p) @ design.T, design)
    assert found.more["test"].tolist() == [b"NA"] + [b"score"] * 29
    np.testing.assert_allclose(found.beta[1:], x @ (y - p) / (x**2 @ (p * (1 - p))), atol=1e-5)
    np.testing.assert_allclose(found.standard_error[1:], (x**2 @ (p * (1 - p))) ** -0.5, rtol=1e-4)
    np.testing.assert_array_equal(found.more["n_cases"], ~np.isnan(dosages[:, 77:]) @ y)
    np.testing.assert_array_equal(found.more["n_controls"], ~np.isnan(dosages[:, 77:]) @ (1 - y))


@pytest.mark.parametrize("prevalence", [0.3, 0.02])
def test_firth_estimates_match_an_exact_firth_fit(prevalence):
    rng, n = np.random.default_rng(1), 10_000
    covariates, offset = rng.standard_normal((2, n)), rng.standard_normal(n) / 2
    cases = rng.random(n) < expit(np.log(prevalence) + offset + covariates[0] / 2)
    frequencies = np.repeat([0.0005, 0.002, 0.01, 0.04, 0.97], 5)[:, None]
    dosages = rng.binomial(2, frequencies ** np.where(cases, np.where(frequencies < 0.02, 0.7, 0.85), 1)).astype(float)
    dosages[0] = cases & (np.cumsum(cases) <= 4)  # every carrier is a case
    dosages[10] *= ~cases  # none is
    found, design = (
        logistic_results(CpuBackend(), dosages, cases, covariates, offset),
        np.vstack([np.ones(n), covariates]),
    )
    corrected = np.flatnonzero(np.isin(found.more["test"], [b"firth", b"spa"]))
    assert len(corrected) >= 14
    assert {0, 10} <= set(corrected)
    for j in corrected:
        beta, statistic = reference.exact_firth(dosages[j], cases, design, offset)
        assert found.beta[j] == pytest.approx(beta, rel=0.25 if j in (0, 10) else 0.05)
        if found.more["test"][j] == b"firth":
            assert (found.beta[j] / found.standard_error[j]) ** 2 == pytest.approx(statistic, rel=0.05)


def test_the_saddlepoint_matches_the_exact_tail_where_the_normal_tail_fails():
    rng, n = np.random.default_rng(2), 4000
    offset, dosages = rng.standard_normal(n), np.zeros((1, n))
    cases = rng.random(n) < expit(offset - 4.5)
    dosages[0, np.concatenate([np.flatnonzero(cases)[:4], np.flatnonzero(~cases)[:26]])] = 1
    found = logistic_results(CpuBackend(), dosages, cases, np.zeros((0, n)), offset, "spa")
    p, carriers = reference.logistic_fit(np.ones((1, n)), cases, offset)[1], dosages[0] == 1
    counts = [np.ones(1), np.ones(1)]  # the exact distributions of cases among carriers, and among the rest
    for probability, carrier in zip(p, carriers, strict=True):
        counts[not carrier] = np.convolve(counts[not carrier], [1 - probability, probability])[: cases.sum() + 1]
    given_total = counts[0] * counts[1][::-1][:31]
    mid_p = (given_total[4] / 2 + given_total[5:].sum()) / given_total.sum()
    assert found.more["test"].tolist() == [b"spa"]
    assert found.neg_log10_p[0] == pytest.approx(-np.log10(mid_p), abs=0.2)
    assert -np.log10(chi2.sf((4 - p[carriers].sum()) ** 2 / p[carriers].sum(), 1)) > found.neg_log10_p[0] + 1


@pytest.mark.public_data
def test_results_track_the_published_output_of_regenie(public):
    def table(name):
        return np.genfromtxt(public / "regenie" / name, names=True, dtype=None, encoding="utf-8")

    dosages, published, covariates = (
        read_bed(public / "regenie/example")[0],
        table("test_bin_out_firth_Y1.regenie"),
        table("covariates.txt"),
    )
    cases = table("phenotype_bin.txt")["Y1"].astype(float)
    cases[np.loadtxt(public / "regenie/fid_iid_to_remove.txt", int)[:, 1] - 1] = np.nan
    found = logistic_results(
        CpuBackend(), dosages, cases, np.array([covariates[name] for name in covariates.dtype.names[2:]]), np.zeros(500)
    )
    sign = np.where(np.abs(found.frequency - published["A1FREQ"]) < 1e-4, 1, -1)
    assert set(found.n) == {494}
    assert correlation(found.beta / found.standard_error, sign * published["BETA"] / published["SE"]) > 0.999
    corrected = found.more["test"] != b"score"
    assert corrected.sum() > 30
    np.testing.assert_allclose(
        found.beta[corrected], (sign * published["BETA"])[corrected], rtol=0.12
    )  # its offset is not ours
