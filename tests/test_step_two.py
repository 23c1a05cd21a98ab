"""What `test` makes of dosages, sex chromosomes, codings and conditions, and the layouts that it writes."""

import gzip
import hashlib
import json
import resource
import subprocess

import numpy as np
import pytest
import reference
from bgen_files import certain, write_probabilities
from scipy import stats
from support import read_bed, read_table, run, value_columns, write_bed, write_table, z_scores

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.assoc.base import AssociationOptions
from gwas_mpi.assoc.columns import GenotypeCoding
from gwas_mpi.assoc.linear import LinearTest
from gwas_mpi.assoc.logistic import LogisticTest
from gwas_mpi.assoc.weighted import WeightedTest
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.null_model import LocoOffset
from gwas_mpi.core.traits import Trait
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results import reading
from gwas_mpi.io.results.associations import association_files

CPU = {"device": "cpu", "quiet": True}


def plain(folder, geno, traits, covariates=None, **options):
    tables = {"pheno": write_table(folder / "p", traits), "covar": covariates and write_table(folder / "c", covariates)}
    result = gwas_mpi.test(no_model=True, geno=geno, **tables, out=folder / "out", overwrite=True, **CPU, **options)
    return read_table(result.tables["y"])


def least_squares(dosages, y, covariates=()):
    """beta, its standard error and p, with missing dosages at their mean."""
    kept, found = ~np.isnan(y), []
    for x in reference.centred(dosages[:, kept]):
        design = np.vstack([x, np.ones(kept.sum()), *(c[kept] for c in covariates)])
        beta, dof = np.linalg.lstsq(design.T, y[kept])[0], kept.sum() - len(design)
        error = np.sqrt(((y[kept] - beta @ design) ** 2).sum() / dof * np.linalg.inv(design @ design.T)[0, 0])
        found.append((beta[0], error, 2 * stats.t.sf(abs(beta[0] / error), dof)))
    return np.array(found).T


def assert_least_squares(table, *arguments, rows=slice(None)):
    beta, error, _ = least_squares(*arguments)
    np.testing.assert_allclose((table["beta"][rows] - beta) / error, 0, atol=2e-3)
    np.testing.assert_allclose(table["standard_error"][rows], error, rtol=1e-3)


def uncertain(rng, n_variants, n_samples):
    frequency = rng.uniform(0.1, 0.9, (n_variants, 1))
    called = certain(rng.binomial(2, frequency, (n_variants, n_samples)).astype(float))
    noise = np.linspace(0.01, 0.9, n_variants)[:, None, None]
    counts = np.floor(255 * ((1 - noise) * called + noise * stats.binom.pmf(np.arange(3), 2, frequency)[:, None]))
    counts[..., 2] = 255 - counts[..., :2].sum(axis=2)
    counts[rng.random((n_variants, n_samples)) < 0.03] = np.nan
    return counts / 255


