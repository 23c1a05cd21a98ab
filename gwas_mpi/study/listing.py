"""One reading of the variant lists for step 2: the chunks to test, and the variants to condition on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.core.records import Count, variants_left
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results.associations import NativeLayout
from gwas_mpi.io.tables.chromosomes import HUMAN
from gwas_mpi.io.tables.variants import Located
from gwas_mpi.options.gwas import Testing
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.chunks import VariantChunk, list_chunks
from gwas_mpi.study.filters import VariantFilter

MAX_CONDITIONED = 500
"""Each is a covariate of every test, so time and memory grow with them."""


@dataclass(frozen=True)
class Listing:
    chunks: list[VariantChunk]
    counts: list[Count]
    conditioned: list[Located]

    def conditioned_dosages(self, files: GenotypeFiles, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[n, n_samples], with missing ones at the mean of the `allowed` samples; and which are missing."""
        n_samples = len(files.samples)
        if not self.conditioned:
            return np.zeros((0, n_samples)), np.zeros((0, n_samples), bool)
        everyone = SampleSubset(np.ones(n_samples, bool))
        levels = files.read_dosages(Located.join(self.conditioned).places, everyone).levels[:, :n_samples]
        called = (levels >= 0) & allowed
        mean = (levels * called).sum(axis=1, keepdims=True) / np.maximum(called.sum(axis=1, keepdims=True), 1)
        return np.where(levels >= 0, levels, mean) / LEVEL, levels < 0


def list_tested(
    session: Session, files: GenotypeFiles, choose: VariantFilter, options: Testing, layout: NativeLayout
) -> Listing:
    """Collective."""
    if len(options.condition) > MAX_CONDITIONED:
        raise GwasError(f"--condition names {len(options.condition):,} variants; the limit is {MAX_CONDITIONED}")
    # Only a listing of every file tells what the chromosomes are. The first is right for most cohorts.
    choose.restart(files.declared or HUMAN)
    listing = _list_once(session, files, choose, options.condition, layout)
    genome = files.genome
    if genome.chromosome_set != HUMAN:
        layout.check(genome.spelling_of)
    if genome.chromosome_set != HUMAN or genome.is_respelt:
        choose.restart(genome.chromosome_set)
        listing = _list_once(session, files, choose, options.condition, layout)
    return listing


def _list_once(
    session: Session, files: GenotypeFiles, choose: VariantFilter, condition: Sequence[str], layout: NativeLayout
) -> Listing:
    ranks = session.ranks
    wanted = pa.array(condition, pa.large_string())
    conditioned: list[Located] = []
    n_listed = n_unsuited = 0

    def chosen(run: Located) -> np.ndarray:
        nonlocal n_listed, n_unsuited
        if len(wanted) and len(places := np.flatnonzero(pc.is_in(run.rsid, wanted))):
            conditioned.append(run.take(places))
        kept = choose(run)
        suits = layout.can_hold(run)
        n_listed += len(run)
        n_unsuited += int((kept & ~suits).sum())
        return kept & suits

    chunks = list_chunks(files, chosen, layout.label, session.scratch(), ranks)
    counts = [variants_left("variants to test from", sum(ranks.allgather(n_listed))), *choose.counts(ranks)]
    if sum(ranks.allgather(n_unsuited)):
        n_left = sum(chunk.n_variants for chunk in chunks)
        counts.append(variants_left("variants whose place and alleles suit --format", n_left, "by --format"))
    if not chunks:
        raise GwasError("--format ssf leaves no variants: it needs A, C, G and T, on human chromosomes")
    found = [run for own in ranks.allgather(conditioned) for run in own]
    _check_conditioned(condition, found, files)
    return Listing(chunks, counts, found)


def _check_conditioned(names: Sequence[str], found: Sequence[Located], files: GenotypeFiles) -> None:
    sites: set[tuple[str, str, int]] = set()
    for run in found:
        sites.update(zip(run.rsid.to_pylist(), run.chromosome.to_pylist(), run.position.to_pylist(), strict=True))
    n_sites = Counter(name for name, _, _ in sites)
    if absent := [name for name in names if name not in n_sites]:
        raise GwasError(f"--condition: {files.paths[0]} has no variant with the ID {few(absent)}")
    if repeated := [name for name, count in n_sites.items() if count > 1]:
        raise GwasError(f"--condition: variants at several positions have the ID {few(repeated)}")
