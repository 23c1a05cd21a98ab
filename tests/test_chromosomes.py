"""What a chromosome's name means, in the files and to a model; and the sex of the samples on X."""

import shutil
import subprocess

import h5py
import numpy as np
import pytest
from bgen_files import certain, write_probabilities
from hypothesis import given
from hypothesis import strategies as st
from support import cli, read_table, write_bed, write_table, z_scores
from test_dosage_files import opened, read

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.io.tables.chromosomes import HUMAN, MORE_AUTOSOMES, ChromosomeSet, plain

CPU = {"device": "cpu", "quiet": True, "overwrite": True}
N = 400
MALE = np.arange(N) % 2 == 0


def diploid(n_variants, seed=0):
    rng = np.random.default_rng(seed)
    return rng.binomial(2, rng.uniform(0.15, 0.85, (n_variants, 1)), (n_variants, N)).astype(float)


def on_x(n_variants, seed=0):
    rng = np.random.default_rng(seed)
    first, second = rng.random((2, n_variants, N)) < rng.uniform(0.05, 0.95, (n_variants, 1))
    return first + np.where(MALE, first, second).astype(float)


def with_sex(prefix, codes=2 - MALE):
    with open(f"{prefix}.fam", "w") as file:  # noqa: PTH123
        file.writelines(f"0 S{i + 1} 0 0 {code} -9\n" for i, code in enumerate(codes))
    return prefix


def plain_test(folder, geno, **options):
    pheno = write_table(folder / "p", {"y": np.random.default_rng(5).standard_normal(N) + MALE})
    return read_table(
        gwas_mpi.test(geno=geno, pheno=pheno, no_model=True, out=folder / "o", **CPU | options).tables["y"]
    )


class Study:
    """Four chromosomes of 40 variants, with a strong effect on the first."""

    def __init__(self, folder, names):
        self.folder, self.dosages = folder, diploid(160)
        y = 0.8 * self.dosages[3] + np.random.default_rng(1).standard_normal(N)
        self.geno = write_bed(folder / "g", self.dosages, np.repeat(names, 40))
        self.model = gwas_mpi.fit(
            geno=self.geno, pheno=write_table(folder / "p", {"y": y}), out=folder / "m", **CPU
        ).model
        self.z = self.first_as(names[0])

    def test(self, geno, model=None):
        return gwas_mpi.test(geno=geno, model=model or self.model, out=self.folder / "t", **CPU).tables["y"]

    def first_as(self, name, ids=None, model=None):
        return z_scores(self.test(write_bed(self.folder / "h", self.dosages[:40], [name] * 40, names=ids), model))

    def without_weights(self):
        return shutil.copy(self.model, self.folder / "alone.h5")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("study"), ["1", "2", "3", "X"])


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("1", "01 chr1 Chr01 chr_1 chromosome1 1.0 NC_000001.10 NC_000001.11 CM000663.2 NC_060925.1"),
        ("22", "NC_000022.11 CM000684.2 NC_060946.1"),
        ("X", "x chrX 0X 23 chr23 NC_000023.11 CM000685.2"),
        ("Y", "0Y 24 NC_000024.10 CM000686.2 NC_060948.1"),
        ("XY", "25 chrXY"),
        ("MT", "M chrM 0M 26 NC_012920.1"),
        ("0", "00 chr0"),
    ],
)
def test_known_spellings_are_one_name(name, spellings):
    assert {HUMAN.canonical(spelling) for spelling in spellings.split()} == {name}
    assert plain("NW_003.1") != plain("NW_003.2")


@pytest.mark.parametrize(
    ("species", "spelling", "modelled", "expected"),
    [
        (HUMAN, "Y", "1 24 25 26", "24"),  # an earlier release's model
        (HUMAN, "PAR1", "1 X 25", "25"),
        (HUMAN, "25", "1 X", "X"),
        (HUMAN, "Y", "1 X", None),
        (HUMAN, "23", "23 X", "23"),  # a sheep's, in a file of its own
        (HUMAN, "X", "23 29", None),
        (MORE_AUTOSOMES, "X", "23 26", None),
        (MORE_AUTOSOMES, "23", "1 X", "X"),
        (ChromosomeSet(29), "X", "23 30", "30"),
    ],
)
def test_the_chromosome_that_is_left_out(species, spelling, modelled, expected):
    assert species.find_modelled(spelling, modelled.split()) == expected


def test_another_spelling_keeps_the_hit(study):
    assert study.z[3] ** 2 > 50
    np.testing.assert_array_equal(study.first_as("NC_000001.11"), study.z)


@pytest.mark.parametrize("name", ["0", "Hs1", "scaffold_1"])
def test_an_unknown_name_with_the_model_s_variants_stops(study, name):
    with pytest.raises(GwasError, match=f"v0 is on chromosome {name} in the genotypes, but on 1 in the model"):
        study.first_as(name)
    with pytest.raises(GwasError, match="has the positions and alleles of the model's variants on 1"):
        study.first_as(name, ids=["."] * 40)
    geno = write_bed(study.folder / "h", study.dosages[:40], [name] * 40)
    for command, options in ((gwas_mpi.finemap, {"region": f"{name}:1-9000"}), (gwas_mpi.permute, {})):
        with pytest.raises(GwasError, match="in the model, so its signal would be lost"):
            command(geno=geno, model=study.model, out=study.folder / "f", **options, **CPU)


