"""`slurm` on a real one-node SLURM, Open MPI, GPU buffers in MPI, and `doctor`."""

import getpass
import os
import pty
import select
import shlex
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from support import HOST_CUDA, cli, correlation, read_table, simulate, write_table, z_scores

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.backend.cpu import CpuBackend

CONFIGURATION = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("slurm")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [server.getsockname()[1] for server in (first, second)]
    about = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "ports": ports}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, **about))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    daemons = [subprocess.Popen([f"/usr/sbin/{name}", "-D"]) for name in ("slurmctld", "slurmd")]
    try:
        wait_until(lambda: "idle" in output("sinfo", "-h", "-o", "%t"), 60)
        yield
    finally:
        subprocess.run(["scancel", "--user", about["user"]])
        for daemon in daemons:
            daemon.terminate()
            daemon.wait(30)


def on_slurm(test):
    needs = pytest.mark.needs("bash", "sbatch", "/usr/sbin/slurmctld", "/usr/sbin/slurmd")
    return pytest.mark.cluster(needs(pytest.mark.slow(test)))


@on_slurm
def test_a_generated_study_runs_to_its_end(cluster, small, small_run, tmp_path, monkeypatch):
    """The site has no default for `srun --mpi`, and the user asks for memory in the other way."""
    monkeypatch.chdir(tmp_path)
    name, out = "it's $(touch x) `y` @NAME@", tmp_path / "a b;'%j"
    write_table(tmp_path / "my traits", {name: read_table(small.pheno)["Y1"], "flat": np.ones(1203)})
    inputs = {"geno": small.geno, "pheno": "my traits", "covar": small.covar, "traits": [name, "flat"], "out": out.name}
    inputs["sbatch"] = "--mem=4G"
    study = gwas_mpi.slurm(
        **inputs, ranks=2, tasks=3, finemap_tasks=2, threads=1, device="cpu", submit=True, quiet=True
    )
    assert list(study.job_ids) == ["fit", "test", "merge", "finemap", "merge-finemap", "report"]
    wait_until(lambda: not output("squeue", "-h"), 400)
    logs = "".join(path.read_text() for path in sorted((out / "jobs").glob("*.log")))
    assert (out / "report.html").exists(), logs
    assert "2 rank(s) of 1 thread(s)" in logs
    assert correlation(z_scores(next(out.glob("*.assoc.tsv.gz"))), z_scores(small_run.tables["Y1"])) > 0.999
    assert read_table(next(out.glob("*.finemap.tsv.gz")))["pip"].max() > 0.5
    assert not [*out.glob("checkpoints"), *tmp_path.rglob("x")]


SLOW_AT_FIRST = """
import os, pathlib, time
if "SLURM_JOB_ID" in os.environ and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < int(os.environ["SLOW_STARTS"]):
    from gwas_mpi.progress import Progress
    update = Progress.update
    def slowly(self, *arguments):
        if self._name in ("Calibrating", "Testing variants"):
            task = [os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK")]
            pathlib.Path(__file__).with_name("_".join(task) if task[0] else os.environ["SLURM_JOB_ID"]).touch()
            while True:
                update(self, *arguments)
                time.sleep(0.2)
        update(self, *arguments)
    Progress.update = slowly
"""


@pytest.fixture
def stuck(tmp_path, monkeypatch):
    """Jobs never get past one stage on their first SLOW_STARTS starts, and leave a file of their ID in this folder."""
    (tmp_path / "sitecustomize.py").write_text(SLOW_AT_FIRST)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path


def hurry_until_done(stuck, name):
    """Gives the stuck jobs of this name their notice early, and restarts any job soon. Returns the logs."""
    requeued_at = {}

    def is_done():
        queue = [line.split() for line in output("squeue", "-h", "-r", "-o", "%i %j %r").splitlines()]
        for job, its_name, reason, *_ in queue:
            if reason == "BeginTime":
                # SLURM kills a job that starts again before its revoked credential has expired, which takes 5 s here.
                if time.monotonic() - requeued_at.setdefault(job, time.monotonic()) > 7:
                    output("scontrol", "update", f"JobId={job}", "StartTime=now")
            elif its_name == name and (stuck / job).exists():
                (stuck / job).unlink()
                output("scancel", "--batch", "--signal=USR1", job)
        return not queue

    wait_until(is_done, 500)
    return "".join(path.read_text() for path in stuck.glob("out/jobs/*.log"))


