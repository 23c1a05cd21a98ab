"""Codes for missing values, words, categories and numbers in other locales."""

import logging

import numpy as np
import pytest
from test_tables import column, numbered, study

from gwas_mpi import GwasError
from gwas_mpi.backend.device import Device
from gwas_mpi.core.codes import suspected_codes
from gwas_mpi.core.covariates import orthonormal_basis, project_out, with_intercept
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.screening import unusable_traits

HONEST = {
    "height": lambda rng, n: rng.normal(170, 9, n).round(1),
    "standardised": lambda rng, n: rng.normal(size=n),
    "standardised, to a tenth": lambda rng, n: rng.normal(size=n).round(1),
    "log-normal": lambda rng, n: rng.lognormal(1, 1, n).round(2),
    "very skewed, whole": lambda rng, n: rng.lognormal(3, 1.5, n).round(),
    "mostly zero": lambda rng, n: rng.poisson(2, n) * (rng.random(n) < 0.1),
    "mostly zero, long tail": lambda rng, n: rng.negative_binomial(0.5, 0.15, n) * (rng.random(n) < 0.3),
    "top-coded at 99": lambda rng, n: np.minimum(rng.normal(80, 12, n).round(), 99),
    "top-coded at 999": lambda rng, n: np.minimum(rng.lognormal(4.5, 1.2, n).round(), 999),
    "top-coded at 9": lambda rng, n: np.minimum(rng.poisson(5, n), 9),
    "fives, top-coded": lambda rng, n: np.minimum(5 * rng.normal(16, 3, n).round(), 99),
    "heaped": lambda rng, n: np.where(rng.random(n) < 0.6, rng.poisson(3, n) * 10, rng.poisson(25, n)),
    "a detection limit": lambda rng, n: np.maximum(rng.lognormal(2.5, 1, n), 9),
    "half a detection limit": lambda rng, n: np.where((x := rng.lognormal(3, 1, n)) < 18, 9, x),
    "a limit on a log scale": lambda rng, n: np.maximum(rng.normal(0, 1, n), -1),
    "a floor at -9": lambda rng, n: np.maximum(rng.normal(-6, 2, n), -9),
    "a scale": lambda rng, n: rng.integers(-3, 4, n),
    "a scale with no middle": lambda rng, n: rng.choice([-2, -1, 1, 2], n),
    "a change": lambda rng, n: rng.normal(3, 2, n).round(),
    "a wide change": lambda rng, n: rng.normal(0, 6, n).round(),
    "signs": lambda rng, n: rng.choice([-1, 1], n),
    "saturation": lambda rng, n: np.minimum(rng.normal(97.5, 1, n).round(), 99),
    "titres": lambda rng, n: rng.choice([0, 1, 2, 4, 8], n),
    "days a week": lambda rng, n: rng.choice([0, 1, 2, 3, 4, 5, 7], n),
}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_values_are_not_taken_for_codes(kind):
    for seed, n in enumerate([300, 1000, 20_000] * 10):
        assert not suspected_codes(HONEST[kind](np.random.default_rng(seed), n).astype(float), True), (seed, n)


@pytest.mark.parametrize("codes", [[-999], [9999], [-3, -1], [-9], [-99, 999], [-818, -121], [997, 998, 999]])
@pytest.mark.parametrize("kind", ["height", "standardised", "log-normal", "mostly zero", "top-coded at 99", "binary"])
def test_codes_are_found(kind, codes):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        values = (HONEST[kind](rng, 1000) if kind in HONEST else rng.random(1000) < 0.3).astype(float)
        values[:30] = np.resize(codes, 30)
        assert suspected_codes(values) == codes, seed


def trait(tmp_path, values, **options):
    return study(tmp_path, column(values), samples=numbered(len(values)), **options).traits[0]


def covariates(tmp_path, values, **options):
    return study(tmp_path, column(range(len(values))), column(values, "x"), numbered(len(values)), **options)


@pytest.mark.parametrize("codes", [[9], [-999], [-3, -1], [-1], [8, 9]])
def test_a_stop_on_codes_says_how_to_go_on_either_way(tmp_path, codes):
    values = [0, 1] * 10 + codes
    listed = ",".join(map(str, codes))
    with pytest.raises(GwasError, match=f"--missing={listed} if that means missing.* --missing='y:NA'"):
        trait(tmp_path, values)
    for missing in (listed, [f"y:{code}" for code in codes]):
        found = trait(tmp_path, values, missing=missing)
        assert (found.family, found.observed.sum()) == (BINOMIAL, 20)
    found = trait(tmp_path, values, missing="y:NA")
    assert (found.family, found.values.tolist()) == (GAUSSIAN, values)


def test_a_covariates_code_stops(tmp_path):
    with pytest.raises(GwasError, match="x is -999 for 2 samples"):
        covariates(tmp_path, [*range(40, 70), -999, -999])


def test_a_code_does_not_take_a_whole_category(tmp_path):
    for values, options in (([0, 1] * 10, {}), ([0, 1, 2, 3] * 5, {}), ([0, 1, 2, 3] * 5, {"categorical": "x"})):
        with pytest.raises(GwasError, match="x: --missing 0 takes a whole category"):
            covariates(tmp_path, values, missing="0", **options)
        assert covariates(tmp_path, values, missing="y:0", **options).traits[0].observed.sum() == 19
    assert covariates(tmp_path, [1, 2] * 20 + [0], missing="0").traits[0].observed.sum() == 39
    with pytest.raises(GwasError, match=r"--missing: .* no column why"):
        covariates(tmp_path, [0, 1], missing="why:0")