@pytest.mark.parametrize(("backend", "sparse_share"), [("cpu", 1), ("cpu", 0), ("cuda", 0)], indirect=["backend"])
def test_dosages_of_hard_calls_give_their_results_in_every_test(backend, sparse_share, tmp_path):
    backend.sparse_share = sparse_share
    rng, n = np.random.default_rng(0), 2100
    dosages = rng.binomial(2, np.array([0.002, 0.01, 0.3, 0.7, 0.99, 0] * 2)[:, None], (12, n)).astype(float)
    dosages[:6][rng.random((6, n)) < 0.03] = np.nan
    covariates, y = np.vstack([rng.standard_normal(n), rng.random(n) < 0.3]), rng.standard_normal((2, n))
    y += np.nan_to_num(dosages[[0, 1, 2, 4]] - [[0], [0], [0], [2]]).T @ [2, 1, 0.5, 1]
    y[1, :300] = np.nan
    amounts, cases = (
        [Trait("y", row, family) for row in rows] for family, rows in ((GAUSSIAN, y), (BINOMIAL, (y > 2) + 0 * y))
    )
    files, everyone = GenotypeFiles([write_bed(tmp_path / "g", dosages, [1] * 12)]), SampleSubset(np.ones(n, bool))
    nobody, weights = Kinship(np.ones(n), np.zeros((0, 2), int), np.zeros(0)), rng.lognormal(size=n)
    for kind, traits, more in (
        (LinearTest, amounts, ()),
        (LogisticTest, cases, ()),
        (WeightedTest, amounts, (weights, nobody)),
    ):
        found = []
        for read in (files.read, files.read_dosages):
            test = kind(backend, traits, AssociationOptions(GenotypeCoding(dosages=read == files.read_dosages)), *more)
            test.set_covariates(covariates)
            test.set_offsets([LocoOffset(np.zeros(n), 1.0, 1.0)] * 2)
            found.append(test.run(read(np.arange(12), everyone)))
        for hard, soft in zip(*found, strict=True):
            np.testing.assert_allclose(soft.beta / hard.standard_error, hard.beta / hard.standard_error, atol=2e-3)
            np.testing.assert_allclose(soft.standard_error, hard.standard_error, rtol=1e-3)
            np.testing.assert_allclose(
                [soft.frequency, soft.n, soft.minor_count], [hard.frequency, hard.n, hard.minor_count]
            )
            assert kind is not LogisticTest or (soft.more["test"] == b"firth").any()


@pytest.mark.needs("plink2")
def test_bed_pgen_and_bgen_give_one_result(small, small_run, tmp_path):
    convert = [
        "plink2",
        "--bfile",
        small.geno[0][:-4],
        "--out",
        tmp_path / "g",
        "--silent",
        "--threads",
        "1",
        "--memory",
        "640",
    ]
    subprocess.run([*convert, "--make-pgen", "--export", "bgen-1.3"], check=True)
    expected, inputs = read_table(small_run.tables["Y1"]), {"pheno": small.pheno, "covar": small.covar}
    for name in ("g.pgen", "g.bgen"):
        result = run(tmp_path / f"out-{name}", geno=tmp_path / name, ref_last=True, **inputs)
        found = read_table(result.tables["Y1"])
        assert ("info" in found) == (name == "g.bgen")
        for column in ("effect_allele", "n", "effect_allele_frequency"):
            np.testing.assert_array_equal(found[column], expected[column])
        np.testing.assert_allclose(z_scores(result.tables["Y1"]), z_scores(small_run.tables["Y1"]), atol=1e-3)
    store = gwas_mpi.convert(geno=tmp_path / "g.bgen", ref_last=True, out=tmp_path / "store", **CPU)
    scores = [
        gwas_mpi.score(model=small_run.model, geno=geno, out=tmp_path / "s", overwrite=True, **CPU).scores["Y1"]
        for geno in (small.geno, store, tmp_path / "g.bgen")
    ]
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, atol=1e-4)


@pytest.mark.parametrize("n_missing", [20, 300])
def test_fractional_dosages_with_info_on_the_samples_tested(tmp_path, n_missing):
    rng, n = np.random.default_rng(0), 600
    p, y, age = uncertain(rng, 40, n), rng.standard_normal(n), rng.standard_normal(n)
    y[:n_missing], geno = np.nan, write_probabilities(tmp_path / "g.bgen", p, [1] * 40)
    for coding, values in (("recessive", [0, 0, 1]), ("dominant", [0, 1, 1]), ("additive", [0, 1, 2])):
        table = plain(tmp_path, geno, {"y": y}, {"age": age}, coding=coding)
        assert_least_squares(table, p @ values, y, [age])
    mean, square = (p[:, n_missing:] @ values for values in ([0, 1, 2], [0, 1, 4]))
    frequency = np.nanmean(mean, axis=1) / 2
    info = 1 - np.nanmean(square - mean**2, axis=1) / (2 * frequency * (1 - frequency))
    np.testing.assert_allclose([table["effect_allele_frequency"], table["info"]], [frequency, info.clip(0)], atol=1e-5)
    assert plain(tmp_path, geno, {"y": y}, min_info=0.5)["rsid"].tolist() == table["rsid"][info >= 0.5].tolist()
    assert f"{(info < 0.5).sum()} variants under --min-info for y" in (tmp_path / "out/run.log").read_text()
    with pytest.raises(GwasError, match=r"v0 has fractional dosages.*--hard-calls"):
        gwas_mpi.convert(geno=geno, out=tmp_path / "store", **CPU)
    assert gwas_mpi.convert(geno=geno, out=tmp_path / "store", hard_calls=True, **CPU).exists()


