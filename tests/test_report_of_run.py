"""The report that `run` makes by itself."""

from support import read_table, run

from gwas_mpi.reporting.page import Page


def test_run_makes_a_report(small_run):
    assert small_run.report == small_run.model.with_name("report.html")
    assert "gwas-mpi run --geno" in small_run.report.read_text()
    assert set(read_table(small_run.report.with_name("loci.tsv"))["clumped_by"]) == {"ld"}


def test_a_report_that_fails_loses_nothing(small, tmp_path, monkeypatch):
    inputs = {"geno": small.geno, "pheno": small.pheno, "traits": "Y1", "no_report": False}
    (tmp_path / "report.html").write_text("mine")
    assert run(tmp_path, **inputs).report is None
    assert (tmp_path / "report.html").read_text() == "mine"
    monkeypatch.setattr(Page, "whole", lambda *_: 1 / 0)
    result = run(tmp_path / "other", **inputs)
    assert (result.report, result.failed) == (None, {})
    assert len(read_table(result.tables["Y1"])["beta"]) == 1801
    assert "there is no report: unexpected ZeroDivisionError" in (tmp_path / "other/run.log").read_text()
    assert not list((tmp_path / "other").glob(".partial*"))
