"""Compiles the kernels in kernels/ on first use, and launches them."""

from typing import Any

import numpy as np

from gwas_mpi.backend.cuda.source import OPTIONS, kernel_source
from gwas_mpi.errors import GwasError

THREADS = 128
"""In every block."""


def groups(count: int, size: int) -> int:
    return -(-count // size)


class Launcher:
    def __init__(self, local_rank: int) -> None:
        import cupy

        self.xp = cupy
        device = local_rank % cupy.cuda.runtime.getDeviceCount()
        cupy.cuda.Device(device).use()
        properties = cupy.cuda.runtime.getDeviceProperties(device)
        self.description = f"GPU {device}, {properties['name'].decode()}"
        self._n_multiprocessors = properties["multiProcessorCount"]
        self._kernels: dict[str, Any] = {}
        self._modules: dict[str, Any] = {}

    def _launch(self, file: str, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
        """Python integers go as int32."""
        if name not in self._kernels:
            try:
                if file not in self._modules:
                    self._modules[file] = self.xp.RawModule(code=kernel_source(file), options=OPTIONS)
                self._kernels[name] = self._modules[file].get_function(name)
            except Exception as error:  # a missing NVRTC, too old a driver and too old a card all raise differently
                raise GwasError(
                    f"{file}.cu does not compile for {self.description} ({error}); use --device cpu"
                ) from error
        if all(grid):
            values = tuple(np.int32(value) if isinstance(value, int) else value for value in arguments)
            self._kernels[name](grid, (THREADS,), values)
