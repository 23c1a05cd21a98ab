"""`permute`: family-wise p-values and genome-wide thresholds."""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import erfc
from pathlib import Path

import numpy as np

from gwas_mpi.commands.base import Call, command
from gwas_mpi.commands.frames import TraitTables
from gwas_mpi.commands.per_trait import PerTrait, TraitJob
from gwas_mpi.commands.rescoring import in_doubt, rescore
from gwas_mpi.core.records import Cause, Failure
from gwas_mpi.errors import GwasError
from gwas_mpi.montecarlo.permutation import ALPHAS, Permutation, Segment, adjusted_p_values, entry_lambdas, thresholds
from gwas_mpi.options.penalised import Ancestry, Batching, Candidates, Permuting, Relatives, TablesOrModel
from gwas_mpi.study.view import Stratum

log = logging.getLogger(__name__)
SUFFIXES = TABLE, NULL, THRESHOLDS = (".permute.tsv.gz", ".permute.null.tsv", ".permute.thresholds.tsv")
_DENSE_SHARE, _DENSE_SIZE = 0.1, 20
"""A family with more than this share of the samples, and more members than this, leaves little to exchange."""
_SAME_Z = 1e-3
"""A z that step 2 moves by less is left as it is, so that it still ties with the permutations that equal it."""
_ROUNDING = 1e-9
"""Lets a p-value that is exactly alpha pass."""


@dataclass(frozen=True)
class PermuteResult(TraitTables):
    tables: dict[str, Path]
    """Each variant's statistic and family-wise p-value."""
    nulls: dict[str, Path]
    """Each permutation's largest statistic."""
    thresholds: dict[str, Path]
    failed: dict[str, str]


@command
def permute(
    call: Call, tables: TablesOrModel, relatives: Relatives, ancestry: Ancestry, options: Permuting, batching: Batching
) -> PermuteResult:
    """Permutes each trait's residuals, from `pheno` or from a `model`."""
    if options.statistic == "score" and call.group(Candidates).groups:
        raise GwasError("--groups needs --statistic lasso")
    if tables.model and (options.statistic == "lasso" or relatives.kinship or relatives.no_relatives):
        raise GwasError("--model is for --statistic score, and has its own relatives")
    with call.open_session() as session:
        analysis = PerTrait(session, call, ancestry, options, model=tables.model)
        analyse = partial(_permute, options=options, batch=batching.batch)
        files = analysis.run(SUFFIXES, analyse, ancestry=not ancestry.no_ancestry)
        return PermuteResult(files[TABLE], files[NULL], files[THRESHOLDS], session.failed)


def _segments(job: TraitJob, by_score: bool) -> list[Segment]:
    """The runs of variants that share a null model. The lasso has one for the whole genome."""
    genome = job.subject.regression.genome
    runs = [(range(len(genome.penalty)), Stratum())]
    if by_score:
        names, chromosome = job.variants.chromosomes
        strata = [job.view.stratum(name) for name in names]
        first_alike = np.array([strata.index(stratum) for stratum in strata])[chromosome[job.index]]
        edges = np.flatnonzero(np.diff(first_alike, prepend=-1, append=-1)).tolist()
        runs = [(range(low, high), strata[first_alike[low]]) for low, high in pairwise(edges)]
    is_calibrated = job.dataset.model is not None
    return [
        Segment(within, job.view.null_model(job.subject.trait, stratum, job.components), is_calibrated)
        for within, stratum in runs
    ]


def _score_tests(job: TraitJob, permutation: Permutation, segments: list[Segment]) -> np.ndarray:
    """Permuting parts the residuals from their variances and missing calls, so the trait's z must allow for both."""
    genome = job.subject.regression.genome
    z = permutation.score_tests()
    for segment, null in zip(segments, permutation.calibrated_nulls(), strict=True):
        within = np.array(segment.within)
        variants = within[in_doubt(genome, null)[within] & ~np.isnan(z[within])]
        if len(variants):
            rescored, _ = rescore(genome, null, variants, corrects_tails=False)
            z[variants] = np.where(np.isclose(rescored, z[variants], _SAME_Z, _SAME_Z), z[variants], rescored)
    return z


def _permute(job: TraitJob, options: Permuting, batch: int | None) -> Failure | None:
    trait = job.subject.trait
    progress = job.session.progress
    by_score = options.statistic == "score"
    segments = _segments(job, by_score)
    permutation = Permutation(job.subject, segments)
    is_dense = permutation.exchange.largest_family > max(_DENSE_SIZE, _DENSE_SHARE * len(trait.values))
    if is_dense and not job.dataset.model:
        log.warning("%s: the samples are densely related, which only --model can fully allow for", trait.name)
    if by_score:
        with progress.stage("Testing variants"):
            statistics = _score_tests(job, permutation, segments)
    with progress.stage("Permuting"):
        results = job.replicates(permutation.routine, options.replicates, batch, width=len(segments))
    maxima = np.array([result["maximum"] for result in results])
    if by_score:
        _write(job, options.statistic, statistics, adjusted_p_values(statistics, maxima), maxima)
        return None
    with progress.stage("Fitting the lasso"):
        statistics, path = entry_lambdas(job.with_fair_penalties().subject.regression, maxima)
    p_values = adjusted_p_values(statistics, maxima)
    if path.points and path.points[-1].lambda_ <= maxima.min():
        p_values = np.nan_to_num(p_values, nan=1)
    elif path.converged:
        log.warning(
            "%s: the path is too dense to follow to the null's range; later entries have no p-value", trait.name
        )
    _write(job, options.statistic, statistics, p_values, maxima)
    if path.converged:
        return None
    return Failure(Cause.NOT_CONVERGED, f"its lasso did not converge, {path.cut_short or 'at some lambdas'}")


def _write(job: TraitJob, statistic: str, statistics: np.ndarray, p_values: np.ndarray, maxima: np.ndarray) -> None:
    by_score = statistic == "score"
    columns = {"z" if by_score else "entry_lambda": statistics, "family_wise_p_value": p_values}
    job.write_variants(TABLE, np.arange(len(statistics)), columns)
    job.write_plain(NULL, {"replicate": np.arange(1, len(maxima) + 1), "maximum": maxima})
    levels = thresholds(maxima)
    n_significant = [int((p_values <= alpha * (1 + _ROUNDING)).sum()) for alpha in ALPHAS]
    by_alpha = {
        "alpha": np.array(ALPHAS),
        "statistic": np.full(len(ALPHAS), statistic),
        "threshold": levels,
        "p_value": [erfc(level / np.sqrt(2)) if by_score else np.nan for level in levels],
        "n_significant": n_significant,
    }
    job.write_plain(THRESHOLDS, by_alpha)
    usual = ALPHAS.index(0.05)
    name = job.subject.trait.name
    log.info("%s: %d variants pass the 5%% family-wise threshold of %.4g", name, n_significant[usual], levels[usual])
