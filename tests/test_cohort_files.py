"""Genotype files as cohorts really have them: named twice, overlapping, with other samples, or damaged."""

import gzip
import shutil
import subprocess
from pathlib import Path

import bgen_files
import h5py
import numpy as np
import pgenlib
import pytest
import zstandard
from bgen_files import certain, write_probabilities
from hypothesis import given
from hypothesis import strategies as st
from support import DOSAGE_OF_CODE, cli, read_bed, read_table, write_bed, write_table, z_scores
from test_dosage_files import STEP, opened, read, write_pgen

import gwas_mpi
from gwas_mpi import GwasError

CPU = {"device": "cpu", "quiet": True}
STORED = Path(__file__).with_name("stored")


def calls(n_variants, n_samples, seed=0):
    return DOSAGE_OF_CODE[np.random.default_rng(seed).integers(4, size=(n_variants, n_samples))]


def listed(prefix, *lines):
    write_bed(prefix, calls(len(lines), 4), [1] * len(lines))
    prefix.with_suffix(".bim").write_text("\n".join(lines))
    return prefix


def test_a_file_is_read_once_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bed(tmp_path / "g", calls(3, 4), [1] * 3)
    (tmp_path / "link").symlink_to(tmp_path)
    assert len(opened(["g", tmp_path / "g.bed", "link/g.bim", "./*.bed"]).variants) == 3


@pytest.mark.parametrize(
    ("line", "is_twice"),
    [
        ("1 b 0 20 A G", True),
        ("chr1 other 0 20 g a", True),
        ("1 d 0 30 AT A", True),
        ("0 u 0 0 A G", True),
        ("1 b 0 20 T G", False),
        ("1 b 0 21 A G", False),
        ("2 b 0 20 A G", False),
        ("1 i 0 30 A AT", False),
        ("0 w 0 0 A G", False),
        ("0 . 0 0 A G", False),
    ],
)
def test_a_variant_in_two_files_stops(tmp_path, line, is_twice):
    first = ["1 a 0 10 A G", "1 a 0 10 A G", "1 b 0 20 A G", "1 d 0 30 AT A", "0 u 0 0 A G", "0 . 0 0 A G"]
    files = opened([listed(tmp_path / "a", *first), listed(tmp_path / "b", "1 z 0 15 A G", line)])
    if is_twice:
        with pytest.raises(GwasError, match=rf"a\.bed and .*b\.bed both hold the variant {line.split()[1]} at"):
            files.variants  # noqa: B018
    else:
        assert len(files.variants) == 8


def test_step_two_refuses_chunks_that_overlap_on_other_ranks(small, small_run, tmp_path):
    for suffix in (".bed", ".bim", ".fam"):
        shutil.copy(Path(small.geno[0]).with_suffix(suffix), tmp_path / f"copy{suffix}")
    inputs = ["--geno", small.geno[0], "--geno", tmp_path / "copy", "--model", small_run.model]
    done = cli("test", *inputs, "--device=cpu", "--out", tmp_path, ranks=2)
    assert done.returncode != 0
    assert "would count twice" in done.stderr


def test_a_folder_that_exists_is_no_pattern(tmp_path):
    for folder, n_variants in (("data[1]", 2), ("data1", 3)):
        (tmp_path / "run" / folder).mkdir(parents=True)
        write_bed(tmp_path / "run" / folder / "chr1", calls(n_variants, 4), [1] * n_variants)
    patterns = ("run/data[1]/chr*.bed", "r*/data[1]/chr*", "run/data[0-9]/chr*.bed")
    assert [len(opened(tmp_path / pattern).variants) for pattern in patterns] == [2, 2, 3]


@pytest.mark.parametrize(
    ("file", "name"), [("g.vcf", "g.vcf"), ("g.vcf.gz", "g"), ("c1.vcf.gz", "c*"), ("g.bcf", "g.*")]
)
def test_a_vcf_is_named(tmp_path, file, name):
    (tmp_path / file).write_text("##fileformat=VCFv4.2\n")
    with pytest.raises(GwasError, match=rf"{file}: .*VCF.*plink2 --[vb]cf FILE --make-pgen"):
        opened(tmp_path / name)


@pytest.mark.parametrize("own", ["S{}", "F_S{}"])
def test_a_sample_file_in_another_order_stops(tmp_path, own):
    block = bgen_files.random_variant(np.random.default_rng(0), [2] * 4, 2, 8, False)[0]
    geno = bgen_files.write(tmp_path / "g.bgen", [(1, 1, "v", "AG", block)], [own.format(i) for i in range(4)])

    def with_ids(*ids):
        (tmp_path / "g.sample").write_text("ID_1 ID_2\n0 0\n" + "".join(f"F {name}\n" for name in ids))
        return opened(geno).samples.iid == list(ids)

    assert with_ids("S0", "S1", "S2", "S3")
    assert with_ids("S0", "-1", "S2", "S3")  # withdrawn
    assert with_ids("d", "c", "b", "a")
    for ids in (["S0", "S2", "S1", "S3"], ["-1", "S0", "S2", "S3"]):
        with pytest.raises(GwasError, match=r"g\.sample lists the samples of .*g\.bgen in another order: its sample 2"):
            with_ids(*ids)


