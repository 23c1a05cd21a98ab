"""`merge`: joins the parts that the tasks of an array left."""

from contextlib import chdir
from pathlib import Path
from typing import Any

import gwas_mpi
from gwas_mpi.commands.base import command
from gwas_mpi.options.clusters import Merging
from gwas_mpi.options.common import Common
from gwas_mpi.parallel import world
from gwas_mpi.runtime.parts import find_array


@command
def merge(merging: Merging, common: Common) -> Any:
    """Writes the tables of the array whose tasks wrote to `out`, or to `parts`, and returns its command's result.

    The command is run once more as a whole, and finds all of its work among the checkpoints.
    """
    out = common.out.absolute()
    ranks = world()
    array = find_array([*map(Path, merging.parts)] or [common.out])
    ranks.on_first(lambda: array.gather_in(out))
    overrides = {name: value for name, value in vars(common).items() if name != "seed"} | {"out": out, "task": "1/1"}
    overrides["overwrite"] |= array.options["overwrite"]
    with chdir(array.folder):
        return getattr(gwas_mpi, array.command)(**array.options | overrides)
