"""`report`: its numbers against NumPy and SciPy, its files, and what it does when inputs are missing or damaged."""

import gzip
import html
import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import cli, read_bed, read_table, run, simulate, value_columns, write_table

import gwas_mpi
from gwas_mpi import GwasError

QUIET = {"device": "cpu", "quiet": True}
HIT_P = 1e-4


def report(**options):
    return gwas_mpi.report(**QUIET | options)


def text_of(page):
    visible = re.sub(r"<(script|style)\b.*?</\1>", "", page.read_text(), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", visible)).split())


def greedy_leads(table, linked):
    """Each lead, with the number of significant variants that it takes."""
    free = [j for j in np.argsort(-table["neg_log_10_p_value"], kind="stable") if table["p_value"][j] <= HIT_P]
    at, leads = table["chromosome"] * 1e12 + table["base_pair_location"], {}
    while free:
        left = [j for j in free[1:] if abs(at[j] - at[free[0]]) > 3e6 or not linked(free[0], j)]
        leads[table["rsid"][free[0]]], free = len(free) - len(left), left
    return leads


def leads_of(result, trait):
    loci = read_table(result.loci)
    return dict(zip(*(loci[name][loci["trait"] == trait] for name in ("rsid", "n_variants")), strict=True))


@pytest.fixture
def folder(small_run, tmp_path):
    return shutil.copytree(small_run.model.parent, tmp_path / "results")


@pytest.fixture(scope="module")
def plain(small, tmp_path_factory):
    inputs = {"geno": small.geno, "pheno": small.pheno, "covar": small.covar, "no_model": True}
    return gwas_mpi.test(**inputs, out=tmp_path_factory.mktemp("plain"), **QUIET)


def test_loci_and_lambda_agree_with_numpy(small, small_run, folder, backend):
    device = "cuda" if type(backend).__name__ == "CudaBackend" else "cpu"
    result = report(out=folder, hit_p=HIT_P, clump_kb=3000, clump_r2=0.2, device=device, locus_plots=1)
    dosages = read_bed(small.geno[0])[0]
    r2 = np.corrcoef(np.where(np.isnan(dosages), np.nanmean(dosages, axis=1, keepdims=True), dosages)) ** 2
    for trait, path in small_run.tables.items():
        table = read_table(path)
        expected = greedy_leads(table, lambda one, other: r2[one, other] > 0.2)
        assert len(expected) > 3
        assert list(leads_of(result, trait).items()) == list(expected.items())
        lambda_gc = np.nanmedian(stats.chi2.isf(table["p_value"], 1)) / stats.chi2.median(1)
        assert result.traits[trait].lambda_gc == pytest.approx(lambda_gc, rel=1e-3)
    loci = read_table(result.loci)
    row = table["rsid"].tolist().index(loci["rsid"][-1])
    for column in ("base_pair_location", "beta", "standard_error", "effect_allele_frequency", "p_value"):
        assert loci[column][-1] == pytest.approx(table[column][row], rel=1e-3)


def test_the_gain_is_the_ratio_of_squared_standard_errors(small_run, plain, folder):
    for trait, found in report(out=folder, locus_plots=0).traits.items():
        errors = [read_table(result.tables[trait])["standard_error"] for result in (plain, small_run)]
        ratio = np.nanmean((errors[0] / errors[1]) ** 2)
        assert ratio > 1.05
        assert 1 + found.effective_n_gain == pytest.approx(ratio, rel=0.06)


def test_without_the_genotypes_it_says_so_and_clumps_by_distance(small, small_run, folder):
    record = json.loads((folder / "run.json").read_text())
    for entry in (record, *record["earlier"].values()):
        entry["options"]["geno"] = [str(folder / "gone.bed")]
    (folder / "run.json").write_text(json.dumps(record))
    result = report(out=folder, hit_p=HIT_P, clump_kb=3000)
    assert leads_of(result, "Y1") == greedy_leads(read_table(small_run.tables["Y1"]), lambda *_: True)
    assert set(read_table(result.loci)["clumped_by"]) == {"distance"}
    assert "The genotypes were not found" in text_of(result.page)
    result = report(out=folder, geno=small.geno)
    assert set(read_table(result.loci)["clumped_by"]) == {"ld"}
    assert "were not found" not in text_of(result.page)


def test_a_reference_panel_gives_ld_and_no_sample_is_named(small, folder, tmp_path):
    for path in small.pheno.parent.glob("cohort.*"):
        shutil.copy(path, tmp_path)
    (tmp_path / "cohort.fam").write_text("".join(f"0 other{i} 0 0 0 -9\n" for i in range(1203)))
    result = report(out=folder, geno=tmp_path / "cohort", locus_plots=1)
    assert set(read_table(result.loci)["clumped_by"]) == {"ld"}
    assert "no means by genotype" in text_of(result.page)
    assert not re.search(r"\b(S|other)1\b", text_of(result.page))


def test_relative_paths_are_found_from_another_folder(small, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(small.pheno.parent, tmp_path / "study"))
    gwas_mpi.fit(geno="cohort", pheno="traits.tsv", traits="Y1", out="model", **QUIET)
    gwas_mpi.test(geno="cohort", model="model", out="tests", **QUIET)
    monkeypatch.chdir(tmp_path)
    result = report(out="study/tests")
    assert set(read_table(result.loci)["clumped_by"]) == {"ld"}
    assert "Heritability" in text_of(result.page)
    assert "By genotype" in text_of(result.page)
    assert list(report(out="study/model").traits) == ["Y1"]
    assert "hold no trait's tables" in text_of(report(out="study").page)


@pytest.mark.parametrize("layout", ["ssf", "regenie", "parquet", "gzip", "by chromosome"])
def test_every_layout_gives_the_same_loci(small, small_run, folder, tmp_path, layout):
    expected = read_table(report(out=folder, traits="Y2", locus_plots=0).loci)
    inputs = {"geno": small.geno, "model": small_run.model, "traits": "Y2", **QUIET}
    if layout == "gzip":
        path, parts = folder / "Y2.assoc.tsv.gz", [folder]
        header, *rows = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
        path.write_bytes(gzip.compress(header + b"".join(rows[::-1])))
    elif layout == "by chromosome":
        parts = [gwas_mpi.test(**inputs, chr=c, out=tmp_path / c).tables["Y2"].parent for c in ("4,5,1", "1,2,3")]
    else:
        parts = [gwas_mpi.test(**inputs, format=layout, out=tmp_path / layout).tables["Y2"].parent]
    result = report(results=parts, traits="Y2", out=tmp_path / "report", locus_plots=1)
    found = read_table(result.loci)
    assert set(found["clumped_by"]) == {"ld"}
    for column in ("chromosome", "base_pair_location", "beta", "n_variants"):
        np.testing.assert_allclose(found[column], expected[column], rtol=1e-5)
    assert ("more than one folder" in text_of(result.page)) == (layout == "by chromosome")


def test_dosages_give_ld_too(tmp_path):
    rng = np.random.default_rng(0)
    dosages = np.clip(rng.binomial(2, 0.4, (300, 20)).repeat(3, axis=1) + rng.normal(0, 0.05, (300, 60)), 0, 2)
    trait = dosages[:, 3] + dosages[:, 30] + rng.normal(0, 0.5, 300)
    gwas_mpi.test(geno=dosages, pheno=trait, no_model=True, out=tmp_path, **QUIET)
    loci = report(out=tmp_path).to_pandas()
    assert sorted((loci.base_pair_location - 1) // 3) == [1, 10]
    assert (loci.n_variants.tolist(), loci.clumped_by.tolist()) == ([3, 3], ["ld", "ld"])


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["1", "2", "chrX", "scaffold_7"]),
            st.sampled_from([-9, 0, 1, 2, 10**6, 3 * 10**9]),
            st.sampled_from(["NA", 0, 0.3, 7.5, 90, 123456]),
        ),
        max_size=8,
    )
)
def test_any_small_table_can_be_drawn(tmp_path_factory, rows):
    out, header = tmp_path_factory.mktemp("odd"), "chromosome base_pair_location effect_allele other_allele beta"
    lines = [f"{header} standard_error effect_allele_frequency neg_log_10_p_value rsid"]
    lines += [f"{name} {position} A G 1 0.1 0.3 {value} ." for name, position, value in rows]
    (out / "Y.assoc.tsv.gz").write_bytes(gzip.compress("\n".join([*lines, ""]).replace(" ", "\t").encode()))
    result = report(out=out)
    assert not result.failed
    assert (result.traits["Y"].n_variants or 0) == sum(value != "NA" for *_, value in rows)
    assert result.to_pandas().n_variants.sum() == sum(value != "NA" and value > 7.3 for *_, value in rows)
    for path in result.figures:
        assert not re.search("nan|inf", " ".join(mark.get("d", "") for mark in ElementTree.parse(path).iter()))


