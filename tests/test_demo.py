"""`demo`, on a smaller cohort. The README's test and .ci/wheel run it at its own size."""

import pytest
from support import read_table

import gwas_mpi
from gwas_mpi.commands import demo


def test_the_demo_runs_everything_and_tells_the_truth(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "_COHORT", {"samples": 1000, "variants": 2000, "chromosomes": 4})
    gwas_mpi.simulate(out="other", samples=100, variants=100, device="cpu", quiet=True)
    gwas_mpi.convert(geno="other/cohort", out="demo/results", device="cpu", quiet=True)
    (tmp_path / "demo/results/summary.tsv").write_text("someone else's")
    with pytest.raises(gwas_mpi.GwasError, match="--overwrite"):
        gwas_mpi.demo(device="cpu", quiet=True)
    (tmp_path / "demo/results/run.json").write_text('{"outputs": {"summary.tsv": "of a demo that was killed"}}')
    result = gwas_mpi.demo(device="cpu")
    assert not result.failed
    said, truth = capsys.readouterr().out, read_table("demo/cohort/true_effects.tsv.gz")
    assert said.splitlines()[-1] == f"Open {tmp_path / 'demo/results/report.html'} in a browser."
    causal = set(truth["rsid"][truth["trait"] == "Y1"])
    held = [bool(causal & set(row.split(","))) for row in read_table("demo/results/Y1.credible_sets.tsv")["variants"]]
    verdict = result.traits["Y1"]
    assert (verdict.n_causal, verdict.n_sets, verdict.n_sets_with_causal) == (len(causal), len(held), sum(held))
    assert sum(held) >= 1
    assert f"{sum(held)} of {len(held)}" in said
    figures = {path.name for path in (tmp_path / "demo/results/figures").iterdir()}
    assert {
        f"Y1.{k}.svg" for k in ("manhattan", "qq", "locus-1", "lasso", "stability", "permute", "bootstrap")
    } < figures
