"""A binary trait's strong effects, against a Firth fit with every coefficient free."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit
from support import codes_of

from gwas_mpi.assoc import logistic
from gwas_mpi.assoc.base import AssociationOptions
from gwas_mpi.assoc.columns import GenotypeCoding
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.dosages import Dosages
from gwas_mpi.backend.layout import LEVEL, pack, pad_samples
from gwas_mpi.core.families import BINOMIAL
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.traits import Trait


@dataclass(frozen=True)
class Cohort:
    x: np.ndarray
    cases: np.ndarray
    covariates: np.ndarray
    offset: np.ndarray


def cohort(frequency, prevalence, effect, n=4000, n_covariates=3, seed=0):
    """The first covariate bears on both the variant and the trait."""
    rng = np.random.default_rng(seed)
    covariates = rng.standard_normal((n_covariates, n))
    offset = rng.standard_normal(n) / 2
    x = rng.binomial(2, expit(np.log(frequency / (1 - frequency)) + covariates[0] / 4)).astype(float)
    log_odds = offset + 0.8 * covariates[0] + 0.3 * covariates[1] + effect * x
    intercept = brentq(lambda shift: expit(log_odds + shift).mean() - prevalence, -30, 30)
    return Cohort(x, (rng.random(n) < expit(log_odds + intercept)).astype(float), covariates, offset)


def exact(study):
    """Firth's estimate and likelihood ratio in float64, by damped scoring from 0. A missing call takes the mean."""
    kept = ~np.isnan(study.cases)
    x, y = study.x[kept], study.cases[kept]
    design = np.column_stack([np.ones(len(y)), *study.covariates[:, kept], np.nan_to_num(x, nan=np.nanmean(x))])

    def maximum(free):
        beta = np.zeros(design.shape[1])
        for _ in range(1000):
            p = expit(study.offset[kept] + design @ beta)
            q, r = np.linalg.qr(design * np.sqrt(p * (1 - p))[:, None])
            gradient = (y - p + (q**2).sum(axis=1) * (0.5 - p)) @ design
            step = np.linalg.solve((r.T @ r)[free, free], gradient[free])
            beta[free] += step / max(1.5, np.abs(step).max())
            if np.abs(step).max() < 1e-6:
                return beta[-1], np.log(np.where(y, p, 1 - p)).sum() + np.log(np.abs(np.diag(r))).sum()
        raise AssertionError("the reference did not converge")

    estimate, full = maximum(slice(None))
    return estimate, 2 * (full - maximum(slice(-1))[1])


def results(study, rows=None, *, backend=None, others=(), ratio=1.0, **options):
    """Of the study's trait, which follows the `others`. By default its own variant is tested, as hard calls."""
    traits = [Trait("y", cases, BINOMIAL) for cases in (*others, study.cases)]
    test = logistic.LogisticTest(backend or CpuBackend(), traits, AssociationOptions(**options))
    test.set_covariates(study.covariates)
    test.set_offsets([LocoOffset()] * len(others) + [LocoOffset(study.offset, ratio)])
    return test.run(pack(codes_of(study.x[None])) if rows is None else rows)[-1]


def chi_squares(found):
    return (found.beta / found.standard_error) ** 2


@pytest.mark.parametrize("prevalence", [0.02, 0.1, 0.5])
@pytest.mark.parametrize("frequency", [0.005, 0.05, 0.3, 0.9])
def test_a_clear_effect_is_within_3_percent_of_the_exact_fit(frequency, prevalence):
    n_clear = 0
    for effect in (-6, -2, -0.7, 0.4, 0.7, 2, 6):
        study = cohort(frequency, prevalence, effect)
        found = results(study)
        if chi_squares(found)[0] > 16:
            n_clear += 1
            assert found.beta[0] == pytest.approx(exact(study)[0], rel=0.03), effect
    assert n_clear