def test_a_damaged_table_costs_its_own_trait_alone(folder):
    path = folder / "Y2.assoc.tsv.gz"
    for damaged in (path.read_bytes()[:-28], path.read_bytes()[:5000], b"", gzip.compress(b"a\tb\n1\t2\n")):
        path.write_bytes(damaged)
        result = report(out=folder, locus_plots=0)
        assert list(result.failed) == ["Y2"]
        assert "Y2.assoc.tsv.gz: damaged" in text_of(result.page)
        assert set(read_table(result.loci)["trait"]) == {"Y1", "Y3"}


def test_a_new_report_replaces_the_last_and_nothing_else(folder, tmp_path):
    first = report(out=folder, traits="Y1", locus_plots=1, figures="svg,png,pdf")
    kinds = {".svg": b"<svg", ".png": b"\x89PNG", ".pdf": b"%PDF"}
    names = {f"Y1.{figure}{kind}" for figure in ("manhattan", "qq", "locus-1") for kind in kinds}
    assert {path.name for path in first.figures} == names
    assert all(path.read_bytes().startswith(kinds[path.suffix]) for path in first.figures)
    (folder / "figures/mine.svg").write_text("mine")
    second = report(out=folder, traits="Y2", locus_plots=0)
    assert {path.name for path in (folder / "figures").iterdir()} == {"mine.svg", "Y2.manhattan.svg", "Y2.qq.svg"}
    assert list(second.traits) == ["Y2"]
    (folder / "figures/Y1.qq.svg").write_text("mine too")
    with pytest.raises(GwasError, match=r"figures/Y1\.qq\.svg, which its run\.json does not list"):
        report(out=folder)
    assert (folder / "figures/Y1.qq.svg").read_text() == "mine too"
    with pytest.raises(GwasError, match="nowhere holds no results"):
        report(out=tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()
    with pytest.raises(GwasError, match="no results for Z"):
        report(out=folder, traits="Z")


def test_ranks_write_the_same_files(folder, tmp_path):
    alone = report(results=folder, out=tmp_path / "alone")
    done = cli("report", "--results", folder, "--out", tmp_path / "shared", "--device", "cpu", ranks=2)
    assert done.returncode == 0, done.stderr
    for path in (alone.page, alone.loci, *alone.figures):
        assert (tmp_path / "shared" / path.relative_to(alone.page.parent)).read_bytes() == path.read_bytes()


def test_names_stay_text_and_losses_are_explained(small, tmp_path):
    values, names = value_columns(small.pheno), ["<b>&amp;", "$x^$", "flat"]
    values[0, :100], values[2] = np.nan, 1.5
    pheno = write_table(tmp_path / "traits.tsv", dict(zip(names, values[:, :-3], strict=True)))
    run(tmp_path, geno=small.geno, pheno=pheno, min_maf=0.05, no_report=True)
    result = report(out=tmp_path, locus_plots=0, figures="svg,png")
    text, n_kept = text_of(result.page), len(read_table(next(tmp_path.glob("_x_*assoc.tsv.gz")))["rsid"])
    assert "<b>&amp;: " in text
    assert "1,200 samples in the trait table too 3 not in the trait table" in text
    assert "100 samples without a value" in text
    assert f"{1801 - n_kept} variants under --min-mac or --min-maf" in text
    assert "run could not analyse this trait" in text
    headings = [
        ElementTree.parse(path).find("{*}text").text for path in result.figures if path.name.endswith("manhattan.svg")
    ]
    assert sorted(heading.split(": ")[0] for heading in headings) == sorted(names[:2])


def test_confounding_is_diagnosed_and_its_cure_is_not(tmp_path):
    design = {"samples": 1000, "variants": 3000, "n_traits": 1, "h2": 0.001, "fst": 0.05, "ancestry_variance": 0.4}
    study = simulate(tmp_path, **design)
    gwas_mpi.test(geno=study.geno, pheno=study.pheno, no_model=True, out=tmp_path / "plain", **QUIET)
    run(tmp_path / "mixed", geno=study.geno, pheno=study.pheno, no_report=True)
    plain, mixed = (report(out=tmp_path / name, locus_plots=1) for name in ("plain", "mixed"))
    assert re.search("look inflated.*Plain regression does not allow for relatives", text_of(plain.page))
    assert (plain.traits["Y1"].n_warnings, mixed.traits["Y1"].n_warnings) == (1, 0)
    assert "No variant reaches" in text_of(mixed.page)


def test_a_fit_that_did_not_converge_is_explained(folder):
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"failed": {"Y3": "its fit did not converge"}}))
    (folder / "Y3.assoc.tsv.gz").unlink()
    result = report(out=folder, locus_plots=0)
    assert re.search("did not converge.*--inverse-normal", text_of(result.page))
    assert (result.traits["Y3"].n_warnings, result.traits["Y3"].n_loci) == (1, None)


