"""HDF5 cannot close a file after a write has failed, and then crashes. Here it never learns of the failure."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import h5py


class _Forgiving(io.FileIO):
    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        rest = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(data)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error.with_traceback(None)
            return 0


class WrittenFile(h5py.File):
    def __init__(self, bytes_: _Forgiving, mode: str) -> None:
        super().__init__(bytes_, mode)
        self._bytes = bytes_

    def check(self) -> None:
        """Raises the error of any write so far."""
        if self._bytes.error:
            raise self._bytes.error


@contextmanager
def open_for_writing(path: Path, mode: Literal["w", "r+"]) -> Iterator[WrittenFile]:
    with _Forgiving(path, "w+" if mode == "w" else "r+") as bytes_:
        file = WrittenFile(bytes_, mode)
        try:
            with file:
                yield file
        finally:
            file.check()
