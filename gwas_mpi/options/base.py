"""How options and commands are declared."""

import os
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from gwas_mpi.errors import GwasError

Files = tuple[str, ...]
"""One name or several. On the command line the option is repeated."""
Names = Sequence[str]
"""A list, or one comma-separated string. So is `Numbers`."""
Numbers = Sequence[float]


def option(help: str, default: Any = MISSING, choices: Sequence[str] = (), added: bool = False) -> Any:
    """An option that is `added` to a released command is left out of fingerprints while it has its default."""
    return field(default=default, metadata={"help": help, "choices": choices, "added": added})


def flag(name: str) -> str:
    """The command line's spelling of an option."""
    return "--" + name.rstrip("_").replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Converts and checks its fields."""

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            try:
                object.__setattr__(self, item.name, convert(value, item.type))
            except (TypeError, ValueError):
                raise GwasError(f"{flag(item.name)}: {value!r} is not a valid value") from None
            if (choices := item.metadata["choices"]) and value not in choices:
                raise GwasError(f"{flag(item.name)} must be one of {', '.join(choices)}, not {value!r}")
        for valid, rule in self.rules():
            if not valid:
                raise GwasError(rule)

    def identity(self) -> str:
        """The options as a fingerprint takes them."""
        shown = (f for f in fields(self) if not f.metadata["added"] or getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in shown)})"

    def rules(self) -> list[tuple[bool, str]]:
        return []


def convert(value: Any, kind: Any) -> Any:
    if value is None:
        return () if kind in (Files, Names) else None
    if kind in (Path, Path | None):
        return Path(value)
    if kind == Files:
        return tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
    if kind in (Names, Numbers):
        items = str(value).split(",") if isinstance(value, str | int | float) else value
        return tuple(float(item) if kind == Numbers else str(item).strip() for item in items if item != "")
    return value


@dataclass(frozen=True)
class Command:
    summary: str
    example: str
    groups: tuple[type[Options], ...]

    def parse(self, arguments: dict[str, Any]) -> list[Any]:
        """The option groups, from the function's keyword arguments."""
        names = [{item.name for item in fields(group)} for group in self.groups]
        if unknown := sorted(set(arguments).difference(*names)):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
        return [
            group(**{name: value for name, value in arguments.items() if name in own})
            for group, own in zip(self.groups, names, strict=True)
        ]