def test_other_commands_need_no_association_table(small, tmp_path):
    inputs = {"geno": small.geno, "pheno": small.pheno, "traits": "Y1", "out": tmp_path, **QUIET}
    gwas_mpi.finemap(**inputs, region="1:1-130000000")
    gwas_mpi.lasso(**inputs, lambda_=10)
    gwas_mpi.permute(**inputs, replicates=5)
    gwas_mpi.stability(**inputs, replicates=4, max_active=5)
    result = report(out=tmp_path, locus_plots=1)
    assert not result.failed
    assert {path.name for path in result.figures} == {
        f"Y1.{k}.svg" for k in ("locus-1", "lasso", "permute", "stability")
    }
    sets = read_table(tmp_path / "Y1.credible_sets.tsv")
    lead = sets["lead"][sets["log_10_bayes_factor"].argmax()]
    calls = read_bed(small.geno[0])[0][read_table(tmp_path / "Y1.permute.tsv.gz")["rsid"] == lead]
    assert f"around {lead}" in text_of(result.page)
    assert " ".join(f"n = {(calls == k).sum():,}" for k in range(3)) in text_of(result.page)
    gwas_mpi.test(**inputs, no_model=True, overwrite=True)
    assert "finemap are older than the associations" in text_of(report(out=tmp_path, locus_plots=0).page)
