"""The replicate driver: seeds, batches, ranks and checkpoints."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gwas_mpi.checkpoints import Checkpoints
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError
from gwas_mpi.montecarlo.kin_groups import KinGroups
from gwas_mpi.montecarlo.scans import Scan, scan
from gwas_mpi.penalised.problem import Fit, Regression
from gwas_mpi.penalised.solver import solve
from gwas_mpi.progress import Progress
from gwas_mpi.streams import stream

Result = dict[str, np.ndarray]
_BATCH_CELLS = 2**24
"""Samples times requests in a batch, by default."""
_MIN_BATCH, _MAX_BATCH = 4, 256
"""Replicates in a batch, by default. A pass takes at most 256 residuals, so a larger batch would save none."""


@dataclass(frozen=True)
class TraitData:
    """What all replicates of a trait share. Every array over samples covers just those that have the trait."""

    regression: Regression
    kinship: Kinship
    seed: int

    @property
    def trait(self) -> Trait:
        return self.regression.trait

    @cached_property
    def families(self) -> KinGroups:
        return KinGroups(self.kinship, self.trait)


@dataclass(frozen=True)
class Replicate:
    subject: TraitData
    index: int
    """From 0."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """Depends on the seed, the trait's name and the index alone."""
        return self.rng_of(self.index)

    def rng_of(self, index: int) -> np.random.Generator:
        """A fresh copy of another replicate's stream, for a draw that several share."""
        return stream(self.subject.seed, f"replicate of {self.subject.trait.name}", index)


Routine = Callable[[Replicate], Generator[Any, Any, Mapping[str, Any]]]
"""A generator function. It yields a `Fit`, a `Scan` or a list of them as often as it likes, is sent a `Path`, a `Best`
or a list of them in return, and ends by returning a dict of small arrays. Every rank runs it, so it must draw only from
the replicate's own streams."""


def run_replicates(
    subject: TraitData,
    routine: Routine,
    indices: range,
    progress: Progress,
    batch: int | None = None,
    width: int = 1,
    checkpoints: Checkpoints | None = None,
) -> list[Result]:
    """Collective: the results of the replicates `indices`, on every rank. `width` is how many requests each makes."""
    n_samples = subject.regression.genome.n_samples
    size = batch or int(np.clip(_BATCH_CELLS // (width * n_samples), _MIN_BATCH, _MAX_BATCH))
    checkpoints = checkpoints or Checkpoints()
    results: dict[int, Result] = {}
    for saved in checkpoints.load_all():
        for key, array in saved.items():
            index, _, name = key.partition(" ")
            results.setdefault(int(index), {})[name] = array
    for finished in batches(subject, routine, [index for index in indices if index not in results], size):
        arrays = {f"{index} {name}": array for index, result in finished.items() for name, array in result.items()}
        checkpoints.save(f"from {min(finished)}", arrays)
        results |= finished
        progress.update(len(results), len(indices))
    return [results[index] for index in indices]


def batches(subject: TraitData, routine: Routine, indices: Sequence[int], size: int) -> Iterator[dict[int, Result]]:
    """Collective: the results of the replicates `indices`, `size` at a time. None depends on which others are run."""
    for start in range(0, len(indices), size):
        running = {index: routine(Replicate(subject, index)) for index in indices[start : start + size]}
        if not all(isinstance(generator, Generator) for generator in running.values()):
            raise GwasError("a Monte Carlo routine must be a generator function, which yields a Fit or a Scan")
        replies: dict[int, Any] = dict.fromkeys(running)
        results: dict[int, Result] = {}
        while replies:
            asked = {}
            for index, reply in replies.items():
                try:
                    asked[index] = running[index].send(reply)
                except StopIteration as end:
                    if not isinstance(end.value, Mapping):
                        raise GwasError("a Monte Carlo routine must end by returning a dict of arrays") from None
                    results[index] = {name: np.asarray(value) for name, value in end.value.items()}
            replies = _serve(subject.regression, asked)
        yield results


def _serve(regression: Regression, asked: dict[int, Any]) -> dict[int, Any]:
    requests = [one for many in asked.values() for one in (many if isinstance(many, list) else [many])]
    for request in requests:
        if not isinstance(request, Fit | Scan):
            raise GwasError(f"a Monte Carlo routine yielded a {type(request).__name__}, and not a Fit or a Scan")
        request.check(regression)
    paths = iter(solve(regression, [request for request in requests if isinstance(request, Fit)]))
    found = iter(scan(regression, [request for request in requests if isinstance(request, Scan)]))

    def answer(request: Any) -> Any:
        if isinstance(request, list):
            return [answer(one) for one in request]
        return next(paths if isinstance(request, Fit) else found)

    return {index: answer(request) for index, request in asked.items()}
