"""The output folder. Files are written under a hidden folder, and get their final names only when whole."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gwas_mpi.checkpoints import stop_if_asked
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.results.record import RECORD, command_records, read_record, with_commands
from gwas_mpi.io.results.writing import END_OF_FILE
from gwas_mpi.parallel import Ranks
from gwas_mpi.runtime.full_disk import naming_the_file
from gwas_mpi.runtime.inputs import Inputs, digest_of
from gwas_mpi.runtime.lineage import REPORT, Lineage, sources_of

log = logging.getLogger(__name__)
_SEALED_BYTES = 2**20
"""A result of up to this size is known again by all its bytes, and a larger one by its size and its two ends."""


class OutputFolder:
    """Methods are collective, and all ranks must see the same file system.

    run.json is read again for each decision, so that where no lock holds, the job that finishes second still stops.
    """

    def __init__(self, path: Path, ranks: Ranks, overwrite: bool, inputs: Inputs, command: Mapping[str, Any]) -> None:
        """`command` is the record of the one that is running."""
        self.path = path
        self._ranks = ranks
        self._overwrite = overwrite
        self._inputs = inputs
        self._command = command
        self._claimed: dict[str, set[str]] = {}
        """By step."""
        self._outputs: dict[str, str] = ranks.on_first(lambda: read_record(path)["outputs"])

    def made_by(self, name: str) -> str | None:
        """Not collective: the fingerprint of the step that wrote a file."""
        return self._outputs.get(name)

    def holds_results_of(self, step: str) -> bool:
        """Not collective."""
        return step in self._outputs.values()

    def claim(self, names: Collection[str], step: str, trait_of: Mapping[str, str] = {}) -> None:
        """Stops unless the step with this fingerprint may write these files, in place of what they would displace."""
        self._claimed.setdefault(step, set()).update(names)
        self._ranks.on_first(lambda: self._displaced(read_record(self.path), names, step, trait_of))

    def _displaced(
        self, record: Mapping[str, Any], names: Collection[str], step: str, trait_of: Mapping[str, str]
    ) -> set[str]:
        listed = record["outputs"]
        present = sorted(name for name in names if os.path.lexists(self.path / name))
        if unlisted := [name for name in present if name not in listed]:
            raise GwasError(
                f"{self.path} holds {few(unlisted, 3)}, which its {RECORD} does not list, and which even --overwrite "
                "does not replace; move or delete that, or change --out"
            )
        inputs = self._inputs.places()
        if read := [name for name in present if (self.path / name).resolve() in inputs]:
            raise GwasError(f"{self.path / read[0]} is an input, and a result would replace it; change --out")
        going = Lineage(record, self.path, trait_of).displaced(set(names), step)
        in_order = dict.fromkeys([*(name for name in names if name in going), *sorted(going)])
        lost = [name for name in in_order if listed[name] != REPORT and (self.path / name).exists()]
        if lost and not self._overwrite:
            raise GwasError(
                f"{self.path} holds {few(lost, 3)} from other inputs or options; change --out, or pass --overwrite"
            )
        return going

    def hidden_folder(self) -> Path:
        return self._ranks.on_first(lambda: Path(tempfile.mkdtemp(prefix=".partial-", dir=self.path)))

    @contextmanager
    def staging(self, step: str, trait_of: Mapping[str, str] = {}, subfolder: str | None = None) -> Iterator[Path]:
        """A folder whose files move to the output folder if the block ends well.

        `trait_of` gives the trait of each file, for readers of the folder. The files of `subfolder` take the place of
        all that were published there before. Other subfolders are scratch.
        """
        folder = self.hidden_folder()
        try:
            with naming_the_file(folder, shown_in=self.path):
                if subfolder:
                    (folder / subfolder).mkdir(exist_ok=True)
                yield folder
                stop_if_asked()
                self._ranks.allgather(None)
                self._outputs = self._ranks.on_first(lambda: self._publish(folder, step, trait_of, subfolder))
        finally:
            if self._ranks.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)

    def _publish(self, folder: Path, step: str, trait_of: Mapping[str, str], subfolder: str | None) -> dict[str, str]:
        paths = [*folder.iterdir(), *((folder / subfolder).iterdir() if subfolder else ())]
        files = {str(path.relative_to(folder)): path for path in sorted(paths) if path.is_file()}
        for path in files.values():
            with path.open("rb") as opened:
                os.fsync(opened.fileno())
        self._inputs.check()
        record = read_record(self.path)
        # A name that was claimed and not written is a failed trait's, whose older result must not pass for this one's.
        going = self._displaced(record, files.keys() | self._claimed.get(step, set()), step, trait_of)
        outdated = Lineage(record, self.path, trait_of).outdated_commands(going)
        going |= {name for name in record["outputs"] if str(Path(name).parent) == subfolder}

        # In this order, no kill leaves a file that the record does not know, or credits to the wrong step.
        self._remove(going - files.keys(), record)
        for name in going & files.keys():
            (self.path / name).unlink(missing_ok=True)
        outputs = {name: made_by for name, made_by in record["outputs"].items() if name not in going}
        outputs |= dict.fromkeys(files, step)
        renamed = {name: trait for name, trait in trait_of.items() if not name.startswith(f"{trait}.")}
        seals = record.get("seals", {}) | {name: _seal(path) for name, path in files.items()}
        made_from = record.get("made_from", {}) | {step: sources_of(self._command, self.path, Path())}
        steps = set(outputs.values())
        record |= {
            "outputs": outputs,
            "trait_of": record.get("trait_of", {}) | renamed,
            "seals": {name: seal for name, seal in seals.items() if name in outputs},
            "made_from": {made: sources for made, sources in made_from.items() if made in steps},
        }
        commands = {name: own for name, own in command_records(record).items() if name not in outdated}
        self._write(with_commands(record, commands))
        for name, path in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            path.replace(self.path / name)
        return outputs

    def _remove(self, names: set[str], record: Mapping[str, Any]) -> None:
        """Deletes those that are still as they were written, and are not inputs. Release 0.3.0 sealed none."""
        inputs = self._inputs.places()
        removed = []
        for name in sorted(names):
            path = self.path / name
            if not path.is_file() or not path.parent.resolve().is_relative_to(self.path.resolve()):
                continue
            if path.resolve() in inputs or record.get("seals", {}).get(name) not in (None, _seal(path)):
                log.warning("%s belongs to replaced results, but is kept, as it is an input or has been edited", path)
                continue
            path.unlink()
            removed.append(name)
            if path.parent != self.path and not any(path.parent.iterdir()):
                path.parent.rmdir()
        if removed:
            log.info("Removed what belonged to the replaced results: %s", few(removed, 10))

    def add_command(self) -> None:
        """Puts the running command's record in run.json, and keeps the last of each other, as `fit` before `test`."""

        def add() -> None:
            record = read_record(self.path)
            name = self._command["command"]
            others = {other: own for other, own in command_records(record).items() if other != name}
            self._write(with_commands(record, others | {name: dict(self._command)}))

        self._ranks.on_first(add)

    def _write(self, record: Mapping[str, Any]) -> None:
        draft = self.path / f".partial-{os.getpid()}-{RECORD}"
        try:
            with naming_the_file(self.path / RECORD):
                draft.write_text(json.dumps(record, indent=1, default=str) + "\n")
            draft.replace(self.path / RECORD)
        finally:
            draft.unlink(missing_ok=True)


def _seal(path: Path) -> str:
    return digest_of(path, _SEALED_BYTES, n_pieces=2)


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
