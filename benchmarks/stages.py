"""How far each stage of `run` is from the rate of its kernel, on one thread.

    python benchmarks/stages.py --work DIR [--samples N] [--variants M] [--traits 1 8] [--prevalence P]

A stage's work is counted as it runs, in genotype-columns, pairs or bytes. Its floor is that work at the best rate that
the kernel reaches alone, measured before and after. *On the host* is the time outside the backend's kernels, which a
GPU would not shorten; the buckets of a large cohort's relatives are not counted as a kernel.
"""

import argparse
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numba
import numpy as np
from tools import simulate, stage_seconds

import gwas_mpi
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.layout import imputed_tables
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.progress import Progress

WORK = {
    "dot_digits": lambda codes, tables, digits, *_: len(codes) * digits.size,
    "add_digits": lambda codes, tables, update, out, *_: len(codes) * len(update.digits) * out.shape[1],
    "close_pairs": lambda bits, start, stop, *_: (stop - start) * (bits.shape[1] - (start + stop) / 2),
}
OTHER_KERNELS = ("quantize", "sweep", "expand", "count_codes")


def best_rate(work, function):
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return work / min(seconds)


def kernel_rates(bed):
    numba.set_num_threads(1)
    backend, rng = CpuBackend(), np.random.default_rng(0)
    codes, tables = backend.empty((2048, 5120), np.uint8), imputed_tables(np.ones(2048))
    codes[:] = rng.integers(256, size=codes.shape, dtype=np.uint8)
    digits = backend.to_digits(rng.standard_normal((96, 20_480), np.float32), 1).digits
    product = best_rate(len(codes) * digits.size, lambda: backend.dot_digits(codes, tables, digits))
    bits = rng.integers(2**64, size=(32, 20_480), dtype=np.uint64)
    pairs = best_rate(WORK["close_pairs"](bits, 0, 2048), lambda: backend.close_pairs(bits, 0, 2048, 0, 1))
    size = min(bed.stat().st_size, 2**27)
    read = best_rate(size, lambda: np.fromfile(bed, np.uint8, size))
    return {"dot_digits": product, "add_digits": product, "close_pairs": pairs, "read": read}


def measured_run(job, out):
    """For each stage: its seconds, those inside the kernels, and each kernel's work."""
    work, inside, current = defaultdict(Counter), Counter(), [""]
    stage, read = Progress.stage, GenotypeFiles.read

    def counted(name):
        kernel = getattr(CpuBackend, name)

        def call(backend, *arguments):
            start, result = time.perf_counter(), kernel(backend, *arguments)
            inside[current[0]] += time.perf_counter() - start
            work[current[0]][name] += WORK[name](*arguments) if name in WORK else 0
            return result

        return call

    def named_stage(progress, name):
        current[0] = name
        return stage(progress, name)

    def counted_read(files, variants, subset, *more):
        work[current[0]]["read"] += len(variants) * subset.row_bytes
        return read(files, variants, subset, *more)

    with ExitStack() as stack:
        for name in (*WORK, *OTHER_KERNELS):
            stack.enter_context(patch.object(CpuBackend, name, counted(name)))
        stack.enter_context(patch.object(Progress, "stage", named_stage))
        stack.enter_context(patch.object(GenotypeFiles, "read", counted_read))
        inputs = {"geno": job.geno, "pheno": job.pheno, "covar": job.covar, "traits": job.traits}
        gwas_mpi.run(**inputs, out=out, threads=1, device="cpu", no_report=True, quiet=True, overwrite=True)
    return stage_seconds(out), inside, work


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--variants", type=int, default=44_000)
    parser.add_argument("--traits", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prevalence", type=float, default=0)
    parser.add_argument("--fst", type=float, default=0.01)
    options = parser.parse_args()
    design = {name: getattr(options, name) for name in ("samples", "variants", "prevalence", "fst")}
    tiny = simulate(options.work / "tiny", samples=500, variants=2200, n_traits=1, prevalence=options.prevalence)
    measured_run(tiny, options.work / "results")  # loads the package and its kernels
    study = simulate(options.work / "study", **design, n_traits=max(options.traits), n_covariates=10, seed=2)
    for n_traits in options.traits:
        before = kernel_rates(bed := study.geno.with_suffix(".bed"))
        seconds, inside, work = measured_run(study.first(n_traits), options.work / "results")
        rates = {name: (rate + before[name]) / 2 for name, rate in kernel_rates(bed).items()}
        floors = {name: sum(work[name][kernel] / rate for kernel, rate in rates.items()) for name in seconds}
        floors["Total"], inside["Total"] = sum(floors.values()), inside.total()
        print(f"\n{n_traits} trait(s); rates in 10^9 a second:", {name: round(r / 1e9, 2) for name, r in rates.items()})
        print("| Stage | Seconds | On the host | Floor | Share of the kernel's rate |\n" + "|---" * 5 + "|")
        for name, taken in seconds.items():
            cells = (name, taken, taken - inside[name], floors[name], floors[name] / taken)
            print("| {} | {:.2f} | {:.2f} | {:.2f} | {:.0%} |".format(*cells), flush=True)


if __name__ == "__main__":
    main()
