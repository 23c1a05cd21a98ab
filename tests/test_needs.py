"""Tests that lack a program or data are left out and counted, and CI refuses that."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SUITE = """
import pytest
def test_plain(): pass
@pytest.mark.needs("here")
def test_has_its_program(): pass
@pytest.mark.needs("here", "gone")
def test_lacks_one(): assert False
@pytest.mark.needs("gone")
@pytest.mark.needs("lost")
def test_lacks_two(): assert False
@pytest.mark.public_data
def test_reads_data(): pass
"""


def run_pytest(folder, *arguments, **variables):
    """With only `folder` on the PATH."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GWAS_MPI", "PYTEST"))}
    environment |= {"PATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280)


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "here").touch(0o700)
    return lambda *words, **variables: run_pytest(tmp_path, "-p", "needs", *words, PYTHONPATH=str(TESTS), **variables)


@pytest.mark.parametrize("workers", [[], ["-p", "xdist.plugin", "-n", "2"]], ids=["alone", "xdist"])
@pytest.mark.parametrize(("options", "status"), [([], 0), (["--strict-needs"], 1)], ids=["lenient", "strict"])
def test_what_is_left_out_is_counted_and_fails_only_a_strict_run(suite, workers, options, status):
    done = suite(*workers, *options)
    assert "3 test(s) left out for want of: GWAS_MPI_PUBLIC_DATA (1), gone (2), lost (1)\n" in done.stdout
    assert "2 passed" in done.stdout
    assert done.returncode == status


def test_a_strict_run_may_lack_the_public_data_and_what_it_did_not_ask_for(suite):
    done = suite("--strict-needs", "-k", "not lacks")
    assert "1 test(s) left out for want of: GWAS_MPI_PUBLIC_DATA (1)\n" in done.stdout
    assert done.returncode == 0
    done = suite("--strict-needs", "-k", "not lacks", GWAS_MPI_PUBLIC_DATA="data")
    assert "left out" not in done.stdout
    assert "3 passed" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [([], ["cpu"]), (["--gpu"], ["cpu", "cuda"])])
def test_only_the_stand_in_for_cuda_needs_a_compiler(tmp_path, options, expected):
    done = run_pytest(tmp_path, "--collect-only", TESTS / "test_kernels.py", *options)
    assert [device for device in ("cpu", "cuda") if f"[{device}" in done.stdout] == expected