@given(st.integers(2, 600), st.sampled_from([0.3, 0.98, 1]), st.booleans(), st.booleans(), st.integers(0, 99))
def test_each_file_is_matched_by_id(tmp_path, n_samples, share, is_first, as_bgen, seed):
    rng = np.random.default_rng(seed)
    truth = calls(7, n_samples, seed)
    some = rng.permutation(n_samples)[: max(1, int(share * n_samples))]
    whole = write_bed(tmp_path / "a", truth[:3], [1] * 3)
    if as_bgen:
        whole = write_probabilities(tmp_path / "w.bgen", certain(truth[:3]), [1] * 3)
    part = write_bed(tmp_path / "b", truth[3:, some], [2] * 4, samples=some)
    truth[3:, np.setdiff1d(np.arange(n_samples), some)] = np.nan
    files = opened([part, whole] if is_first else [whole, part])
    order = np.array([int(name[1:]) - 1 for name in files.samples.iid])
    assert sorted(order) == list(range(n_samples))
    keep = (rng.random(n_samples) < share) | (order == 0)
    expected = np.roll(truth, 4 * is_first, axis=0)[:, order[keep]]
    np.testing.assert_array_equal(read(files, keep)[::2], [expected] * 2)


@pytest.mark.parametrize("n_kept", [1150, 600])
def test_a_file_with_fewer_samples_is_tested_as_it_is_alone(small, small_run, tmp_path, n_kept):
    dosages, chromosome = read_bed(small.geno[0])
    some = np.random.default_rng(0).permutation(1203)[:n_kept]
    rest = write_bed(tmp_path / "a", dosages[:50], chromosome[:50])
    last = write_bed(tmp_path / "b", dosages[-200:, some], chromosome[-200:], samples=some)
    together, alone = (
        gwas_mpi.test(geno=geno, model=small_run.model, traits="Y1", out=tmp_path / name, **CPU).tables["Y1"]
        for name, geno in (("together", [rest, last]), ("alone", last))
    )
    for column in ("n", "effect_allele_frequency"):
        np.testing.assert_array_equal(read_table(together)[column][50:], read_table(alone)[column])
    np.testing.assert_allclose(z_scores(together)[50:], z_scores(alone), atol=1e-3)
    np.testing.assert_allclose(z_scores(together)[:50], z_scores(small_run.tables["Y1"])[:50], atol=1e-4)


def test_a_trait_that_a_file_s_samples_lack_has_no_results_there(tmp_path):
    rng = np.random.default_rng(0)
    geno = [write_bed(tmp_path / "a", calls(3, 200), [1] * 3), write_bed(tmp_path / "b", calls(3, 100), ["Y"] * 3)]
    is_absent = np.arange(200) >= 100
    traits = {"all": rng.normal(size=200), "absent": np.where(is_absent, rng.integers(2, size=200), np.nan)}
    pheno = write_table(tmp_path / "p", traits)
    tables = gwas_mpi.test(geno=geno, pheno=pheno, no_model=True, out=tmp_path, **CPU).tables
    assert np.isfinite(z_scores(tables["all"])).all()
    assert np.isfinite(z_scores(tables["absent"])).tolist() == [True] * 3 + [False] * 3


def test_variants_that_failed_a_filter_are_tested_but_not_modelled(small, tmp_path):
    dosages, chromosome = (column[::9] for column in read_bed(small.geno[0]))
    verdicts = np.resize(["PASS", ".", "LowQual", "PASS;GENOTYPED", "IMPUTED;q10"], len(dosages))
    geno = write_pgen(tmp_path / "g", dosages)
    rows = "".join(f"{c} {j + 1} v{j} G A {verdicts[j]}\n" for j, c in enumerate(chromosome))
    (tmp_path / "g.pvar").write_text("#CHROM POS ID REF ALT FILTER\n" + rows)
    passed = np.flatnonzero(~np.isin(verdicts, ["LowQual", "IMPUTED;q10"]))
    for name, own in (("pgen", geno), ("store", gwas_mpi.convert(geno=geno, out=tmp_path / "s", **CPU))):
        out = tmp_path / name
        result = gwas_mpi.run(geno=own, pheno=small.pheno, traits="Y1", model_maf=0, no_report=True, out=out, **CPU)
        assert read_table(out / "Y1.pgs.tsv.gz")["rsid"].tolist() == [f"v{j}" for j in passed]
        assert len(read_table(result.tables["Y1"])["rsid"]) == len(dosages)
        assert f"{len(passed)} variants that pass the FILTER" in (out / "run.log").read_text()


