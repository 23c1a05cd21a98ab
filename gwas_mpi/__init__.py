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


# Python grows its stack in chunks of 16 KB, and frees one as soon as it is left. Where a loop of Numba's or NumPy's
# import happens to call across such an edge, that costs 0.2 s. A large frame makes one chunk with room for all imports.
__getattr__.__code__ = __getattr__.__code__.replace(co_stacksize=2**14)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