def test_without_the_weights_a_doubtful_name_stops(study):
    for name in ("0", "Hs1"):
        with pytest.raises(GwasError, match=f"no chromosome {name}, which may be its 1, 2, 3, X"):
            study.first_as(name, model=study.without_weights())


def test_a_new_chromosome_gets_the_whole_genome_prediction(study):
    found = []
    for model in (study.model, study.without_weights()):
        for name in ("7", "Y", "chrUn_KI270302v1", "scaffold_9"):
            geno = write_bed(study.folder / "n", diploid(5, seed=7), [name] * 5)
            (study.folder / "n.bim").write_text("".join(f"{name} new{j} 0 {77 + j} A G\n" for j in range(5)))
            found.append(z_scores(study.test(geno, model)))
        (study.folder / "n.bim").write_text("".join(f"0 new{j} 0 0 A G\n" for j in range(5)))
        found.append(z_scores(study.test([study.geno, geno], model))[:5])
    np.testing.assert_allclose(found, [found[0]] * 10, atol=1e-4)


def test_another_species_number_for_x_is_not_taken_for_new(tmp_path):
    cattle = Study(tmp_path, ["30", "1", "23", "29"])
    with pytest.raises(GwasError, match="on chromosome X in the genotypes, but on 30 in the model"):
        cattle.first_as("X")
    with pytest.raises(GwasError, match="no chromosome X, which may be its 30"):
        cattle.first_as("X", model=cattle.without_weights())


def test_human_numbers_for_y_xy_and_mt_stay_out_of_the_model(tmp_path):
    human = Study(tmp_path, ["24", "1", "2", "25"])
    with h5py.File(human.model) as model:
        assert model["groups/0/chromosomes"][:].tobytes() == b"1\n2\n"
    assert human.z[3] ** 2 > 50
    np.testing.assert_array_equal(human.first_as("Y"), human.z)


def assert_sheep(folder, geno):
    """26 autosomes of 10 variants."""
    table = plain_test(folder, geno, chr="23")
    assert table["chromosome"].tolist() == [23] * 10
    as_first = plain_test(folder, write_bed(folder / "first", diploid(260)[220:230], [1] * 10))
    np.testing.assert_allclose(table["beta"], as_first["beta"], atol=1e-5)  # so sex is no covariate
    assert opened(geno).variants.chromosomes[0] == [str(number) for number in range(1, 27)]
    with pytest.raises(GwasError, match="no chromosome X"):
        plain_test(folder, geno, chr="X")
    with pytest.raises(GwasError, match="numbers chromosomes as in humans"):
        plain_test(folder, geno, format="ssf")


@pytest.mark.parametrize("sex", [2 - MALE, [0] * N])
def test_sheep_are_known_by_their_genotypes(tmp_path, sex):
    assert_sheep(tmp_path, with_sex(write_bed(tmp_path / "g", diploid(260), np.repeat(range(1, 27), 10)), sex))


@pytest.mark.needs("plink2")
def test_a_declared_chromosome_set_is_read_and_stored(tmp_path):
    dosages = np.vstack([on_x(10), on_x(10, seed=1)])
    geno = with_sex(write_bed(tmp_path / "g", dosages, np.repeat([23, 27], 10)))
    options = ["--sheep", "--output-chr", "26", "--make-pgen", "--silent", "--memory", "640"]
    subprocess.run(["plink2", "--bfile", geno, *options, "--out", tmp_path / "s"], check=True)
    for own in (tmp_path / "s.pgen", gwas_mpi.convert(geno=tmp_path / "s.pgen", out=tmp_path, **CPU)):
        assert plain_test(tmp_path, own, chr="X")["chromosome"].tolist() == ["X"] * 10
        assert plain_test(tmp_path, own, chr="23")["rsid"].tolist() == [f"v{j}" for j in range(10)]
    pvar = tmp_path / "s.pvar"
    pvar.write_text(pvar.read_text().replace("Ct=26", "Ct=29"))
    with pytest.raises(GwasError, match=r"numbers of autosomes: 26 in .*genotypes\.h5 and 29 in"):
        opened([own, tmp_path / "s.pgen"])


def test_x_takes_its_pseudoautosomal_parts(tmp_path):
    names = ["1", "PAR1", "X", "PAR2", "Y", "XY"]
    geno = write_bed(tmp_path / "g", diploid(6), names)
    for asked in ("23", "X", "chrX"):
        assert plain_test(tmp_path, geno, chr=asked)["chromosome"].tolist() == ["PAR1", "X", "PAR2", "XY"]
    assert plain_test(tmp_path, geno, chr="PAR2,24")["chromosome"].tolist() == ["PAR2", "Y"]
    assert plain_test(tmp_path, write_bed(tmp_path / "g", diploid(2), [1, 25]), chr="X")["rsid"].tolist() == ["v1"]


