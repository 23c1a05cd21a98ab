"""How a test declares its columns to the writers."""

from enum import Enum, auto


class Kind(Enum):
    REAL = auto()
    """Single precision is enough."""
    P_VALUE = auto()
    """It may be far below single precision's range."""
    COUNT = auto()
    """Its arrays hold integers that are not negative."""
    TEXT = auto()
    """Its arrays hold bytes."""


Schema = dict[str, Kind]
"""Columns by name, in their order."""
