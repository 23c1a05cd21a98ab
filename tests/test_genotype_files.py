import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DOSAGE_OF_CODE, unpack, write_bed

from gwas_mpi import GwasError
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset


def dosages_in(*names):
    files = GenotypeFiles([str(name) for name in names])
    n_samples = len(files.samples)
    return DOSAGE_OF_CODE[
        unpack(files.read(np.arange(len(files.variants)), SampleSubset(np.ones(n_samples, bool))), n_samples)
    ]


@given(st.integers(1, 700), st.integers(1, 40), st.sampled_from([0.02, 0.5, 0.97, 1]), st.integers(0, 99))
def test_any_samples_and_variants_are_read_back(tmp_path, n_samples, n_variants, share, seed):
    rng = np.random.default_rng(seed)
    dosages = DOSAGE_OF_CODE[rng.integers(4, size=(n_variants, n_samples))]
    keep, index = rng.random(n_samples) < share, rng.integers(n_variants, size=n_variants)
    keep[rng.integers(n_samples)] = True
    rows = GenotypeFiles([write_bed(tmp_path / "g", dosages, [1] * n_variants)]).read(index, SampleSubset(keep))
    np.testing.assert_array_equal(DOSAGE_OF_CODE[unpack(rows, keep.sum())], dosages[index][:, keep])


def test_one_file_a_chromosome_is_read_in_natural_order(tmp_path):
    dosages = DOSAGE_OF_CODE[np.random.default_rng(0).integers(4, size=(6, 9))]
    for i, chromosome in enumerate((1, 2, 10)):
        write_bed(tmp_path / f"v1.chr{chromosome}", dosages[2 * i : 2 * i + 2], [chromosome] * 2)
    for pattern in ("v1.chr*", "v1.chr*.bed"):
        np.testing.assert_array_equal(dosages_in(tmp_path / pattern), dosages)
    np.testing.assert_array_equal(dosages_in(tmp_path / "v1.chr10", tmp_path / "v1.chr1.bim"), dosages[[4, 5, 0, 1]])


def test_a_bim_as_people_save_it(tmp_path):
    prefix = write_bed(tmp_path / "g", np.zeros((3, 2)), [1] * 3)
    (tmp_path / "g.bim").write_bytes(
        b"\xef\xbb\xbf chr1  .  0 9.9e+07 1 2\r\n\r\n01\t.\t0\t-9\t0\tACGT extra\r\n23 x 0 5 A C"
    )
    variants = GenotypeFiles([prefix]).variants
    assert variants.position.to_pylist() == [99_000_000, -9, 5]
    assert variants.ref.to_pylist() == ["2", "ACGT", "C"]
    assert variants.chromosomes[0] == ["1", "X"]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("bed", lambda data: data[:-1], r"g\.bed: 8 bytes, but 3 variants .* take 9"),
        ("bed", lambda data: b"", "not a PLINK .bed file"),
        ("bed", lambda data: data[:2] + b"\0" + data[3:], "sample-major"),
        ("bim", lambda data: data + b"1 v 0 9 A C\n", "do not belong together"),
        ("bim", lambda data: data.replace(b"2000", b"2k"), r"g\.bim, variant 2: position '2k'"),
        ("bim", lambda data: data.replace(b"2000", b"2.5"), r"g\.bim, variant 2: position 2\.5"),
        ("bim", lambda data: data.replace(b"\t3000", b""), r"g\.bim, line 3: 5 columns"),
        ("fam", lambda data: b"\n", r"g\.fam: the file is empty"),
        ("fam", lambda data: b"", r"g\.fam: the file is empty"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, suffix, damage, message):
    prefix, path = write_bed(tmp_path / "g", np.zeros((3, 5)), [1] * 3), tmp_path / f"g.{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(GwasError, match=message):
        dosages_in(prefix)


@pytest.mark.public_data
def test_public_files_with_known_answers(public):
    np.testing.assert_array_equal(
        dosages_in(public / "bed/small").T, [[1, 0, np.nan, 0], [2, 0, np.nan, 2], [0, 1, 2, 0]]
    )
    np.testing.assert_array_equal(
        dosages_in(public / "bed/some_missing").T, np.load(public / "bed/some_missing.val.npy")
    )
    simulated = dosages_in(public / "bed/plink_sim_10s_100v_10pmiss")
    assert (np.isnan(simulated).sum(), np.nansum(simulated)) == (111, 955)
    assert dosages_in(public / "regenie/example.bed").sum() == 149_712
    with pytest.raises(GwasError, match="gunzip"):
        dosages_in(public / "mice/mouse_hs1940")
