"""What checkpoints and an array's parts belong to: the content of their inputs, and one release."""

import gzip
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.commands.association_records import AssociationRecords
from gwas_mpi.errors import StoppedError
from gwas_mpi.runtime import inputs, opening, parts, session

CPU = {"device": "cpu", "quiet": True}
STUDY = Path(__file__).with_name("golden") / "study"
MODEL = {"geno": STUDY / "calls.bed", "model": STUDY} | CPU
CHUNK = "gwas_mpi.commands.association_pass.AssociationPass._test_chunk"


def texts(result):
    return {trait: gzip.decompress(path.read_bytes()) for trait, path in result.tables.items()}


def copied(folder):
    return shutil.copytree(STUDY, folder, copy_function=shutil.copy)


def as_release(patch, release):
    for module in (opening, parts, session):
        patch.setattr(module, "__version__", release)


def stop(*_):
    raise StoppedError


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return texts(gwas_mpi.test(**MODEL, out=tmp_path_factory.mktemp("whole")))


@pytest.fixture
def sampled(monkeypatch):
    """The .bed stands in for a file of hundreds of GB."""
    monkeypatch.setattr(inputs, "WHOLE_BYTES", (STUDY / "calls.bed").stat().st_size - 1)
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 16)


def test_an_array_of_slurms_splits_nothing(tmp_path, monkeypatch, whole):
    for name, value in {"ID": 3, "MIN": 1, "MAX": 22, "COUNT": 22}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert texts(gwas_mpi.test(**MODEL, out=tmp_path)) == whole


@pytest.mark.parametrize("are_deleted", [False, True])
def test_tasks_that_read_copies_are_merged(tmp_path, monkeypatch, sampled, whole, are_deleted):
    for task in (1, 2):
        monkeypatch.chdir(copied(tmp_path / f"node{task}"))
        gwas_mpi.test(geno="call[s]", model=Path.cwd(), out=tmp_path / "out", task=f"{task}/2", **CPU)
        monkeypatch.chdir(tmp_path)
        if are_deleted:
            shutil.rmtree(f"node{task}")
    monkeypatch.setattr(CHUNK, None)
    if are_deleted:
        with pytest.raises(GwasError, match=r"changed or gone .* --inputs"):
            gwas_mpi.merge(out="out", **CPU)
    assert texts(gwas_mpi.merge(out="out", inputs=[STUDY] * are_deleted, **CPU)) == whole


def test_copies_of_tables_and_lists_are_the_same_inputs_too(tmp_path, monkeypatch):
    def permute(folder, **options):
        files = {"geno": folder / "calls", "pheno": folder / "traits.tsv", "remove": folder / "some.txt"}
        return gwas_mpi.permute(**files, replicates=6, **options, **CPU)

    expected = texts(permute(STUDY, out=tmp_path / "whole"))
    for task in (1, 2):
        permute(copied(tmp_path / str(task)), out=tmp_path / "out", task=f"{task}/2")
    monkeypatch.setattr("gwas_mpi.montecarlo.driver._serve", None)
    assert texts(gwas_mpi.merge(out=tmp_path / "out", **CPU)) == expected


def test_an_edit_that_the_sample_misses_is_noticed(tmp_path, sampled):
    bed = copied(tmp_path / "study") / "calls.bed"
    options = MODEL | {"geno": bed, "out": tmp_path / "out"}
    gwas_mpi.test(**options | {"out": tmp_path / "before"})
    gwas_mpi.test(**options, task="1/2")
    digest, data = inputs.Content.of(bed).digest, bed.read_bytes()
    bed.write_bytes(data[:20] + b"\0" * 100 + data[120:])
    assert inputs.Content.of(bed).digest == digest
    with pytest.raises(GwasError, match="from other inputs"):
        gwas_mpi.test(**options | {"out": tmp_path / "before"})
    gwas_mpi.test(**options, task="2/2")
    with pytest.raises(GwasError, match=r"calls\.bed: changed since task 1 read it"):
        gwas_mpi.merge(out=options["out"], **CPU)
    gwas_mpi.test(**options, task="1/2")
    merged = gwas_mpi.merge(out=options["out"], **CPU)
    assert texts(merged) == texts(gwas_mpi.test(**options | {"out": tmp_path / "after"}))


def test_a_huge_file_costs_eight_mebibytes(tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(500 * 2**30)
    lengths, read = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: lengths.append(arguments[1]) or read(*arguments))
    inputs.Content.of(tmp_path / "huge")
    assert sum(lengths) == 8 * 2**20


@given(st.integers(1, 300_000), st.floats(0, 1, exclude_max=True))
def test_any_byte_of_a_small_file_counts(tmp_path_factory, size, place):
    path, data = tmp_path_factory.mktemp("bytes") / "f", bytearray(np.random.default_rng(size).bytes(size))
    path.write_bytes(data)
    before = inputs.Content.of(path).digest
    data[int(place * size)] ^= 1
    path.write_bytes(data)
    assert inputs.Content.of(path).digest != before


