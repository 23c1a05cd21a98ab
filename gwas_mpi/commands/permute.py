"""`permute`: family-wise p-values and genome-wide thresholds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import erfc
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi.commands.frames import TraitTables
from gwas_mpi.commands.per_trait import Analysis, TraitJob
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.errors import GwasError
from gwas_mpi.io.results.model_file import ModelReader, require_traits
from gwas_mpi.montecarlo.permutation import ALPHAS, Permutation, Segment, adjusted_p_values, thresholds
from gwas_mpi.options import parse
from gwas_mpi.options.penalised import Batching, Permuting
from gwas_mpi.runtime.session import Session, open_session
from gwas_mpi.study.tables import Study

log = logging.getLogger(__name__)
SUFFIXES = TABLE, NULL, THRESHOLDS = (".permute.tsv.gz", ".permute.null.tsv", ".permute.thresholds.tsv")
_DENSE_SHARE = 0.1


@dataclass(frozen=True)
class PermuteResult(TraitTables):
    tables: dict[str, Path]
    """Each variant's statistic and family-wise p-value."""
    nulls: dict[str, Path]
    """Each permutation's largest statistic."""
    thresholds: dict[str, Path]
    failed: dict[str, str]


def permute(**options: Any) -> PermuteResult:
    """Permutes each trait's residuals. Needs `geno`, `out`, and `pheno` or `model`."""
    source, tables, filters, candidates, relatives, ancestry, own, batching, _, common = groups = parse(
        "permute", options
    )
    if own.statistic == "score" and candidates.groups:
        raise GwasError("--groups needs --statistic lasso")
    if tables.model and (own.statistic == "lasso" or relatives.kinship or relatives.no_relatives):
        raise GwasError("--model is for --statistic score, and has its own relatives")
    with open_session("permute", common, *groups[:-1]) as session:
        analysis = Analysis(session, source, filters, candidates, relatives)
        model = _Model(analysis, tables.model, tables.traits) if tables.model else None
        study = model.study if model else analysis.read_study(tables)
        analysis.use([], ancestry, own)

        def analyse(job: TraitJob) -> str | None:
            regression = job.subject.regression
            whole = Segment(range(len(regression.genome.penalty)), regression.basis[1:])
            return _permute(session, job, model.segments(job) if model else [whole], own, batching)

        kinship_of = model.kinship if model else None
        files = analysis.run(study, SUFFIXES, analyse, ancestry=not ancestry.no_ancestry, kinship_of=kinship_of)
        return PermuteResult(files[TABLE], files[NULL], files[THRESHOLDS], analysis.failed)


def _permute(
    session: Session, job: TraitJob, segments: list[Segment], options: Permuting, batching: Batching
) -> str | None:
    subject, by_score, fault = job.subject, options.statistic == "score", None
    name, permutation = subject.trait.name, Permutation(subject, segments)
    if segments[0].prediction is None and permutation.exchange.largest_family > max(
        20, _DENSE_SHARE * len(subject.trait.values)
    ):
        log.warning("%s: the samples are densely related, which only --model can fully allow for", name)
    if by_score:
        with session.progress.stage("Testing variants"):
            statistics = permutation.score_tests()
    with session.progress.stage("Permuting"):
        about = (options.replicates, batching.batch, len(segments))
        maxima = np.array([result["maximum"] for result in job.replicates(permutation.routine, *about)])
    if by_score:
        p_values = adjusted_p_values(statistics, maxima)
    else:
        with session.progress.stage("Fitting the lasso"):
            statistics, path = permutation.entry_lambdas(maxima)
        p_values = adjusted_p_values(statistics, maxima)
        fault = None if path.converged else f"its lasso did not converge, {path.cut_short or 'at some lambdas'}"
        if path.points and path.points[-1].lambda_ <= maxima.min():
            p_values = np.nan_to_num(p_values, nan=1)
        elif path.converged:
            log.warning("%s: the path is too dense to follow to the null's range; later entries have no p-value", name)
    columns = {"z" if by_score else "entry_lambda": statistics, "family_wise_p_value": p_values}
    job.write_variants(TABLE, np.arange(len(statistics)), columns)
    job.write_plain(NULL, {"replicate": np.arange(1, len(maxima) + 1), "maximum": maxima})
    levels = thresholds(maxima)
    nominal = [erfc(level / np.sqrt(2)) if by_score else np.nan for level in levels]
    counts = [int((p_values <= alpha * (1 + 1e-9)).sum()) for alpha in ALPHAS]
    columns = {"alpha": np.array(ALPHAS), "statistic": np.full(len(ALPHAS), options.statistic), "threshold": levels}
    job.write_plain(THRESHOLDS, columns | {"p_value": nominal, "n_significant": counts})
    log.info("%s: %d variants pass the 5%% family-wise threshold of %.4g", name, counts[1], levels[1])
    return fault


class _Model:
    """A stored model's traits, over the genotyped samples."""

    def __init__(self, analysis: Analysis, path: Path, traits: Sequence[str]) -> None:
        self._reader = reader = ModelReader(path)
        require_traits(traits, reader.is_binary)
        analysis.use([reader.path], traits)
        self._row = np.where(analysis.samples, analysis.files.samples.find_in(reader.samples), -1)
        self._group_of = {name: group for group in map(reader.group, range(reader.n_groups)) for name in group.traits}
        found = []
        for name in dict.fromkeys(traits or reader.is_binary):
            [trait] = reader.traits([name])
            found.append(replace(trait, values=np.append(trait.values, np.nan)[self._places(name)]))
        self.study = Study(found, np.zeros((0, len(self._row))), [], {}, reader.path)

    def _places(self, name: str) -> np.ndarray:
        """Where each genotyped sample is in the trait's group, or -1."""
        samples, place = self._group_of[name].samples, np.full(len(self._reader.samples) + 1, -1)
        place[samples] = np.arange(len(samples))
        return place[self._row]

    def _own(self, name: str) -> np.ndarray:
        return self._places(name)[next(trait for trait in self.study.traits if trait.name == name).observed]

    def kinship(self, name: str) -> Kinship:
        return self._group_of[name].kinship.take(self._own(name))

    def segments(self, job: TraitJob) -> list[Segment]:
        name = job.subject.trait.name
        group, stored, own = self._group_of[name], self._reader.trait(name), self._own(name)
        names, chromosome = job.variants.chromosomes
        segment = np.array([group.segment(name) for name in names])[chromosome[job.index]]
        segments = []
        for low, high in pairwise(np.flatnonzero(np.diff(segment, prepend=-2, append=-2)).tolist()):
            s = segment[low]
            covariates = np.vstack([group.test_covariates(s)[:, own], job.subject.regression.basis[1:]])
            segments.append(Segment(range(low, high), covariates, stored.predictions[s, own], stored.variance_ratio[s]))
        return segments
