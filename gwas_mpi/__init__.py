"""Mixed-model GWAS on packed genotypes. Each command has a function of the same name here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gwas_mpi.errors import GwasError
from gwas_mpi.options import COMMANDS

if TYPE_CHECKING:
    from gwas_mpi.api import convert, fit, run, score, simulate, test

__version__ = "0.1.0"
__all__ = ["GwasError", "convert", "fit", "run", "score", "simulate", "test"]


def __getattr__(name: str) -> Any:
    # The API loads Numba and Arrow, which `--help` should not wait for.
    if name in COMMANDS:
        return getattr(import_module(COMMANDS[name].module), name)
    if name == "monte_carlo":
        return import_module("gwas_mpi.api.resampling").monte_carlo
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
