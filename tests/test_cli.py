"""The command line, alone and under mpiexec."""

import gzip
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from support import BIN, cli, correlation, read_table, write_table, z_scores


def inputs(small):
    return ["--geno", small.geno[0], "--pheno", small.pheno, "--covar", small.covar, "--device", "cpu"]


def test_a_batch_log_has_plain_lines_and_a_failed_trait_sets_the_status(small, tmp_path):
    pheno = write_table(tmp_path / "p", {"good": read_table(small.pheno)["Y1"], "flat": np.full(1203, 3)})
    done = cli("run", "--geno", small.geno[0], "--pheno", pheno, "--device", "cpu", "--no-report", "--out", tmp_path)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].endswith("flat: it has the same value in every sample")
    assert "Testing variants: done in" in done.stderr
    assert "\x1b" not in done.stderr
    assert len(z_scores(tmp_path / "good.assoc.tsv.gz")) == 1801


def test_a_terminal_gets_progress_bars(small, small_run, tmp_path):
    ours, theirs = pty.openpty()
    command = [BIN / "gwas-mpi", "test", "--model", small_run.model, "--geno", small.geno[0], "--out", tmp_path]
    process = subprocess.Popen([*command, "--device", "cpu"], stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how a terminal ends
        while part := os.read(ours, 4096):
            shown += part
    os.close(ours)
    assert process.wait() == 0
    assert b"100%" in shown
    assert b"\x1b[" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--geno", "nowhere"], "nowhere: no genotype file found"),
        (["--pheno", "nowhere"], "nowhere: no such file"),
        (["--threads", "0"], "--threads must be at least 1"),
        (["--threads", "many"], "Invalid value for '--threads'"),
        (["--device", "tpu"], "--device must be one of auto, cpu, cuda"),
        (["--seed", "1", "--seed=2"], "--seed is given 2 times, but takes one value"),
        (["--nonsense"], "No such option"),
        (["--out", "/dev/null/x"], "cannot make the folder"),
    ],
)
def test_bad_input_gets_one_line(small, tmp_path, arguments, message):
    usual = {"--geno": small.geno[0], "--pheno": small.pheno, "--device": "cpu", "--out": tmp_path}
    others = [word for option in usual.items() if option[0] != arguments[0] for word in option]
    done = cli("run", *others, "--quiet", *arguments)
    assert done.returncode != 0
    assert len(done.stderr.splitlines()) == 1
    assert message in done.stderr
    assert {path.name for path in tmp_path.iterdir()} <= {"run.log"}


def test_help_and_one_process_import_nothing_heavy(small, small_run, tmp_path):
    def imported(*arguments):
        lines = cli(*arguments, environment={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    assert imported("run", "--help") & {"typer", "numpy", "numba"} == {"typer"}
    tested = imported("test", "--model", small_run.model, "--geno", small.geno[0], "--out", tmp_path, "--device", "cpu")
    assert tested & {"numba", "mpi4py"} == {"numba"}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.slow
def test_ranks_give_the_results_of_one_process(small, small_run, tmp_path, ranks):
    done = cli("run", *inputs(small), "--out", tmp_path / "run", ranks=ranks)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"{ranks} rank(s)") == 1
    cli("test", "--model", small_run.model, "--geno", small.geno[0], "--device", "cpu", "--out", tmp_path, ranks=ranks)
    for path in small_run.tables.values():
        found, expected = z_scores(tmp_path / "run" / path.name), z_scores(path)
        assert correlation(found, expected) > 0.999
        assert np.nanmean(found**2) == pytest.approx(np.nanmean(expected**2), rel=0.01)
        assert gzip.decompress((tmp_path / path.name).read_bytes()) == gzip.decompress(path.read_bytes())


@pytest.mark.slow
def test_more_ranks_than_blocks(tmp_path):
    design = ["--samples", 300, "--variants", 100, "--chromosomes", 2, "--n-traits", 1, "--h2", 0.7, "--device", "cpu"]
    for ranks in (1, 3):
        folder = tmp_path / str(ranks)
        assert cli("simulate", *design, "--out", folder, ranks=ranks).returncode == 0
        done = cli(
            "run",
            "--geno",
            folder / "cohort",
            "--pheno",
            folder / "traits.tsv",
            "--device",
            "cpu",
            "--out",
            folder,
            ranks=ranks,
        )
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "1/cohort.bed").read_bytes() == (tmp_path / "3/cohort.bed").read_bytes()
    assert correlation(*(z_scores(tmp_path / f"{ranks}/Y1.assoc.tsv.gz") for ranks in (1, 3))) > 0.999


def test_bad_input_on_every_rank_gets_one_line(small, tmp_path):
    done = cli("run", *inputs(small), "--traits", "bmi", "--quiet", "--out", tmp_path, ranks=2)
    assert done.returncode != 0
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.slow
def test_a_failure_on_one_rank_ends_all(small, tmp_path):
    script = (
        "import os, gwas_mpi.cli, gwas_mpi.mixed.passes as passes\n"
        "if os.environ['PMI_RANK'] == '1': passes.Sweeper.sweep = lambda *_: 1 / 0\n"
        "gwas_mpi.cli.main()"
    )
    command = [BIN / "mpiexec", "-n", "2", sys.executable, "-c", script, "run", *inputs(small), "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode != 0
    assert done.stderr.count("gwas-mpi: error: unexpected ZeroDivisionError") == 1
    assert not (tmp_path / "model.h5").exists()


def test_processes_that_mpi_does_not_join_are_stopped(small, tmp_path):
    done = cli("run", *inputs(small), "--out", tmp_path, environment={"SLURM_STEP_NUM_TASKS": "4"})
    assert done.returncode != 0
    assert "4 processes were launched, but MPI sees 1" in done.stderr