def test_files_that_spell_a_chromosome_differently_give_one_spelling(tmp_path):
    dosages = np.vstack([diploid(20), on_x(20)])
    for name, spellings, first in (("a", ["chr1", "23"], 0), ("b", ["01", "X"], 1)):
        rows = range(first, 40, 2)
        with_sex(write_bed(tmp_path / name, dosages[rows], [1] * 20))
        (tmp_path / f"{name}.bim").write_text("".join(f"{spellings[j // 20]} v{j} 0 {j + 1} A G\n" for j in rows))
    expected = plain_test(tmp_path, with_sex(write_bed(tmp_path / "whole", dosages, np.repeat(["1", "X"], 20))))
    assert opened(tmp_path / "[ab].bed").variants.spellings[0] == ["1", "X"]
    arguments = ["--geno", tmp_path / "[ab].bed", "--pheno", tmp_path / "p", "--no-model", "--device=cpu"]
    done = cli("test", *arguments, "--out", tmp_path / "two", ranks=2)
    assert done.returncode == 0, done.stderr
    for column, values in read_table(tmp_path / "two/y.assoc.tsv.gz").items():
        assert column == "base_pair_location" or values.tolist() == expected[column].tolist()


@given(st.sampled_from(["X", "23"]), st.sampled_from([0, 0.5, 1]), st.booleans(), st.integers(0, 99))
def test_males_coded_as_one_allele_are_doubled(tmp_path, name, share_of_ref, as_bgen, seed):
    rng = np.random.default_rng(seed)
    truth = np.vstack([on_x(60, seed), diploid(10, seed)])
    truth[0], truth[1] = 2, 0
    truth[rng.random(truth.shape) < 0.02] = np.nan
    coded = truth.copy()
    coded[:60, MALE] = truth[:60, MALE] / 2 + (rng.random((60, 1)) < share_of_ref)
    order = rng.permutation(70)
    names = np.where(order < 60, name, "2")
    geno = with_sex(write_bed(tmp_path / "g", coded[order], names))
    if as_bgen:
        geno = write_probabilities(tmp_path / "b.bgen", certain(coded[order]), names)
        rows = "".join(f"0 S{i + 1} {2 - male}\n" for i, male in enumerate(MALE))
        (tmp_path / "b.sample").write_text("ID_1 ID_2 sex\n0 0 D\n" + rows)
    dosages, hets, calls = read(opened(geno))
    np.testing.assert_array_equal([dosages, calls], [truth[order]] * 2)
    np.testing.assert_array_equal(hets == 1, truth[order] == 1)


@given(st.integers(1, 60), st.integers(0, 30), st.sampled_from([0.03, 0.3, 1]), st.integers(0, 99))
def test_other_males_are_read_as_they_are(tmp_path, n_pseudoautosomal, n_haploid, scale, seed):
    rng = np.random.default_rng(seed)
    both = rng.binomial(2, scale * rng.uniform(0, 0.5, (n_pseudoautosomal, 1)), (n_pseudoautosomal, N))
    truth = np.vstack([both, on_x(n_haploid, seed)])
    geno = with_sex(write_bed(tmp_path / "g", truth, ["X"] * len(truth)))
    np.testing.assert_array_equal(read(opened(geno))[2], truth)


def test_both_codings_of_males_give_one_table(tmp_path):
    truth, names = np.vstack([on_x(60), diploid(3)]), [23] * 60 + [25] * 3
    expected = plain_test(tmp_path, with_sex(write_bed(tmp_path / "g", truth, names)))
    truth[:60, MALE] /= 2
    found = plain_test(tmp_path, with_sex(write_bed(tmp_path / "h", truth, names)))
    for column in ("beta", "effect_allele_frequency"):
        np.testing.assert_array_equal(found[column], expected[column])


@pytest.mark.parametrize("n_pseudoautosomal", [3, 60])
def test_one_allele_is_ambiguous_where_x_has_pseudoautosomal_variants(tmp_path, n_pseudoautosomal):
    coded = np.vstack([on_x(60) / (1 + MALE), diploid(n_pseudoautosomal)])
    with pytest.raises(GwasError, match=r"coded 0/1 .* two copies at position 6.000.* --split-par"):
        plain_test(tmp_path, with_sex(write_bed(tmp_path / "g", coded, [23] * len(coded))))


def test_sex_comes_from_any_file(tmp_path):
    first, x = write_bed(tmp_path / "a", diploid(5), [1] * 5), with_sex(write_bed(tmp_path / "x", on_x(5), ["X"] * 5))
    np.testing.assert_array_equal(plain_test(tmp_path, [first, x])["beta"], plain_test(tmp_path, [x, first])["beta"])
    assert opened([first, x]).samples.male.tolist() == MALE.tolist()
    with_sex(first, [0, 0, 2, *[0] * (N - 3)])
    with pytest.raises(GwasError, match=r"S3 is male in .*x\.fam, but female in .*a\.fam"):
        opened([first, x])
