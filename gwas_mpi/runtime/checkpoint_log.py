"""Checkpoints: finished pieces of work, appended to logs that survive a kill. docs/formats.md gives the layout."""

import io
import os
import shutil
import struct
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import deflate
import numpy as np

from gwas_mpi.errors import GwasError
from gwas_mpi.parallel import Ranks, Task
from gwas_mpi.runtime.full_disk import naming_the_file

FOLDER = "checkpoints"
MAGIC = b"gwas-mpi checkpoints"
VERSION = 1
_HEAD = struct.Struct("<IIQI")
"""The length of a record's key, its number of parts, its bytes after this head, and their CRC-32."""
_OFFSET_BYTES = 8
"""After its key, a record has an offset for the start of each part, and one for the end of the last."""
Blob = bytes | bytearray | memoryview


class CheckpointLog:
    """Records of one step, by key. Each process appends to a log of its own, and an unfinished record is ignored.

    An array task sees only its own records. `put` may be called from any thread, and `sync` is collective.
    """

    def __init__(self, folder: Path, ranks: Ranks, task: Task, other_release: str | None = None) -> None:
        """Nothing can be added to the records of an `other_release`."""
        self.folder = folder
        self.other_release = other_release
        self._ranks = ranks
        self.task = task
        self._prefix = f"{task.name}-" if task.count > 1 else ""
        self._path = self._new_path()
        self._lock = threading.Lock()
        self._index: dict[str, tuple[Path, int]] = {}
        """Each record's log, and where in it the record's parts begin."""
        logs = ranks.on_first(lambda: sorted(folder.glob(f"{self._prefix}*.log")))
        self._older = set(self._own_logs()) if ranks.rank == 0 else set()
        self._new = {key: (logs[i], at) for i in ranks.share(len(logs)) for key, at in _whole_records(logs[i])}
        self.sync()

    def _own_logs(self) -> list[Path]:
        """With those of snapshots."""
        return list(self.folder.rglob(f"{self._prefix}*.log"))

    def _new_path(self) -> Path:
        return self.folder / f"{self._prefix}{uuid.uuid4().hex}.log"

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __contains__(self, key: str) -> bool:
        return key in self._index

    def sync(self) -> None:
        """Makes every rank's records so far known to all."""
        with self._lock:
            new, self._new = self._new, {}
        for records in self._ranks.allgather(new):
            self._index |= records

    def put(self, key: str, parts: Sequence[Blob]) -> None:
        if self.other_release:
            raise GwasError(
                f"{self.folder}: these parts, of release {self.other_release}, lack work that this release would do, "
                "and two releases cannot share a table; delete them, and run the tasks again"
            )
        name = key.encode()
        offsets = np.cumsum([0, *map(len, parts)], dtype="<u8").tobytes()
        body = [name, offsets, *parts]
        checksum = 0
        for piece in body:
            checksum = deflate.crc32(piece, checksum)
        with self._lock:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                with naming_the_file(self._path), self._path.open("ab") as file:
                    if not file.tell():
                        file.write(MAGIC + bytes([VERSION]))
                    start = file.tell() + _HEAD.size + len(name) + len(offsets)
                    file.writelines([_HEAD.pack(len(name), len(parts), sum(map(len, body)), checksum), *body])
            except BaseException:  # nothing may follow half a record
                self._path = self._new_path()
                raise
            self._new[key] = self._path, start

    def get(self, key: str, part: int, n_parts: int) -> bytes:
        """One of the `n_parts` of a record that was there at the last `sync`."""
        path, start = self._index[key]
        with path.open("rb") as file:
            offset_at = start - _OFFSET_BYTES * (n_parts + 1 - part)
            low, high = struct.unpack("<2Q", os.pread(file.fileno(), 2 * _OFFSET_BYTES, offset_at))
            file.seek(start + low)
            return file.read(high - low)

    def put_arrays(self, key: str, arrays: Mapping[str, np.ndarray]) -> None:
        buffer = io.BytesIO()
        for array in (np.array(list(arrays), str), *arrays.values()):
            np.save(buffer, np.asarray(array), allow_pickle=False)
        self.put(key, [buffer.getbuffer()])

    def get_arrays(self, key: str) -> dict[str, np.ndarray]:
        buffer = io.BytesIO(self.get(key, 0, 1))
        return {name: np.load(buffer) for name in np.load(buffer).tolist()}

    def discard_new(self) -> None:
        """Not collective: deletes what this task has written since it opened the records."""
        if self._ranks.rank == 0:
            for path in set(self._own_logs()) - self._older:
                path.unlink(missing_ok=True)

    def discard(self) -> None:
        """Not collective: deletes the step's records, once its results are in place."""
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # unless another step's are there
            self.folder.parent.rmdir()


def _whole_records(path: Path) -> Iterator[tuple[str, int]]:
    """Each sound record's key, and where its parts begin."""
    with path.open("rb") as file:
        size = path.stat().st_size
        opening = file.read(len(MAGIC) + 1)
        if opening[:-1] != MAGIC:
            return
        if opening[-1] > VERSION:
            raise GwasError(f"{path}: format {opening[-1]} is newer than this release reads ({VERSION}); upgrade")
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            key_length, n_parts, length, checksum = _HEAD.unpack(head)
            start = file.tell()
            if not key_length or start + length > size:
                return
            body = file.read(length)
            if deflate.crc32(body) != checksum:
                return
            yield body[:key_length].decode(), start + key_length + _OFFSET_BYTES * (n_parts + 1)
