"""`finemap` on files, and the locus designs of `simulate`."""

import json
import re
from pathlib import Path

import numpy as np
import pgenlib
import pytest
from support import cli, read_bed, read_table, simulate, write_table

import gwas_mpi
from gwas_mpi import GwasError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def finemap(out, **options):
    return gwas_mpi.finemap(out=out, **{"device": "cpu", "quiet": True} | options)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    design = {"samples": 2003, "variants": 601, "chromosomes": 2, "locus_size": 101, "locus_effects": 2, "h2": 0.3}
    return simulate(tmp_path_factory.mktemp("loci"), design="locus", n_traits=2, prevalence="0,0.4", seed=1, **design)


@pytest.fixture(scope="module")
def inputs(study):
    return {"geno": study.geno, "pheno": study.pheno, "covar": study.covar}


@pytest.mark.parametrize("method", ["auto", "esnn"])
@pytest.mark.slow
def test_a_scan_finds_dominant_loci_and_nothing_else(study, inputs, tmp_path, method):
    result, truth = finemap(tmp_path, **inputs, windows=101, method=method), read_table(study.extras["true_loci.tsv"])
    for trait in ("Y1", "Y2"):
        table, sets = read_table(result.tables[trait]), read_table(result.sets[trait])
        causal = set(truth["rsid"][truth["trait"] == trait])
        assert list(table)[4:8] == ["rsid", "region", "pip", "credible_set"]
        assert (len(set(table["rsid"])), len(set(table["region"]))) == (601, 6)
        # Five null windows may give one weak set by chance.
        strong = sets["log_10_bayes_factor"] > 2
        assert (~strong).sum() <= 1
        sets = {name: column[strong] for name, column in sets.items()}
        assert set(sets["region"]) == set(truth["region"][truth["trait"] == trait])
        for region, number, names in zip(sets["region"], sets["credible_set"], sets["variants"], strict=True):
            assert causal & set(names.split(","))
            assert set(table["rsid"][(table["region"] == region) & (table["credible_set"] == number)]) == {
                *names.split(",")
            }
        assert np.nanmax(table["neg_log_10_p_genotypic"]) > 2 * np.nanmax(table["neg_log_10_p_value"])
    table, lead = read_table(result.tables["Y1"]), read_table(result.sets["Y1"])["lead"][0]
    for column in ("heterozygote_effect", "homozygote_effect"):
        assert table[column][table["rsid"] == lead] == pytest.approx(truth[column][truth["rsid"] == lead], abs=0.35)


