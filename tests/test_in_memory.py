"""Arrays and data frames in, data frames out, and the cache of compiled kernels."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import read_bed, read_table, value_columns, z_scores

import gwas_mpi
from gwas_mpi import Cohort, GwasError

CPU = {"device": "cpu", "quiet": True}


def test_arrays_give_the_results_of_files(small, small_run):
    dosages, chromosome = read_bed(small.geno[0])
    result = gwas_mpi.run(
        geno=Cohort(dosages.T, chromosome),
        pheno=value_columns(small.pheno).T,
        covar=value_columns(small.covar).T,
        no_report=True,
        **CPU,
    )
    frame = result.to_pandas()
    assert frame["trait"].unique().tolist() == ["Y1", "Y2", "Y3"]
    np.testing.assert_array_equal(
        frame.query("trait == 'Y2'").eval("beta / standard_error"), z_scores(small_run.tables["Y2"])
    )
    assert result.to_pandas("Y1")["chromosome"].tolist() == chromosome.tolist()
    assert result.summary().set_index("trait").loc["Y3", "h2"] == small_run.traits["Y3"].h2
    scores = gwas_mpi.score(model=small_run.model, geno=small.geno, **CPU)
    np.testing.assert_allclose(scores.to_pandas().set_index("IID").loc["S2", "Y1"], scores.scores["Y1"][1], rtol=1e-6)


def test_frames_are_matched_by_their_ids(tmp_path):
    rng, ids = np.random.default_rng(0), [f"0{i}" for i in range(90)]
    geno = pd.DataFrame(rng.uniform(0, 2, (90, 3)), ids, ["rs1", "rs2", "rs3"])
    covar = pd.DataFrame({"site": pd.Categorical(rng.integers(3, size=90)), "smokes": rng.random(90) < 0.5}, ids)
    y = (geno["rs1"] + rng.standard_normal(90) + 3 * (covar["site"] == 1)).rename("y").mask(np.arange(90) < 5)
    inputs = {
        "no_model": True,
        "geno": geno,
        "covar": covar.rename_axis("eid").reset_index()[::-1],
        "out": tmp_path,
        **CPU,
    }
    for _ in range(2):  # the same data are the same inputs, and need no overwrite
        found = gwas_mpi.test(pheno=y.sample(frac=1, random_state=0), exclude=["rs2"], **inputs).to_pandas("y")
    design = np.column_stack([geno["rs1"], pd.get_dummies(covar["site"]), covar["smokes"]]).astype(float)
    assert (found["rsid"].tolist(), found["n"].tolist()) == (["rs1", "rs3"], [85, 85])
    assert found["beta"][0] == pytest.approx(np.linalg.lstsq(design[5:], y[5:])[0][0], abs=1e-3)
    for wrong, message in [
        ({"pheno": y.to_numpy()[1:]}, "89 rows and no IDs, but there are 90"),
        ({"pheno": y.reset_index(drop=True)[::-1]}, "may be IDs or row numbers"),
        ({"pheno": y, "geno": geno - 9}, "from 0 to 2"),
        ({"pheno": y, "geno": Cohort(geno, ["1", "2"])}, "calls for 3 of `chromosome`"),
    ]:
        with pytest.raises(GwasError, match=message):
            gwas_mpi.test(**inputs | wrong)


def test_every_result_converts(small, small_run):
    inputs = {"geno": small.geno, "pheno": small.pheno, "traits": "Y1", **CPU}
    for result, column in (
        (gwas_mpi.finemap(region="1:1-50000000", **inputs), "pip"),
        (gwas_mpi.lasso(max_active=5, **inputs), "beta"),
        (gwas_mpi.stability(replicates=4, **inputs), "selection_probability"),
        (gwas_mpi.permute(replicates=20, **inputs), "family_wise_p_value"),
    ):
        np.testing.assert_array_equal(result.to_pandas("Y1")[column], read_table(result.tables["Y1"])[column])


@pytest.mark.slow
def test_processes_that_compile_at_once_leave_a_sound_cache(tmp_path):
    script = (
        "import logging, sys, numpy as np; logging.basicConfig(level=logging.INFO)\n"
        "from gwas_mpi.core.distributions import normal_tails\n"
        "for kind in sys.argv[1]: print(round(normal_tails(np.array([0, 3], kind))[1], 3))"
    )

    def start(kinds, **environment):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)} | environment
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", script, kinds], env=environment, text=True, **pipes)

    for process in [start(kind) for kind in "df"]:
        assert process.communicate()[1].count("Compiling kernels") == 1
    assert start("fd").communicate() == ("2.569\n2.569\n", "")
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(b"")
    assert start("d").communicate()[0] == "2.569\n"
    nowhere = {"NUMBA_CACHE_DIR": "/dev/null/x", "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert start("d", **nowhere).communicate()[0] == "2.569\n"
