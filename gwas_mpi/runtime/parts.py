"""The marks that array tasks leave beside their checkpoints, and the checks that `merge` makes of them."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gwas_mpi import __version__
from gwas_mpi.errors import GwasError, few
from gwas_mpi.parallel import Task
from gwas_mpi.runtime import checkpoint_log
from gwas_mpi.runtime.full_disk import naming_the_file
from gwas_mpi.runtime.inputs import Content

_PATTERN = f"{checkpoint_log.FOLDER}/*/task-*.json"
Mark = dict[str, Any]


def _write(path: Path, entries: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"draft-{os.getpid()}-{path.name}")
    with naming_the_file(path):
        draft.write_text(json.dumps(entries, indent=1, default=str))
    draft.replace(path)


def forget_if_rewritten(folder: Path, task: Task, times: Mapping[str, int]) -> None:
    """Deletes a task's checkpoints if a sampled input is where it was when they were made, but has another time."""
    path = folder / f"times-{task.name}.json"
    before = json.loads(path.read_text()) if path.exists() else {}
    if any(before.get(place, time) != time for place, time in times.items()):
        for old in folder.glob(f"{task.name}[.-]*"):
            old.unlink()
    if times:
        _write(path, times)


def mark_done(folders: Sequence[Path], task: Task, record: dict[str, Any], inputs: Mapping[Path, Content]) -> None:
    """`folders` hold the task's checkpoints, and `record` says how to repeat its command."""
    mark = {
        "format": checkpoint_log.VERSION,
        "task": task.number,
        "tasks": task.count,
        "steps": [folder.name for folder in folders],
        "folder": str(Path.cwd()),
        "inputs": {str(path): [found.size, found.time] for path, found in inputs.items()},
        "digests": {str(path): found.digest for path, found in inputs.items()},
        "record": record,
    }
    _write(folders[0] / f"{task.name}.json", mark)


@dataclass(frozen=True)
class TaskArray:
    """A run whose tasks have all finished."""

    command: str
    options: dict[str, Any]
    folder: Path
    """Its working directory."""
    steps: list[Path]
    """The folders of its checkpoints."""
    release: str
    is_by_place: bool
    """Whether its fingerprints are of the kind that release 0.3.0 made."""
    moved: dict[str, Path]
    """A copy of each input that is no longer where `options` has it."""

    def gather_in(self, out: Path) -> None:
        for step in self.steps:
            target = out / checkpoint_log.FOLDER / step.name
            if step.is_dir() and step.resolve() != target.resolve():
                shutil.copytree(step, target, dirs_exist_ok=True)


MERGING = ContextVar[TaskArray | None]("merging", default=None)
"""The array whose command `merge` is running again."""


def find_array(folders: Sequence[Path], copies: Sequence[Path]) -> TaskArray:
    """The run whose tasks wrote to `folders`. Stops unless there is just one, whole, with its inputs unchanged.

    An input that has gone is looked for in the folders of `copies`.
    """
    marks = {path: _read_mark(path) for folder in folders for path in sorted(folder.glob(_PATTERN))}
    if not marks:
        raise GwasError(f"no task of an array has finished in {few(folders)}")
    _check_one_whole_run(marks)
    mark, moved = _find_inputs(list(marks.values()), copies)
    steps = dict.fromkeys(path.parent.with_name(step) for path, own in marks.items() for step in own["steps"])
    record = mark["record"]
    return TaskArray(
        command=record["command"],
        options=record["options"],
        folder=Path(mark["folder"]),
        steps=[step.absolute() for step in steps],
        release=record["version"],
        is_by_place="digests" not in mark,
        moved=moved,
    )


def _check_one_whole_run(marks: Mapping[Path, Mark]) -> None:
    releases = {mark["record"]["version"]: path.parent for path, mark in marks.items()}
    if len(releases) > 1:
        places = few([f"{release} in {folder}" for release, folder in releases.items()])
        raise GwasError(
            f"the parts are of {len(releases)} different releases ({places}), which cannot share a table; delete those "
            "of the older, and run their tasks again"
        )
    runs = {(*mark["steps"], mark["tasks"]): path for path, mark in marks.items()}
    if len(runs) > 1:
        raise GwasError(
            f"the parts are of {len(runs)} different runs ({few(list(runs.values()), 2)}); delete those that are not "
            "wanted, or, if each job of the array has its own inputs, run them without --task and with their own --out"
        )
    count = next(iter(marks.values()))["tasks"]
    if missing := sorted(set(range(1, count + 1)) - {mark["task"] for mark in marks.values()}):
        [release] = releases
        older = "" if release == __version__ else f", with release {release}; or run them all with this one"
        raise GwasError(
            f"{len(missing)} of {count} tasks have not finished: {few(missing, 50)}; "
            f"run each again, as --task {missing[0]}/{count}{older}"
        )


def _find_inputs(marks: Sequence[Mark], copies: Sequence[Path]) -> tuple[Mark, dict[str, Path]]:
    """The task that has the most of its inputs still in place, and where the rest of them are."""
    content_of = cache(lambda path: Content.of(path) if path.is_file() else None)

    def holds(path: Path, mark: Mark, name: str) -> bool:
        if not (found := content_of(path)):
            return False
        if "digests" in mark:
            return found.digest == mark["digests"][name]
        return [found.size, found.time] == mark["inputs"][name]

    def lost(mark: Mark) -> list[str]:
        return [name for name in mark["inputs"] if not holds(Path(mark["folder"], name), mark, name)]

    for mark in marks:
        for name, (_, time) in mark["inputs"].items():
            found = content_of(path := Path(mark["folder"], name))
            if found and found.is_sampled and found.time != time:
                raise GwasError(
                    f"{path}: changed since task {mark['task']} read it, so the parts cannot be joined; if it is only "
                    "a newer copy, delete it, and give the original's folder as --inputs"
                )
    mark = min(marks, key=lambda mark: len(lost(mark)))
    places = {name: [folder.absolute() / Path(name).name for folder in copies] for name in lost(mark)}
    moved = {name: path for name, paths in places.items() for path in paths if holds(path, mark, name)}
    if absent := [Path(mark["folder"], name) for name in places if name not in moved]:
        raise GwasError(
            f"{few(absent, 3)}: changed or gone since the tasks ran, so their parts cannot be joined; if the tasks "
            "read copies, give the originals' folder as --inputs"
        )
    return mark, moved


def _read_mark(path: Path) -> Mark:
    try:
        mark = json.loads(path.read_text())
        if mark["format"] <= checkpoint_log.VERSION:
            return mark
    except (ValueError, KeyError, TypeError):
        raise GwasError(f"{path} is damaged; delete it, and run that task again") from None
    raise GwasError(
        f"{path}: format {mark['format']} is newer than this release reads ({checkpoint_log.VERSION}); upgrade"
    )
