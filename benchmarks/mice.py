"""The real mice: each quantitative trait against GEMMA's exact LOCO mixed model, if `gemma` is installed.

    python benchmarks/mice.py MICE_FOLDER --work DIR

MICE_FOLDER holds mouse_hs1940.{bed,bim,fam}.gz, from GEMMA's examples.
"""

import argparse
import gzip
import subprocess
from pathlib import Path

import numpy as np
from scipy.stats import chi2
from tools import Job, Outcome, gwas_mpi, read_bim, read_table

TRAITS = {"CD8": 1, "MCH": 6}
"""The number of each trait's column, among the .fam file's traits."""


def unpack(source, work):
    work.mkdir(parents=True, exist_ok=True)
    for suffix in ("bed", "bim", "fam"):
        (work / f"mice.{suffix}").write_bytes(gzip.decompress((source / f"mouse_hs1940.{suffix}.gz").read_bytes()))
    return work / "mice"


def gemma(job, work):
    outcome, bim = Outcome(), read_bim(job.geno)

    def call(variants, name, *options):
        (work / "variants.txt").write_text("\n".join(variants) + "\n")
        command = ["gemma", "-bfile", job.geno, "-snps", work / "variants.txt", "-outdir", work, "-o", name, *options]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)

    for trait in job.traits:
        parts = []
        for chromosome in dict.fromkeys(bim["chromosome"]):
            own, result = bim["chromosome"] == chromosome, work / f"{trait}_{chromosome}.assoc.txt"
            if not result.exists():
                call(bim["rsid"][~own], "kinship", "-n", TRAITS[trait], "-gk", 2)
                call(
                    bim["rsid"][own],
                    f"{trait}_{chromosome}",
                    "-n",
                    TRAITS[trait],
                    "-k",
                    work / "kinship.sXX.txt",
                    "-lmm",
                    4,
                )
            parts.append(read_table(result))
        rsid, allele, beta, p = (
            np.concatenate([part[name] for part in parts]) for name in ("rs", "allele1", "beta", "p_score")
        )
        outcome.add(job, trait, rsid, allele, beta, chi2.isf(p, 1))
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mice", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    prefix = unpack(options.mice, options.work)
    fam = [line.split() for line in prefix.with_suffix(".fam").read_text().splitlines()]
    rows = [["IID", *TRAITS], *([row[1], *(row[4 + column] for column in TRAITS.values())] for row in fam)]
    (options.work / "traits.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    job, bim = Job(prefix, options.work / "traits.tsv", None, list(TRAITS)), read_bim(prefix)
    exact = gemma(job, options.work)
    outcomes = {"GEMMA": exact, "gwas-mpi": gwas_mpi(job, options.work)}
    print("| Trait | Tool | Top variant | -log10 p | Mean chi-square | z against GEMMA's |\n" + "|---" * 6 + "|")
    for trait in TRAITS:
        shared = ~np.isnan(sum(outcome.chi2[trait] for outcome in outcomes.values()))
        for name, outcome in outcomes.items():
            z = [(np.sign(o.beta[trait]) * np.sqrt(o.chi2[trait]))[shared] for o in (outcome, exact)]
            top = np.nanargmax(outcome.chi2[trait])
            hit = f"{bim['rsid'][top]} (chr {bim['chromosome'][top]})"
            figures = f"{-np.log10(chi2.sf(outcome.chi2[trait][top], 1)):.1f} | {np.mean(z[0] ** 2):.2f}"
            print(f"| {trait} | {name} | {hit} | {figures} | {np.corrcoef(*z)[0, 1]:.3f} |")


if __name__ == "__main__":
    main()
