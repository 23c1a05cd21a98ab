"""What a command works with: its ranks and device, its output folder, its record and its checkpoints."""

import logging
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from gwas_mpi import __version__
from gwas_mpi.backend import Backend
from gwas_mpi.core.records import Count, Failure
from gwas_mpi.errors import few
from gwas_mpi.io.results.record import count_entries, failure_entries
from gwas_mpi.parallel import Ranks, Task, weighted_share
from gwas_mpi.progress import Progress
from gwas_mpi.runtime import checkpoint_log, parts
from gwas_mpi.runtime.checkpoint_log import CheckpointLog
from gwas_mpi.runtime.fingerprints import Recipe, fingerprint
from gwas_mpi.runtime.full_disk import naming_the_file
from gwas_mpi.runtime.inputs import Inputs
from gwas_mpi.runtime.memory import free_memory
from gwas_mpi.runtime.output import OutputFolder

log = logging.getLogger("gwas_mpi")
_USABLE_SHARE = 0.9
"""Of free memory. The rest is lost to fragments, and to what libraries take."""


@dataclass(frozen=True)
class Session:
    ranks: Ranks
    backend: Backend
    memory: int | None
    """The bytes that a rank's genotypes may take, if the user said."""
    seed: int
    output: OutputFolder
    progress: Progress
    record: dict[str, Any]
    """This run's entries in run.json."""
    task: Task
    inputs: Inputs
    _at_end: ExitStack
    checkpoint_logs: list[CheckpointLog] = field(default_factory=list)
    counts: dict[tuple[str, str], Count] = field(default_factory=dict)
    """By group and label."""
    failures: dict[str, Failure] = field(default_factory=dict)

    def checkpoints(self, step: str, of_any_release: bool = False) -> CheckpointLog:
        """Collective: the records of the step with this fingerprint. They are deleted when the command succeeds.

        They are parts of one table, and so all of one release, unless they may be `of_any_release`, as a fit's may.
        """
        folder = self.output.path / checkpoint_log.FOLDER
        name = step if of_any_release else fingerprint(step, __version__)
        other_release = None
        if (array := parts.MERGING.get()) and (array.is_by_place or array.release != __version__):
            theirs = step if array.is_by_place else fingerprint(step, array.release)
            if any(path.name == theirs for path in array.steps):
                name, other_release = theirs, array.release
        if self.task.count > 1:
            self.ranks.on_first(
                lambda: parts.forget_if_rewritten(folder / name, self.task, self.inputs.sampled_times())
            )
        found = CheckpointLog(folder / name, self.ranks, self.task, other_release)
        self.checkpoint_logs.append(found)
        if len(found):
            log.info("Going on from %s finished pieces of work in %s", f"{len(found):,}", found.folder)
        elif others := {*folder.glob("*")} - {checkpoints.folder for checkpoints in self.checkpoint_logs}:
            names = few(sorted(path.name for path in others), 3)
            log.warning(
                "%s holds work on other inputs or options, or of another release (%s); it is not used", folder, names
            )
        return found

    def own_work(self, sizes: np.ndarray, is_done: Callable[[int], bool]) -> list[int]:
        """This rank's share of those pieces of work, of these `sizes`, that fall to this task and are not yet done."""
        waiting = [i for i in weighted_share(sizes, self.task.number - 1, self.task.count) if not is_done(i)]
        return [waiting[i] for i in weighted_share(sizes[waiting], self.ranks.rank, self.ranks.size)]

    def scratch(self) -> Path:
        """Collective: a new folder that all ranks see, and that goes when the command ends."""
        folder = self.output.hidden_folder()
        if self.ranks.rank == 0:
            self._at_end.callback(shutil.rmtree, folder, ignore_errors=True)
        self._at_end.enter_context(naming_the_file(folder, shown_in=folder))
        return folder

    def free_memory(self, on_host: bool = False) -> int:
        """Collective: the bytes that this rank may still take on its device."""
        card = None if on_host else self.backend.card
        # Ranks get here at different times, and the last sees what all have taken.
        reports = self.ranks.allgather_on_node((card, self.backend.free_memory() if card else free_memory()))
        sharing = [free or 0 for theirs, free in reports if theirs == card]
        return min(sharing) // len(sharing)

    def usable_memory(self) -> int:
        """Collective: the part of `free_memory` that a plan may count on."""
        return int(_USABLE_SHARE * self.free_memory())

    def count(self, *counts: Count, group: str = "") -> None:
        """Logs and records them. A `group` is for all of them."""
        if counts:
            self.keep_counts([replace(count, group=group or count.group) for count in counts])
            log.info("%s", "; ".join(f"{count.n:,} {count.label}" for count in counts))

    def keep_counts(self, counts: Sequence[Count]) -> None:
        """Records them, each in place of any that has its label and group."""
        self.counts.update({(count.group, count.label): count for count in counts})
        self.record.update(count_entries(self.counts.values()))

    def fail(self, failures: Mapping[str, Failure]) -> None:
        """Records why these traits have no results, or results that are not whole."""
        self.failures.update(failures)
        self.record.update(failure_entries(self.failures))

    @property
    def failed(self) -> dict[str, str]:
        """The `failures`, as a command's result gives them."""
        return {trait: failure.message for trait, failure in self.failures.items()}

    def recipe(self, inputs: Sequence[Path], *settings: object) -> Recipe:
        """Collective: records the inputs, which must then stay as they are until the command ends."""
        contents = self.ranks.on_first(lambda: self.inputs.note(inputs))
        self.record["input_bytes"].update({str(path): found.size for path, found in contents.items()})
        return Recipe(inputs, contents, settings)

    def claim(self, outputs: Iterable[str], inputs: Sequence[Path], *settings: object) -> str:
        """Collective: begins the step that makes these files from these inputs, and returns its fingerprint.

        Stops if they would displace what the output folder must keep. `outputs` may map each file to its trait.
        """
        step = self._fingerprint(self.recipe(inputs, *settings))
        self.output.claim(list(outputs), step, outputs if isinstance(outputs, Mapping) else {})
        return step

    def _fingerprint(self, recipe: Recipe) -> str:
        """Collective. A step that release 0.3.0 began keeps the fingerprint that it had."""
        array = parts.MERGING.get()
        is_whole = self.task.count == 1 and not array
        by_place = recipe.by_place()
        was_begun = is_whole and (self.output.path / checkpoint_log.FOLDER / by_place).exists()
        if self.ranks.broadcast(was_begun) or self.output.holds_results_of(by_place) or (array and array.is_by_place):
            return self.ranks.broadcast(by_place)
        # Each task may have a copy with a time of its own, so `parts` looks at the times instead.
        return recipe.by_content(with_times=is_whole)
