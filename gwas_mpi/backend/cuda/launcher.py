"""Compiles the kernels in kernels/ on first use, and launches them."""

from typing import Any

import numpy as np

from gwas_mpi.backend.cuda.card import Card
from gwas_mpi.backend.cuda.source import OPTIONS, kernel_source
from gwas_mpi.errors import GwasError

THREADS = 128
"""In every block."""
_INTEGERS = (int, np.integer, np.bool_)


def groups(count: int, size: int) -> int:
    return -(-count // size)


class Launcher(Card):
    def __init__(self, local_rank: int) -> None:
        super().__init__(local_rank)
        self._kernels: dict[str, Any] = {}
        self._modules: dict[str, Any] = {}

    def _span(self, grid: tuple[int, int], n_chunks: int, most: int) -> int:
        """Chunks of samples a block. Few variants would leave the card idle, so samples are split until it is full."""
        splits = max(1, 4 * self._n_multiprocessors // max(1, grid[0] * grid[1]))
        return min(max(groups(n_chunks, splits), 4), most)

    def _launch(self, file: str, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
        """Every integer goes as int32, and one that does not fit raises OverflowError."""
        kernel = self._kernels.get(name) or self._compile(file, name)
        if all(grid):
            values = [np.int32(int(value)) if isinstance(value, _INTEGERS) else value for value in arguments]
            kernel(tuple(map(int, grid)), (THREADS,), tuple(values))

    def _compile(self, file: str, name: str) -> Any:
        if file not in self._modules:
            self._modules[file] = self.xp.RawModule(code=kernel_source(file), options=OPTIONS)
        try:
            with self.explaining_errors():
                self._kernels[name] = self._modules[file].get_function(name)
        except GwasError:
            raise
        except Exception as error:  # too old a driver and too old a card raise differently
            raise GwasError(f"{file}.cu does not compile for {self.description} ({error}); use --device cpu") from error
        return self._kernels[name]
