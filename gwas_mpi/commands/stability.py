"""`stability`: the variants that the lasso selects in most half-samples."""

import logging
from functools import partial

import numpy as np

from gwas_mpi.commands.base import Call, command
from gwas_mpi.commands.per_trait import PerTrait, ResamplingResult, TraitJob
from gwas_mpi.core.records import Failure
from gwas_mpi.montecarlo.stability import Selections, plan_stability, tally
from gwas_mpi.options.penalised import Ancestry, Batching, Subsampling
from gwas_mpi.runtime.session import Session

log = logging.getLogger(__name__)
SUFFIXES = TABLE, SUMMARY = (".stability.tsv.gz", ".stability.summary.tsv")


@command
def stability(
    session: Session, call: Call, ancestry: Ancestry, options: Subsampling, batching: Batching
) -> ResamplingResult:
    """Stability selection for each trait."""
    analyse = partial(_select, options=options, batch=batching.batch)
    files = PerTrait(session, call, ancestry, options).run(SUFFIXES, analyse, ancestry=not ancestry.no_ancestry)
    return ResamplingResult(files[TABLE], files[SUMMARY], session.failed)


def _select(job: TraitJob, options: Subsampling, batch: int | None) -> Failure | None:
    # The bound takes all noise variants to be selected equally often, so their tails must be alike too.
    job = job.with_fair_penalties(corrects_tails=True)
    genome = job.subject.regression.genome
    in_pairs = options.sampling == "pairs"
    plan = plan_stability(options.max_active, len(genome), options.replicates, in_pairs, options.false_selections)
    with job.session.progress.stage("Fitting half-samples"):
        results = job.replicates(plan.routine, options.replicates, batch)
    chromosome = job.variants.chromosomes[1][job.index]
    position = job.variants.position.to_numpy()[job.index]
    found = tally(results, genome, chromosome, position, options.clump_r2, int(1000 * options.clump_kb))
    is_stable = found.probability >= plan.threshold
    if job.paths:
        job.write_variants(TABLE, np.arange(len(genome)), _columns(job, found, is_stable))
    log.info(
        "%s: %d stable variants, selected in at least %.0f%% of half-samples; at most %.2g are expected by chance",
        job.subject.trait.name,
        is_stable.sum(),
        100 * plan.threshold,
        plan.bound,
    )
    summary = {
        "replicates": len(results),
        "sampling": options.sampling,
        "n_variants": len(genome),
        "max_active": plan.q,
        "mean_selected": found.probability.sum(),
        "threshold": plan.threshold,
        "false_selections_bound": plan.bound,
        "n_stable": int(is_stable.sum()),
    }
    return job.write_summary(SUMMARY, summary, results)


def _columns(job: TraitJob, found: Selections, is_stable: np.ndarray) -> dict[str, np.ndarray]:
    """Over all variants, those that were never selected too."""
    lead_names = job.variants.rsid.take(job.index[found.lead]).to_pylist()
    leads = np.array([name.encode() for name in lead_names], "S")

    def for_all(values: np.ndarray, otherwise: object, dtype: type | str) -> np.ndarray:
        column = np.full(len(job.index), otherwise, dtype)
        column[found.variants] = values
        return column

    return {
        "selection_probability": for_all(found.probability, 0, np.float32),
        "stable": for_all(is_stable, 0, np.int8),
        "clump_probability": for_all(found.clump_probability, np.nan, np.float32),
        "clump": for_all(leads, b"NA", f"S{max(2, leads.itemsize)}"),
    }
