"""The two tables of `finemap`: every variant of each locus, and its credible sets."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.finemapping.posterior import Posterior
from gwas_mpi.io.results import writing
from gwas_mpi.io.tables.variants import Variants

SUFFIX, SETS_SUFFIX = ".finemap.tsv.gz", ".credible_sets.tsv"
_EFFECTS = ("additive_effect", "dominance_effect", "heterozygote_effect", "homozygote_effect")
COLUMNS = (
    *("rsid", "region", "pip", "credible_set", *_EFFECTS, "purity", "r2"),
    *("neg_log_10_p_value", "neg_log_10_p_genotypic", "effect_allele_frequency", "n"),
)
SETS_HEADER = (
    b"region\tcredible_set\tsize\tcoverage\tpurity\tlog_10_bayes_factor\tconverged\tlead\tlead_pip\tvariants\n"
)


def variant_rows(variants: Variants, region: str, found: Posterior, core: slice, is_near: np.ndarray) -> bytes:
    """Compressed rows for `core`, and for the members of sets that are near. A member of several has its likeliest."""
    number, purity = np.full((2, len(variants)), np.nan)
    inside = found.members.any(axis=0)
    if inside.any():
        best = (found.alpha * found.members).argmax(axis=0)[inside]
        number[inside] = best + 1
        purity[inside] = found.purity[best]
    text = (pa.scalar(part, pa.large_string()) for part in (region, "\t"))
    writer = writing.RowWriter(variants, rsid=pc.binary_join_element_wise(variants.rsid, *text))
    effects = (getattr(found, name) for name in _EFFECTS)
    marginal = (found.neg_log_10_p_value, found.neg_log_10_p_genotypic, found.frequency, found.n_called)
    kept = inside & is_near
    kept[core] = True
    return writer.rows([], [found.pip, number, *effects, purity, found.r2, *marginal], kept)


def set_rows(variants: Variants, region: str, found: Posterior) -> bytes:
    lines = []
    for k, members in enumerate(found.sets):
        names = variants.rsid.take(members).to_pylist()
        figures = (found.alpha[k, members].sum(), found.purity[k], found.log_bayes_factor[k] / np.log(10))
        cells = (region, k + 1, len(members), *(f"{figure:.6g}" for figure in figures), str(found.converged).lower())
        lines.append("\t".join(map(str, (*cells, names[0], f"{found.pip[members[0]]:.6g}", ",".join(names)))) + "\n")
    return "".join(lines).encode()
