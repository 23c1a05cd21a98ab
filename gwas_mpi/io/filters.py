"""The samples and variants that a user's filters leave, with a count after each."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.samples import Samples
from gwas_mpi.io.text import read_lines
from gwas_mpi.io.variants import Variants, canonical_chromosome
from gwas_mpi.options.common import Filters
from gwas_mpi.options.gwas import Testing

Counts = dict[str, int]


def _listed(path: Path) -> list[list[str]]:
    """The words of each line that is not blank or a comment."""
    lines = (line.replace('"', "").split() for line in read_lines(path))
    return [words for words in lines if words and not words[0].startswith("#")]


def read_sample_list(path: Path, samples: Samples) -> np.ndarray:
    """Which of `samples` a file lists, one a line as IID or as FID and IID, with or without a header."""
    rows = list(dict.fromkeys(tuple(re.split("[,; ]+", " ".join(words).strip(",; "))[:2]) for words in _listed(path)))
    if not rows:
        return np.zeros(len(samples), bool)
    fid = [row[0] for row in rows] if all(len(row) == 2 for row in rows) else None
    return samples.find_in(Samples(str(path), [row[-1] for row in rows], fid)) >= 0


def filter_samples(samples: Samples, filters: Filters) -> tuple[np.ndarray, Counts]:
    kept, counts = np.ones(len(samples), bool), Counts()
    for flag, path, listed_stay in (("--keep", filters.keep, True), ("--remove", filters.remove, False)):
        if path:
            kept &= read_sample_list(path, samples) == listed_stay
            counts |= _left(kept, "samples", flag)
    return kept, counts


def filter_variants(variants: Variants, filters: Filters) -> tuple[np.ndarray, Counts]:
    kept, counts = np.ones(len(variants), bool), Counts()
    for flag, path, listed_stay in (("--extract", filters.extract, True), ("--exclude", filters.exclude, False)):
        if path:
            names = pa.array([word for words in _listed(path) for word in words], pa.large_string())
            kept &= pc.is_in(variants.rsid, names).to_numpy(zero_copy_only=False) == listed_stay
            counts |= _left(kept, "variants", flag)
    return kept, counts


def tested_variants(variants: Variants, filters: Filters, options: Testing) -> tuple[np.ndarray, Counts]:
    """`filter_variants`, and then step 2's own choice of chromosomes and region."""
    kept, counts = filter_variants(variants, filters)
    if options.chr:
        kept &= _on_chromosomes(variants, list(options.chr), "--chr")
        counts |= _left(kept, "variants", "--chr")
    if options.region:
        parts = re.fullmatch(r"(.+):(\d[\d,]*)-(\d[\d,]*)", options.region.replace(" ", ""))
        if not parts:
            raise GwasError(f"--region must look like 17:30000000-38000000, not {options.region!r}")
        start, end = (int(part.replace(",", "")) for part in parts.groups()[1:])
        own, position = _on_chromosomes(variants, [parts[1]], "--region"), variants.position.to_numpy()
        inside = own & (position >= start) & (position <= end)
        if not inside.any():
            span = f"{position[own].min()} to {position[own].max()}"
            raise GwasError(f"--region {options.region} holds no variant; that chromosome's run from {span}")
        kept &= inside
        counts |= _left(kept, "variants", "--region")
    return kept, counts


def _on_chromosomes(variants: Variants, wanted: list[str], flag: str) -> np.ndarray:
    names, chromosome = variants.chromosomes
    if absent := [name for name in wanted if canonical_chromosome(name) not in names]:
        raise GwasError(f"{flag}: the genotypes have no chromosome {few(absent)}; they have {few(names, 30)}")
    return np.isin(chromosome, [names.index(canonical_chromosome(name)) for name in wanted])


def _left(kept: np.ndarray, what: str, flag: str) -> Counts:
    if not kept.any():
        raise GwasError(f"{flag} leaves no {what}")
    return {f"{what} after {flag}": int(kept.sum())}
