"""How options and commands are declared."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from gwas_mpi.errors import GwasError

Files = tuple[str, ...]
"""One name or several. On the command line the option is repeated."""
Paths = Path | tuple[Path, ...] | None
"""Files that add up; `each` lists them. One file is a path and none is None, as in the records of every release."""
Names = Sequence[str]
"""A list, or one comma-separated string. So is `Numbers`. On the command line, repeats add up."""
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
    if kind == Paths:
        paths = tuple(dict.fromkeys(map(Path, [value] if isinstance(value, str | os.PathLike) else value)))
        return paths if len(paths) > 1 else next(iter(paths), None)
    if kind == Files:
        return tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
    if kind in (Names, Numbers):
        items = str(value).split(",") if isinstance(value, str | int | float) else value
        return tuple(float(item) if kind == Numbers else str(item).strip() for item in items if item != "")
    return value


def each(paths: Paths) -> list[Path]:
    return [paths] if isinstance(paths, Path) else list(paths or ())


def whole_names(items: Sequence[str], known: Iterable[str]) -> list[str]:
    """The items of a list of `Names`, joined again where the list was cut at a comma of one of the `known` names."""
    text = ",".join(items)
    for name in sorted((name for name in known if "," in name), key=len, reverse=True):
        pattern = r"\s*,\s*".join(re.escape(part.strip()) for part in name.split(","))
        hidden = name.replace("\\", "\\\\").replace(",", "\0")
        text = re.sub(rf"(?<![^,:]){pattern}(?![^,:^])", hidden, text)
    return [item.replace("\0", ",") for item in text.split(",") if item]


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
