"""What the HDF5 formats share: a name and a version, text, and errors that name the file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from gwas_mpi import __version__
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.hdf5_writing import WrittenFile, open_for_writing
from gwas_mpi.io.tables.samples import Samples

_TEXT_BYTES = 2**20
"""Read at a time by `text_runs`, which bounds its memory."""


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    @contextmanager
    def create(self, path: Path) -> Iterator[WrittenFile]:
        with open_for_writing(path, "w") as file:
            file.attrs.update(format=self.name, version=self.version, software=__version__)
            yield file

    @contextmanager
    def read(self, path: Path) -> Iterator[h5py.File]:
        try:
            # With the default driver, HDF5 would share any handle that the user has open, and refuse its other flags.
            with h5py.File(path, driver="stdio", locking=False) as file:
                if file.attrs.get("format") != self.name:
                    raise GwasError(f"{path}: not a {self.name}")
                if file.attrs["version"] > self.version:
                    raise GwasError(
                        f"{path}: format {file.attrs['version']} is newer than this release reads ({self.version}); "
                        f"upgrade to gwas-mpi {file.attrs['software']} or later"
                    )
                yield file
        except (OSError, KeyError) as error:
            raise GwasError(f"{path}: damaged, or not a {self.name} ({error})") from error


def put_checked(group: h5py.Group, name: str, data: np.ndarray) -> None:
    """With checksums that HDF5 verifies."""
    group.create_dataset(name, data=data, fletcher32=len(data) > 0)


def put_text(group: h5py.Group, name: str, values: Sequence[str]) -> None:
    """As UTF-8 bytes, each value ended by a newline; one long allele thus costs the others nothing."""
    put_checked(group, name, np.frombuffer("".join(f"{value}\n" for value in values).encode(), np.uint8))


def get_text(group: h5py.Group, name: str) -> list[str]:
    return group[name][:].tobytes().decode().split("\n")[:-1]


def text_runs(group: h5py.Group, name: str, size: int) -> Iterator[list[str]]:
    """`get_text`, `size` values at a time."""
    values: list[bytes] = [b""]
    for start in range(0, len(group[name]), _TEXT_BYTES):
        piece = group[name][start : start + _TEXT_BYTES].tobytes()
        values[-1:] = (values[-1] + piece).split(b"\n")  # the last value may go on in the next piece
        while len(values) > size:
            yield b"\n".join(values[:size]).decode().split("\n")
            del values[:size]
    if len(values) > 1:
        yield [value.decode() for value in values[:-1]]


def put_samples(group: h5py.Group, samples: Samples) -> None:
    put_text(group, "iid", samples.iid)
    put_text(group, "fid", samples.fid or [])
    if samples.male is not None:
        put_checked(group, "male", samples.male)


def get_samples(group: h5py.Group, path: Path) -> Samples:
    male = group["male"][:] if "male" in group else None
    return Samples(str(path), get_text(group, "iid"), get_text(group, "fid") or None, male)
