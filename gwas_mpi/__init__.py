"""Associations, fine-mapping and sparse models on packed genotypes. Each command is a function of the same name."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gwas_mpi.errors import GwasError
from gwas_mpi.options import COMMANDS
from gwas_mpi.options.common import Splitting

if TYPE_CHECKING:
    from gwas_mpi.commands.demo import demo
    from gwas_mpi.commands.doctor import doctor
    from gwas_mpi.commands.finemap import finemap
    from gwas_mpi.commands.lasso import lasso
    from gwas_mpi.commands.merge import merge
    from gwas_mpi.commands.permute import permute
    from gwas_mpi.commands.report import report
    from gwas_mpi.commands.resampling import bootstrap, monte_carlo, stability
    from gwas_mpi.commands.run import convert, fit, run, score, simulate, test
    from gwas_mpi.commands.slurm import slurm
    from gwas_mpi.study.in_memory import Cohort

__version__ = "0.4.0"
__all__ = [
    "Cohort",
    "GwasError",
    "bootstrap",
    "convert",
    "demo",
    "doctor",
    "finemap",
    "fit",
    "lasso",
    "merge",
    "monte_carlo",
    "permute",
    "report",
    "run",
    "score",
    "simulate",
    "slurm",
    "stability",
    "test",
]
_MODULES = {name: command.module for name, command in COMMANDS.items()} | {
    "monte_carlo": "gwas_mpi.commands.resampling"
}


def __getattr__(name: str) -> Any:
    # The API loads Numba and Arrow, which `--help` should not wait for.
    if name != "Cohort" and name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gwas_mpi.study import in_memory

    if name == "Cohort":
        return in_memory.Cohort
    splits = name in COMMANDS and Splitting in COMMANDS[name].groups
    return in_memory.accepting_arrays(getattr(import_module(_MODULES[name]), name), splits)
