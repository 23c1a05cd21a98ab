"""The marks that array tasks leave beside their checkpoints, and the checks that `merge` makes of them."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gwas_mpi.errors import GwasError, few
from gwas_mpi.parallel import Task
from gwas_mpi.runtime import checkpoint_log

_PATTERN = f"{checkpoint_log.FOLDER}/*/task-*.json"


def _stamps(paths: Sequence[str]) -> dict[str, list[int]]:
    return {name: [Path(name).stat().st_size, Path(name).stat().st_mtime_ns] for name in paths if Path(name).exists()}


def mark_done(folders: Sequence[Path], task: Task, record: dict[str, Any]) -> None:
    """`folders` hold the task's checkpoints, and `record` says how to repeat its command."""
    mark = {
        "format": checkpoint_log.VERSION,
        "task": task.number,
        "tasks": task.count,
        "steps": [folder.name for folder in folders],
        "folder": str(Path.cwd()),
        "inputs": _stamps(list(record["input_bytes"])),
        "record": record,
    }
    folders[0].mkdir(parents=True, exist_ok=True)
    draft = folders[0] / f"draft-{task.number}-{os.getpid()}"
    draft.write_text(json.dumps(mark, indent=1, default=str))
    draft.replace(folders[0] / f"task-{task.number}-of-{task.count}.json")


@dataclass(frozen=True)
class TaskArray:
    """A run whose tasks have all finished."""

    command: str
    options: dict[str, Any]
    folder: Path
    """Its working directory."""
    steps: list[Path]
    """The folders of its checkpoints."""

    def gather_in(self, out: Path) -> None:
        for step in self.steps:
            target = out / checkpoint_log.FOLDER / step.name
            if step.is_dir() and step.resolve() != target.resolve():
                shutil.copytree(step, target, dirs_exist_ok=True)


def find_array(folders: Sequence[Path]) -> TaskArray:
    """The run whose tasks wrote to `folders`. Stops unless there is just one, whole, with its inputs unchanged."""
    marks = {path: _read_mark(path) for folder in folders for path in sorted(folder.glob(_PATTERN))}
    if not marks:
        raise GwasError(f"no task of an array has finished in {few(folders)}")
    runs = {(*mark["steps"], mark["tasks"]): path for path, mark in marks.items()}
    if len(runs) > 1:
        raise GwasError(
            f"the parts are of {len(runs)} different runs ({few(list(runs.values()), 2)}); delete those that are not "
            "wanted, or, if each job of the array has its own inputs, run them with --task 1/1 and their own --out"
        )
    first = next(iter(marks.values()))
    if missing := sorted(set(range(1, first["tasks"] + 1)) - {mark["task"] for mark in marks.values()}):
        raise GwasError(
            f"{len(missing)} of {first['tasks']} tasks have not finished: {few(missing, 50)}; "
            f"run each again, as --task {missing[0]}/{first['tasks']}"
        )
    recorded = {str(Path(first["folder"], name)): stamp for name, stamp in first["inputs"].items()}
    if changed := [name for name, stamp in recorded.items() if _stamps([name]).get(name) != stamp]:
        raise GwasError(f"{few(changed, 3)}: changed or gone since the tasks ran, so their parts cannot be joined")
    steps = dict.fromkeys(path.parent.with_name(step) for path, mark in marks.items() for step in mark["steps"])
    return TaskArray(first["record"]["command"], first["record"]["options"], Path(first["folder"]), list(steps))


def _read_mark(path: Path) -> dict[str, Any]:
    try:
        mark = json.loads(path.read_text())
        if mark["format"] <= checkpoint_log.VERSION:
            return mark
    except (ValueError, KeyError, TypeError):
        raise GwasError(f"{path} is damaged; delete it, and run that task again") from None
    raise GwasError(
        f"{path}: format {mark['format']} is newer than this release reads ({checkpoint_log.VERSION}); upgrade"
    )
