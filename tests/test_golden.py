"""Every command against its stored results, so that a change of code is never taken for a change of method.

The study has both kinds of trait, missing values and calls, relatives, X with its sexes, and dosages. Later steps
start from the stored model, since rounding can tip step 1's choice of prior. After a deliberate change of results,
`python tests/test_golden.py NAME...` stores those cases again, in a commit that says why.
"""

import gzip
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import cli, correlation, read_table

import gwas_mpi
from gwas_mpi.options import COMMANDS

GOLDEN = Path(__file__).with_name("golden")
STUDY = GOLDEN / "study"
CALLS, DOSAGES = {"geno": STUDY / "calls.bed"}, {"geno": STUDY / "dosages.pgen"}
TABLES, MODEL = {"pheno": STUDY / "traits.tsv", "covar": STUDY / "covariates.tsv"}, {"model": STUDY}
PLAIN = TABLES | {"no_model": True}
CASES = {
    "fit": ("fit", CALLS | TABLES),
    "test": ("test", CALLS | MODEL),
    "test-subset": ("test", CALLS | MODEL | {"remove": STUDY / "some.txt", "correction": "spa", "chr": "1,X"}),
    "test-dosages": ("test", DOSAGES | MODEL | {"condition": "v1_2166666", "min_mac": 20}),
    "test-weights": ("test", CALLS | MODEL | {"weights": STUDY / "weights.tsv", "traits": "Y1", "chr": "1,X"}),
    "test-plain": ("test", DOSAGES | PLAIN | {"coding": "dominant"}),
    "score": ("score", CALLS | MODEL),
    "finemap": ("finemap", CALLS | MODEL | {"region": "1:1-200000000"}),
    "finemap-x": ("finemap", CALLS | MODEL | {"region": "X:1-200000000", "method": "susie"}),
    "finemap-plain": ("finemap", DOSAGES | TABLES | {"region": "1:1-200000000", "method": "susie"}),
    "lasso": ("lasso", CALLS | TABLES | {"max_active": 8, "n_lambdas": 10, "cv": 3}),
    "stability": ("stability", CALLS | TABLES | {"replicates": 10, "max_active": 5}),
    "bootstrap": ("bootstrap", CALLS | TABLES | {"replicates": 10, "max_active": 5}),
    "permute": ("permute", CALLS | TABLES | {"replicates": 20}),
    "permute-model": ("permute", CALLS | MODEL | {"replicates": 20}),
}
UNSTEADY = {"kkt_violation"}
"""Columns that are rounding errors themselves."""


def tables_in(folder):
    return {path.name.removesuffix(".gz"): path for path in sorted(folder.glob("*.tsv*"))}


def produce(name, out):
    command, options = CASES[name]
    getattr(gwas_mpi, command)(**options, out=out, device="cpu", quiet=True)


def assert_golden(name, out):
    found, expected = tables_in(out), tables_in(GOLDEN / name)
    assert list(found) == list(expected)
    for table in expected:
        ours, theirs = read_table(found[table]), read_table(expected[table])
        assert list(ours) == list(theirs)
        for column in theirs.keys() - UNSTEADY:
            where = f"{name}: {column} of {table}"
            if theirs[column].dtype.kind == "U":
                assert ours[column].tolist() == theirs[column].tolist(), where
            else:
                largest = np.nan_to_num(np.abs(theirs[column])).max(initial=0)
                tolerance = 1e-3 * min(largest, 1)
                np.testing.assert_allclose(ours[column], theirs[column], rtol=1e-3, atol=tolerance, err_msg=where)


@pytest.mark.parametrize("name", [name for name in CASES if name != "fit"])
def test_results_are_the_golden_ones(name, tmp_path):
    produce(name, tmp_path)
    assert_golden(name, tmp_path)


@pytest.mark.parametrize("name", ["test", "finemap", "stability"])
def test_two_ranks_give_them_too(name, tmp_path):
    command, options = CASES[name]
    words = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
    done = cli(command, *words, "--device=cpu", "--out", tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    assert_golden(name, tmp_path)


def test_step_one_is_near_the_golden_one(tmp_path):
    produce("fit", tmp_path)
    found, expected = (
        {name: read_table(path) for name, path in tables_in(f).items()} for f in (tmp_path, GOLDEN / "fit")
    )
    for column in ("n", "n_cases", "h2", "held_out_r2", "variance_ratio", "response"):
        np.testing.assert_allclose(found["summary.tsv"][column], expected["summary.tsv"][column], atol=0.01)
    for name in ("Y1.pgs.tsv", "Y2.pgs.tsv"):
        assert correlation(found[name]["beta"], expected[name]["beta"]) > 0.99


def identities():
    """What fingerprints take of each group of options. A change would orphan users' checkpoints and results."""
    needed = {"geno": "g", "pheno": "p", "out": "o", "region": "1:1-2"}
    for name in ("run", "finemap", "lasso", "stability", "permute", "bootstrap", "simulate"):
        own = {"out": "o"} if name == "simulate" else needed
        groups = COMMANDS[name].parse({k: v for k, v in own.items() if k != "region" or name == "finemap"})
        yield from (f"{name} {group.identity()}\n" for group in groups)


def test_fingerprints_are_the_golden_ones():
    assert "".join(identities()) == (GOLDEN / "identities.txt").read_text()


def store(name):
    with tempfile.TemporaryDirectory() as out:
        produce(name, out)
        shutil.rmtree(GOLDEN / name, ignore_errors=True)
        (GOLDEN / name).mkdir()
        for table, path in tables_in(Path(out)).items():
            text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            (GOLDEN / name / f"{table}.gz").write_bytes(gzip.compress(text, mtime=0))


if __name__ == "__main__":
    for case in sys.argv[1:]:
        store(case)
