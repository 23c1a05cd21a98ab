"""Input files: what each holds, and whether it changes while a command runs."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import Field
from pathlib import Path
from typing import Any, NamedTuple

from gwas_mpi.errors import GwasError, few
from gwas_mpi.options.base import Files

WHOLE_BYTES = 2**25
"""A file of up to this size is read whole, in a few hundredths of a second. A larger one is sampled."""
_PIECES = 128
_PIECE_BYTES = 2**16
"""A sample takes 8 MiB and 128 seeks, which is about a second on a spinning disk."""


def names_files(option: Field[Any]) -> bool:
    return option.type == Files or "Path" in str(option.type)


def digest_of(path: Path, whole_bytes: int, n_pieces: int) -> str:
    """Of a file's size and bytes: all of them up to `whole_bytes`, and else even pieces, the first and last too."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(b"%d\n" % size)
        if size <= whole_bytes:
            return hashlib.file_digest(file, lambda: digest).hexdigest()[:16]
        for piece in range(n_pieces):
            start = piece * max(0, size - _PIECE_BYTES) // (n_pieces - 1)
            digest.update(os.pread(file.fileno(), _PIECE_BYTES, start))
    return digest.hexdigest()[:16]


class Content(NamedTuple):
    size: int
    time: int
    """Of the last change, in nanoseconds."""
    digest: str

    @classmethod
    def of(cls, path: Path) -> "Content":
        """A pipe can be read only once, so it is never the same input twice."""
        status = path.stat()
        digest = digest_of(path, WHOLE_BYTES, _PIECES) if path.is_file() else os.urandom(8).hex()
        return cls(status.st_size, status.st_mtime_ns, digest)

    @property
    def is_sampled(self) -> bool:
        """If so, a small edit may leave the digest as it was, and show only in the time."""
        return self.size > WHOLE_BYTES


class Inputs:
    """The files that a command reads, as they were when it first met them. Only the first rank keeps them."""

    def __init__(self) -> None:
        self._contents: dict[Path, Content] = {}
        self._files: list[Path] = []
        """Those that are not pipes."""

    def note(self, paths: Iterable[Path]) -> dict[Path, Content]:
        paths = list(paths)
        for path in paths:
            if path not in self._contents:
                self._contents[path] = Content.of(path)
                if path.is_file():
                    self._files.append(path)
        return {path: self._contents[path] for path in paths}

    def places(self) -> set[Path]:
        return {path.resolve() for path in self._files}

    def sampled_times(self) -> dict[str, int]:
        return {str(path.resolve()): found.time for path, found in self._contents.items() if found.is_sampled}

    def check(self) -> None:
        """Stops if one has changed. A new time is enough, since the file may have held something else in between."""
        if changed := [path for path in self._files if not path.is_file() or Content.of(path) != self._contents[path]]:
            raise ChangedInputError(
                f"{few(changed, 3)}: changed while this command ran, so its work is not kept; run it again"
            )


class ChangedInputError(GwasError):
    """What was computed may have come from either version of the file."""
