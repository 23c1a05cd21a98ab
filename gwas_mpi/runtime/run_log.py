"""run.log, and the same lines on the terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gwas_mpi.errors import GwasError
from gwas_mpi.progress import StderrHandler

log = logging.getLogger("gwas_mpi")


@contextmanager
def logging_to(path: Path | None, stderr: bool) -> Iterator[None]:
    file = logging.FileHandler(path, encoding="utf-8") if path else logging.NullHandler()
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handlers = [file, StderrHandler()] if stderr else [file]
    level, propagate = log.level, log.propagate
    log.setLevel(logging.INFO)
    log.propagate = False
    for handler in handlers:
        log.addHandler(handler)
    try:
        yield
    except Exception as error:
        # To the file alone, since the caller reports the error itself.
        traceback = None if isinstance(error, GwasError) else sys.exc_info()
        file.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "%s", (error,), traceback))
        raise
    finally:
        for handler in handlers:
            log.removeHandler(handler)
            handler.close()
        log.setLevel(level)
        log.propagate = propagate
