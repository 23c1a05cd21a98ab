"""The columns that describe a variant: `mac`, `hwe_p_value`, and those of cases and controls."""

import subprocess
from fractions import Fraction
from math import factorial

import numpy as np
import pytest
from bgen_files import certain, write_probabilities
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import gammaln, logsumexp
from support import read_table, write_bed, write_table

import gwas_mpi
from gwas_mpi.core.hardy_weinberg import mid_p_values


def in_fractions(first, hets, second):
    a, b = 2 * first + hets, 2 * second + hets
    weights = {
        h: Fraction(2**h, factorial(h) * factorial((a - h) // 2) * factorial((b - h) // 2))
        for h in range(hets % 2, min(a, b) + 1, 2)
    }
    doubled = sum(w * (int(w < weights[hets]) + int(w <= weights[hets])) for w in weights.values())
    return float(doubled / 2 / sum(weights.values()))


def in_logarithms(first, hets, second):
    a, b = 2 * first + hets, 2 * second + hets
    h = np.arange(hets % 2, min(a, b) + 1, 2)
    logs = h * np.log(2) - gammaln(h + 1) - gammaln((a - h) / 2 + 1) - gammaln((b - h) / 2 + 1)
    chances = np.exp(logs - logsumexp(logs))
    return chances[logs < logs[hets // 2]].sum() + chances[hets // 2] / 2


def test_every_small_table_has_its_exact_p_value():
    tables = np.indices((13, 13, 13)).reshape(3, -1)
    found = mid_p_values(tables)
    assert np.isnan(found[0])
    np.testing.assert_allclose(found[1:], [in_fractions(*table) for table in tables.T[1:].tolist()], rtol=1e-8)


@settings(max_examples=60)
@given(st.integers(1000, 1_000_000), st.floats(-6, -0.3), st.floats(-40, 40))
@example(500_000, -0.3, 2.3)
@example(500_000, -0.3, 36.0)
def test_large_tables_keep_six_digits(n, log_frequency, z):
    q = 10**log_frequency
    hets = int(np.clip(2 * n * q * (1 - q) * (1 + z / np.sqrt(n)), 0, 2 * n * min(q, 1 - q)))
    second = max(0, round(n * q - hets / 2))
    table = (n - hets - second, hets, second)
    np.testing.assert_allclose(mid_p_values(np.array(table)), in_logarithms(*table), rtol=1e-6, atol=1e-300)


def scan(folder, geno, traits, **options):
    options = {"no_model": True, "device": "cpu", "quiet": True, "overwrite": True} | options
    result = gwas_mpi.test(geno=geno, pheno=write_table(folder / "p", traits), out=folder / "out", **options)
    return {trait: read_table(path) for trait, path in result.tables.items()}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Inbred and outbred variants with missing calls, on every kind of chromosome, and traits that lack samples."""
    folder, rng, n = tmp_path_factory.mktemp("cohort"), np.random.default_rng(0), 900
    male, chromosomes = rng.random(n) < 0.5, np.repeat(["1", "X", "Y", "XY", "MT"], 12)
    frequency = np.tile([0, 0.002, 0.05, 0.3, 0.5, 0.97], 10)[:, None]
    haploid = (chromosomes == "X")[:, None] & male | np.isin(chromosomes, ["Y", "MT"])[:, None]
    is_inbred = rng.random((60, n)) < np.repeat([0, 0.3] * 5, 6)[:, None]
    first, second = rng.random((2, 60, n)) < frequency
    dosages = np.where(haploid | is_inbred, 2.0 * first, 1.0 * first + second)
    dosages[(rng.random((60, n)) < 0.03) | (chromosomes == "Y")[:, None] & ~male] = np.nan
    y = rng.standard_normal((4, n)) + np.nan_to_num(dosages[3])
    y[1::2][rng.random((2, n)) < 0.2] = np.nan
    traits = {"q": y[0], "r": y[1], "b": 1.0 * (y[2] > 1.5), "c": (y[3] > 1) + 0 * y[3]}
    bed = write_bed(folder / "g", dosages, chromosomes)
    (folder / "g.fam").write_text("".join(f"0 S{i + 1} 0 0 {2 - m} -9\n" for i, m in enumerate(male)))
    bgen = write_probabilities(folder / "b.bgen", certain(dosages), chromosomes, haploid)
    rows = "".join(f"0 S{i + 1} 0 {2 - m}\n" for i, m in enumerate(male))
    (folder / "b.sample").write_text("ID_1 ID_2 missing sex\n0 0 0 D\n" + rows)
    return bed, bgen, traits, chromosomes


def plink2(folder, *arguments):
    command = ["plink2", *arguments, "--out", folder / "k", "--silent", "--threads", "1", "--memory", "640"]
    subprocess.run(command, check=True)


@pytest.mark.needs("plink2")
@pytest.mark.parametrize("coding", ["additive", "recessive"])
def test_the_columns_are_those_of_plink2(cohort, tmp_path, coding):
    bed, bgen, traits, chromosomes = cohort

    def theirs(samples):
        (tmp_path / "keep").write_text("".join(f"0 S{i + 1}\n" for i in np.flatnonzero(samples)))
        reports = ["--hardy", "midp", "--freq", "counts", "--missing", "variant-only"]
        plink2(tmp_path, "--bfile", bed, "--keep", tmp_path / "keep", *reports)
        on_autosomes = read_table(tmp_path / "k.hardy")
        p_values = dict(zip(on_autosomes["ID"], on_autosomes["MIDP"], strict=True))
        on_x = read_table(tmp_path / "k.hardy.x")
        females = (on_x[f"FEMALE_{name}_CT"].astype(int).tolist() for name in ("HOM_A1", "HET_A1", "TWO_AX"))
        p_values |= dict(zip(on_x["ID"], map(in_fractions, *females), strict=True))
        counts, missing = read_table(tmp_path / "k.acount"), read_table(tmp_path / "k.vmiss")
        hwe = np.array([p_values.get(name, np.nan) for name in counts["ID"]])
        return counts["ALT_CTS"], counts["OBS_CT"], hwe, missing["OBS_CT"] - missing["MISSING_CT"]

    found = [scan(tmp_path, geno, traits, coding=coding) for geno in (bed, bgen)]
    for name, y in traits.items():
        alt, alleles, hwe, _ = theirs(~np.isnan(y))
        expected = {"mac": np.minimum(alt, alleles - alt), "hwe_p_value": hwe}
        if name in "bc":
            cases, controls = theirs(y == 1), theirs(y == 0)
            expected["hwe_p_value"] = controls[2]
            expected["effect_allele_frequency_cases"] = cases[0] / cases[1]
            expected["effect_allele_frequency_controls"] = controls[0] / controls[1]
            expected["n_effective"] = 4 / (1 / cases[3] + 1 / controls[3])
        for table in (tables[name] for tables in found):
            assert list(table)[-len(expected) - 1 :] == ["test", *expected]
            assert (np.isnan(table["hwe_p_value"]) == np.isin(chromosomes, ["Y", "MT"])).all()
            for column, values in expected.items():
                np.testing.assert_allclose(table[column], values, rtol=2e-5, err_msg=f"{name} {column}")


@pytest.mark.parametrize("sex", [0, 2])
def test_x_is_tested_in_a_cohort_of_women_but_not_without_sexes(tmp_path, sex):
    rng = np.random.default_rng(0)
    dosages = rng.binomial(2, 0.4, 100)
    geno = write_bed(tmp_path / "g", np.array([dosages] * 2), [1, "X"])
    (tmp_path / "g.fam").write_text("".join(f"0 S{i + 1} 0 0 {sex} -9\n" for i in range(100)))
    table = scan(tmp_path, geno, {"y": rng.standard_normal(100)})["y"]
    expected = in_fractions(*np.bincount(dosages).tolist())
    np.testing.assert_allclose(table["hwe_p_value"], [expected, expected if sex else np.nan], rtol=1e-5)
    np.testing.assert_allclose(table["beta"][1], table["beta"][0], rtol=1e-4)


def test_a_gpu_gives_the_same_columns(cohort, tmp_path, cuda_visible):
    bed, bgen, traits, _ = cohort
    expected = scan(tmp_path, bed, {"c": traits["c"]})["c"]
    for geno in (bed, bgen):
        with cuda_visible():
            found = scan(tmp_path, geno, {"c": traits["c"]}, device="cuda")["c"]
        for name in list(expected)[-5:]:
            np.testing.assert_allclose(found[name], expected[name], rtol=2e-5)


def imputed(rng, n):
    """Posteriors of variants in equilibrium, from certain to nearly unknown; and last, one far from equilibrium."""
    prior = np.array([0.25, 0.5, 0.25])
    signal = rng.choice(3, (20, n), p=prior)
    trust = np.linspace(1, 0.1, 20)[:, None, None]
    p = trust * certain(signal.astype(float)) + (1 - trust) * prior
    p[-1] = 0.9 * certain(2.0 * rng.integers(2, size=n)) + 0.1 * prior
    counts = np.rint(255 * p)
    counts[..., 2] = 255 - counts[..., :2].sum(axis=2)
    return counts / 255


def test_probabilities_are_tested_by_their_expected_counts(tmp_path):
    rng = np.random.default_rng(0)
    p = imputed(rng, 2000)
    table = scan(tmp_path, write_probabilities(tmp_path / "g.bgen", p, [1] * 20), {"y": rng.standard_normal(2000)})["y"]
    _, hets, twice = np.rint(p.sum(axis=1)).astype(int).T
    expected = [max(in_logarithms(2000 - h - t, h, t), 1e-300) for h, t in zip(hets, twice, strict=True)]
    np.testing.assert_allclose(table["hwe_p_value"], expected, rtol=1e-5)
    assert table["hwe_p_value"][:-1].min() > 1e-3
    assert table["hwe_p_value"][-1] < 1e-100
    alt = (p @ [0, 1, 2]).sum(axis=1)
    np.testing.assert_allclose(table["mac"], np.minimum(alt, 4000 - alt), rtol=1e-5)


@pytest.mark.needs("plink2")
def test_fractional_dosages_without_probabilities_have_no_p_value(tmp_path):
    rng = np.random.default_rng(0)
    bgen = write_probabilities(tmp_path / "g.bgen", imputed(rng, 500), [1] * 20)
    plink2(tmp_path, "--bgen", bgen, "ref-first", "--make-pgen")
    traits = {"y": rng.standard_normal(500)}
    found, expected = (scan(tmp_path, geno, traits)["y"] for geno in (tmp_path / "k.pgen", bgen))
    assert found["hwe_p_value"][0] == expected["hwe_p_value"][0]
    assert np.isnan(found["hwe_p_value"][1:]).all()
    np.testing.assert_allclose(found["mac"], expected["mac"], rtol=1e-4)
