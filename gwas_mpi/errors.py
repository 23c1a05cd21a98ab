"""The one exception that users are meant to see."""

from collections.abc import Sequence


class GwasError(Exception):
    """A fault in the input, the options or the machine. The message is one line and names the cause."""


class StoppedError(GwasError):
    """A signal asked the command to end. Code that carries on after other errors lets this one through."""

    def __init__(self, message: str = "stopped by SIGTERM; the same command goes on from its checkpoints") -> None:
        super().__init__(message)


def few(names: Sequence[object], limit: int = 5) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(str(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
