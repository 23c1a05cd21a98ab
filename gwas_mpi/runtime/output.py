"""The output folder. Files are written under a hidden folder, and get their final names only when whole."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.results.record import RECORD, read_record
from gwas_mpi.io.results.writing import END_OF_FILE
from gwas_mpi.options.base import Options
from gwas_mpi.parallel import Ranks


def fingerprint(inputs: Sequence[Path], *settings: object) -> str:
    """Identifies a step by its input files (place, size and time of change) and its settings."""
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs]
    shown = [setting.identity() if isinstance(setting, Options) else repr(setting) for setting in settings]
    as_tuple = f"({shown[0]},)" if len(shown) == 1 else f"({', '.join(shown)})"
    return hashlib.sha256(f"({files!r}, {as_tuple})".encode()).hexdigest()[:16]


class OutputFolder:
    """Methods are collective, and all ranks must see the same file system."""

    def __init__(self, path: Path, ranks: Ranks, overwrite: bool) -> None:
        self.path = path
        self._ranks = ranks
        self._overwrite = overwrite
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GwasError(f"--out: cannot make the folder {path}: {error.strerror}") from error
        self.record = read_record(path)

    def made_by(self, name: str) -> str | None:
        """The fingerprint of the step that wrote a file."""
        return self.record["outputs"].get(name)

    def claim(self, names: Sequence[str], step: str) -> None:
        """Stops if any of `names` exists, unless the step with this fingerprint wrote it."""
        others = [name for name in names if (self.path / name).exists() and self.made_by(name) != step]
        if self._ranks.broadcast(others) and not self._overwrite:
            raise GwasError(
                f"{self.path} holds {few(others, 3)} from other inputs or options; change --out, or pass --overwrite"
            )

    def hidden_folder(self) -> Path:
        return self._ranks.on_first(lambda: Path(tempfile.mkdtemp(prefix=".partial-", dir=self.path)))

    @contextmanager
    def staging(self, step: str, trait_of: Mapping[str, str] = {}) -> Iterator[Path]:
        """A folder whose files move to the output folder if the block ends well. Its subfolders are scratch.

        `trait_of` gives the trait of each file, for readers of the folder.
        """
        renamed = {name: trait for name, trait in trait_of.items() if not name.startswith(f"{trait}.")}
        self.record["trait_of"] = self.record.get("trait_of", {}) | renamed
        folder = self.hidden_folder()
        try:
            yield folder
            self._ranks.allgather(None)
            self.record["outputs"] = self._ranks.on_first(lambda: self._publish(folder, step))
        finally:
            if self._ranks.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)

    def _publish(self, folder: Path, step: str) -> dict[str, str]:
        files = [file for file in sorted(folder.iterdir()) if file.is_file()]
        for file in files:
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        # In this order, no kill leaves a file that the record does not know, or credits to the wrong step.
        for file in files:
            if self.made_by(file.name) != step:
                (self.path / file.name).unlink(missing_ok=True)
        self.record["outputs"] |= {file.name: step for file in files}
        self.write_record()
        for file in files:
            file.replace(self.path / file.name)
        return self.record["outputs"]

    def write_record(self) -> None:
        """Not collective."""
        if self._ranks.rank == 0:
            draft = self.path / f".partial-{os.getpid()}-{RECORD}"
            draft.write_text(json.dumps(self.record, indent=1, default=str) + "\n")
            draft.replace(self.path / RECORD)


class SharedFiles:
    """Files in a staging folder to which each rank appends its own part. None stays open between writes."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder = folder
        self._ranks = ranks
        self._part(ranks.rank).mkdir(exist_ok=True)

    def _part(self, rank: int) -> Path:
        return self._folder / f"rank{rank}" if rank else self._folder

    def begin(self, name: str, header: bytes) -> None:
        self.append(name, header if self._ranks.rank == 0 else b"")

    def append(self, name: str, data: bytes | memoryview) -> None:
        with (self._part(self._ranks.rank) / name).open("ab") as file:
            file.write(data)

    def finish(self, names: Sequence[str], trailer: bytes = END_OF_FILE) -> None:
        """Collective: joins the parts in rank order."""
        self._ranks.allgather(None)
        for name in (names[i] for i in self._ranks.share(len(names))):
            with (self._folder / name).open("ab") as whole:
                for rank in range(1, self._ranks.size):
                    with (self._part(rank) / name).open("rb") as part:
                        shutil.copyfileobj(part, whole, 2**22)
                    (self._part(rank) / name).unlink()
                whole.write(trailer)
