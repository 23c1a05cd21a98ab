"""`score`: applies polygenic weights to a cohort."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gwas_mpi.backend.layout import HET, HOM_ALT, LEVEL, MISSING, alt_mean, padded
from gwas_mpi.commands.base import command
from gwas_mpi.core.records import Count
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results import pgs, writing
from gwas_mpi.io.results.matching import AlleleMatcher
from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.io.results.reading import read_table
from gwas_mpi.options.base import whole_names
from gwas_mpi.options.common import Genotypes
from gwas_mpi.options.gwas import Scoring
from gwas_mpi.parallel.threads import in_threads
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.loading import count_codes, counted_batches

log = logging.getLogger(__name__)
NAME = "scores.tsv"
_SCORES_A_PASS = 64
"""Scores share a pass over the genotypes. This bounds their weights and sums in memory."""
_N_SLICES = 3
"""The weights are rounded to this many bytes, which is about the precision of the float32 sums."""
_DOSAGES_A_JOB = 2**21
"""A thread holds this many as floats."""


@dataclass(frozen=True)
class ScoreResult:
    table: Path
    scores: dict[str, np.ndarray]
    """In the order of the genotyped samples."""

    def to_pandas(self) -> Any:
        return read_table(self.table).to_pandas()


class _Weights(NamedTuple):
    places: np.ndarray
    """In the genotype files."""
    per_alt: np.ndarray
    constant: float
    """What the effect alleles that are REF add to everyone."""


@command
def score(session: Session, source: Genotypes, options: Scoring) -> ScoreResult:
    """Applies the weights of a `model`, or of `pgs` files, to the samples of `geno`."""
    files = GenotypeFiles.of(source)
    paths = _weight_files(options)
    step = session.claim([NAME], [*files.paths, *paths.values()], *files.settings)
    matcher = AlleleMatcher(files.variants, partial(_count_missing, session, files))
    names = list(paths)
    product = _weighted_dosages if files.has_dosages else _weighted_calls
    scores: dict[str, np.ndarray] = {}
    with session.output.staging(step) as folder, session.progress.stage("Scoring samples"):
        for start in range(0, len(names), _SCORES_A_PASS):
            batch = names[start : start + _SCORES_A_PASS]
            matched = [_matched_weights(session, matcher, paths[name], files) for name in batch]
            index = np.unique(np.concatenate([weights.places for weights in matched]))
            effects = np.array([np.bincount(np.searchsorted(index, w.places), w.per_alt, len(index)) for w in matched])
            sums = product(session, files, index, effects)
            scores |= {name: row + weights.constant for name, row, weights in zip(batch, sums, matched, strict=True)}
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
    traits = whole_names(options.traits, paths)
    if absent := [trait for trait in traits if trait not in paths]:
        raise GwasError(f"--traits: there are no weights for {few(absent)}, but for {few(list(paths), 20)}")
    paths = {trait: paths[trait] for trait in traits or paths}
    if absent := [str(path) for path in paths.values() if not path.is_file()]:
        raise GwasError(f"{few(absent)}: no such file")
    return paths


def _count_missing(session: Session, files: GenotypeFiles, index: np.ndarray) -> np.ndarray:
    everyone = SampleSubset(np.ones(len(files.samples), bool))
    return count_codes(session, files, index, everyone)[:, MISSING]


def _matched_weights(session: Session, matcher: AlleleMatcher, path: Path, files: GenotypeFiles) -> _Weights:
    variants, weights = pgs.read_weights(path)
    match = matcher(replace(variants, chromosome_set=files.genome.chromosome_set))
    counts = [Count(f"weights in {path.name}", len(weights)), Count("matched", int(match.found.sum()))]
    doubtful = {
        "A/T and C/G variants left out, as the other SNPs are on both strands": match.n_unknown_strand,
        "indels left out, as the insertion cannot be told from the deletion": match.n_unknown_indels,
    }
    counts += [Count(label, n) for label, n in doubtful.items() if n]
    session.count(*counts, group=path.name)
    if not match.found.any():
        raise GwasError(f"{path}: no variant matches {files.paths[0]} by its alleles and its ID or position")
    if np.abs(weights[match.found]).sum() < 0.9 * np.abs(weights).sum():
        log.warning("%s: over a tenth of the weight is on variants that the genotypes lack, or left out", path.name)
    return _Weights(match.place, match.sign * weights[match.row], constant=float(weights @ match.offset))


def _weighted_calls(session: Session, files: GenotypeFiles, index: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """effects @ ALT dosages of the variants `index`, with a missing call at exactly the cohort's mean."""
    backend = session.backend
    n_samples = len(files.samples)
    total = np.zeros((len(effects), n_samples))
    for places, codes, counts in counted_batches(session, files, index, SampleSubset(np.ones(n_samples, bool))):
        weights = effects[:, places]
        mean = alt_mean(counts)
        dosage, is_missing = np.zeros((2, len(places), 4), np.uint8)  # tables of each code's value
        dosage[:, HOM_ALT] = 2
        dosage[:, HET] = 1
        is_missing[:, MISSING] = 1
        out = backend.xp.zeros((len(effects), padded(n_samples)), np.float32)
        # The first product takes a missing call as 0, and the second adds the mean in its place.
        for term in ((dosage, mean, weights), (is_missing, np.zeros_like(mean), weights * mean)):
            tables, centre, values = map(backend.to_device, term)
            backend.add_product(codes, tables, centre, values, _N_SLICES, out)
        total += backend.to_host(out)[:, :n_samples] + (weights @ mean)[:, None]
    return session.ranks.allreduce(total)


def _weighted_dosages(session: Session, files: GenotypeFiles, index: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """The same for fractional dosages, whose decoding takes longer than this product."""
    n_samples = len(files.samples)
    everyone = SampleSubset(np.ones(n_samples, bool))
    mine = session.ranks.share(len(index))
    size = max(16, _DOSAGES_A_JOB // n_samples)

    def part(run: slice) -> np.ndarray:
        dosages = files.read_dosages(index[run], everyone)
        levels = dosages.levels[:, :n_samples].astype(np.float32)
        if dosages.any_missing:
            for row in levels:
                missing = row < 0  # each is -1, which the sum below takes back
                row[missing] = (row.sum(dtype=float) + missing.sum()) / max(1, n_samples - missing.sum())
        return effects[:, run].astype(np.float32) @ levels

    jobs = [partial(part, slice(start, min(start + size, mine.stop))) for start in mine[::size]]
    total = sum(in_threads(jobs, len(jobs)), np.zeros((len(effects), n_samples)))
    return session.ranks.allreduce(total / LEVEL)
