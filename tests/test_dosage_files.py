"""The BGEN and PGEN readers, against known answers, bgen-reader and files written from the specification."""

import shutil
import sys

import bgen_files
import numpy as np
import pgenlib
import pytest
import zstandard
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import DOSAGE_OF_CODE, unpack

from gwas_mpi import GwasError
from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.options.common import Genotypes

STEP = 0.51 / LEVEL


def opened(path, **options):
    return GenotypeFiles.of(Genotypes(geno=path, **options))


def read(files, keep=None):
    """Dosages, chances of a heterozygote, and hard calls."""
    keep, index = np.ones(len(files.samples), bool) if keep is None else keep, np.arange(len(files.variants))
    found, n = files.read_dosages(index, SampleSubset(keep)), keep.sum()
    assert not found.levels[:, n:].any()
    assert found.any_missing or (found.levels >= 0).all()
    dosages, hets = (np.where(found.levels < 0, np.nan, plane / LEVEL)[:, :n] for plane in found[:2])
    return dosages, hets, DOSAGE_OF_CODE[unpack(files.read(index, SampleSubset(keep)), n)]


LAYOUTS = st.tuples(
    st.integers(2, 4),
    st.sampled_from([1, 3, 8, 8, 13, 16, 32]),
    st.booleans(),
    st.sampled_from([(2,), (1, 2), (1, 2, 3)]),
)


@given(st.lists(LAYOUTS, min_size=1, max_size=5), st.integers(1, 70), st.integers(0, 2), st.booleans())
@example(
    [(2, bits, phased, ploidy) for bits in (8, 16) for phased in (0, 1) for ploidy in ((2,), (1, 2))], 67, 1, False
)
def test_any_bgen_layout_is_decoded(tmp_path, layouts, n_samples, compression, ref_last):
    rng, variants, expected = np.random.default_rng(n_samples), [], []
    for j, (n_alleles, n_bits, phased, ploidies) in enumerate(layouts):
        data, *truth = bgen_files.random_variant(rng, rng.choice(ploidies, n_samples), n_alleles, n_bits, phased)
        variants.append(("1", j, f"rs{j}", ["A", "C" * 700, "G", "T"][:n_alleles], data))
        expected += [(variants[-1][3][a], truth[0][a], truth[1][a]) for a in range(not ref_last, n_alleles - ref_last)]
    files = opened(
        bgen_files.write(tmp_path / "g.bgen", variants, list(map(str, range(n_samples))), compression),
        ref_last=ref_last,
    )
    keep = (rng.random(n_samples) < 0.7) | (np.arange(n_samples) == 0)
    (dosages, hets, calls), (alts, *truth) = read(files, keep), zip(*expected, strict=True)
    assert files.variants.alt.to_pylist() == list(alts)
    np.testing.assert_allclose([dosages, hets], np.array(truth)[..., keep], atol=STEP)
    np.testing.assert_allclose(calls, dosages, atol=0.5)


@settings(max_examples=300)
@given(st.integers(0, 2), st.floats(0, 1, exclude_max=True), st.sampled_from([None, 1, 8, 128, 255]))
def test_a_damaged_bgen_is_read_within_bounds_or_named(tmp_path, compression, where, flip):
    rng = np.random.default_rng(0)
    blocks = [bgen_files.random_variant(rng, [2] * 3, *layout)[0] for layout in ((2, 8, 0), (3, 5, 1), (2, 16, 0))]
    variants = [("1", j, "v", "ACG"[: 2 + j % 2], data) for j, data in enumerate(blocks)]
    data = bytearray(bgen_files.write(tmp_path / "g.bgen", variants, "abc", compression).read_bytes())
    at = int(where * len(data))
    data[at:] = b"" if flip is None else bytes([data[at] ^ flip]) + data[at + 1 :]
    (tmp_path / "g.bgen").write_bytes(data)
    try:
        outcome = read(opened(tmp_path / "g.bgen"))[0]
    except GwasError as error:
        outcome = str(error)
    assert "g.bgen" in outcome if isinstance(outcome, str) else flip and not (outcome > 2).any()


