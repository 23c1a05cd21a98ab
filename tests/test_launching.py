"""Signals, shells that a launcher started, and what the generated jobs ask for."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import BIN

import gwas_mpi
from gwas_mpi.commands.slurm_scripts import _seconds

STUDY = Path(__file__).with_name("golden") / "study"
CONVERT = [sys.executable, "-m", "gwas_mpi", "convert", "--geno", STUDY / "calls", "--device=cpu", "--out"]
SWALLOWING = """
import os, signal, gwas_mpi.cli, gwas_mpi.jit
from numba.core import caching
load = caching.IndexDataCacheFile._load_data
def signalled(*arguments):
    caching.IndexDataCacheFile._load_data = load
    try:
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
    except BaseException:
        pass
    return load(*arguments)
caching.IndexDataCacheFile._load_data = signalled
gwas_mpi.cli.main()
"""
INSISTING = """
import signal
from gwas_mpi import checkpoints
checkpoints._ECHO = -1
signal.signal(signal.SIGTERM, checkpoints.on_sigterm)
for _ in range(2):
    print("running", flush=True)
    signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.parametrize("command", ["run", "lasso"])
def test_sigterm_while_kernels_load_stops_the_command(tmp_path, command):
    words = [command, "--geno", STUDY / "calls", "--pheno", STUDY / "traits.tsv", "--device=cpu", "--out", tmp_path]
    done = subprocess.run([sys.executable, "-c", SWALLOWING, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("error: stopped by SIGTERM")) == (1, 1)
    assert not list(tmp_path.glob("*.gz"))


def test_a_second_sigterm_ends_the_process():
    done = subprocess.run([sys.executable, "-c", INSISTING], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("running")) == (-signal.SIGTERM, 2)


def test_sigterm_ends_work_that_has_no_safe_point():
    script = INSISTING.replace("_ECHO = -1", "_GRACE = 0.1") + "import time; time.sleep(200)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("error: stopped by SIGTERM")) == (1, 1)


def on_a_terminal(command, **variables):
    ours, theirs = pty.openpty()
    try:
        options = {"capture_output": True, "text": True, "timeout": 280}
        return subprocess.run(command, stdin=theirs, env=os.environ | variables, **options)
    finally:
        os.close(ours)
        os.close(theirs)


def test_a_command_typed_in_a_launched_shell_runs_alone(tmp_path):
    done = on_a_terminal([*CONVERT, tmp_path], SLURM_STEP_NUM_TASKS="2")
    assert (done.returncode, "Running alone" in done.stderr) == (0, True)
    command = [*CONVERT, tmp_path]
    variables = os.environ | {"SLURM_STEP_NUM_TASKS": "2"}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, env=variables, capture_output=True, text=True)
    assert (done.returncode, "unset SLURM_STEP_NUM_TASKS" in done.stderr) == (1, True)


@pytest.mark.parametrize("launcher", ["mpiexec", "mpiexec.gforker"])
def test_ranks_launched_from_a_terminal_are_still_ranks(tmp_path, launcher):
    assert "2 rank(s)" in on_a_terminal([BIN / launcher, "-n", "2", *CONVERT, tmp_path]).stderr


@pytest.mark.needs("bash")
def test_a_rank_that_waits_in_vain_gives_up_and_says_why(tmp_path):
    script = 'if [ "$PMI_RANK" = 0 ]; then exec "$@"; else sleep 200; fi'
    command = [BIN / "mpiexec", "-n", "2", "bash", "-c", script, "-", *CONVERT, tmp_path]
    done = on_a_terminal(command, GWAS_MPI_START_SECONDS="1")
    assert done.returncode != 0
    assert "not all have run this command after 1 s" in done.stderr
    assert "unset PMI_SIZE" in done.stderr


@pytest.mark.parametrize(
    ("given", "absent", "present"),
    [
        ("--mem=64G", "--mem", "--gpus-per-task=1"),
        ("--mem-per-gpu=8G", "--mem", "--threads=8"),
        ("--mem-bind=local", "--nothing", "--mem-per-cpu"),
        ("--gres=gpu:a100:1", "--gpus-per-task", "--mem-per-cpu"),
        ("--cpus-per-task=4", "--threads=8", '--threads="$SLURM_CPUS_PER_TASK"'),
    ],
)
def test_the_users_requests_replace_ours(tmp_path, given, absent, present):
    inputs = {"geno": STUDY / "calls", "pheno": STUDY / "traits.tsv", "device": "cuda", "quiet": True}
    scripts = gwas_mpi.slurm(**inputs, sbatch=given, tasks=2, out=tmp_path).scripts
    assert not any(absent in path.read_text() for name, path in scripts.items() if name != "submit")
    assert all(present in scripts[name].read_text() for name in ("fit", "test"))


def test_slurms_times_are_read_as_its_manual_says():
    times = {"5": 300, "5:10": 310, "1:05:10": 3910, "2-03": 183_600, "2-03:04": 183_840, "2-03:04:05": 183_845}
    assert {time: _seconds(time) for time in times} == times
