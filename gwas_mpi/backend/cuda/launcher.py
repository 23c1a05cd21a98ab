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
        self._device = device = local_rank % cupy.cuda.runtime.getDeviceCount()
        self.enter_thread()
        properties = cupy.cuda.runtime.getDeviceProperties(device)
        self.description = f"GPU {device}, {properties['name'].decode()}"
        self._n_multiprocessors = properties["multiProcessorCount"]
        self._kernels: dict[str, Any] = {}
        self._modules: dict[str, Any] = {}

    def enter_thread(self) -> None:
        self.xp.cuda.Device(self._device).use()

    def _span(self, grid: tuple[int, int], n_chunks: int, most: int) -> int:
        """Chunks of samples a block. Few variants would leave the card idle, so samples are split until it is full."""
        splits = max(1, 4 * self._n_multiprocessors // max(1, grid[0] * grid[1]))
        return min(max(groups(n_chunks, splits), 4), most)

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
