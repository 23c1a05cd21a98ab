"""The public functions are ordinary ones to Python's own tools."""

import inspect
import pickle
import pydoc
import subprocess
import sys
from dataclasses import fields

import pytest

import gwas_mpi
from gwas_mpi.commands import signatures
from gwas_mpi.options import FUNCTIONS


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_shows_every_option(name):
    function = getattr(gwas_mpi, name)
    parameters = inspect.signature(function).parameters
    page = " ".join(pydoc.render_doc(function).split())
    for option in (item for group in FUNCTIONS[name].groups for item in fields(group)):
        assert parameters[option.name].kind is inspect.Parameter.KEYWORD_ONLY
        assert parameters[option.name].annotation is not inspect.Parameter.empty
        assert f"{option.name}: {option.metadata['help'].split()[0]}" in page
    assert not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    assert name in dir(gwas_mpi)
    assert pickle.loads(pickle.dumps(function)) is function


def test_a_result_survives_a_pickle(small_run):
    assert pickle.loads(pickle.dumps(small_run)) == small_run


def test_a_misspelt_option_is_a_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'phenotype'"):
        gwas_mpi.run(geno="g", phenotype="p", out="o")


def test_the_stub_is_up_to_date():
    assert signatures.STUB.read_text() == signatures.stub(), "run python -m gwas_mpi.commands.signatures"


@pytest.mark.slow
def test_mypy_checks_a_user_s_calls(tmp_path):
    program = """
import numpy as np
import gwas_mpi
page = gwas_mpi.run(geno="g", pheno={"y": np.zeros(3)}, traits=["y"], min_mac=5).report
pip = gwas_mpi.finemap(np.zeros((3, 2)), np.zeros(3), method="susie").pip
gwas_mpi.run(geno="g", pheno="p", device="gpu")
gwas_mpi.fit(geno="g", pheno="p").tables
gwas_mpi.test(geno="g", modle="m")
"""
    (tmp_path / "user.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    done = subprocess.run(command, cwd=signatures.STUB.parents[1], capture_output=True, text=True)
    assert [line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line] == ["6", "7", "8"]
