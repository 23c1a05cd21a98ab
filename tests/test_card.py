"""The CUDA path against the stand-in's memory, devices and streams; and that the stand-in does notice faults."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from support import BIN, HOST_CUDA, batches_of_eight, cli, correlation, read_table, run, signalled, simulate, z_scores

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.backend import open_backend
from gwas_mpi.backend.cuda import CudaBackend
from gwas_mpi.backend.rows import Rows
from gwas_mpi.mixed.memory import FitMemory

pytestmark = pytest.mark.stand_in
ROOT = Path(__file__).parents[1]
DESIGN = {"samples": 300, "variants": 60, "chromosomes": 2, "polygenicity": 0.05, "h2": 0.7, "siblings": 0}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = simulate(tmp_path_factory.mktemp("study"), **DESIGN, n_traits=3)
    return {"geno": study.geno[0], "pheno": study.pheno, "covar": study.covar}


@pytest.fixture(scope="module")
def on_cpu(study, tmp_path_factory):
    return run(tmp_path_factory.mktemp("cpu"), **study)


@pytest.fixture
def machine(cuda_visible, monkeypatch):
    @contextmanager
    def made(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"HOST_CUDA_{name.upper()}", str(value))
        with cuda_visible():
            import cupy

            yield cupy

    return made


def words(study):
    return [f"--{name}={value}" for name, value in study.items()]


def test_the_stand_in_notices_a_missing_wait(machine):
    with machine() as cupy:
        first, other = cupy.ones(3), cupy.cuda.Stream(non_blocking=True)
        with other, pytest.raises(AssertionError, match="may still be writing"):
            first + 1
        other.wait_event(cupy.cuda.get_current_stream().record())
        with other:
            copy = (first + 1).get(out=np.full(3, np.nan), blocking=False)
        assert np.isnan(copy).all()
        other.synchronize()
        assert copy.tolist() == [2, 2, 2]

        staged = CudaBackend(0).staging((3,), float)
        first.set(staged)
        staged[:] = 5
        with pytest.raises(AssertionError, match="pinned buffer was freed or changed"):
            first.get()


def test_the_stand_in_notices_mixed_devices_and_wrong_arguments(machine):
    with machine(devices=2) as cupy:
        elsewhere, backend = cupy.ones(3), CudaBackend(1)
        with pytest.raises(ValueError, match="different from the current device"):
            elsewhere + 1
        codes, masks = cupy.zeros(65, np.uint8), cupy.zeros((1, 64), np.uint8)
        with pytest.raises(AssertionError, match="misaligned"):
            backend.count_codes(codes[1:].reshape(1, 64), masks)
        with pytest.raises(AssertionError, match="wrong types"):
            backend.count_codes(codes[:64].reshape(1, 64), masks.astype(np.float32))


def test_any_integer_goes_to_a_kernel_as_int32_or_is_refused(machine):
    with machine() as cupy:
        backend, rows = CudaBackend(0), cupy.ones((1, 256), np.float32)
        assert backend.to_digits(rows, np.int64(2)).total.get().tolist() == [256 * 127 * 256]
        with pytest.raises(OverflowError):
            backend.close_pairs(cupy.zeros((1, 4), np.uint64), 0, 4, np.int64(2**31), 9)


def test_other_threads_stay_on_the_ranks_own_card(machine, study, on_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("gwas_mpi.parallel.Ranks.local_rank", 1)
    with machine(devices=2) as cupy:
        monkeypatch.setattr("gwas_mpi.io.genotypes.files.GenotypeFiles.batches", batches_of_eight)
        for command in (gwas_mpi.score, gwas_mpi.test):
            command(model=on_cpu.model, geno=study["geno"], out=tmp_path, device="cuda", quiet=True)
        assert [device.has_context for device in cupy.devices] == [False, True]


def test_streamed_rows_arrive_whole_and_in_order(machine):
    codes = np.random.default_rng(0).integers(256, size=(50, 64), dtype=np.uint8)
    runs = [slice(0, 8), slice(8, 20), np.array([3, 9, 10, 11, 40]), *(slice(j, j + 3) for j in range(20, 47, 3))]
    with machine():
        backend, readers = CudaBackend(0), set()

        def read(places):
            readers.add(threading.current_thread())
            staged = backend.staging((len(places), 64), np.uint8)
            staged[:] = codes[places]
            return staged

        found = [rows + 0 for rows in Rows(backend, backend.to_device(codes[:10]), read).each(runs)]
        assert all(np.array_equal(rows.get(), codes[own]) for rows, own in zip(found, runs, strict=True))
        assert threading.main_thread() not in readers or os.cpu_count() == 1


@pytest.mark.slow
def test_a_small_card_streams_takes_a_trait_at_a_time_and_agrees(machine, study, on_cpu, tmp_path):
    sizes = (DESIGN["samples"], DESIGN["variants"], 1, len(read_table(study["covar"])) - 2, 2)
    reserve = FitMemory(*sizes, "cavi", CudaBackend.max_models, CudaBackend.cells_at_a_time).needed(1)
    with machine(memory=int((reserve + 30 * 128) / 0.9)):
        found = run(tmp_path, **study, device="cuda")
    log = (tmp_path / "run.log").read_text()
    assert "The GPU holds" in log
    assert "holds 0%" not in log
    assert "Fitting up to 1 trait(s) at a time" in log
    for trait, path in on_cpu.tables.items():
        assert correlation(z_scores(found.tables[trait]), z_scores(path)) > 0.9995


def test_too_little_memory_is_one_line_of_advice(machine, study, tmp_path):
    with machine(memory=300_000), pytest.raises(GwasError, match=r"^GPU 0, .* is out of memory; .*--device cpu$"):
        run(tmp_path, **study, device="cuda")


@pytest.mark.parametrize(("missing", "name"), [("nvrtc", "NVRTC"), ("cublas", "cuBLAS")])
def test_a_missing_library_is_one_line_and_auto_takes_the_cpu(machine, caplog, missing, name):
    with machine(missing=missing):
        with pytest.raises(
            GwasError, match=f"^--device cuda: {name} does not work .*install the cuda12 or cuda13 extra"
        ):
            open_backend("cuda")
        assert open_backend("auto").name == "cpu"
        assert f"The CPU is used, because {name} does not work" in caplog.text
        assert name in gwas_mpi.doctor().error


FREE_MEMORY = """
import sys
from gwas_mpi.options.common import Common
from gwas_mpi.runtime.opening import open_session
common = Common(out=sys.argv[1], device="cuda", quiet=True)
with open_session("convert", common) as session:
    found = session.ranks.allgather((session.backend.card[5:7], round(session.free_memory() / 2**30)))
    session.ranks.on_first(lambda: print(found))