@on_slurm
def test_jobs_that_run_out_of_time_go_on(cluster, small, small_run, stuck, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOW_STARTS", "1")
    inputs = {"geno": small.geno, "pheno": small.pheno, "covar": small.covar, "device": "cpu", "quiet": True}
    sizes = {"ranks": 2, "tasks": 2, "finemap_tasks": 0, "threads": 1, "time": "2", "no_report": True}
    gwas_mpi.slurm(**inputs, **sizes, out=tmp_path / "out", submit=True)
    logs = hurry_until_done(stuck, "gwas-test")  # the fit waits for the notice that SLURM gives
    assert (logs.count("Out of time; going on"), logs.count("Going on from") >= 3) == (3, True), logs
    assert correlation(z_scores(tmp_path / "out/Y1.assoc.tsv.gz"), z_scores(small_run.tables["Y1"])) > 0.999


@on_slurm
def test_a_job_is_requeued_only_so_often(cluster, small, stuck, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOW_STARTS", "100")
    monkeypatch.setattr("gwas_mpi.commands.slurm_scripts._MOST_RESTARTS", 1)
    inputs = {"geno": small.geno, "pheno": small.pheno, "traits": "Y1", "threads": 1, "device": "cpu", "quiet": True}
    gwas_mpi.slurm(**inputs, out=tmp_path / "out", submit=True)
    logs = hurry_until_done(stuck, "gwas-fit")
    assert [logs.count(words) for words in ("Out of time; going on", "after 1 restarts", "0 test:")] == [1, 1, 0], logs


@on_slurm
def test_a_command_typed_in_a_shell_of_srun_runs_alone(cluster, small, tmp_path):
    line = shlex.join([sys.executable, "-m", "gwas_mpi", "convert", "--geno", small.geno[0], "--out", str(tmp_path)])
    ours, theirs = pty.openpty()
    command = ["srun", "-n2", "--mem=2G", "--mpi=pmi2", "--pty", "bash", "--norc"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        wait_until(lambda: select.select([ours], [], [], 0)[0], 60)
        os.write(ours, f"{line} --quiet; exit\n".encode())
        assert shell.wait(200) == 0
    assert "Running alone" in (tmp_path / "run.log").read_text()


@pytest.mark.cluster
@pytest.mark.needs("mpirun.openmpi")
@pytest.mark.slow
def test_threads_that_open_mpi_has_no_cores_for_are_refused(small, tmp_path):
    def convert(*binding):
        launcher = ["mpirun.openmpi", *["--allow-run-as-root"] * (os.geteuid() == 0), "--use-hwthread-cpus", *binding]
        launcher += ["--mca", "btl", "self,vader", "-n", "2", sys.executable, "-m", "gwas_mpi"]
        words = ["convert", "--geno", small.geno[0], "--threads=8", "--device=cpu", "--out", tmp_path]
        return subprocess.run([*launcher, *words], capture_output=True, text=True, timeout=280)

    bound = convert()
    assert (bound.returncode != 0, bound.stderr.count("give mpirun --bind-to none")) == (True, 1)
    assert convert("--bind-to", "none").returncode == 0


def test_jobs_ask_for_gpus_and_are_not_overwritten(small, tmp_path):
    inputs = {"geno": small.geno, "pheno": small.pheno, "out": tmp_path, "quiet": True}
    study = gwas_mpi.slurm(**inputs, device="cuda", ranks=4, finemap_tasks=0, sbatch="--partition=a b")
    assert list(study.scripts) == ["fit", "test", "report", "submit"]
    texts = {name: path.read_text() for name, path in study.scripts.items()}
    assert ["--gpus-per-task=1" in text for text in texts.values()] == [True, True, False, False]
    assert "--ntasks=4" in texts["fit"]
    assert '"$SLURM_CPUS_PER_TASK" --gpu-bind=none --mpi=pmi2 ' in texts["fit"]
    assert "options+=('--partition=a b')" in texts["submit"]
    with pytest.raises(GwasError, match=r"jobs/fit\.sbatch.* --overwrite"):
        gwas_mpi.slurm(**inputs)


@pytest.mark.cluster
@pytest.mark.needs("mpirun.openmpi")
@pytest.mark.slow
def test_open_mpi(small, small_run, tmp_path):
    launcher = ["mpirun.openmpi", "--oversubscribe", *["--allow-run-as-root"] * (os.geteuid() == 0), "-n", "3"]
    launcher += ["--mca", "btl", "self,vader", sys.executable, "-m", "gwas_mpi"]
    assert "Open MPI" in output(*launcher, "doctor")
    inputs = ["--geno", small.geno[0], "--pheno", small.pheno, "--covar", small.covar, "--device", "cpu", "--no-report"]
    subprocess.run([*launcher, "run", *inputs, "--out", tmp_path], check=True, timeout=280)
    assert correlation(z_scores(tmp_path / "Y1.assoc.tsv.gz"), z_scores(small_run.tables["Y1"])) > 0.999
    failed = subprocess.run(
        [*launcher, "run", *inputs, "--traits=z", "--out", tmp_path], capture_output=True, text=True
    )
    assert (failed.returncode != 0, failed.stderr.count("gwas-mpi: error")) == (True, 1)


@pytest.mark.slow
def test_cuda_ranks_with_and_without_direct_buffers(request, cuda_visible, tmp_path):
    design = {"samples": 200, "variants": 40, "chromosomes": 2, "polygenicity": 0.1, "h2": 0.7, "siblings": 0}
    study, on_card = (
        simulate(tmp_path / "study", **design, n_traits=1, n_covariates=0),
        request.config.getoption("--gpu"),
    )
    inputs, found = ["fit", "--geno", study.geno[0], "--pheno", study.pheno, "--device=cuda"], []
    with cuda_visible():
        # On a card, MPI itself says whether it is able.
        for aware in ("0", "" if on_card else "1"):
            environment = {"GWAS_MPI_CUDA_AWARE": aware} | ({} if on_card else {"PYTHONPATH": str(HOST_CUDA)})
            done = cli(*inputs, "--out", tmp_path / f"out{aware}", ranks=2, environment=environment)
            assert done.returncode == 0, done.stderr
            found.append(read_table(tmp_path / f"out{aware}/Y1.pgs.tsv.gz")["beta"])
    expected = gwas_mpi.fit(geno=study.geno, pheno=study.pheno, out=tmp_path, device="cpu", quiet=True).model
    np.testing.assert_allclose(found[0], found[1], rtol=1e-4)
    assert correlation(found[0], read_table(expected.with_name("Y1.pgs.tsv.gz"))["beta"]) > 0.999


def test_doctor_on_cuda(cuda_visible):
    with cuda_visible():
        statuses = {finding.topic: finding.status for finding in gwas_mpi.doctor().findings}
    assert [statuses[topic] for topic in ("CPU check", "GPU", "GPU check")] == ["ok"] * 3


def test_doctor_says_what_is_missing_or_wrong(monkeypatch):
    done = cli("doctor", ranks=2)
    assert (done.returncode, done.stdout.count("MPICH"), "2 ranks on 1 node" in done.stdout) == (0, 1, True)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "install the cuda12 or cuda13 extra" in gwas_mpi.doctor(device="cuda").error
    right = CpuBackend.dot_digits
    monkeypatch.setattr(CpuBackend, "dot_digits", lambda *arguments: right(*arguments) * 2)
    assert "X'R is wrong on CPU" in gwas_mpi.doctor().error
