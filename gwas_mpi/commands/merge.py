"""`merge`: joins the parts that the tasks of an array left."""

from collections.abc import Mapping
from contextlib import chdir
from dataclasses import fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import gwas_mpi
from gwas_mpi.commands.base import command
from gwas_mpi.options import FUNCTIONS
from gwas_mpi.options.clusters import Merging
from gwas_mpi.options.common import Common
from gwas_mpi.parallel import world
from gwas_mpi.runtime.inputs import names_files
from gwas_mpi.runtime.parts import MERGING, TaskArray, find_array


@command
def merge(merging: Merging, common: Common) -> Any:
    """Writes the tables of the array whose tasks wrote to `out`, or to `parts`, and returns its command's result.

    The command is run once more as a whole, and finds all of its work among the checkpoints.
    """
    folders = [*map(Path, merging.parts)] or [common.out]
    array = world().on_first(lambda: find_array(folders, [*map(Path, merging.inputs)]))
    overrides = {name: value for name, value in vars(common).items() if name != "seed"}
    overrides |= {"out": common.out.absolute(), "task": None}
    overrides["overwrite"] |= array.options["overwrite"]
    token = MERGING.set(array)
    try:
        with chdir(array.folder if array.folder.is_dir() else Path()):
            return getattr(gwas_mpi, array.command)(**array.options | _moved_options(array) | overrides)
    finally:
        MERGING.reset(token)


def _moved_options(array: TaskArray) -> dict[str, Any]:
    """The options that name files, with each input at the place where it now is."""
    moved: dict[str, Any] = {}
    for item in (item for group in FUNCTIONS[array.command].groups for item in fields(group)):
        value = array.options.get(item.name)
        if value and names_files(item):
            places = [_new_place(name, array.moved) for name in (value if isinstance(value, list) else [value])]
            moved[item.name] = places if isinstance(value, list) else places[0]
    return moved


def _new_place(name: str, moved: Mapping[str, Path]) -> str:
    """`name` is a file, a prefix or a glob of files, or the folder of a model."""
    given = Path(name)
    for old, new in moved.items():
        if given == Path(old).parent:
            return str(new.parent)
        patterns = (given.name, f"{given.name}.*")
        if given.parent == Path(old).parent and any(fnmatchcase(new.name, pattern) for pattern in patterns):
            return str(new.with_name(given.name))
    return name
