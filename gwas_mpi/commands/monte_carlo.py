"""`monte_carlo`: a routine of one's own, from Python."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

from gwas_mpi.commands.base import Call, command
from gwas_mpi.commands.per_trait import PerTrait, TraitJob
from gwas_mpi.errors import GwasError
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.montecarlo.driver import Replicate, Result, run_replicates
from gwas_mpi.options.penalised import MAX_REPLICATES, Ancestry, Batching


@dataclass(frozen=True)
class MonteCarloResult:
    replicates: dict[str, list[Result]]
    """What the routine returned, for each trait."""
    variants: dict[str, Variants]
    """What the numbers of variants stand for, for each trait."""
    failed: dict[str, str]


@command
def monte_carlo(
    routine: Callable[[Replicate], Generator[Any, Any, Mapping[str, Any]]],
    replicates: int,
    call: Call,
    ancestry: Ancestry,
    batching: Batching,
) -> MonteCarloResult:
    """Runs `routine` this many times for each trait. Takes the inputs of `stability`; `out` gets the log alone."""
    if not 1 <= replicates <= MAX_REPLICATES:
        raise GwasError(f"replicates must be from 1 to {MAX_REPLICATES:,}")
    found = {}
    variants = {}

    def analyse(job: TraitJob) -> None:
        name = job.subject.trait.name
        progress = job.session.progress
        with progress.stage("Running replicates"):
            found[name] = run_replicates(job.subject, routine, range(replicates), progress, batching.batch)
        variants[name] = job.variants.take(job.index)

    with call.open_session() as session:
        PerTrait(session, call).run((), analyse, ancestry=not ancestry.no_ancestry)
        return MonteCarloResult(found, variants, session.failed)
