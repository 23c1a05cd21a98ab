"""Named stages with their timings, and log lines: bars on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gwas_mpi.checkpoints import stop_if_asked

log = logging.getLogger(__name__)
_LINE_INTERVAL = 30.0
"""Seconds between log lines within a stage: enough to show that a job lives, without flooding its log."""


class Progress:
    """Times the stages of a run. Stages do not nest. SIGTERM takes effect as one begins or advances."""

    def __init__(self, bars: bool = False) -> None:
        self.seconds: dict[str, float] = {}
        self._bars = bars
        self._display: Any = None
        self._name = ""
        self._last_line = 0.0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        stop_if_asked()
        start = time.perf_counter()
        self._name = name
        self._last_line = start
        if self._bars:
            from rich import console, progress

            columns = (*progress.Progress.get_default_columns()[:3], progress.TimeElapsedColumn())
            self._display = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
            self._display.add_task(name, total=None)
            self._display.start()
        try:
            yield
        finally:
            if self._display:
                self._display.stop()
                self._display = None
        elapsed = time.perf_counter() - start
        self.seconds[name] = self.seconds.get(name, 0.0) + elapsed
        log.info("%s: done in %.1f s", name, elapsed)

    def update(self, done: float, total: float) -> None:
        """Says how far the current stage has come."""
        stop_if_asked()
        if self._display:
            self._display.update(self._display.task_ids[0], completed=done, total=total)
        if time.perf_counter() - self._last_line > _LINE_INTERVAL:
            self._last_line = time.perf_counter()
            log.info("%s: %.0f%%", self._name, 100 * done / total)


class StderrHandler(logging.Handler):
    """Looks up sys.stderr for each line, because a progress bar stands in for it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else "warning: "
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)