def test_a_declared_binary_trait_of_0_and_1_has_no_cases(tmp_path):
    found = trait(tmp_path, [0, 1, 1] * 20, binary="y")
    failure = unusable_traits(Device(), [found], np.zeros((0, 60)))["y"]
    assert failure.message == "it has no cases among its 40 samples"


@pytest.mark.parametrize(("control", "case"), [("no", "Yes"), ("FALSE", "TRUE"), ("control", "case"), (1, 2)])
def test_words_are_a_status_and_the_log_names_the_case(tmp_path, caplog, control, case):
    with caplog.at_level(logging.INFO):
        found = trait(tmp_path, [case, control, "NA", control])
    assert found.family is BINOMIAL
    np.testing.assert_array_equal(found.values, [1, 0, np.nan, 0])
    assert f"y is binary, with {case} as a case and {control} as a control".lower() in caplog.text.lower()


@pytest.mark.parametrize(
    ("values", "message"),
    [(["yes", "no", "no", "unsure"], "unsure beside no and yes"), (["M", "F", "M"], "'M', not a number")],
)
def test_other_words_stop(tmp_path, values, message):
    with pytest.raises(GwasError, match=message):
        trait(tmp_path, values)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([*range(40, 56), *["unknown"] * 24], {}, "x is 'unknown', not a number; pass --missing='x:unknown'"),
        (["a", "b", "a", "-9"] * 5, {}, "x is -9 for 5 samples"),
        (["a", "b", "a", "NULL"] * 5, {}, "x is NULL for 5 samples"),
        ([1, 2, 3, -9] * 5, {"categorical": "x"}, "x is -9 for 5 samples"),
    ],
)
def test_a_code_is_not_a_category(tmp_path, values, options, message):
    with pytest.raises(GwasError, match=message):
        covariates(tmp_path, values, **options)
    found = covariates(tmp_path, values, missing=f"x:{values[-1]}", **options)
    assert found.traits[0].observed.sum() == len(values) - values.count(values[-1])


def test_categories_that_are_honest(tmp_path):
    assert covariates(tmp_path, [1, "1.0", 2, "2.0"] * 5, categorical="x").covariate_names == ["x=2"]
    assert covariates(tmp_path, ["None", "statin"] * 5).covariate_names == ["x=statin"]
    assert covariates(tmp_path, [-1, 0, 1] * 5, categorical="x").covariate_names == ["x=0", "x=1"]


def in_table(tmp_path, cells, delimiter):
    rows = "".join(f's{i}{delimiter}"{cell}"\n' for i, cell in enumerate(cells))
    return study(tmp_path, f"IID{delimiter}y\n{rows}", samples=numbered(len(cells))).traits[0].values.tolist()


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["987", "1,234", "1,5"], ";", [987, 1.234, 1.5]),
        (["1,125", "1,234", "2,500"], ";", [1.125, 1.234, 2.5]),
        (["987", "1.234,5", "−12"], ";", [987, 1234.5, -12]),  # noqa: RUF001
        (["987", "1\xa0234,5", "1,5E+02"], ";", [987, 1234.5, 150]),
        (["987", "1.234", "0.5"], ";", [987, 1.234, 0.5]),
        (["987", "1,234.5", "1,000,000"], ",", [987, 1234.5, 1e6]),
        (["987", "1.234", "2"], "\t", [987, 1.234, 2]),
    ],
)
def test_numbers_of_any_locale(tmp_path, cells, delimiter, expected):
    assert in_table(tmp_path, cells, delimiter) == expected


@pytest.mark.parametrize(("cell", "delimiter"), [("1,234", ";"), ("1.234", ";"), ("1,234", ","), ("1.234", "\t")])
def test_a_mark_that_may_group_thousands_stops(tmp_path, cell, delimiter):
    with pytest.raises(GwasError, match=f"line 5: y is '{cell}', where the mark may group thousands"):
        in_table(tmp_path, ["987", "850", "702", cell], delimiter)


@pytest.mark.parametrize(("low", "high", "degree"), [(1940, 1970, 3), (1940, 1970, 4), (20060101, 20061231, 2)])
def test_powers_of_years_and_dates_are_kept(tmp_path, low, high, degree):
    x = np.random.default_rng(0).integers(low, high, 500)
    rows = (
        " ".join([f"s{i}", *(str(v ** (k + 1)) for k in range(degree)), str(2 * v)]) for i, v in enumerate(x.tolist())
    )
    covar = "\n".join([" ".join(["IID", *"abcd"[:degree], "twice"]), *rows])
    found = study(tmp_path, column(range(500)), covar, numbered(500))
    weights = 1.0 * (np.arange(500) % 3 > 0)
    basis = orthonormal_basis(with_intercept(found.covariates), weights)
    top = ((x - x.mean()) / x.std()) ** degree
    assert len(basis) == degree + 1
    np.testing.assert_allclose(project_out(top, basis, weights), 0, atol=1e-4)
