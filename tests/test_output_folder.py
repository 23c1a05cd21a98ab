"""No result is lost, and none is mixed with another's: locks, replaced results, users' files and changing inputs."""

import errno
import fcntl
import json
import os
import re
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import bgen_files
import numpy as np
import pytest
from support import cli, read_bed, read_table, run, write_bed, write_table

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.commands.test import TestStep as Step
from gwas_mpi.parallel import Task
from gwas_mpi.runtime import lock

CPU = {"device": "cpu", "quiet": True}
STUDY = Path(__file__).with_name("golden") / "study"
GENO = {"geno": STUDY / "calls.bed"}
TABLES = GENO | {"pheno": STUDY / "traits.tsv", "covar": STUDY / "covariates.tsv"}
PLAIN = TABLES | {"no_model": True} | CPU
HOLDER = """
import sys, pathlib
from gwas_mpi.parallel import Task
from gwas_mpi.runtime.lock import locked
with locked(pathlib.Path(sys.argv[1]), Task(*map(int, sys.argv[2:]))):
    print(flush=True)
    sys.stdin.read()
"""


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} - {"run.json", "run.log"}


@contextmanager
def held(folder, *task):
    """By another process, which is then killed."""
    command = [sys.executable, "-c", HOLDER, folder, *map(str, task)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        try:
            yield holder
        finally:
            holder.kill()


@pytest.fixture(scope="module")
def analysed_once(tmp_path_factory):
    out = tmp_path_factory.mktemp("analysed")
    run(out, **TABLES)
    gwas_mpi.finemap(**GENO, hits=out, hit_p=1e-3, method="susie", out=out, **CPU)
    gwas_mpi.permute(**GENO, model=out, replicates=5, out=out, **CPU)
    gwas_mpi.score(**GENO, model=out, out=out, **CPU)
    gwas_mpi.lasso(**TABLES, traits="Y1", max_active=3, n_lambdas=5, out=out, **CPU)
    gwas_mpi.report(out=out, locus_plots=0, **CPU)
    return out


@pytest.fixture
def analysed(analysed_once, tmp_path):
    out = shutil.copytree(analysed_once, tmp_path / "out")
    (out / "run.json").write_text((out / "run.json").read_text().replace(str(analysed_once), str(out)))
    return out


def test_a_second_job_stops_and_a_killed_one_holds_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE", 0)
    with held(tmp_path) as holder:
        for task in (None, "2/3"):
            with pytest.raises(GwasError, match=f"in use by another job .process {holder.pid} "):
                gwas_mpi.test(**PLAIN, out=tmp_path, task=task)
        assert not (tmp_path / "run.log").exists()
        done = cli("convert", "--geno", GENO["geno"], "--out", tmp_path, ranks=2)
        assert (done.returncode, done.stderr.count("is in use by")) == (1, 1)
    assert (tmp_path / ".lock").exists()
    assert gwas_mpi.test(**PLAIN, out=tmp_path).tables
    assert not (tmp_path / ".lock").exists()


def test_tasks_share_a_folder_with_each_other_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE", 0)
    gwas_mpi.test(**PLAIN, out=tmp_path, task="1/2")
    with held(tmp_path, 1, 2):
        gwas_mpi.test(**PLAIN, out=tmp_path, task="2/2")
        with pytest.raises(GwasError, match="in use"):
            gwas_mpi.test(**PLAIN, out=tmp_path, task="1/2")
        with pytest.raises(GwasError, match="in use"):
            gwas_mpi.merge(out=tmp_path, **CPU)
    assert gwas_mpi.merge(out=tmp_path, **CPU).tables


def test_a_second_thread_stops(tmp_path):
    with lock.locked(tmp_path, Task()), ThreadPoolExecutor() as pool, pytest.raises(GwasError, match="another thread"):
        pool.submit(gwas_mpi.test, **PLAIN, out=tmp_path).result()


def test_without_locks_the_job_that_ends_second_stops(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def after_another(step):
        words = [f"--{name}={value}" for name, value in TABLES.items()]
        assert cli("test", *words, "--no-model", "--device=cpu", "--chr=2", "--out", tmp_path).returncode == 0
        return original(step)

    original = Step.run
    monkeypatch.setattr(fcntl, "lockf", no_locks)
    monkeypatch.setattr(Step, "run", after_another)
    with pytest.raises(GwasError, match="from other inputs or options"):
        gwas_mpi.test(**PLAIN, out=tmp_path)
    assert set(read_table(tmp_path / "Y1.assoc.tsv.gz")["chromosome"]) == {2}
    assert "has no locks" in (tmp_path / "run.log").read_text()


@pytest.mark.parametrize("release", ["0.3.0", "this"])
def test_a_new_model_takes_with_it_all_that_came_from_the_old(analysed, release):
    if release == "0.3.0":
        record = json.loads((analysed / "run.json").read_text())
        del record["seals"], record["made_from"]
        (analysed / "run.json").write_text(json.dumps(record))
    own = {"notes.txt", "figures/mine.svg", "Y9.credible_sets.tsv"}
    for name in own:
        (analysed / name).write_text("mine")
    lasso = {name for name in names(analysed) if name.startswith("Y1.lasso")}
    gwas_mpi.fit(**TABLES, traits="Y2", out=analysed, overwrite=True, **CPU)
    assert names(analysed) == {"model.h5", "summary.tsv", "heritability.tsv", "Y2.pgs.tsv.gz", *lasso, *own}
    record = json.loads((analysed / "run.json").read_text())
    assert set(record["outputs"]) == names(analysed) - own
    assert not {"run", "finemap", "permute", "score"} & record["earlier"].keys()
    with pytest.raises(GwasError, match="has no association table"):
        gwas_mpi.finemap(**GENO, hits=analysed, out=analysed, **CPU)


def test_a_run_of_other_traits_leaves_none_of_the_old(tmp_path):
    run(tmp_path, **TABLES, no_report=False)
    run(tmp_path, **TABLES, traits="Y1", overwrite=True)
    assert names(tmp_path) == {"model.h5", "summary.tsv", "heritability.tsv", "Y1.pgs.tsv.gz", "Y1.assoc.tsv.gz"}
    assert list(gwas_mpi.report(out=tmp_path, locus_plots=0, **CPU).traits) == ["Y1"]


def test_a_trait_has_one_runs_tables_in_any_format(analysed):
    before = names(analysed)
    again = GENO | {"model": analysed, "traits": "Y1", "chr": "2", "out": analysed} | CPU
    with pytest.raises(GwasError, match=r"holds Y1\.assoc\.tsv\.gz, Y1\.credible_sets\.tsv, .* --overwrite"):
        gwas_mpi.test(**again, format="ssf")
    assert names(analysed) == before
    gwas_mpi.test(**again, format="ssf", overwrite=True)
    gwas_mpi.test(**again, format="regenie", overwrite=True)
    report = {name for name in before if re.match("report|loci|figures", name)}
    assert before - names(analysed) == {"Y1.assoc.tsv.gz", "Y1.finemap.tsv.gz", "Y1.credible_sets.tsv", *report}
    assert names(analysed) - before == {"Y1.regenie.gz"}
    shown = gwas_mpi.report(out=analysed, locus_plots=0, **CPU).traits
    assert shown["Y1"].n_variants <= (read_bed(GENO["geno"])[1] == "2").sum() < shown["Y2"].n_variants


def test_nothing_goes_without_overwrite_and_no_edited_file_or_input_goes_with_it(analysed):
    for name in ("model.h5", "summary.tsv", "heritability.tsv", "Y1.pgs.tsv.gz", "Y2.pgs.tsv.gz"):
        (analysed / name).unlink()
    inputs = TABLES | {"covar": analysed / "scores.tsv", "traits": "Y1", "out": analysed} | CPU
    with pytest.raises(GwasError, match="--overwrite"):
        gwas_mpi.fit(**inputs)
    (analysed / "Y1.credible_sets.tsv").write_text("annotated by hand")
    gwas_mpi.fit(**inputs, overwrite=True)
    assert {"Y1.credible_sets.tsv", "scores.tsv"} <= names(analysed)
    assert "Y2.credible_sets.tsv" not in names(analysed)


def test_hits_are_not_fine_mapped_with_another_model(analysed, tmp_path):
    gwas_mpi.test(**GENO, model=analysed, out=tmp_path / "hits", **CPU)
    gwas_mpi.fit(**TABLES, seed=1, out=analysed, overwrite=True, **CPU)
    with pytest.raises(GwasError, match="no longer the model that they were tested with"):
        gwas_mpi.finemap(**GENO, hits=tmp_path / "hits", out=tmp_path / "sets", **CPU)


@pytest.mark.parametrize(
    ("command", "name", "options"),
    [
        ("fit", "summary.tsv", TABLES),
        ("test", "Y1.ssf.tsv.gz-meta.yaml", TABLES | {"no_model": True, "format": "ssf"}),
        ("simulate", "traits.tsv", {}),
        ("convert", "genotypes.h5", GENO),
        ("slurm", "jobs/submit.sh", TABLES),
    ],
)
def test_a_file_that_the_record_does_not_list_is_never_replaced(tmp_path, command, name, options):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(GwasError, match=re.escape(f"holds {name}, which its run.json does not list")):
        getattr(gwas_mpi, command)(**options, out=tmp_path, overwrite=True, **CPU)
    assert (tmp_path / name).read_text() == "mine"
    assert {other for other in names(tmp_path) if not other.startswith("checkpoints/")} == {name}


def test_an_input_is_never_replaced(analysed):
    shutil.copy(TABLES["pheno"], analysed / "summary.tsv")
    with pytest.raises(GwasError, match=r"summary\.tsv is an input"):
        run(analysed, **GENO, pheno=analysed / "summary.tsv", overwrite=True)


@pytest.mark.parametrize("task", [None, "1/2"])
def test_an_input_that_changes_meanwhile_leaves_no_result_and_no_checkpoint(tmp_path, monkeypatch, task):
    bed, *_ = (Path(shutil.copy(path, tmp_path)) for path in sorted(STUDY.glob("calls.*")))
    right, time, original = bed.read_bytes(), bed.stat().st_mtime_ns, Step.run

    def rewritten(step):
        bed.write_bytes(right[:3] + right[:2:-1])
        os.utime(bed, ns=(time, time))
        return original(step)

    monkeypatch.setattr(Step, "run", rewritten)
    with pytest.raises(GwasError, match=r"calls\.bed: changed while this command ran"):
        gwas_mpi.test(**PLAIN | {"geno": bed}, out=tmp_path / "out", task=task)
    assert names(tmp_path / "out") <= {"run.task-1.log"}


@pytest.mark.parametrize(
    ("command", "options", "name"),
    [
        ("fit", TABLES, r"(model\.h5|checkpoints/.*\.log)"),
        ("convert", GENO, r"genotypes\.h5"),
        ("test", GENO | {"model": STUDY}, r"(checkpoints/.*\.log|\.partial-.*/.+)"),
        ("score", GENO | {"model": STUDY}, r"scores\.tsv"),
        ("simulate", {"samples": 500, "variants": 400}, r"cohort\.bed"),
    ],
)
def test_a_write_past_the_size_limit_names_its_file(tmp_path, command, options, name):
    words = [sys.executable, "-m", "gwas_mpi", command, "--device=cpu", "--quiet", f"--out={tmp_path}"]
    words += [f"--{option}={value}" for option, value in options.items()]

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    done = subprocess.run(words, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(f"gwas-mpi: error: {tmp_path}/{name}: File too large\n", done.stderr)


@pytest.mark.parametrize("no_report", [True, False])
def test_the_log_has_each_warning_of_the_report(tmp_path, no_report):
    rng, n = np.random.default_rng(0), 400
    batch = np.arange(n) % 2
    dosages = rng.binomial(2, 0.3 + 0.2 * batch * (np.arange(2400) >= 1200)[:, None], (2400, n)) * 1.0
    chromosomes = np.arange(1200) // 300 + 1
    clean, confounded = (
        write_bed(tmp_path / f"g{i}", rows, chromosomes) for i, rows in enumerate(np.split(dosages, 2))
    )
    pheno = write_table(tmp_path / "p", {"wild": batch + rng.standard_normal(n), "flat": np.ones(n)})
    run(tmp_path, geno=clean, test_geno=confounded, pheno=pheno, no_report=no_report)
    logged = re.findall(r"WARNING (wild|flat): (The statistics|`run` could)(.*)", (tmp_path / "run.log").read_text())
    shown = gwas_mpi.report(out=tmp_path, locus_plots=0, **CPU).traits
    assert [trait for trait, *_ in logged] == [name for name in shown for _ in range(shown[name].n_warnings)]
    assert re.match(r" look inflated .*batch effect", logged[0][2])


def test_a_report_reads_each_folders_genotypes_as_its_tests_did(small, tmp_path):
    dosages, chromosome = read_bed(small.geno[0])
    rows = "".join(f"0 S{i + 1} 0\n" for i in range(dosages.shape[1]))
    for c, ref_last in (("1", True), ("3", False)):
        path = tmp_path / f"{c}.bgen"
        bgen_files.write_probabilities(path, bgen_files.certain(dosages[chromosome == c][:300]), [c] * 300)
        (tmp_path / f"ids{c}").write_text(f"ID_1 ID_2 missing\n0 0 0\n{rows}")
        options = {"geno": path, "sample": tmp_path / f"ids{c}", "ref_last": ref_last, "no_model": True}
        gwas_mpi.test(**options, pheno=small.pheno, traits="Y1", out=tmp_path / c, **CPU)

    def loci(out, *folders):
        result = gwas_mpi.report(results=[tmp_path / c for c in folders], hit_p=0.01, out=tmp_path / out, **CPU)
        table = read_table(result.loci)
        return set(zip(table["chromosome"], table["rsid"], table["n_variants"], table["clumped_by"], strict=True))

    together = loci("both", "1", "3")
    assert together == loci("first", "1") | loci("second", "3")
    assert {(row[0], row[3]) for row in together} == {(1, "ld"), (3, "ld")}