def test_no_model_is_least_squares_even_in_few_samples(tmp_path):
    rng = np.random.default_rng(0)
    dosages, age = rng.binomial(2, 0.4, (30, 25)).astype(float), rng.standard_normal(25)
    y = dosages[0] + 0.05 * rng.standard_normal(25)
    geno = write_bed(tmp_path / "g", dosages, [1] * 30)
    for coding, coded in (("dominant", dosages > 0), ("additive", dosages)):
        table = plain(tmp_path, geno, {"y": y}, {"age": age}, coding=coding)
        assert_least_squares(table, coded.astype(float), y, [age])
    np.testing.assert_allclose(table["neg_log_10_p_value"], -np.log10(least_squares(dosages, y, [age])[2]), rtol=2e-4)
    with pytest.raises(GwasError, match="give either --model, or --no-model"):
        gwas_mpi.test(geno=geno, out=tmp_path)
    with pytest.raises(GwasError, match="--covar: the model holds its own"):
        gwas_mpi.test(geno=geno, out=tmp_path, model=tmp_path, covar="c")


@pytest.mark.needs("plink2")
def test_no_model_matches_plink2_on_autosomes_and_x(tmp_path):
    rng, n = np.random.default_rng(0), 500
    male, chromosomes = rng.random(n) < 0.5, np.repeat(["1", "X", "XY"], 10)
    dosages = rng.binomial(2, 0.2, (30, n)).astype(float)
    haploid = (chromosomes == "X")[:, None] & male
    dosages[haploid] = 2 * rng.binomial(1, 0.1, haploid.sum())
    y, geno = rng.standard_normal(n) + male + dosages[12] / 2, write_bed(tmp_path / "g", dosages, chromosomes)
    (tmp_path / "g.fam").write_text("".join(f"0 S{i + 1} 0 0 {2 - m} -9\n" for i, m in enumerate(male)))
    table = plain(tmp_path, geno, {"y": y})
    glm = ["--glm", "allow-no-covars", "hide-covar", "omit-ref", "cols=+a1freq", "--pheno", tmp_path / "p"]
    subprocess.run(
        ["plink2", "--bfile", geno, *glm, "--out", tmp_path / "q", "--silent", "--memory", "640"], check=True
    )
    theirs = read_table(tmp_path / "q.y.glm.linear")
    for ours, name in (("beta", "BETA"), ("standard_error", "SE"), ("p_value", "P")):
        np.testing.assert_allclose(table[ours], theirs[name], rtol=1e-3, atol=1e-5)
    copies = 2 - haploid
    np.testing.assert_allclose(
        table["effect_allele_frequency"], (dosages * copies).sum(1) / 2 / copies.sum(1), rtol=1e-5
    )
    count = (dosages * copies).sum(1) / 2
    assert plain(tmp_path, geno, {"y": y}, min_mac=130)["rsid"].tolist() == table["rsid"][count >= 130].tolist()

    # A male is haploid in a BGEN, and pseudoautosomal variants may be listed on X.
    bgen = write_probabilities(tmp_path / "b.bgen", certain(dosages), ["1"] * 10 + ["23"] * 20, haploid)
    rows = "".join(f"0 S{i + 1} 0 {2 - m}\n" for i, m in enumerate(male))
    (tmp_path / "b.sample").write_text("ID_1 ID_2 missing sex\n0 0 0 D\n" + rows)
    found = plain(tmp_path, bgen, {"y": y})
    np.testing.assert_allclose(found["effect_allele_frequency"], table["effect_allele_frequency"])
    np.testing.assert_allclose(found["beta"][:20], table["beta"][:20], atol=1e-4)
    assert found["info"].tolist() == [1] * 30


