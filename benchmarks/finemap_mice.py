"""A genome scan of the real mice in windows of 500 variants, as in the ESNN paper, with and without the mixed model.

    python benchmarks/finemap_mice.py MICE_FOLDER --work DIR [--figures docs/figures]

MICE_FOLDER holds mouse_hs1940.{bed,bim,fam}.gz, from GEMMA's examples.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from mice import TRAITS, unpack
from tools import read_table

import gwas_mpi

SETTINGS = {"device": "cpu", "threads": 1, "quiet": True, "overwrite": True}


def draw_figure(tables, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(len(tables), figsize=(11, 2.2 * len(tables)), sharex=True, layout="constrained")
    for axis, (trait, table) in zip(axes, tables.items(), strict=True):
        starts = np.flatnonzero(np.append(True, table["chromosome"][1:] != table["chromosome"][:-1]))
        ends, in_set = np.append(starts[1:], len(table["pip"])), ~np.isnan(table["credible_set"].astype(float))
        for start, end in zip(starts[1::2], ends[1::2], strict=True):
            axis.axvspan(start, end, color="#f2f2f2")
        axis.plot(table["pip"], ".", color="#999999", markersize=3)
        axis.plot(np.flatnonzero(in_set), table["pip"][in_set], "o", color="#d55e00", markersize=4, label="In a set")
        axis.set(ylabel=f"PIP, {trait}", ylim=(-0.03, 1.05), xlim=(0, ends[-1]))
        axis.set_xticks((starts + ends) / 2, table["chromosome"][starts])
    axes[0].legend(frameon=False, loc="upper left")
    axes[-1].set_xlabel("Chromosome")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mice", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--figures", type=Path, help="default: --work")
    options = parser.parse_args()
    prefix, pheno = unpack(options.mice, options.work), options.work / "traits.tsv"
    fam = [line.split() for line in prefix.with_suffix(".fam").read_text().splitlines()]
    rows = [["IID", *TRAITS], *([row[1], *(row[4 + column] for column in TRAITS.values())] for row in fam)]
    pheno.write_text("".join("\t".join(row) + "\n" for row in rows))
    model = gwas_mpi.fit(geno=prefix, pheno=pheno, out=options.work, **SETTINGS).model
    columns = ["Adjusted for", "Method", *(f"{trait}: {what}" for trait in TRAITS for what in ("sets", "strongest"))]
    print(f"| {' | '.join(columns)} | Seconds |\n" + "|---" * (len(columns) + 1) + "|")
    for name, source in (("Nothing", {"pheno": pheno}), ("The model", {"model": model})):
        for method in ("susie", "auto", "esnn"):
            start, cells = time.process_time(), [name, f"`{method}`"]
            result = gwas_mpi.finemap(geno=prefix, windows=500, method=method, out=options.work, **source, **SETTINGS)
            seconds = time.process_time() - start
            for sets in map(read_table, result.sets.values()):
                top = sets["log_10_bayes_factor"].argmax()
                where = f"chr {sets['region'][top].split(':')[0]}, set of {sets['size'][top]}"
                cells += [str(len(sets["size"])), f"{sets['lead'][top]} ({where})"]
            print(f"| {' | '.join(cells)} | {seconds:.1f} |", flush=True)
    tables = {trait: read_table(path) for trait, path in result.tables.items()}
    draw_figure(tables, (options.figures or options.work) / "finemapping_mice.png")


if __name__ == "__main__":
    main()