@pytest.mark.parametrize("has_dosages", [False, True])
def test_a_pgen_with_its_header_in_a_pgi(tmp_path, has_dosages):
    truth = np.random.default_rng(0).uniform(0, 2, (9, 301)).round(3 * has_dosages)
    write_pgen(tmp_path / "g", truth)
    data = (tmp_path / "g.pgen").read_bytes()
    # As the specification has it: the header moves, and the only block then starts after the .pgen's three bytes.
    start = int.from_bytes(data[12:20], "little")
    (tmp_path / "g.pgen").write_bytes(b"\x6c\x1b\x20" + data[start:])
    with pytest.raises(GwasError, match=r"g\.pgen\.pgi: no such file"):
        opened(tmp_path / "g")
    (tmp_path / "g.pgen.pgi").write_bytes(b"\x6c\x1b\x30" + data[3:12] + (3).to_bytes(8, "little") + data[20:start])
    assert pgenlib.PgenReader(bytes(tmp_path / "g.pgen")).get_variant_ct() == 9
    files = opened(tmp_path / "g")
    assert files.has_dosages == has_dosages
    np.testing.assert_allclose(read(files)[0], truth, atol=STEP + 2**-15)


@pytest.mark.needs("plink2")
def test_lists_of_variants_as_plink2_takes_them(tmp_path):
    truth = calls(6, 9)
    geno = write_bed(tmp_path / "g", truth, [1] * 6)
    expected = opened(geno).variants.columns
    plink2 = ["plink2", "--silent", "--memory", "640"]
    subprocess.run([*plink2, "--bfile", geno, "--make-bed", "vzs", "--out", tmp_path / "z"], check=True)
    subprocess.run([*plink2, "--bfile", geno, "--make-bpgen", "vzs", "--out", tmp_path / "b"], check=True)
    subprocess.run([*plink2, "--bfile", geno, "--make-pgen", "--out", tmp_path / "p"], check=True)
    (tmp_path / "p.pvar").write_text("".join(f"1 v{j} {1000 * (j + 1)} A G\n" for j in range(6)))
    subprocess.run([*plink2, "--pfile", tmp_path / "p", "--make-bed", "--out", tmp_path / "back"], check=True)
    for name in ("z", "z.bim.zst", "b", "p", "back"):
        files = opened(tmp_path / name)
        assert files.variants.columns == expected
        np.testing.assert_array_equal(read(files)[2], truth)


def test_compressed_companions(tmp_path):
    geno = write_bed(tmp_path / "g", calls(3, 5), [1] * 3)
    for suffix, packing, compress in ((".bim", ".zst", zstandard.compress), (".fam", ".gz", gzip.compress)):
        Path(geno + suffix + packing).write_bytes(compress(Path(geno + suffix).read_bytes()))
        Path(geno + suffix).unlink()
    np.testing.assert_array_equal(read(opened(geno))[2], calls(3, 5))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    return gwas_mpi.convert(geno=write_bed(folder / "g", calls(300, 512), [1] * 300), out=folder, **CPU)


@given(st.sampled_from(["codes", "checksums", "position", "rsid"]), st.floats(0, 0.99), st.sampled_from([1, 9, 4096]))
def test_damage_anywhere_in_a_store_s_data_is_found(store, tmp_path, name, where, n_bytes):
    with h5py.File(store) as file:
        start = file[name].id.get_offset() or file[name].id.get_chunk_info(0).byte_offset
        at = start + int(where * file[name].nbytes)
        n_bytes = min(n_bytes, start + file[name].nbytes - at)
    data = bytearray(store.read_bytes())
    data[at : at + n_bytes] = bytes(n_bytes) if any(data[at : at + n_bytes]) else b"\1" * n_bytes
    (tmp_path / "g.h5").write_bytes(data)
    with pytest.raises(GwasError, match=r"g\.h5: damaged"):
        read(opened(tmp_path / "g.h5"))


def test_the_stored_sample_of_version_2_opens_whole():
    files = opened(STORED / "genotypes-v2")
    nan = np.nan
    np.testing.assert_array_equal(read(files)[2], [[0, 1, 2, nan, 1], [2, 2, 1, 0, 0], [0, 1, 2, 2, nan]])
    assert files.variants.chromosomes[0] == ["1", "23", "X"]
    assert files.variants.failed.to_pylist() == [0, 1, 0]
    assert files.declared.n_autosomes == 26
    assert (files.samples.male.nonzero()[0].tolist(), files.samples.female.nonzero()[0].tolist()) == ([0, 2], [1, 3])


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_files_that_the_user_has_open_in_h5py_are_read(tmp_path, mode):
    folder = shutil.copytree(STORED / "v1", tmp_path / "v1")
    closed = gwas_mpi.test(model=folder, geno=folder, traits="Y1", out=tmp_path / "closed", **CPU).tables["Y1"]
    with h5py.File(folder / "model.h5", mode) as model, h5py.File(folder / "genotypes.h5", mode):
        found = gwas_mpi.test(model=folder, geno=folder, traits="Y1", out=tmp_path, **CPU).tables["Y1"]
        assert model.attrs["version"] == 1
    np.testing.assert_array_equal(z_scores(found), z_scores(closed))