@pytest.mark.parametrize("mode", ["additive", "dominant", "recessive"])
@pytest.mark.parametrize("dosages", [False, True])
@pytest.mark.parametrize("frequency", [0.3, 0.7])
def test_every_form_of_genotype_in_a_trait_with_its_own_samples(backend, frequency, dosages, mode):
    study = cohort(frequency, 0.2, 2 * np.sign(0.5 - frequency), n=1500)
    rng = np.random.default_rng(1)
    study.cases[:200] = np.nan
    missing = rng.random(1500) < 0.05
    chances = (study.x == np.arange(3)[:, None]).astype(float)
    if dosages:
        chances = 0.8 * chances + 0.2 * rng.multinomial(1, [1 / 3] * 3, 1500).T
        levels = np.where(missing, -1, np.rint(LEVEL * ([0, 1, 2] @ chances)))
        hets = np.where(missing, 0, np.rint(LEVEL * chances[1]))
        rows = Dosages(
            levels=pad_samples(levels[None], np.int16),
            hets=pad_samples(hets[None], np.int16),
            has_probabilities=np.ones(1, bool),
            any_missing=True,
        )
    else:
        rows = pack(codes_of(np.where(missing, np.nan, study.x)[None]))
    coded = {"additive": [0, 1, 2], "dominant": [0, 1, 1], "recessive": [0, 0, 1]}[mode] @ chances
    other = rng.integers(2, size=1500).astype(float)
    found = results(study, rows, backend=backend, others=[other], coding=GenotypeCoding(dosages, mode))
    expected = exact(replace(study, x=np.where(missing, np.nan, coded)))
    assert (found.beta[0], chi_squares(found)[0]) == pytest.approx(expected, rel=1e-3)


def test_the_variance_ratio_divides_the_chi_square_and_leaves_beta():
    study = cohort(0.15, 0.03, 2)
    beta, statistic = exact(study)
    found = results(study, ratio=1.3)
    assert (found.beta[0], chi_squares(found)[0]) == pytest.approx((beta, statistic / 1.3), rel=1e-3)


def test_the_saddlepoint_keeps_its_p_value(monkeypatch):
    study = cohort(0.15, 0.03, 2)
    found = results(study, correction="spa")
    monkeypatch.setattr(logistic, "_CLEAR_Z", np.inf)
    before = results(study, correction="spa")
    assert found.more["test"].tolist() == [b"spa"]
    assert found.neg_log10_p == pytest.approx(before.neg_log10_p, rel=1e-12)
    assert found.beta[0] == pytest.approx(exact(study)[0], rel=1e-3)
    assert before.beta[0] < 0.9 * found.beta[0]


def test_covariates_that_separate_or_that_are_constant_in_the_trait():
    study = cohort(0.15, 0.05, 2)
    study.cases[:300] = np.nan
    study.cases[300:500] = 0
    absent, no_cases = np.arange(4000) // 100 == [[0], [3]]
    study = replace(study, covariates=np.vstack([study.covariates, no_cases]))
    found = results(replace(study, covariates=np.vstack([absent, study.covariates])))
    assert (found.beta[0], chi_squares(found)[0]) == pytest.approx(exact(study), rel=1e-3)


def test_a_variant_that_determines_the_trait():
    study = cohort(0.05, 0.1, 0)
    study = replace(study, cases=np.minimum(study.x, 1))
    found = results(study)
    assert (found.beta[0], chi_squares(found)[0]) == pytest.approx(exact(study), rel=0.01)


def test_null_variants_take_no_full_fit_and_leave_a_strong_one_as_it_is(monkeypatch):
    study = cohort(0.15, 0.02, 2)
    alone = results(study)
    nulls = np.random.default_rng(2).binomial(2, np.geomspace(0.0003, 0.5, 1000)[:, None], (1000, 4000))
    rows = pack(codes_of(np.vstack([nulls, study.x])))
    fit_firth, fits = logistic.fit_firth, []
    monkeypatch.setattr(logistic, "fit_firth", lambda **arrays: fits.append(1) or fit_firth(**arrays))
    found = results(study, rows)
    assert len(fits) == 1
    assert (found.beta[-1], found.standard_error[-1]) == (alone.beta[0], alone.standard_error[0])
    monkeypatch.setattr(logistic, "_CLEAR_Z", np.inf)
    np.testing.assert_array_equal(found.neg_log10_p[:-1], results(study, rows).neg_log10_p[:-1])