def gen_truth(public):
    rows = [line.split() for line in (public / "bgen/example.gen").read_text().splitlines()]
    triples = np.array([row[6:] for row in rows], float).reshape(len(rows), -1, 3)
    total = triples.sum(axis=2)
    return [row[2] for row in rows], triples @ [0, 1, 2] / np.where(total > 0, total, np.nan)


@pytest.mark.public_data
@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("1bits", 0.83),
        ("3bits", 0.15),
        ("8bits", 4e-3),
        ("10bits", 1e-3),
        ("16bits", 2e-5),
        ("32bits", 1e-7),
        ("16bits.zstd", 2e-5),
        ("v11", 7e-5),
    ],
)
def test_the_reference_bgen_examples(public, name, error):
    files, (rsids, truth) = (
        opened(public / f"bgen/example.{name}.bgen", sample=public / "bgen/example.sample"),
        gen_truth(public),
    )
    assert (files.variants.rsid.to_pylist(), files.variants.chromosomes[0]) == (rsids, ["1"])
    assert files.samples.iid[-1] == "sample_500"
    np.testing.assert_allclose(read(files)[0], truth, atol=error + STEP)


@pytest.mark.public_data
def test_phased_polyploid_and_multiallelic_examples(public):
    assert read(opened(public / "bgen/haplotypes"))[0].tolist() == [
        [0, 1, 1, 2],
        [1, 1, 2, 0],
        [1, 2, 0, 1],
        [2, 0, 1, 1],
    ]
    expected, alts = [], []
    for row in (line.split() for line in (public / "bgen/complex.vcf").read_text().splitlines() if line[0] != "#"):
        calls = [np.array(cell.split(":")[0].replace("|", "/").split("/"), int) for cell in row[9:]]
        alts += row[4].split(",")
        expected += [[2 * np.mean(call == a + 1) for call in calls] for a in range(row[4].count(",") + 1)]
    for name in ("complex", "complex.8bits"):
        files = opened(public / f"bgen/{name}.bgen")
        assert files.variants.alt.to_pylist() == alts
        np.testing.assert_allclose(read(files)[0], expected, atol=STEP)


if sys.version_info < (3, 13):  # bgen-reader has no wheel after that

    def test_bgen_reader_agrees(tmp_path):
        from bgen_reader import open_bgen

        rng = np.random.default_rng(0)
        variants = [("1", n, "v", "AG", bgen_files.random_variant(rng, [2] * 50, 2, n, 0)[0]) for n in range(1, 33)]
        path = bgen_files.write(tmp_path / "g.bgen", variants, list(map(str, range(50))), compression=2)
        with open_bgen(path, metadata_filepath=tmp_path / "index", allow_complex=True, verbose=False) as oracle:
            probabilities = oracle.read().copy().transpose(1, 0, 2)
        np.testing.assert_allclose(
            read(opened(path))[:2], [probabilities @ [0, 1, 2], probabilities[..., 1]], atol=STEP
        )


@pytest.mark.public_data
def test_one_cohort_in_every_format(public):
    for stem, others in (("example", ["example.pgen", "example.bgen"]), ("example_3chr", ["example_3chr_zstd.bgen"])):
        bed = opened(public / "regenie" / stem)
        sample = public / "regenie/example_3chr.sample" if "3chr" in stem else None
        for files in (opened(public / "regenie" / name, ref_last=True, sample=sample) for name in others):
            assert (files.variants.alt, files.variants.position) == (bed.variants.alt, bed.variants.position)
            assert bed.samples.find_in(files.samples).tolist() == list(range(500))
            np.testing.assert_array_equal(read(files), read(bed))
    assert len(opened(public / "regenie/example_3chr.*").variants) == 500


