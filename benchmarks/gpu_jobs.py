"""The parts of `gpu.py jobs`: whole processes on a biobank, with warm kernel caches and the files in the disk cache."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
from lasso_speed import PAPER
from tools import read_table, stage_seconds

import gwas_mpi

IS_TIMED = True
N_TRAITS = 50
BIOBANK = {"samples": 405_000, "variants": 458_000, "n_covariates": 10, "n_traits": 2 * N_TRAITS}
WARMING = BIOBANK | {"samples": 13_000, "variants": 5600, "n_traits": 6}
"""Large enough to take the same paths as the biobank."""
TOY = {"samples": 200, "variants": 40, "chromosomes": 2, "n_traits": 2, "polygenicity": 0.1, "h2": 0.7, "siblings": 0}
SMALL_CARD = 15 * 10**9
"""What CuPy can have of a 16 GB card."""


def study(setting, name, design):
    """Simulated once. Each kind of trait gets a table of its own."""
    folder = setting.data / name
    if not (folder / "binary.tsv").exists():
        design = TOY if setting.toy else design
        gwas_mpi.simulate(out=folder, device="cuda", overwrite=True, **{"prevalence": "0,0.3"} | design)
        table = pyarrow.csv.read_csv(folder / "traits.tsv", parse_options=pyarrow.csv.ParseOptions(delimiter="\t"))
        names, plain = table.column_names[2:], pyarrow.csv.WriteOptions(delimiter="\t", quoting_style="none")
        for kind, own in (("one", names[:1]), ("quantitative", names[::2]), ("binary", names[1::2])):
            pyarrow.csv.write_csv(table.select(["IID", *own]), folder / f"{kind}.tsv", plain)
    return folder


def inputs(folder, kind):
    return ["--geno", folder / "cohort", "--pheno", folder / f"{kind}.tsv", "--covar", folder / "covariates.tsv"]


def timed(command, out, *options, **variables):
    """The figures of one process."""
    watcher = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=250"]
    watcher = subprocess.Popen(watcher if shutil.which(watcher[0]) else ["echo", "0"], stdout=subprocess.PIPE)
    words = [sys.executable, "-m", "gwas_mpi", command, *options, "--device=cuda", "--overwrite", "--out", out]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, words)), env=os.environ | variables).pid, 0)
    seconds = time.perf_counter() - start
    watcher.terminate()
    on_card = max(map(int, watcher.communicate()[0].split()), default=0)
    if status:
        raise SystemExit(f"{command} failed")
    stages = {name: round(value, 1) for name, value in stage_seconds(out).items()}
    peaks = {"host_gb": round(usage.ru_maxrss * 1024 / 1e9, 1), "card_gb": round(on_card * 2**20 / 1e9, 1)}
    return {"seconds": round(seconds, 1), **peaks, "stages": stages}


def stability_options(setting):
    return ["--replicates", 2, "--max-active", 2] if setting.toy else ["--max-active", 25, "--false-selections", 0.05]


def warm(setting):
    """Compiles what the jobs need, on a small study."""
    folder = study(setting, "warming", WARMING)

    def both_steps(kind):
        timed("run", setting.work / kind, *inputs(folder, kind), "--no-report", "--quiet")

    def resample():
        options = [*inputs(folder, "binary"), "--traits", "Y2", *stability_options(setting), "--quiet"]
        timed("stability", setting.work / "stability", *options)

    jobs = [resample, *(partial(both_steps, kind) for kind in ("one", "quantitative", "binary"))]
    with ThreadPoolExecutor() as pool:
        for done in [pool.submit(job) for job in (jobs[1:2] if setting.toy else jobs)]:
            done.result()


def stability(setting):
    """The job of the gpu-lasso paper."""
    folder, out = study(setting, "paper", PAPER), setting.work
    found = timed("stability", out, *inputs(folder, "one"), *stability_options(setting))
    setting.record(**found, stable=int(read_table(out / "Y1.stability.summary.tsv")["n_stable"][0]))


def biobank(setting):
    study(setting, "biobank", BIOBANK)


def step_one(kind, setting, **variables):
    found = timed("fit", setting.work, *inputs(study(setting, "biobank", BIOBANK), kind), **variables)
    summary = read_table(setting.work / "summary.tsv")
    means = {name: round(float(summary[name].mean()), 4) for name in ("h2", "held_out_r2")}
    setting.record(**found, traits=len(summary["h2"]), **means)


def step_two(kind, setting):
    """With the model of step 1, which is then deleted. Causal variants are on odd chromosomes only."""
    model, geno = setting.work.parent / kind, setting.data / "biobank/cohort"
    found = timed("test", setting.work, "--geno", geno, "--model", model)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        n_variants, means = zip(*pool.map(null_mean, setting.work.glob("*.assoc.tsv.gz")), strict=True)
    nulls = {"null_mean": round(float(np.mean(means)), 4), "null_range": [round(f(means), 3) for f in (min, max)]}
    setting.record(**found, traits=len(means), variants_a_second=round(n_variants[0] / found["seconds"]), **nulls)
    for folder in (model, setting.work):
        shutil.rmtree(folder)


def null_mean(path):
    """A table's number of variants, and its mean chi-square on the even chromosomes."""
    kinds = {"chromosome": pa.int64(), "beta": pa.float64(), "standard_error": pa.float64()}
    wanted = pyarrow.csv.ConvertOptions(column_types=kinds, include_columns=list(kinds))
    table = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter="\t"), convert_options=wanted)
    chromosome, beta, error = (column.to_numpy() for column in table.columns)
    return len(beta), float(np.nanmean((beta / error)[chromosome % 2 == 0] ** 2))


PARTS = {"warm": warm, "stability": stability, "biobank": biobank, "one": partial(step_one, "one")}
for kind in ("quantitative", "binary"):
    PARTS |= {kind: partial(step_one, kind), f"{kind}-test": partial(step_two, kind)}
PARTS["small-card"] = partial(step_one, "one", CUPY_GPU_MEMORY_LIMIT=str(SMALL_CARD))
