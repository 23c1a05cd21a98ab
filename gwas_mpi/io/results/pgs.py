"""Polygenic score files: one weight a variant, per copy of its effect allele."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError
from gwas_mpi.io.results import writing
from gwas_mpi.io.tables.table import Table
from gwas_mpi.io.tables.variants import Variants

SUFFIX = ".pgs.tsv.gz"


def write_weights(path: Path, variants: writing.RowWriter, effects: np.ndarray) -> None:
    path.write_bytes(writing.header(["beta", "rsid"]) + variants.rows([effects]) + writing.END_OF_FILE)


def read_weights(path: Path) -> tuple[Variants, np.ndarray]:
    """The variants, with the effect allele as ALT, and their weights."""
    table = Table(path, ("effect_allele",))
    table.require([*writing.VARIANT_COLUMNS, "beta", "rsid"], "a score file needs the columns that `fit` writes")
    if "lambda" in table.names and len(set(table.labels("lambda"))) > 1:
        raise GwasError(f"{path} holds a whole lasso path; give the chosen model, which ends in .lasso{SUFFIX}")
    names = ("chromosome", "rsid", "effect_allele", "other_allele")
    chromosome, rsid, alt, ref = (pa.array(table.labels(name), pa.large_string()) for name in names)
    position = np.nan_to_num(table.numbers("base_pair_location")).astype(np.int64)
    weights = table.numbers("beta")
    if np.isnan(weights).any():
        raise GwasError(f"{path}: {rsid[int(np.isnan(weights).argmax())]} has no beta")
    return Variants(chromosome, pa.array(position), rsid, alt, ref), weights


class AlleleMatcher:
    """Finds variants among `target`: by ID, which also bridges genome builds, and else by position."""

    def __init__(self, target: Variants) -> None:
        self._keys = [_unique(_joined(site, *_alleles(target))) for site in _sites(target)]

    def __call__(self, variants: Variants) -> tuple[np.ndarray, np.ndarray]:
        """Each variant's place in the target, or -1, and whether its ALT is the target's REF there.

        Alleles on the other strand match too, unless that is the same as swapping them (A/T and C/G).
        """
        place = np.full(len(variants), -1)
        swapped = np.zeros(len(variants), bool)
        alleles = _alleles(variants)
        bases, others = (pa.array(list(letters), pa.large_string()) for letters in ("ACGT", "TGCA"))
        complements = [others.take(pc.index_in(allele, bases)) for allele in alleles]
        for alt, ref in (alleles, complements):
            for site, keys in zip(_sites(variants), self._keys, strict=True):
                for pair, is_swapped in (((alt, ref), False), ((ref, alt), True)):
                    found = pc.index_in(_joined(site, *pair), keys, skip_nulls=True).fill_null(-1).to_numpy()
                    new = (place < 0) & (found >= 0)
                    place[new] = found[new]
                    swapped[new] = is_swapped
        return place, swapped


def _alleles(variants: Variants) -> list[pa.Array]:
    return [pc.utf8_upper(variants.alt), pc.utf8_upper(variants.ref)]


def _joined(*parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar(" ", pa.large_string()))


def _sites(variants: Variants) -> list[pa.Array]:
    """Two names for each variant's site, null where it has none."""
    names, chromosome = variants.chromosomes
    located = _joined(pa.array(names, pa.large_string()).take(chromosome), variants.position.cast(pa.large_string()))
    return [
        pc.if_else(pc.equal(variants.rsid, "."), None, variants.rsid),
        pc.if_else(pc.greater(variants.position, 0), located, None),
    ]


def _unique(keys: pa.Array) -> pa.Array:
    """`keys` with null for any that occurs twice."""
    codes = pc.dictionary_encode(keys).indices.fill_null(-1).to_numpy() + 1
    return pc.if_else(pa.array(np.bincount(codes)[codes] == 1), keys, None)
