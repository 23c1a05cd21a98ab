"""What users rely on: the README's example, and files stored by earlier releases."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored_fit
from support import read_table

import gwas_mpi
from gwas_mpi.mixed.passes import Sweeper
from gwas_mpi.parallel import Ranks, Task
from gwas_mpi.runtime.checkpoint_log import CheckpointLog

ROOT = Path(__file__).parents[1]


def test_the_readme_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    h2, table = capsys.readouterr().out.split()
    assert 0.1 < float(h2) < 0.8
    assert len(read_table(table)["p_value"]) == 4400


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_files_still_give_their_results(tmp_path, version):
    folder = ROOT / "tests/stored" / version
    result = gwas_mpi.test(model=folder, geno=folder / "genotypes.h5", out=tmp_path, device="cpu", quiet=True)
    assert list(result.tables) == ["Y1", "Y2"]
    for path in result.tables.values():
        found, expected = read_table(path), read_table(folder / path.name)
        assert found["rsid"].tolist() == expected["rsid"].tolist()
        if version == "v1" and path.name.startswith("Y2"):
            # The stored row has the one-parameter estimate, 4.098. This beta is that of `reference.exact_firth`.
            strong = expected["rsid"] == "v1_26000000"
            expected["beta"][strong], expected["standard_error"][strong] = 5.0646, 0.8864
            # The first variant lacks the call of a sample that stands out. These are of a float64 fit without it.
            for column, in_called in (("beta", 1.6026), ("standard_error", 1.6743)):
                assert found[column][0] == pytest.approx(in_called, rel=0.01)
                expected[column][0] = found[column][0]
        if version == "v1" and path.name.startswith("Y1"):
            # A strong variant skews this trait. The stored rows have the normal tail, which overstates.
            corrected = found["test"] == "spa"
            assert corrected.sum() == 6
            np.testing.assert_array_less(expected["standard_error"][corrected], found["standard_error"][corrected])
            np.testing.assert_array_less(
                found["standard_error"][corrected], 1.07 * expected["standard_error"][corrected]
            )
            expected["standard_error"][corrected] = found["standard_error"][corrected]
        for column in ("base_pair_location", "beta", "standard_error", "n"):
            np.testing.assert_allclose(found[column], expected[column], rtol=1e-3, atol=1e-5)


def test_stored_checkpoints_still_open():
    ledger = CheckpointLog(ROOT / "tests/stored/checkpoints-v1", Ranks(), Task())
    assert [ledger.get("0 0", part, 2) for part in range(2)] == [b"rows", b""]
    saved = ledger.get_arrays("kinship")
    assert (saved["pairs"].tolist(), saved["values"].tolist()) == ([[0, 1]], [0.5])


def test_a_stored_snapshot_of_a_fit_is_taken_up(tmp_path, monkeypatch):
    sweep, passes = Sweeper.sweep, []
    monkeypatch.setattr(Sweeper, "sweep", lambda self, panel: passes.append(panel.n_passes) or sweep(self, panel))
    resumed = stored_fit.fit(shutil.copytree(ROOT / "tests/stored/snapshot-v1", tmp_path / "stored"))
    assert passes[0] == 4
    unbroken = stored_fit.fit(tmp_path / "empty")
    assert resumed.converged.all()
    np.testing.assert_allclose(resumed.effects, unbroken.effects, atol=1e-3)
    np.testing.assert_allclose(resumed.predictor, unbroken.predictor, atol=2e-3)