"""


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (("0", "0"), [("00", 8), ("00", 8)]),
        (("0,1", "0,1"), [("00", 16), ("01", 16)]),
        (("0", "1"), [("00", 16), ("01", 16)]),
    ],
    ids=["one card", "two cards", "each sees its own"],
)
@pytest.mark.slow
def test_ranks_divide_only_the_card_that_they_share(machine, tmp_path, visible, expected):
    own = [
        ["-n", "1", "-env", "CUDA_VISIBLE_DEVICES", cards, sys.executable, "-c", FREE_MEMORY, tmp_path]
        for cards in visible
    ]
    with machine():
        environment = os.environ | {"PYTHONPATH": str(HOST_CUDA)}
        done = subprocess.run([BIN / "mpiexec", *own[0], ":", *own[1]], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == str(expected), done.stderr


@pytest.mark.slow
def test_two_ranks_on_two_cards_resume_a_fit(machine, study, tmp_path, monkeypatch):
    # This cohort would get the exact model, whose last stage is on the host and has no passes to resume.
    command = ["fit", *words(study), "--traits=Y1", "--memory=1K", "--calibration=ess", "--out", tmp_path]
    with machine(devices=2):
        monkeypatch.setenv("PYTHONPATH", str(HOST_CUDA))
        stopped = signalled(15, "Leaving out each chromosome", *command, interval=1e9, ranks=2, device="cuda")
        assert "stopped by SIGTERM" in stopped.stderr
        resumed = cli(*command, "--device=cuda", ranks=2)
    assert resumed.returncode == 0, resumed.stderr
    assert "Going on from a snapshot" in resumed.stderr.partition("Fitting the whole genome")[2]
    assert cli(*command[:-1], tmp_path / "cpu", "--device=cpu", ranks=2).returncode == 0
    weights = [read_table(folder / "Y1.pgs.tsv.gz")["beta"] for folder in (tmp_path, tmp_path / "cpu")]
    assert correlation(*weights) > 0.999


@pytest.mark.parametrize("name", ["correct", "kernels", "jobs"])
@pytest.mark.slow
def test_the_card_script_runs_from_a_bare_checkout(machine, tmp_path, name):
    with machine():
        command = [sys.executable, ROOT / "benchmarks/gpu.py", name, "--toy", "--out", tmp_path, "--seconds", "900"]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(HOST_CUDA)}, capture_output=True, cwd=ROOT)
    assert done.returncode == 0, (tmp_path / f"{name}.log").read_text()[-3000:]
    assert '"cards": ["emulated on the host"]' in (tmp_path / f"{name}.jsonl").read_text().splitlines()[0]


def test_the_card_script_records_what_it_did_not_reach(machine, tmp_path):
    with machine():
        command = [sys.executable, ROOT / "benchmarks/gpu.py", "kernels", "--toy", "--out", tmp_path, "--seconds", "0"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert "machine, peaks, products, passes did not end well" in done.stderr
    assert (tmp_path / "kernels.jsonl").read_text().count('"not reached"') == 4
