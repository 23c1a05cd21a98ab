"""Runs that are killed, and arrays of tasks."""

import gzip
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_table, run, signalled, write_table

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.errors import StoppedError
from gwas_mpi.parallel import Ranks, Task, weighted_share
from gwas_mpi.runtime import snapshots
from gwas_mpi.runtime.checkpoint_log import CheckpointLog

CPU = {"device": "cpu", "quiet": True}


def text(path):
    return gzip.decompress(path.read_bytes())


def arguments(small, out):
    return ["--geno", small.geno[0], "--pheno", small.pheno, "--covar", small.covar, "--out", out]


@pytest.mark.slow
def test_kill_at_each_stage_loses_nothing(small, small_run, tmp_path):
    stages = ["Checking variants", "Finding relatives", "Estimating heritability", "Learning the priors"]
    stages += [
        "Fitting the whole genome",
        "Leaving out each chromosome",
        "Calibrating",
        "Testing variants",
        "Publishing",
    ]
    for stage in stages:
        done = signalled(signal.SIGKILL, stage, "run", *arguments(small, tmp_path), "--no-report")
        assert done.returncode == -signal.SIGKILL, (stage, done.stderr)
        if stage == "Calibrating":
            assert done.stderr.count("Going on from a snapshot") >= 3
    assert "Learning the priors" not in done.stderr
    result = run(tmp_path, geno=small.geno, pheno=small.pheno, covar=small.covar)
    assert result.traits == small_run.traits
    assert all(text(result.tables[trait]) == text(path) for trait, path in small_run.tables.items())
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(("engine", "ranks"), [("cavi", 3), ("svi", 1)])
@pytest.mark.slow
def test_sigterm_takes_a_snapshot_in_the_middle_of_a_fit(small, tmp_path, engine, ranks):
    y = read_table(small.pheno)["Y1"]
    inputs = [
        "fit",
        "--geno",
        small.geno[0],
        "--pheno",
        write_table(tmp_path / "p", {"y": 1 * (y > 0)}),
        "--engine",
        engine,
    ]
    stage, options = "Leaving out each chromosome", {"interval": 1e9, "ranks": ranks}
    stopped = signalled(signal.SIGTERM, stage, *inputs, "--out", tmp_path / "a", **options)
    assert (stopped.returncode != 0, stopped.stderr.count("error: stopped by SIGTERM")) == (True, 1)
    resumed, whole = (signalled(0, "", *inputs, "--out", tmp_path / name, **options) for name in "ab")
    assert "Going on from a snapshot" in resumed.stderr.partition("Fitting the whole genome")[2]
    assert (resumed.returncode, whole.returncode) == (0, 0)
    assert (tmp_path / "a/summary.tsv").read_text() == (tmp_path / "b/summary.tsv").read_text()


def test_changed_inputs_do_not_resume(small, small_run, tmp_path, monkeypatch):
    def stop(*_, **__):
        raise StoppedError

    pheno = Path(shutil.copy(small.pheno, tmp_path / "p"))
    write_table(pheno, {name: read_table(small.pheno)[other] for name, other in (("Y1", "Y2"), ("Y2", "Y1"))})
    inputs = {"geno": small.geno, "pheno": pheno, "covar": small.covar}
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "INTERVAL", 0)
        patch.setattr("gwas_mpi.io.results.summaries.write_summaries", stop)
        with pytest.raises(StoppedError):
            run(tmp_path / "out", **inputs)
    shutil.copy(small.pheno, pheno)
    assert text(run(tmp_path / "out", **inputs).tables["Y1"]) == text(small_run.tables["Y1"])
    assert "holds work on other inputs or options" in (tmp_path / "out/run.log").read_text()


@given(st.lists(st.lists(st.binary(max_size=40), max_size=3), max_size=5), st.floats(0, 1), st.booleans())
def test_a_ledger_cut_anywhere_keeps_its_whole_records(tmp_path_factory, records, share, zeroed):
    folder, ends = tmp_path_factory.mktemp("ledger"), []
    ledger = CheckpointLog(folder, Ranks(), Task())
    for i, parts in enumerate(records):
        ledger.put(f"é{i}", parts)
        ends.append(next(folder.iterdir()).stat().st_size)
    cut = int(share * max(ends, default=0))
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:cut] + b"\0\xaa" * 100 * zeroed)
    ledger = CheckpointLog(folder, Ranks(), Task())
    for i, (parts, end) in enumerate(zip(records, ends, strict=True)):
        assert f"é{i}" in ledger or end > cut
        assert f"é{i}" not in ledger or [ledger.get(f"é{i}", p, len(parts)) for p in range(len(parts))] == parts


