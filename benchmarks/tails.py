"""Far tails of a rare binary trait's p-values, on millions of null variants, by minor allele count.

    python benchmarks/tails.py --work DIR

Traits are fitted on a simulated cohort with siblings and two populations. The tested variants are another draw of the
same pedigree, so that all of them are null.
"""

import argparse
from pathlib import Path

import numpy as np
from tools import read_table, simulate

import gwas_mpi
from gwas_mpi.options.simulation import CohortDesign
from gwas_mpi.simulation.cohort import draw_pedigree, genotype_rows

LEVELS = (1e-2, 1e-3, 1e-4, 1e-5)
COUNTS = (10, 50, 400, 2000, np.inf)


def write_null_variants(prefix, fam, n_samples, n_variants, seed):
    design = CohortDesign(samples=n_samples, variants=n_variants, chromosomes=22, min_maf=0.0002, fst=0.001)
    with prefix.with_suffix(".bed").open("wb") as bed, prefix.with_suffix(".bim").open("w") as bim:
        bed.write(b"\x6c\x1b\x01")
        for chromosome in range(22):
            for rows in genotype_rows(design, draw_pedigree(design, seed), seed + 1, chromosome):
                bed.write(rows[::4].tobytes())  # neighbours are in LD, and would add little
                bim.write(f"{chromosome + 1} . 0 1 A G\n" * len(rows[::4]))
    prefix.with_suffix(".fam").write_text(fam.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--variants", type=int, default=300_000)
    parser.add_argument("--traits", type=int, default=16)
    parser.add_argument("--prevalence", type=float, default=0.01)
    options = parser.parse_args()
    design = {"samples": options.samples, "variants": 44_000, "prevalence": options.prevalence, "seed": 30}
    study, null = simulate(options.work, n_traits=options.traits, **design), options.work / "null"
    write_null_variants(null, study.geno.with_suffix(".fam"), options.samples, 4 * options.variants, design["seed"])
    settings = {"out": options.work / "results", "overwrite": True, "quiet": True, "device": "cpu"}
    model = gwas_mpi.fit(geno=study.geno, pheno=study.pheno, covar=study.covar, **settings).model
    print("| Correction | Minor allele count | Tests |", *(f"p < {level:g} |" for level in LEVELS))
    print("|---" * (3 + len(LEVELS)) + "|")
    for correction in ("firth", "spa"):
        tables = map(
            read_table, gwas_mpi.test(model=model, geno=null, correction=correction, **settings).tables.values()
        )
        p, frequency, n = np.hstack([[t["p_value"], t["effect_allele_frequency"], t["n"]] for t in tables])
        count = 2 * n * np.minimum(frequency, 1 - frequency) + 0.01
        for low, high in [*zip(COUNTS[:-1], COUNTS[1:], strict=True), (COUNTS[0], np.inf)]:  # noqa: RUF007
            own = p[(count >= low) & (count < high) & ~np.isnan(p)]
            cells = (f"{(own < level).sum()} / {len(own) * level:.0f} |" for level in LEVELS)
            print(
                f"| {correction} | {low} {f'to {high}' if high < np.inf else 'and up'} | {len(own):,} |",
                *cells,
                flush=True,
            )


if __name__ == "__main__":
    main()
