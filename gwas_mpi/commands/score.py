"""`score`: applies polygenic weights to a cohort."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.backend.layout import HET, HOM_ALT, LEVEL, MISSING, alt_mean, padded
from gwas_mpi.commands.base import command
from gwas_mpi.core.records import Count
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results import pgs, writing
from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.io.results.reading import read_table
from gwas_mpi.options.common import Genotypes
from gwas_mpi.options.gwas import Scoring
from gwas_mpi.parallel.threads import in_threads
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.loading import counted_batches

log = logging.getLogger(__name__)
NAME = "scores.tsv"
_BATCH = 64


@dataclass(frozen=True)
class ScoreResult:
    table: Path
    scores: dict[str, np.ndarray]
    """In the order of the genotyped samples."""

    def to_pandas(self) -> Any:
        return read_table(self.table).to_pandas()


@command
def score(session: Session, source: Genotypes, options: Scoring) -> ScoreResult:
    """Applies the weights of a `model`, or of `pgs` files, to the samples of `geno`."""
    files = GenotypeFiles.of(source)
    paths = _weight_files(options)
    step = session.claim([NAME], [*files.paths, *paths.values()], *files.settings)
    match, names = pgs.AlleleMatcher(files.variants), list(paths)
    scores: dict[str, np.ndarray] = {}
    with session.output.staging(step) as folder, session.progress.stage("Scoring samples"):
        for batch in (names[start : start + _BATCH] for start in range(0, len(names), _BATCH)):
            matched = [_matched_weights(session, match, paths[name], files) for name in batch]
            index = np.unique(np.concatenate([place for place, _, _ in matched]))
            effects = np.array([np.bincount(np.searchsorted(index, place), w, len(index)) for place, w, _ in matched])
            sums = (_weighted_dosages if files.has_dosages else _weighted_sums)(session, files, index, effects)
            scores |= {name: row + constant for name, row, (_, _, constant) in zip(batch, sums, matched, strict=True)}
        if session.ranks.rank == 0:
            writing.write_plain(
                folder / NAME, {"FID": files.samples.fid or files.samples.iid, "IID": files.samples.iid, **scores}
            )
    return ScoreResult(session.output.path / NAME, scores)


def _weight_files(options: Scoring) -> dict[str, Path]:
    listed = [(path.name.removesuffix(pgs.SUFFIX), path) for path in map(Path, options.pgs)]
    if options.model:
        model = ModelReader(options.model)
        names = writing.file_names(list(model.families), pgs.SUFFIX)
        listed += [(trait, model.path.with_name(name)) for trait, name in names.items()]
    paths = dict(listed)
    if len(paths) < len(set(listed)) or paths.keys() & {"FID", "IID"}:
        raise GwasError("the score files' names become columns, so they must differ from each other, FID and IID")
    if absent := [trait for trait in options.traits if trait not in paths]:
        raise GwasError(f"--traits: there are no weights for {few(absent)}, but for {few(list(paths), 20)}")
    paths = {trait: paths[trait] for trait in options.traits or paths}
    if absent := [str(path) for path in paths.values() if not path.is_file()]:
        raise GwasError(f"{few(absent)}: no such file")
    return paths


def _matched_weights(
    session: Session, match: pgs.AlleleMatcher, path: Path, files: GenotypeFiles
) -> tuple[np.ndarray, np.ndarray, float]:
    """Places in `files`, the weights of their ALT alleles, and what the effect alleles that are REF add to everyone."""
    variants, weights = pgs.read_weights(path)
    place, swapped = match(variants)
    found = place >= 0
    if not found.any():
        raise GwasError(f"{path}: no variant matches {files.paths[0]} by its alleles and its ID or position")
    session.count(Count(f"weights in {path.name}", len(place)), Count("matched", int(found.sum())), group=path.name)
    if np.abs(weights[found]).sum() < 0.9 * np.abs(weights).sum():
        log.warning("%s: over a tenth of the weight is on variants that the genotypes lack", path.name)
    return place[found], np.where(swapped, -weights, weights)[found], 2 * float(weights[found & swapped].sum())


def _weighted_sums(session: Session, files: GenotypeFiles, index: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """effects @ ALT dosages of the variants `index`, with a missing call at exactly the cohort's mean."""
    backend, n_samples = session.backend, len(files.samples)
    total = np.zeros((len(effects), n_samples))
    for places, codes, counts in counted_batches(session, files, index, SampleSubset(np.ones(n_samples, bool))):
        weights, mean = effects[:, places], alt_mean(counts)
        called, uncalled = np.zeros((2, len(places), 4), np.uint8)
        called[:, HOM_ALT], called[:, HET], uncalled[:, MISSING] = 2, 1, 1
        out = backend.xp.zeros((len(effects), padded(n_samples)), np.float32)
        for arguments in ((called, mean, weights), (uncalled, 0 * mean, weights * mean)):
            tables, centre, values = map(backend.to_device, arguments)
            backend.add_product(codes, tables, centre, values, 3, out)
        total += backend.to_host(out)[:, :n_samples] + (weights @ mean)[:, None]
    return session.ranks.allreduce(total)


def _weighted_dosages(session: Session, files: GenotypeFiles, index: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """The same for fractional dosages, whose decoding takes longer than this product."""
    n_samples, mine = len(files.samples), session.ranks.share(len(index))
    everyone, size = SampleSubset(np.ones(n_samples, bool)), max(16, 2**21 // n_samples)

    def part(run: slice) -> np.ndarray:
        dosages = files.read_dosages(index[run], everyone)
        levels = dosages.levels[:, :n_samples].astype(np.float32)
        for row in levels if dosages.any_missing else ():
            missing = row < 0
            row[missing] = (row.sum(dtype=float) + missing.sum()) / max(1, n_samples - missing.sum())
        return effects[:, run].astype(np.float32) @ levels

    jobs = [partial(part, slice(start, min(start + size, mine.stop))) for start in mine[::size]]
    total = sum(in_threads(jobs, len(jobs)), np.zeros((len(effects), n_samples)))
    return session.ranks.allreduce(total / LEVEL)