def test_two_releases_never_share_a_table(tmp_path, monkeypatch, whole):
    with monkeypatch.context() as patch:
        as_release(patch, "0.3.9")
        for out, task in (("mixed", 1), ("older", 1), ("older", 2), ("holed", 1), ("holed", 2)):
            gwas_mpi.test(**MODEL, out=tmp_path / out, task=f"{task}/2")
        patch.setattr(AssociationRecords, "write", stop)
        with pytest.raises(StoppedError):
            gwas_mpi.test(**MODEL, out=tmp_path / "killed")
    with pytest.raises(GwasError, match=r"--task 2/2, with release 0\.3\.9; or run them all with this one"):
        gwas_mpi.merge(out=tmp_path / "mixed", **CPU)
    gwas_mpi.test(**MODEL, out=tmp_path / "mixed", task="2/2")
    with pytest.raises(GwasError, match="2 different releases"):
        gwas_mpi.merge(out=tmp_path / "mixed", **CPU)
    next(tmp_path.glob("holed/checkpoints/*/task-2*.log")).unlink()
    with pytest.raises(GwasError, match=r"of release 0\.3\.9, lack work"):
        gwas_mpi.merge(out=tmp_path / "holed", **CPU)
    gwas_mpi.test(**MODEL, out=tmp_path / "killed")
    assert "Going on from" not in (tmp_path / "killed/run.log").read_text()
    monkeypatch.setattr(CHUNK, None)
    assert texts(gwas_mpi.merge(out=tmp_path / "older", **CPU)) == whole


def released_fingerprint(paths, settings):
    """As 0.3.0 made it."""
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(f"({files!r}, ({settings}))".encode()).hexdigest()[:16]


CALLS = [STUDY / f"calls.{suffix}" for suffix in ("bed", "bim", "fam")]
FILTERS = "Filters(keep=None, remove=None, extract=None, exclude=None)"


def test_the_parts_of_release_0_3_0_are_merged_and_its_results_known_again(tmp_path, monkeypatch, whole):
    with monkeypatch.context() as patch:  # that release's columns
        patch.setattr("gwas_mpi.assoc.linear.LinearTest.schema", {})
        patch.setattr("gwas_mpi.assoc.tally.OF_ANY_TRAIT", {})
        patch.setattr("gwas_mpi.assoc.tally.OF_DISEASE", {})
        for task in (1, 2):
            gwas_mpi.test(**MODEL, out=tmp_path, task=f"{task}/2")
        old = texts(gwas_mpi.test(**MODEL, out=tmp_path / "old"))
    assert old["Y1"].partition(b"\n")[0].endswith(b"rsid\tn")
    [folder] = tmp_path.glob("checkpoints/*")
    testing = "Testing(correction='firth', weights=None, chr=(), region=None, min_mac=0, min_maf=0.0)"
    model = json.loads((folder / "task-1-of-2.json").read_text())["record"]["model_identity"]
    step = released_fingerprint(CALLS, f"{model!r}, {FILTERS}, {testing}")
    folder = folder.rename(folder.with_name(released_fingerprint([], f"{step!r}, ['Y1', 'Y2']")))
    for path in folder.glob("*.json"):
        mark = json.loads(path.read_text()) | {"steps": [folder.name]}
        del mark["digests"]
        mark["record"]["version"] = "0.3.0"
        path.write_text(json.dumps(mark))
    with monkeypatch.context() as patch:
        patch.setattr(CHUNK, None)
        assert texts(gwas_mpi.merge(out=tmp_path, **CPU)) == old
    assert set(json.loads((tmp_path / "run.json").read_text())["outputs"].values()) == {step}
    assert texts(gwas_mpi.test(**MODEL, out=tmp_path)) == whole  # with no --overwrite


def test_a_fit_of_release_0_3_0_goes_on(tmp_path, monkeypatch):
    options = {"geno": CALLS[0], "pheno": STUDY / "traits.tsv", "traits": "Y1", "out": tmp_path} | CPU
    with monkeypatch.context() as patch:
        as_release(patch, "0.3.0")
        patch.setattr("gwas_mpi.io.results.summaries.write_summaries", stop)
        with pytest.raises(StoppedError):
            gwas_mpi.fit(**options)
    tables = f"Tables(pheno={options['pheno']!r}, covar=None, traits=('Y1',), categorical=(), quantitative=(), "
    tables += "binary=(), missing=(), inverse_normal=False)"
    fitting = "Fitting(engine='auto', calibration='kinship', kinship=None, unrelated=None, model_maf=0.01, "
    fitting += "model_call_rate=0.9, model_variants=1000000)"
    [folder] = tmp_path.glob("checkpoints/*")
    step = released_fingerprint([*CALLS, options["pheno"]], f"{tables}, {FILTERS}, {fitting}, 0")
    folder.rename(folder.with_name(step))
    gwas_mpi.fit(**options)
    assert "Going on from" in (tmp_path / "run.log").read_text()
    assert not (tmp_path / "checkpoints").exists()