def test_chromosome_23_of_cattle_is_not_x(tmp_path):
    rng = np.random.default_rng(0)
    geno = write_bed(tmp_path / "g", rng.binomial(2, 0.4, (8, 50)), ["X", "NW_10", "NW_9", 23, 29, 3, 23, "X"])
    traits = {"y": rng.standard_normal(50)}
    assert plain(tmp_path, geno, traits)["chromosome"].tolist() == ["3", "23", "23", "29", "X", "X", "NW_9", "NW_10"]
    assert plain(tmp_path, geno, traits, chr="23")["rsid"].tolist() == ["v3", "v6"]
    assert plain(tmp_path, geno, traits, region="X:1-9000")["rsid"].tolist() == ["v0", "v7"]
    with pytest.raises(GwasError, match="numbers chromosomes as in humans"):
        plain(tmp_path, geno, traits, format="ssf")


def test_conditioning_is_adding_covariates(small, small_run, tmp_path):
    dosages, y, covariates = read_bed(small.geno[0])[0], read_table(small.pheno)["Y1"], value_columns(small.covar)
    rsid, top = read_table(small_run.tables["Y1"])["rsid"], np.nanargmax(z_scores(small_run.tables["Y1"]) ** 2)
    options = {"condition": [rsid[top], rsid[-1]], "geno": small.geno, **CPU}
    table = read_table(
        gwas_mpi.test(no_model=True, pheno=small.pheno, covar=small.covar, chr=1, out=tmp_path / "a", **options).tables[
            "Y1"
        ]
    )
    rows = np.setdiff1d(np.arange(50), top)
    covariates = [*covariates, *reference.centred(dosages[[top, -1]])]
    # A tag of a conditioned variant is tested in the samples that have a call at both.
    is_tag = table["n"][rows] < (~np.isnan(dosages[rows] + y)).sum(axis=1)
    assert 0 < is_tag.sum() < 10
    assert_least_squares(table, dosages[rows[~is_tag]], y, covariates, rows=rows[~is_tag])
    for row in rows[is_tag]:
        assert_least_squares(table, dosages[[row]], y + 0 * dosages[top] * dosages[row], covariates, rows=[row])
    mixed = z_scores(gwas_mpi.test(model=small_run.model, out=tmp_path / "b", **options).tables["Y1"])
    assert np.isnan(mixed[[top, -1]]).all()
    with pytest.raises(GwasError, match="has no variant with the ID rs0"):
        gwas_mpi.test(model=small_run.model, out=tmp_path / "c", **options | {"condition": "rs0"})


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """Files in no order, with variants that GWAS-SSF cannot hold."""
    folder, rng = tmp_path_factory.mktemp("shuffled"), np.random.default_rng(0)
    dosages = rng.binomial(2, 0.3, (60, 200)).astype(float)
    dosages[5], chromosomes = 0, ["chr10", "X", "chr2", "0", "XY", "MT"] * 10
    for part in (0, 1):
        write_bed(folder / f"g{part}", dosages[part::2], chromosomes[part::2])
        rows = (
            f"{chromosomes[j]} {'rs' if j % 7 else 'v'}{j} 0 {99_000_000 - j} {'I' if j == 6 else 'a'} G\n"
            for j in range(part, 60, 2)
        )
        (folder / f"g{part}.bim").write_text("".join(rows))
    pheno = write_table(folder / "p", {"y": rng.standard_normal(200), "a/b": rng.integers(2, size=200)})
    inputs = {"no_model": True, "geno": folder / "g*", "pheno": pheno, "out": folder / "out", **CPU}
    return lambda layout: (
        gwas_mpi.test(**inputs | {"out": folder / layout}, format=layout, genome_build="GRCh38").tables
    )


