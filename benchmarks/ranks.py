"""Ranks: their speed and memory, the agreement of their results, and what they send each other.

python benchmarks/ranks.py --work DIR scaling|traffic
python benchmarks/ranks.py --work DIR agreement [--mice FOLDER]
"""

import argparse
import gzip
import json
import pickle
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from tools import Job, Outcome, gwas_mpi_command, read_table, simulate

MPIEXEC = Path(sys.executable).with_name("mpiexec")


def launch(n_ranks, command, job, folder, *options):
    outcome, launcher = Outcome(), [MPIEXEC, "-n", n_ranks] * (n_ranks > 1)
    outcome.launch([*launcher, *gwas_mpi_command(command, job, folder, "--geno", job.geno, *options)], job, folder)
    return outcome


def tables(job, n_traits=None):
    return [
        "--pheno",
        job.pheno,
        "--traits",
        ",".join(job.traits[:n_traits]),
        *["--covar", job.covar] * bool(job.covar),
    ]


def scaling(options):
    design = {"samples": options.samples, "variants": options.variants, "n_covariates": 9, "n_traits": 8, "seed": 4}
    job, model = simulate(options.work / "study", **design).with_population(), options.work / "fit"
    print(f"Packed genotypes: {options.samples * options.variants / 2**22:.0f} MB, and five times that for `test`")
    print("| Command | One rank, s | Two, s | Ratio | Peak MB, one | Peak MB, each of two |\n" + "|---" * 6 + "|")
    longer = simulate(options.work / "longer", **design | {"variants": 5 * options.variants, "n_traits": 1})
    for command, own, arguments in (
        ("fit", job, tables(job)),
        ("test", longer, ["--model", model]),
        ("stability", job, [*tables(job, 1), "--replicates", 200]),
    ):
        one, two = (launch(n_ranks, command, own, options.work / command, *arguments) for n_ranks in (1, 2))
        cells = (one.seconds[0], two.seconds[0], one.seconds[0] / two.seconds[0], one.peak_mb, two.peak_mb)
        print("| `{}` | {:.1f} | {:.1f} | {:.2f} | {:.0f} | {:.0f} |".format(command, *cells), flush=True)


def agreement(options):
    jobs = {"simulated": simulate(options.work / "study", samples=3000, variants=8800, n_traits=2, prevalence="0,0.2")}
    if options.mice:
        from mice import TRAITS, unpack

        prefix, pheno = unpack(options.mice, options.work / "mice"), options.work / "mice/traits.tsv"
        rows = [
            [*row[:2], *(row[4 + n] for n in TRAITS.values())]
            for row in map(str.split, prefix.with_suffix(".fam").open())
        ]
        pheno.write_text("".join("\t".join(row) + "\n" for row in [["FID", "IID", *TRAITS], *rows]))
        jobs["mice"] = Job(prefix, pheno, None, list(TRAITS))
    for name, job in jobs.items():
        first = options.work / f"{name}-1"
        for n_ranks in (1, 2, 3, 5):
            folder = options.work / f"{name}-{n_ranks}"
            launch(n_ranks, "run", job, folder, *tables(job), "--no-report")
            launch(n_ranks, "test", job, folder / "same", "--model", first)
            launch(n_ranks, "finemap", job, folder / "same", "--hits", first)
            for command in ("stability", "permute", "bootstrap"):
                launch(n_ranks, command, job, folder / "same", *tables(job, 1), "--replicates", 20)
            paths = sorted((first / "same").glob("*.gz"))
            differ = [p.name for p in paths if gzip.open(p).read() != gzip.open(folder / "same" / p.name).read()]  # noqa: SIM115
            z, z1 = (np.array([z_scores(f / f"{t}.assoc.tsv.gz") for t in job.traits]) for f in (folder, first))
            least, ratios = (
                min(np.corrcoef(a, b)[0, 1] for a, b in zip(z, z1, strict=True)),
                (z**2).sum(1) / (z1**2).sum(1),
            )
            print(f"{name}, {n_ranks} ranks: least correlation of z {least:.5f}, chi-square ratios {ratios.round(4)};")
            print(f"  of {len(paths)} other tables these differ: {differ}", flush=True)


def z_scores(path):
    table = read_table(path)
    return np.nan_to_num(table["beta"] / table["standard_error"])


def traffic(options):
    """Counts what each collective of a two-rank fit is given."""
    design = {"samples": 20_000, "variants": 11_000, "n_traits": 8, "n_covariates": 9}
    job = simulate(options.work / "study", **design).with_population()
    inputs = {"geno": job.geno, "pheno": job.pheno, "covar": job.covar, "out": options.work / "traffic"}
    Outcome().launch(
        [MPIEXEC, "-n", 2, sys.executable, __file__, "--counted", json.dumps(inputs, default=str)], job, inputs["out"]
    )
    print((inputs["out"] / "output.txt").read_text().splitlines()[-1])


def counted(inputs):
    import gwas_mpi
    from gwas_mpi.mixed.passes import Sweeper
    from gwas_mpi.parallel import world

    ranks, seen, sweep = world(), Counter(), Sweeper.sweep

    def wrap(name, method):
        def call(value, *rest):
            seen.update(
                {f"{name} calls": 1, f"{name} bytes": getattr(value, "nbytes", None) or len(pickle.dumps(value))}
            )
            return method(value, *rest)

        setattr(ranks, name, call)

    def counting_sweep(self, panel):
        start = time.perf_counter()
        sweep(self, panel)
        seen.update({"sweeps": 1, "model passes": len(panel.members), "sweep seconds": time.perf_counter() - start})

    for name in ("allreduce", "allgather", "broadcast", "ring_shift", "ring_shift_array"):
        wrap(name, getattr(ranks, name))
    Sweeper.sweep = counting_sweep
    gwas_mpi.fit(**inputs, threads=1, device="cpu", quiet=True, overwrite=True)
    if ranks.rank == 0:
        print(dict(sorted(seen.items())))


def main():
    if sys.argv[1:2] == ["--counted"]:
        return counted(json.loads(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (scaling, agreement, traffic)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--mice", type=Path)
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--variants", type=int, default=110_000)
    options = parser.parse_args()
    return parts[options.part](options)


if __name__ == "__main__":
    main()
