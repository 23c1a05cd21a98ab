"""The share of credible sets that hold a causal variant, over a whole genome with long LD and strong hits.

    python benchmarks/finemap_genome.py --work DIR [--traits 10] [--method auto]

Each study is tested by `test`, and fine-mapped by `finemap --hits` with its defaults.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri

import gwas_mpi
from gwas_mpi.backend.layout import HET, HOM_ALT, HOM_REF, MISSING, pack
from gwas_mpi.io.results.reading import read_rows

N_SAMPLES, N_CHROMOSOMES, N_VARIANTS, SPACING = 8_000, 4, 2_000, 20_000
"""A chromosome has 2,000 variants in 40 Mb."""
N_CAUSAL = 12
SHARES = np.geomspace(0.15, 0.004, N_CAUSAL)
"""Of the variance, for each causal variant: z-scores from about 35 down to 6."""


class Study(NamedTuple):
    name: str
    trait: str = "normal"
    missing: str = "none"


STUDIES = [
    Study("Normal"),
    Study("Normal, 1% of calls missing", missing="1%"),
    Study("Normal, 5% of calls missing", missing="5%"),
    Study("Binary", "binary"),
    Study("Log-normal", "log-normal"),
    Study("Mostly zero", "mostly zero"),
    Study("Three outliers", "outliers"),
    Study("Variance by ancestry", "unequal"),
    Study("Normal, calls missing by batch", "noisy batch", "by batch"),
    Study("Binary, calls missing by batch", "case batch", "by batch"),
]


def draw_chromosome(rng, minority):
    """Alleles are thresholds of two autoregressions: one fades over 200 kb, and a weaker one over 4 Mb."""
    frequency = np.exp(rng.uniform(np.log(0.001), np.log(0.5), N_VARIANTS))
    frequency = np.where(rng.random(N_VARIANTS) < 0.5, frequency, rng.uniform(0.05, 0.5, N_VARIANTS))
    frequency = np.repeat(frequency[::2], 2)  # neighbours of one frequency can be close tags
    thresholds = ndtri(frequency)[:, None] + rng.normal(0, 0.3, (N_VARIANTS // 2, 1)).repeat(2, axis=0) * minority
    near, far = rng.standard_normal((2, 2, N_SAMPLES), np.float32)
    calls = np.zeros((N_VARIANTS, N_SAMPLES), np.int8)
    for j in range(N_VARIANTS):
        for latent, rho in ((near, 0.998 if j % 2 else 0.8), (far, 0.995)):
            latent *= rho
            latent += (1 - rho**2) ** 0.5 * rng.standard_normal(latent.shape, np.float32)
        calls[j] = (0.5**0.5 * (near + far) < thresholds[j]).sum(axis=0)
    return calls


def write_genotypes(prefix, calls, is_missing):
    codes = np.where(is_missing, np.uint8(MISSING), np.array([HOM_REF, HET, HOM_ALT], np.uint8)[calls])
    prefix.with_suffix(".bed").write_bytes(b"\x6c\x1b\x01" + pack(codes)[:, : N_SAMPLES // 4].tobytes())
    rows = (f"{j // N_VARIANTS + 1} v{j} 0 {(j % N_VARIANTS + 1) * SPACING} A G\n" for j in range(len(calls)))
    prefix.with_suffix(".bim").write_text("".join(rows))
    prefix.with_suffix(".fam").write_text("".join(f"S{i} S{i} 0 0 0 -9\n" for i in range(N_SAMPLES)))
    return prefix


def draw_missing(rng, kind, shape, in_batch):
    if kind == "by batch":
        return (rng.random(shape[0]) < 0.3)[:, None] & ~in_batch
    return rng.random(shape, np.float32) < {"none": 0, "1%": 0.01, "5%": 0.05}[kind]


def draw_trait(rng, kind, genetic, minority, in_batch):
    noise = rng.standard_normal(N_SAMPLES)
    if kind in ("binary", "case batch"):
        baseline = -1 if kind == "binary" else np.where(in_batch, -0.5, -3.5)
        return (rng.random(N_SAMPLES) < expit(baseline + 2 * genetic)).astype(int)
    if kind == "mostly zero":
        return (genetic + noise > 1) * rng.exponential(size=N_SAMPLES)
    if kind == "log-normal":
        return np.exp(genetic + noise)
    if kind == "outliers":
        noise[rng.choice(N_SAMPLES, 3)] = 15, 25, 40
    deviation = {"unequal": np.where(minority, 2, 0.6), "noisy batch": np.where(in_batch, 1.5, 0.5)}
    return genetic + noise * deviation.get(kind, 1)


def write_table(path, columns):
    rows = zip((f"S{i}" for i in range(N_SAMPLES)), *columns.values(), strict=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [("IID", *columns), *rows]))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--traits", type=int, default=10)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    work = options.work
    work.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(options.seed)
    minority, in_batch = rng.random((2, N_SAMPLES)) < [[0.2], [0.35]]
    calls = np.concatenate([draw_chromosome(rng, minority) for _ in range(N_CHROMOSOMES)])
    common = np.flatnonzero(calls.mean(axis=1) > 0.04)
    covar = write_table(work / "covar.tsv", {"minority": minority.astype(int)})
    common_options = {"device": "cpu", "threads": 1, "quiet": True, "overwrite": True, "covar": covar}
    print("| Study | Sets | Coverage | Causal variants in a set | CPU seconds |\n|---|---|---|---|---|")
    for study in STUDIES:
        geno = write_genotypes(work / "genome", calls, draw_missing(rng, study.missing, calls.shape, in_batch))
        causal = {f"Y{k}": rng.choice(common, N_CAUSAL, replace=False) for k in range(options.traits)}
        traits = {}
        for name, variants in causal.items():
            own = calls[variants] - calls[variants].mean(axis=1, keepdims=True)
            genetic = rng.choice([-1, 1], N_CAUSAL) * np.sqrt(SHARES) / own.std(axis=1) @ own
            traits[name] = draw_trait(rng, study.trait, genetic, minority, in_batch)
        inputs = common_options | {"geno": geno, "pheno": write_table(work / "traits.tsv", traits)}
        gwas_mpi.test(**inputs, no_model=True, out=work / "hits")
        mapping = inputs | {"hits": work / "hits", "method": options.method, "out": work / "sets"}
        if study is STUDIES[0]:
            gwas_mpi.finemap(**mapping)  # loads the kernels
        start = time.process_time()
        result = gwas_mpi.finemap(**mapping)
        seconds = time.process_time() - start
        holds, n_found = [], 0
        for name, path in result.sets.items():
            truth = {f"v{j}" for j in causal[name]}
            sets = [set(row["variants"].split(",")) for row in read_rows(path)]
            holds += [bool(truth & members) for members in sets]
            n_found += len(truth & set().union(*sets))
        power = n_found / (N_CAUSAL * options.traits)
        print(f"| {study.name} | {len(holds)} | {np.mean(holds):.3f} | {power:.3f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
