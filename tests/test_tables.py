import gzip

import numpy as np
import pytest

from gwas_mpi import GwasError
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.common import Tables
from gwas_mpi.study.tables import read_study

SAMPLES = Samples("cohort.fam", ["007", "1e5", "a_b", "7"], ["0"] * 4)
CLEAN = "FID\tIID\theight\n0\t007\t1.5\n0\t1e5\tNA\n0\ta_b\t-2\n0\t7\t30\n"
FORMS = {
    "clean": CLEAN,
    "hash": "#" + CLEAN,
    "hash and space": "# " + CLEAN.replace("\t", " "),
    "lower case": CLEAN.replace("FID\tIID", "fid\tiid"),
    "eid": "eid,height\n7,30\n007,1.5\na_b,-2\n1e5,\n",
    "id last": "height,ID\n30,7\n1.5,007\n-2,a_b\nnan,1e5\n99,stranger\n",
    "aligned": "  FID  IID  height\n  0    007  1.5\n  0    1e5  .\n  0    a_b  -2\n  0      7  3e1  \n",
    "tabs and spaces": CLEAN.replace("0\t007\t", "0 007 "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decimal comma": CLEAN.replace("\t", ";").replace(".", ","),
    "title": "Heights by sample ID\n# exported today\n\n" + CLEAN + "\n\t\t\n# end\n",
    "from R": '"FID" "IID" "height"\n"0" "007" 1.5\n"0" "1e5" NA\n"0" "a_b" -2\n"0" "7" 30\n',
    "row numbers": '"","IID","height"\n"1","007",1.5\n"2","1e5",NA\n"3","a_b",-2\n"4","7",+30\n',
    "margins": "IID, height,,\n007, 1.5,,\n1e5, #N/A,,\na_b , -2,,\n7, 30,,\n,,,\n",
    "trailing tab": CLEAN.replace("1.5\n", "1.5\t\n"),
}


def study(tmp_path, pheno, covar=None, samples=SAMPLES, **options):
    (tmp_path / "p.txt").write_bytes(pheno if isinstance(pheno, bytes) else pheno.encode())
    (tmp_path / "c.txt").write_text(covar or "")
    return read_study(samples, Tables(pheno=tmp_path / "p.txt", covar=covar and tmp_path / "c.txt", **options))


def column(values, name="y"):
    return f"IID {name}\n" + "".join(f"s{i} {value}\n" for i, value in enumerate(values))


def numbered(n):
    return Samples("cohort.fam", [f"s{i}" for i in range(n)], None)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_values(tmp_path, form):
    (trait,) = study(tmp_path, FORMS[form]).traits
    assert (trait.name, trait.family) == ("height", GAUSSIAN)
    np.testing.assert_array_equal(trait.values, [1.5, np.nan, -2, 30])


def test_a_value_that_looks_like_a_header_is_data(tmp_path):
    found = study(tmp_path, "IID y state\n007 1 ID\n7 2 ID\na_b 3 WA\n1e5 4 WA\n", traits="y")
    assert found.traits[0].values.tolist() == [1, 4, 3, 2]


def test_gzip(tmp_path):
    path = tmp_path / "p.tsv.gz"
    path.write_bytes(gzip.compress(CLEAN.encode()))
    np.testing.assert_array_equal(read_study(SAMPLES, Tables(pheno=path)).traits[0].values, [1.5, np.nan, -2, 30])
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(GwasError, match=r"p\.tsv\.gz: cannot be read"):
        read_study(SAMPLES, Tables(pheno=path))


def test_repeated_iids_are_matched_with_their_fids(tmp_path):
    samples = Samples("cohort.fam", ["1", "1", "2"], ["a", "b", "a"])
    assert study(tmp_path, "FID IID y\nb 1 5\na 2 6\na 1 4\n", samples=samples).traits[0].values.tolist() == [4, 5, 6]
    with pytest.raises(GwasError, match=r"cohort\.fam: sample IDs occur more than once .* give FIDs"):
        study(tmp_path, "IID y\n1 5\n2 6\n", samples=samples)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.5", "1,5").replace("30", "3.5"), "line 2: height is '1,5', not a number; .* decimal points"),
        (CLEAN.replace("30", "tall"), "line 5: height is 'tall'"),
        (CLEAN.replace("30", "inf"), "line 5: height is 'inf'"),
        (CLEAN.replace("\t-2", ""), "line 4: 2 columns, but the header has 3"),
        (CLEAN.replace("\t", ",").replace("1.5", "1,5"), "line 2: 4 columns"),
        (CLEAN + "0\t7\t31\n", r"more than once \(0 7\)"),
        ("", "no header line"),
        ("IID y\n", "no rows"),
        ("IID\n7\n", "no columns besides"),
        ("IID y y\n7 1 2\n", "more than one column is named y"),
        ("IID y\nx1 1\nx2 2\n", r"no sample IDs in common: cohort\.fam has 007, 1e5, a_b .*p\.txt has x1, x2"),
        (CLEAN.encode("utf-16-le"), "zero bytes; save it as CSV in UTF-8"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    with pytest.raises(GwasError, match=message):
        study(tmp_path, text)


def test_an_absent_trait_lists_those_present(tmp_path):
    with pytest.raises(GwasError, match=r"--traits: .* has no column bmi; it has height"):
        study(tmp_path, CLEAN, traits="bmi")


@pytest.mark.parametrize(
    ("values", "options", "expected", "binary"),
    [
        ([0, 1, 1, -9], {}, [0, 1, 1, np.nan], True),
        ([1, 2, 2, -9], {}, [0, 1, 1, np.nan], True),
        ([1, 2, 2, 0], {"binary": "y"}, [0, 1, 1, np.nan], True),
        ([1, 2, 2, 0], {"quantitative": "y"}, [1, 2, 2, 0], False),
        ([170, 180, 165, -9], {"missing": "-9"}, [170, 180, 165, np.nan], False),
        ([170, 180, 165, "-9.0"], {"missing": "-9"}, [170, 180, 165, np.nan], False),
        ([170, 180, 165, -9], {"missing": "NA"}, [170, 180, 165, -9], False),
        ([-12, 4, -8, -9], {}, [-12, 4, -8, -9], False),
    ],
)
def test_codings(tmp_path, values, options, expected, binary):
    (trait,) = study(tmp_path, column(values), samples=numbered(4), **options).traits
    np.testing.assert_array_equal(trait.values, expected)
    assert trait.family is (BINOMIAL if binary else GAUSSIAN)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 1, 2, 2], "--quantitative y .* --binary y"),
        ([170, 180, 165, -9], "--missing=-9"),
        ([-20.5, 3.1, 14.2, -9, -9, -9, -9, -9], "--missing=-9"),
    ],
)
def test_an_ambiguous_coding_names_the_option(tmp_path, values, message):
    with pytest.raises(GwasError, match=message):
        study(tmp_path, column(values), samples=numbered(len(values)))


def test_categories_become_indicators_and_a_missing_covariate_drops_the_sample(tmp_path):
    sites = ["b", "a", "c", "NA"] * 4
    for covar, options in ((column(sites, "site"), {}), (column([2, 1, 3, "NA"] * 4, "site"), {"categorical": "site"})):
        found = study(tmp_path, column(range(16)), covar, numbered(16), **options)
        assert found.covariates[:, :3].tolist() == [[1, 0, 0], [0, 0, 1]]
        assert found.traits[0].observed.tolist() == [True, True, True, False] * 4


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*range(15), "old"], "line 17: age is 'old'"),
        ([f"{i}%" for i in range(16)], "percent sign"),
        ([f"x{i}" for i in range(16)], "too many categories"),
        (["M", "F", "m", "F"] * 4, "both 'M' and 'm'"),
        (["NA"] * 16, "missing for every genotyped sample"),
    ],
)
def test_a_bad_covariate_is_named(tmp_path, values, message):
    with pytest.raises(GwasError, match=message):
        study(tmp_path, column(range(16)), column(values, "age"), numbered(16))
