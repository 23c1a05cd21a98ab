"""Fine-mapping against susieR: agreement on its N3finemapping data, and time on one thread.

python benchmarks/finemap_speed.py --work DIR
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

import numba
import numpy as np
import susier
from finemap_loci import cohort_rows
from tools import Job, Outcome

import gwas_mpi
from gwas_mpi.backend.layout import unpack
from gwas_mpi.simulation.loci import draw_genetic, draw_outcome

METHODS = ("susie", "auto", "esnn")
SHAPES = [
    # samples, variants, inheritance, prevalence, whether susieR runs
    (5_000, 200, "dominance", 0, True),
    (20_000, 2_000, "additive", 0, True),
    (20_000, 2_000, "independent", 0, True),
    (20_000, 2_000, "additive", 0.2, True),
    (20_000, 20_000, "independent", 0, False),
    (400_000, 2_000, "independent", 0, False),
]


def agreement(work):
    fits, numbers = susier.run("n3", work), np.fromfile(work / "n3.bin")
    columns = numbers[2:].reshape(-1, int(numbers[0])).T
    genotypes, traits = np.split(columns, [int(numbers[1])], axis=1)
    print("| N3finemapping trait | Largest difference in PIP | Sets | The same |\n" + "|---" * 4 + "|")
    for (name, fit), trait in zip(fits.items(), traits.T, strict=True):
        found = gwas_mpi.finemap(genotypes, trait, method="susie", device="cpu")
        same = set(map(frozenset, found.sets)) == set(map(frozenset, fit.sets))
        print(f"| {name} | {np.abs(found.pip - fit.pip).max():.4f} | {len(fit.sets)} | {'yes' if same else 'NO'} |")


def write_files(folder, rows, trait):
    (folder / "locus.bed").write_bytes(b"\x6c\x1b\x01" + rows.tobytes())
    (folder / "locus.bim").write_text("".join(f"1\tv{j}\t0\t{j + 1}\tA\tG\n" for j in range(len(rows))))
    (folder / "locus.fam").write_text("".join(f"0 S{i} 0 0 0 -9\n" for i in range(len(trait))))
    (folder / "trait.tsv").write_text("IID\tY\n" + "".join(f"S{i}\t{y:.6g}\n" for i, y in enumerate(trait)))


def time_shape(folder, seed, n_samples, n_variants, inheritance, prevalence, with_peer):
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng([seed, n_samples, n_variants]), cohort_rows(n_samples, n_variants, seed)
    genetic = draw_genetic(unpack(rows[rng.choice(n_variants, 5, replace=False)], n_samples), inheritance, 0.1, rng)[1]
    trait, calls = draw_outcome(genetic, 0.1, "threshold", prevalence, rng), unpack(rows, n_samples)
    write_files(folder, rows, trait)
    label, peer = f"{n_samples:,} x {n_variants:,}, {inheritance}{', binary' * bool(prevalence)}", None
    if with_peer:
        susier.put(folder, "locus", calls, trait)
        start, fit = time.perf_counter(), susier.run("individual", folder)["locus"]
        peer = fit.seconds, time.perf_counter() - start
        print(f"| {label} | susieR | {len(fit.sets)} | {peer[0]:.2f} | {peer[1]:.2f} | |")
    # The same float64 matrix that susieR takes, where that is of a sensible size.
    matrix = calls.T.astype(float) if calls.size <= 10**8 else calls.T
    for method in METHODS:
        gwas_mpi.finemap(matrix[:, :50].copy(order="K"), trait, method=method, device="cpu")  # loads the kernels
        start, found = time.perf_counter(), gwas_mpi.finemap(matrix, trait, method=method, device="cpu")
        seconds, outcome = time.perf_counter() - start, Outcome()
        inputs = ["--geno", folder / "locus", "--pheno", folder / "trait.tsv", "--region", f"1:1-{n_variants}"]
        settings = ["--method", method, "--threads", 1, "--device", "cpu", "--overwrite", "--out", folder / method]
        for _ in range(2 if with_peer else 1):  # the first run ever compiles the kernels
            outcome.launch([sys.executable, "-m", "gwas_mpi", "finemap", *inputs, *settings], Job(*[None] * 4), folder)
        cells = [
            f"{own:.2f}" + (f" ({peer[k] / own:.0f}x)" if peer else "")
            for k, own in enumerate((seconds, outcome.seconds[-1]))
        ]
        print(f"| {label} | `{method}` | {len(found.sets)} | {' | '.join(cells)} | {outcome.peak_mb:.0f} |", flush=True)
    shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    options, has_peer = parser.parse_args(), susier.installed()
    options.work.mkdir(parents=True, exist_ok=True)
    numba.set_num_threads(1)
    if has_peer:
        agreement(options.work)
    print("\n| Locus | Method | Sets | Call, s | Command, s | Peak MB |\n" + "|---" * 6 + "|")
    for *shape, with_peer in SHAPES:
        time_shape(options.work / "locus", options.seed, *shape, with_peer and has_peer)


if __name__ == "__main__":
    main()
