"""Associations, fine-mapping and sparse models on packed genotypes. Each command is a function of the same name.

A function takes its command's options as keyword arguments (`--test-geno` is `test_geno`), and arrays or data frames
in place of files. Bad input raises GwasError. Under a launcher, every rank must make the same call.
"""

from importlib import import_module
from typing import Any

from gwas_mpi.errors import GwasError
from gwas_mpi.options import FUNCTIONS

__version__ = "0.4.0"
_MODULES = {name: f"gwas_mpi.commands.{name}" for name in FUNCTIONS} | {"Cohort": "gwas_mpi.study.in_memory"}
__all__ = ["GwasError"]
__all__ += sorted(_MODULES)


def __getattr__(name: str) -> Any:
    # The API loads Numba and Arrow, which `--help` should not wait for. __init__.pyi tells editors what is here.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