@pytest.mark.needs("tabix")
def test_tables_are_sorted_so_that_tabix_takes_them(shuffled):
    for layout, region in (("native", "chr10"), ("ssf", "10")):
        path = shuffled(layout)["y"]
        subprocess.run(["tabix", "-s1", "-b2", "-e2", "-S1", path], check=True)
        found = subprocess.check_output(["tabix", path, f"{region}:98999980-98999990"], text=True)
        assert [line.split("\t")[9] for line in found.splitlines()] == ["rs18", "rs12"]
    assert list(dict.fromkeys(read_table(shuffled("native")["y"])["chromosome"])) == [
        "0",
        "chr2",
        "chr10",
        "X",
        "XY",
        "MT",
    ]


@pytest.mark.parametrize("layout", ["parquet", "regenie", "htp", "ssf"])
def test_every_layout_holds_the_native_results(shuffled, layout):
    native, paths = association_files(shuffled("native")["y"].parent), shuffled(layout)
    for trait, path in association_files(paths["y"].parent).items():
        found, expected = (reading.read_table(p).sort_by("base_pair_location") for p in (path, native[trait]))
        rows = np.isin(expected["base_pair_location"], found["base_pair_location"])
        assert rows.sum() == (48 if layout == "ssf" else 60)
        assert {allele.upper() for allele in found["effect_allele"].to_pylist()} <= {"A", "I"}
        for name in ("beta", "standard_error", "effect_allele_frequency", "p_value", "neg_log_10_p_value", "n"):
            np.testing.assert_allclose(found[name].to_numpy(), expected[name].to_numpy()[rows], rtol=2e-5)
    assert set(native) == {"y", "a/b"}


def test_the_ssf_and_regenie_texts(shuffled):
    path = shuffled("ssf")["a/b"]
    table = read_table(path)
    order = list(zip(table["chromosome"], table["base_pair_location"], strict=True))
    assert (order, set(table["chromosome"])) == (sorted(order), {2, 10, 23, 25})
    assert "#NA" in table["rsid"]
    lines = dict(line.split(": ", 1) for line in path.with_name(path.name + "-meta.yaml").read_text().splitlines())
    assert json.loads(lines["data_file_md5sum"]) == hashlib.md5(path.read_bytes()).hexdigest()
    assert (json.loads(lines["trait_description"]), lines["genome_assembly"]) == (["a/b"], '"GRCh38"')
    assert "49 variants whose place and alleles suit --format" in (path.parent / "run.log").read_text()
    assert "1 variants with no result for y" in (path.parent / "run.log").read_text()
    header, *rows = (
        line.split(" ") for line in gzip.decompress(shuffled("regenie")["y"].read_bytes()).decode().splitlines()
    )
    assert " ".join(header) == "CHROM GENPOS ID ALLELE0 ALLELE1 A1FREQ N TEST BETA SE CHISQ LOG10P EXTRA"
    assert [rows[10][i] for i in (0, 1, 2, 3, 4, 6, 7, 12)] == ["2", "98999944", "v56", "G", "a", "200", "ADD", "NA"]
    assert float(rows[10][10]) == pytest.approx((float(rows[10][8]) / float(rows[10][9])) ** 2, rel=1e-4)


def test_a_thousand_traits_need_few_open_files(tmp_path):
    rng, limits = np.random.default_rng(0), resource.getrlimit(resource.RLIMIT_NOFILE)
    dosages, traits = rng.binomial(2, 0.4, (5, 40)).astype(float), rng.standard_normal((1000, 40)).round(3)
    geno, columns = write_bed(tmp_path / "g", dosages, [1] * 5), {f"t{t}": y for t, y in enumerate(traits[1:])}
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, limits[1]))
    try:
        table = plain(tmp_path, geno, columns | {"y": traits[0]})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_least_squares(table, dosages, traits[0])
    assert len(list((tmp_path / "out").glob("*.assoc.tsv.gz"))) == 1000