def test_results_do_not_depend_on_ranks_batches_or_other_loci(inputs, tmp_path):
    whole = finemap(tmp_path / "one", **inputs, windows=101, method="esnn")
    options = ["--geno", inputs["geno"][0], "--pheno", inputs["pheno"], "--covar", inputs["covar"], "--windows", 101]
    done = cli("finemap", *options, "--method", "esnn", "--memory", "2M", "--threads", 1, "--out", tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    for path in (*whole.tables.values(), *whole.sets.values()):
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()
    bare = finemap(tmp_path / "bare", **inputs, windows=101, margin=0, method="esnn")
    table, region = read_table(bare.tables["Y2"]), read_table(bare.sets["Y2"])["region"][0]
    alone = finemap(tmp_path / "alone", **inputs, region=region, method="esnn", traits="Y2")
    assert read_table(alone.tables["Y2"])["pip"].tolist() == table["pip"][table["region"] == region].tolist()


def test_hits_are_fine_mapped_under_the_model_that_found_them(small, small_run, tmp_path):
    folder = small_run.model.parent
    result = finemap(tmp_path / "a", geno=small.geno, hits=folder, flank=5_000_000)
    both = finemap(tmp_path / "b", geno=small.geno, hits=folder, flank=5_000_000, pheno=small.pheno, covar=small.covar)
    truth, covered = read_table(small.effects), []
    for trait, path in result.tables.items():
        table, tested = read_table(path), read_table(small_run.tables[trait])
        assert set(tested["rsid"][tested["p_value"] < 5e-8]) < set(table["rsid"]) < set(tested["rsid"])
        for column, tolerance in (("neg_log_10_p_value", 0.05), ("effect_allele_frequency", 1e-5), ("n", 0)):
            expected = tested[column][np.isin(tested["rsid"], table["rsid"])]
            np.testing.assert_allclose(table[column], expected, rtol=tolerance / 5, atol=tolerance)
        np.testing.assert_allclose(read_table(both.tables[trait])["pip"], table["pip"], atol=1e-3)
        causal = set(truth["rsid"][truth["trait"] == trait])
        covered += [bool(causal & set(names.split(","))) for names in read_table(result.sets[trait])["variants"]]
    assert len(covered) >= 10
    assert np.mean(covered) >= 0.85
    none = finemap(tmp_path / "c", geno=small.geno, hits=folder, hit_p=1e-300, traits="Y2")
    assert [path.read_text().count("\n") for path in none.sets.values()] == [1]
    other = write_table(tmp_path / "other.tsv", {"Y1": np.arange(1203)})
    with pytest.raises(GwasError, match="is not the trait that"):
        finemap(tmp_path / "d", geno=small.geno, hits=folder, pheno=other)


def test_dosages_in_a_file_give_what_they_give_as_an_array(study, tmp_path):
    rng, calls = np.random.default_rng(0), read_bed(study.geno[0])[0][:70]
    dosages = np.abs(calls - np.round(0.3 * rng.random(calls.shape), 2))
    with pgenlib.PgenWriter(bytes(tmp_path / "d.pgen"), 2003, 70, False, dosage_present=True) as file:
        file.append_dosages_batch(np.nan_to_num(dosages, nan=-9))
    (tmp_path / "d.pvar").write_text(
        "#CHROM\tPOS\tID\tREF\tALT\n" + "".join(f"1\t{j + 1}\tv{j}\tG\tA\n" for j in range(70))
    )
    (tmp_path / "d.psam").write_text("#IID\n" + "".join(f"S{i + 1}\n" for i in range(2003)))
    j = np.abs(np.nanmean(calls, axis=1) - 1).argmin()
    y = np.where(rng.random(2003) < 0.1, np.nan, 0.5 * (calls[j] == 1) + rng.normal(size=2003))
    pheno = write_table(tmp_path / "y.tsv", {"a/b": y, "flat": np.full(2003, 3.5)})
    result = finemap(tmp_path, geno=tmp_path / "d.pgen", pheno=pheno, region="chr1:1-70")
    assert (list(result.tables), list(result.failed)) == (["a/b"], ["flat"])
    table = read_table(result.tables["a/b"])
    np.testing.assert_allclose(table["pip"], gwas_mpi.finemap(dosages.T, y, device="cpu").pip, atol=2e-3)
    assert table["credible_set"][j] == 1
    assert json.loads((tmp_path / "run.json").read_text())["counts"]["credible sets"] == 1


def test_rare_variants_can_be_barred_and_an_outlier_hides_none(study, tmp_path):
    calls, y = read_bed(study.geno[0])[0], np.random.default_rng(1).normal(size=2003)
    maf = 0.5 - np.abs(np.nanmean(calls[:300], axis=1) / 2 - 0.5)
    y += 2 * (np.abs(calls[maf.argmin()] - np.nanmedian(calls[maf.argmin()])) > 0)
    y[0] = 12
    options = {"geno": study.geno, "pheno": write_table(tmp_path / "y.tsv", {"Y": y}), "region": "1:1-130000000"}
    assert read_table(finemap(tmp_path / "all", **options).tables["Y"])["pip"][maf < 0.05].sum() > 0.95
    assert not read_table(finemap(tmp_path, **options, min_maf=0.05).tables["Y"])["pip"][maf < 0.05].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give one of --hits, --region and --windows"),
        ({"windows": 9, "pheno": None, "covar": None}, "give the traits"),
        ({"region": "7:1-2"}, "no chromosome 7"),
        ({"hits": "absent"}, "absent has no association table"),
        ({"windows": 300, "memory": "100K"}, "has 301 variants and needs"),
    ],
)
def test_bad_requests_are_refused(inputs, tmp_path, options, message):
    with pytest.raises(GwasError, match=message):
        finemap(tmp_path, **inputs | options)
    assert not list(tmp_path.glob("*.tsv*"))


@pytest.mark.parametrize("inheritance", ["dominance", "independent", "additive"])
def test_locus_designs_give_the_effects_that_they_record(study, tmp_path, inheritance):
    design = {"design": "locus", "inheritance": inheritance, "n_traits": 2, "prevalence": "0,0.1", "cases": 150}
    made = simulate(tmp_path, geno=study.geno, h2=0.2, **design)
    truth, traits, genetic = map(read_table, (made.extras["true_loci.tsv"], made.pheno, made.samples))
    names = [line.split()[1] for line in study.pheno.with_name("cohort.bim").read_text().splitlines()]
    calls = read_bed(study.geno[0])[0][[names.index(name) for name in truth["rsid"][:5]]]
    het, hom = truth["heterozygote_effect"][:5], truth["homozygote_effect"][:5]
    values, whole = het @ (calls == 1) + hom @ (calls == 2), ~np.isnan(calls).any(axis=0)
    assert np.ptp((values - genetic["Y1"])[whole]) < 1e-4
    assert (genetic["Y1"].var(), traits["Y1"].var()) == (pytest.approx(0.2, rel=1e-4), pytest.approx(1, rel=0.1))
    assert np.allclose(hom, 2 * het, rtol=1e-4) == (inheritance == "additive")
    balanced = np.allclose(het * (calls == 1).sum(axis=1), -2 * hom * (calls == 2).sum(axis=1), rtol=1e-4)
    assert balanced == (inheritance == "dominance")
    assert [(traits["Y2"] == status).sum() for status in (0, 1)] == [150, 150]
    assert genetic["Y2"][traits["Y2"] == 1].mean() > 0.15


def test_the_manual_example_runs(capsys):
    manual = Path(__file__).parents[1] / "docs/finemapping.md"
    exec(re.search(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)[1], {})
    members, pip, effect = capsys.readouterr().out.split()
    assert (members, float(pip), float(effect)) == ("[7]", pytest.approx(1), pytest.approx(0.4, abs=0.1))