@given(st.lists(st.integers(1, 5000), max_size=30), st.integers(1, 40))
def test_shares_cover_the_work_once(sizes, count):
    shares = [weighted_share(np.array(sizes, int), index, count) for index in range(count)]
    assert [item for share in shares for item in share] == list(range(len(sizes)))


def test_tasks_of_step_two_merge_to_the_whole(small, small_run, tmp_path, monkeypatch):
    geno, *_ = (shutil.copy(Path(small.geno[0]).with_suffix(suffix), tmp_path) for suffix in (".bed", ".bim", ".fam"))
    monkeypatch.chdir(tmp_path)
    inputs = {"model": small_run.model, "geno": "cohort", **CPU}
    for task in (1, 2, 4, 5, 7):
        assert gwas_mpi.test(**inputs, out="a", task=f"{task}/7").tables == {}
    with pytest.raises(GwasError, match=r"2 of 7 tasks have not finished: 3, 6; run each again, as --task 3/7"):
        gwas_mpi.merge(out="a", **CPU)
    for task in (3, 6):
        gwas_mpi.test(**inputs, out="b", task=f"{task}/7")
    gwas_mpi.test(**inputs, out="other", task="3/7", min_mac=5)
    with pytest.raises(GwasError, match="parts are of 2 different runs"):
        gwas_mpi.merge(out="a", parts=["a", "b", "other"], **CPU)

    monkeypatch.chdir(tmp_path / "b")
    monkeypatch.setattr(
        "gwas_mpi.commands.association_pass.AssociationPass._test_chunk", None
    )  # nothing is tested again
    merged = gwas_mpi.merge(out="../all", parts=["../a", "."], **CPU)
    assert all(text(merged.tables[trait]) == text(path) for trait, path in small_run.tables.items())
    Path(geno).write_bytes(Path(geno).read_bytes()[:-1] + b"\xaa")
    with pytest.raises(GwasError, match=r"cohort\.bed: changed or gone"):
        gwas_mpi.merge(out="../again", parts=["../a", "."], **CPU)


@pytest.mark.parametrize(
    ("command", "stage", "options"),
    [
        ("finemap", "Fine-mapping", {"windows": 200, "memory": "2M"}),
        ("stability", "Fitting half-samples", {"replicates": 12, "batch": 2}),
        ("permute", "Permuting", {"replicates": 30, "batch": 4}),
        ("bootstrap", "Fitting resamples", {"replicates": 9, "batch": 2, "max_active": 5}),
    ],
)
def test_other_analyses_split_into_tasks_and_survive_a_kill(small, tmp_path, command, stage, options):
    inputs = {"geno": small.geno[0], "pheno": small.pheno, "traits": "Y1,Y2", **options}
    function, words = getattr(gwas_mpi, command), [f"--{k.replace('_', '-')}={v}" for k, v in inputs.items()]
    whole = function(**inputs, out=tmp_path / "whole", **CPU)
    killed = signalled(signal.SIGKILL, stage, command, *words, "--task=1/2", "--out", tmp_path / "parts")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    for task in (2, 1):
        assert function(**inputs, out=tmp_path / "parts", task=f"{task}/2", **CPU).tables == {}
    assert "Going on from" in (tmp_path / "parts/run.task-1.log").read_text()
    with pytest.MonkeyPatch.context() as patch:  # nothing is left to compute
        patch.setattr("gwas_mpi.montecarlo.driver._serve", None)
        patch.setattr("gwas_mpi.finemapping.solver.Solver.solve", None)
        merged = gwas_mpi.merge(out=tmp_path / "parts", **CPU)
    assert [text(path) for path in merged.tables.values()] == [text(whole.tables[t]) for t in ("Y1", "Y2")]
