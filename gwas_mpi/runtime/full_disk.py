"""A write that finds no room fails without a file's name. This supplies the name."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NO_ROOM = (errno.EFBIG, errno.ENOSPC, errno.EDQUOT)


@contextmanager
def naming_the_file(place: Path, shown_in: Path | None = None) -> Iterator[None]:
    """`place` is named; or if it is a folder whose files are bound for `shown_in`, the one of them at fault."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.errno not in _NO_ROOM or error.filename:
            raise
        name = shown_in / _at_fault(place, error.errno) if shown_in else place
        raise OSError(error.errno, os.strerror(error.errno), str(name)) from error


def _at_fault(folder: Path, code: int) -> str:
    """The largest file if one passed the limit on size, and else the last to be written. Empty if there is none."""
    found = [(0, "")]
    with suppress(FileNotFoundError):  # another rank may be clearing the folder
        for path in folder.rglob("*"):
            if path.is_file():
                found.append((path.stat().st_size if code == errno.EFBIG else path.stat().st_mtime_ns, path.name))
    return max(found)[1]
