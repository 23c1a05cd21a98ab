"""The commands that the README and the tutorial show, run in a shell as a reader would run them."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest
from support import BIN, read_table

from gwas_mpi.options import COMMANDS
from gwas_mpi.options.base import flag

ROOT = Path(__file__).parents[1]


def lines_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return "".join(blocks).replace("\\\n", " ").splitlines()


def shell(lines, folder, **variables):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | variables
    command = ["bash", "-euo", "pipefail", "-c", "\n".join(lines)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.needs("bash")
@pytest.mark.slow
def test_the_readmes_commands_run(small, tmp_path):
    for path in (*small.pheno.parent.glob("cohort.*"), small.pheno, small.covar):
        shutil.copy(path, tmp_path)
    lines = [line for line in lines_of("README.md") if re.match(r"(mpi(run|exec) -n \d+ )?gwas-mpi ", line)]
    shell(lines, tmp_path)
    assert len(read_table(tmp_path / "results/Y1.assoc.tsv.gz")["p_value"]) == 1801


@pytest.mark.public_data
@pytest.mark.needs("bash", "awk", "gunzip")
@pytest.mark.slow
def test_the_tutorial_finds_what_it_says(public, tmp_path):
    shell(lines_of("docs/tutorial.md"), tmp_path, MICE=str(public / "mice"))
    loci, summary, shown = (read_table(tmp_path / f"results/{name}.tsv") for name in ("loci", "summary", "report"))
    text = (ROOT / "docs/tutorial.md").read_text()
    for t, trait in enumerate(["CD8", "MCH"]):
        n, h2, lambda_gc, lead, chromosome = re.search(rf"^\| {trait} \| (.*) \|$", text, re.M)[1].split(" | ")
        top = loci["trait"].tolist().index(trait)
        assert (n, int(chromosome)) == (f"{summary['n'][t]:,.0f}", loci["chromosome"][top])
        tests = read_table(tmp_path / f"results/{trait}.assoc.tsv.gz")  # near copies take turns to lead
        assert tests["neg_log_10_p_value"][tests["rsid"] == lead].item() > loci["neg_log_10_p_value"][top] - 0.5
        assert (summary["h2"][t], shown["lambda_gc"][t]) == pytest.approx((float(h2), float(lambda_gc)), rel=0.12)
    assert f"λ GC of {read_table(tmp_path / 'plain/report.tsv')['lambda_gc'][0]:.1f}" in text
    assert loci["base_pair_location"].min() > 0  # variants without a position join the loci that they tag
    assert "mCV22965443" in read_table(tmp_path / "results/CD8.credible_sets.tsv")["lead"]
    assert (tmp_path / "results/figures/CD8.stability.pdf").stat().st_size


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_every_command_shown_has_its_options(page):
    for words in (shlex.split(line, comments=True) for line in lines_of(page) if line.startswith("gwas-mpi ")):
        known = {flag(item.name) for group in COMMANDS[words[1]].groups for item in fields(group)} | {"--help"}
        assert {word.split("=")[0] for word in words if word.startswith("--")} <= known


def test_the_options_offered_to_users_of_other_tools_exist():
    known = {flag(item.name) for command in COMMANDS.values() for group in command.groups for item in fields(group)}
    rows = [line for line in (ROOT / "docs/migrating.md").read_text().splitlines() if line.startswith("|")]
    offered = {name for row in rows for name in re.findall(r"--[a-z][\w-]*", row.split("|")[-2])}
    assert len(offered) > 20
    assert offered <= known
