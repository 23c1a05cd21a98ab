"""Heritability on the liability scale."""

import numpy as np
import pytest
from scipy import stats
from support import read_table, run, write_table

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.liability import liability_factor
from gwas_mpi.options.gwas import Fitting
from gwas_mpi.study.prevalences import match_prevalences

FAMILIES = {"bmi": GAUSSIAN, "t2d": BINOMIAL, "t2d=early": BINOMIAL, "cancer, lung": BINOMIAL}


@pytest.mark.parametrize(("prevalence", "case_share"), [(0.01, 0.5), (0.1, 0.1), (0.3, 0.1)])
def test_the_factor_recovers_the_share_of_liability_that_a_small_effect_explains(prevalence, case_share):
    """By integrating over a normal genetic value, in a sample with this share of cases."""
    h2, value = 1e-4, np.linspace(-9, 9, 2001)
    risk = stats.norm.sf((stats.norm.isf(prevalence) - np.sqrt(h2) * value) / np.sqrt(1 - h2))
    cases, controls = (stats.norm.pdf(value) * chance for chance in (risk, 1 - risk))
    cases, controls = case_share * cases / cases.sum(), (1 - case_share) * controls / controls.sum()
    covariance = np.cov([np.tile(value, 2), np.repeat([1, 0], len(value))], aweights=[*cases, *controls], bias=True)
    observed = covariance[0, 1] ** 2 / np.diag(covariance).prod()
    assert observed * liability_factor(prevalence, case_share) == pytest.approx(h2, rel=1e-3)


def matched(given):
    return match_prevalences(Fitting(prevalence=given).prevalence, FAMILIES, [*FAMILIES, "flat"])


def test_prevalences_as_people_give_them():
    expected = {"t2d": 0.08, "cancer, lung": 0.005, "t2d=early": 0.01}
    assert matched("t2d = 8%, cancer, lung=5e-3,t2d=early=.01") == matched(expected) == expected
    assert matched(["flat=0.1", "flat=0.1"]) == {"flat": 0.1}
    assert match_prevalences(Fitting(prevalence=0.1).prevalence, FAMILIES, ["bmi", "t2d"]) == {"t2d": 0.1}
    assert "prevalence" not in Fitting().identity()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("0.1", "may each be meant"),
        ("T2D=0.1", "'T2D=0.1' is not TRAIT=VALUE for any of bmi, t2d"),
        ("t2d=0.1,0.2", "'0.2' is not TRAIT=VALUE"),
        ("bmi=0.1", "bmi is not a binary trait"),
        ("t2d=8", "t2d has '8'; give a share"),
        ("t2d=0,08", "t2d has '0'; give a share"),
        ("t2d=nan", "give a share"),
        ("t2d=0.1,t2d=0.2", "two values"),
    ],
)
def test_a_doubtful_prevalence_is_refused(given, message):
    with pytest.raises(GwasError, match=message):
        matched(given)


def test_the_summary_the_log_and_the_report_have_it(small, tmp_path):
    y = read_table(small.pheno)["Y1"]
    pheno = write_table(tmp_path / "p", {"y": y, "ill": 1 * (y > np.quantile(y, 0.7))})
    inputs = {"geno": small.geno, "pheno": pheno, "out": tmp_path / "o"}
    with pytest.raises(GwasError, match="y is not a binary trait"):
        gwas_mpi.slurm(**inputs, prevalence="y=0.1", quiet=True)
    result = run(**inputs, prevalence={"ill": 0.02}, no_report=False)
    table, ill = read_table(tmp_path / "o/summary.tsv"), result.traits["ill"]
    assert list(table)[-4:] == ["converged", "prevalence", "h2_liability", "h2_liability_standard_error"]
    share = 361 / 1203
    factor = (0.02 * 0.98 / stats.norm.pdf(stats.norm.isf(0.02))) ** 2 / (share * (1 - share))
    expected = [0.02, factor * ill.h2, factor * ill.h2_standard_error]
    np.testing.assert_allclose(list(table.values())[-3:], [[np.nan, value] for value in expected], rtol=1e-5)
    assert ill.h2_liability == pytest.approx(expected[1])
    assert f"liability h2 = {expected[1]:.3f} (s.e. {expected[2]:.3f})" in (tmp_path / "o/run.log").read_text()
    page = result.report.read_text()
    assert page.count("Liability h²") == 1
    assert f"s.e. {expected[2]:.2f}, prevalence 0.02" in page
