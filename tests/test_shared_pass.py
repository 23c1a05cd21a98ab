"""Step 2 reads the genotypes once for traits of several groups and families, and gives each the table it has alone."""

import gzip
from collections import Counter

import numpy as np
import pytest
from bgen_files import certain, write_probabilities
from support import cli, run, write_bed, write_table

import gwas_mpi
from gwas_mpi.commands.association_records import AssociationRecords
from gwas_mpi.commands.pass_part import PassPart
from gwas_mpi.commands.test import TestStep as Step
from gwas_mpi.io.genotypes.bed import BedFile
from gwas_mpi.io.genotypes.bgen import BgenFile
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.pieces import PieceReader
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results.model_file import ModelReader

CPU = {"device": "cpu", "quiet": True}
N_SAMPLES, N_VARIANTS = 403, 90
FORMATS = ["g.bed", "g.bgen"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("strata"), np.random.default_rng(0)
    calls = rng.binomial(2, rng.uniform(0.2, 0.8, (N_VARIANTS, 1)), (N_VARIANTS, N_SAMPLES)).astype(float)
    calls[1] = calls[0]  # a tag for `--condition`
    y = calls[0] / 2 + rng.standard_normal(N_SAMPLES)
    calls[::11][rng.random(calls[::11].shape) < 0.1] = np.nan
    chromosomes = np.repeat([1, 2, 3], N_VARIANTS // 3).tolist()
    write_bed(folder / "g", calls, chromosomes)
    write_probabilities(folder / "g.bgen", (225 * certain(calls) + 10) / 255, chromosomes)
    sex = rng.permutation(np.resize(["F", "M"], N_SAMPLES))
    write_table(folder / "p", {"y": y, "ill": rng.integers(2, size=N_SAMPLES), "sex": sex})
    return folder


@pytest.fixture(scope="module")
def model(study):
    gwas_mpi.fit(geno=study / "g.bed", pheno=study / "p", by="sex", out=study / "fit", **CPU)
    assert ModelReader(study / "fit/model.h5").n_groups == 3
    return study / "fit"


@pytest.fixture
def reads(monkeypatch):
    """How often step 2 decoded each record. Pieces are small, and end at different variants for each group."""
    counts, run_step = Counter(), Step.run

    def counting(read):
        return lambda file, places, *rest: counts.update(places["record"].tolist()) or read(file, places, *rest)

    def counted(step):
        counts.clear()
        with monkeypatch.context() as patch:
            patch.setattr(BedFile, "read_codes", counting(BedFile.read_codes))
            patch.setattr(BgenFile, "_decode", counting(BgenFile._decode))
            return run_step(step)

    monkeypatch.setattr(Step, "run", counted)
    for name, value in (("_LEAST_CALLS", 1), ("_LEAST_DOSAGES", 1), ("_CODE_BYTES", 960), ("_DOSAGE_CELLS", 4200)):
        monkeypatch.setattr(f"gwas_mpi.commands.association_pass.{name}", value)
    return counts


def texts(result):
    return {trait: gzip.decompress(path.read_bytes()) for trait, path in result.tables.items()}


def assert_as_alone(result, folder, **inputs):
    assert len(result.tables) == 6
    for trait, text in texts(result).items():
        assert texts(gwas_mpi.test(**inputs, traits=trait, out=folder / trait, **CPU)) == {trait: text}


@pytest.mark.parametrize("name", FORMATS)
def test_run_by_sex_reads_each_variant_once(study, reads, tmp_path, name):
    result = run(tmp_path / "out", geno=study / name, pheno=study / "p", by="sex")
    assert list(reads.values()) == [1] * N_VARIANTS
    assert_as_alone(result, tmp_path, geno=study / name, model=result.model)


@pytest.mark.parametrize("options", [{}, {"condition": "v0"}, {"coding": "dominant"}], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_a_model_of_several_groups_reads_each_variant_once(study, model, reads, tmp_path, name, options):
    inputs = {"geno": study / name, "model": model, **options}
    result = gwas_mpi.test(**inputs, out=tmp_path / "out", **CPU)
    assert list(reads.values()) == [1] * N_VARIANTS
    assert_as_alone(result, tmp_path, **inputs)


@pytest.mark.parametrize(
    ("limit", "value", "n_passes"), [("BATCH_BYTES", 1, 6), ("BATCH_TRAITS", 4, 2), ("_PASS_GROUPS", 1, 3)]
)
def test_traits_that_do_not_fit_together_take_more_passes(
    study, model, reads, tmp_path, monkeypatch, limit, value, n_passes
):
    inputs = {"geno": study / "g.bgen", "model": model, **CPU}
    expected = texts(gwas_mpi.test(**inputs, out=tmp_path / "one"))
    monkeypatch.setattr(f"gwas_mpi.commands.test.{limit}", value)
    assert texts(gwas_mpi.test(**inputs, out=tmp_path / "more")) == expected
    assert list(reads.values()) == [n_passes] * N_VARIANTS


def test_a_resumed_pass_tests_only_what_the_checkpoints_lack(study, model, reads, tmp_path, monkeypatch):
    inputs = {"geno": study / "g.bgen", "model": model, **CPU}
    expected = texts(gwas_mpi.test(**inputs, out=tmp_path / "whole"))
    put, columns, tested = AssociationRecords.put, PassPart.columns, []

    def put_some(records, batch, chunk, *rest):
        if (batch, chunk) == (2, 1):
            raise RuntimeError("killed")
        put(records, batch, chunk, *rest)

    monkeypatch.setattr("gwas_mpi.parallel.Ranks.n_cores", lambda _: 1)
    with monkeypatch.context() as patch:  # a pass for each batch
        patch.setattr("gwas_mpi.commands.test._fit_together", lambda *_: False)
        patch.setattr(AssociationRecords, "put", put_some)
        with pytest.raises(RuntimeError, match="killed"):
            gwas_mpi.test(**inputs, out=tmp_path / "out")
    monkeypatch.setattr(PassPart, "columns", lambda *arguments: tested.append(arguments[-1]) or columns(*arguments))
    assert texts(gwas_mpi.test(**inputs, out=tmp_path / "out")) == expected
    assert Counter(tested) == {"1": 3, "2": 4, "3": 4}
    assert list(reads.values()) == [1] * N_VARIANTS


def test_tasks_and_ranks_share_one_pass(study, model, tmp_path):
    inputs = {"geno": study / "g.bed", "model": model}
    expected = texts(gwas_mpi.test(**inputs, out=tmp_path / "whole", **CPU))
    words = ["--geno", inputs["geno"], "--model", model, "--out", tmp_path / "out", "--device", "cpu"]
    done = cli("test", *words, "--task", "1/2", ranks=2)
    assert done.returncode == 0, done.stderr
    gwas_mpi.test(**inputs, out=tmp_path / "out", task="2/2", **CPU)
    assert texts(gwas_mpi.merge(out=tmp_path / "out", **CPU)) == expected


@pytest.mark.stand_in
@pytest.mark.parametrize("name", FORMATS)
def test_a_gpu_shares_a_pass_too(study, model, reads, cuda_visible, tmp_path, monkeypatch, name):
    inputs = {"geno": study / name, "model": model, "chr": 1, "device": "cuda", "quiet": True}
    monkeypatch.setattr("gwas_mpi.commands.test.BATCH_BYTES", 1)  # it has a budget of its own
    with cuda_visible():
        shared = texts(gwas_mpi.test(**inputs, out=tmp_path / "shared"))
        assert set(reads.values()) == {1}
        monkeypatch.setattr("gwas_mpi.commands.test._SHARE_OF_GPU", 0)
        assert texts(gwas_mpi.test(**inputs, out=tmp_path / "apart")) == shared
        assert set(reads.values()) == {6}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", FORMATS)
def test_pieces_are_the_same_in_any_company(study, monkeypatch, name, seed):
    rng, files = np.random.default_rng(seed), GenotypeFiles([str(study / name)])
    monkeypatch.setattr("gwas_mpi.io.genotypes.pieces._RUN_BYTES", int(rng.integers(20_000)))
    places = files.variants.places[rng.random(N_VARIANTS) < 0.8]
    sizes = {SampleSubset(rng.random(N_SAMPLES) < share): int(rng.integers(1, 30)) for share in (1, 0.5, 0.05)}
    found = {subset: [] for subset in sizes}
    reader = PieceReader(files, lambda shape, dtype: np.full(shape, 77, dtype))
    reader.read(places, sizes, lambda subset, piece: found[subset].append(piece))
    read = files.read_dosages if files.has_dosages else files.read
    for subset, size in sizes.items():
        expected = [read(places[start : start + size], subset) for start in range(0, len(places), size)]
        np.testing.assert_equal(found[subset], expected)