@pytest.mark.public_data
def test_a_stale_index_is_ignored_and_a_broken_one_named(public, tmp_path):
    shutil.copy(public / "bgen/example.8bits.bgen", tmp_path / "g.bgen")
    shutil.copy(public / "bgen/example.16bits.bgen.bgi", tmp_path / "g.bgen.bgi")
    np.testing.assert_allclose(read(opened(tmp_path / "g"))[0], gen_truth(public)[1], atol=4e-3)
    assert len(list(tmp_path.iterdir())) == 2
    (tmp_path / "g.bgen.bgi").write_bytes(b"no database" * 20)
    with pytest.raises(GwasError, match=r"g\.bgen\.bgi: damaged"):
        read(opened(tmp_path / "g"))
    with pytest.raises(GwasError, match=r"complex\.sample: 6 lines, but g\.bgen needs .* 500 samples"):
        opened(tmp_path / "g", sample=public / "bgen/complex.sample")
    with pytest.raises(GwasError, match="no sample IDs; name its"):
        opened(public / "bgen/example.v11.bgen")


@pytest.mark.public_data
def test_pgen_of_1000_genomes(public):
    files = opened(public / "pgen/chr21_phase3_start")
    dosages, _, calls = read(files)
    first = files.variants.places["allele"] == 1
    assert (first.sum(), calls[first].sum(), files.has_dosages) == (485, 59_781, False)
    assert len(set(files.variants.places["record"][~first])) == 3
    assert calls[~first].any(axis=1).all()
    np.testing.assert_array_equal(dosages, calls)
    files = opened(public / "pgen/all_ploidy")
    calls, record = read(files)[2], files.variants.places["record"]
    first = calls[files.variants.places["allele"] == 1]
    assert (np.nansum(first), np.isnan(first).sum(), files.samples.male[:2].tolist()) == (77_168, 17_895, [True, False])
    lines = zstandard.open(public / "pgen/plink2_test.raw.want.zst", "rt").read().splitlines()[1:]
    ref = np.array([line.replace("NA", "nan").split("\t")[6:] for line in lines], float).T
    on_par = files.variants.chromosomes[1] == 0
    np.testing.assert_array_equal(
        np.add.reduceat(calls[on_par], np.unique(record[on_par], return_index=True)[1]),
        2 - ref[: record[on_par].max() + 1],
    )


def write_pgen(prefix, dosages):
    with pgenlib.PgenWriter(
        f"{prefix}.pgen".encode(), dosages.shape[1], len(dosages), False, dosage_present=True
    ) as file:
        file.append_dosages_batch(np.nan_to_num(dosages, nan=-9))
    rows = "".join(f"1\t{j + 1}\tv{j}\tG\tA\t.\n" for j in range(len(dosages)))
    prefix.with_suffix(".pvar").write_text("##source=x y\n#CHROM\tPOS\tID\tREF\tALT\tINFO\n" + rows)
    prefix.with_suffix(".psam").write_text("#IID\n" + "".join(f"S{i + 1}\n" for i in range(dosages.shape[1])))
    return prefix


def test_pgen_dosages_and_damage(tmp_path):
    truth = np.random.default_rng(0).uniform(0, 2, (9, 301))
    truth[truth < 0.1] = np.nan
    files = opened(write_pgen(tmp_path / "g", truth))
    dosages, _, calls = read(files)
    assert files.has_dosages
    np.testing.assert_allclose(dosages, truth, atol=STEP + 2**-15)
    np.testing.assert_allclose(calls, truth, atol=0.501)
    for suffix, damage, message in [
        (".pgen", lambda data: data[:-50], r"g\.pgen: truncated or damaged"),
        (".pgen", lambda data: data[:20], r"g\.pgen: truncated or damaged"),
        (".pgen", lambda data: b"", "not a PLINK 2"),
        (".pvar", lambda data: data + b"1 10 v G A\n", r"9 variants, but g\.pvar lists 10"),
        (".pvar", lambda data: data.replace(b"POS", b"BP"), "no column POS"),
        (".psam", lambda data: data + b"S0\n", r"301 samples, but g\.psam lists 302"),
    ]:
        path = write_pgen(tmp_path / "g", truth).with_suffix(suffix)
        path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(GwasError, match=message):
            opened(tmp_path / "g").variants  # noqa: B018
