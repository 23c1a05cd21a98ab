"""Fingerprints, which tell whether results and checkpoints came from the inputs and options at hand."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gwas_mpi.options.base import Options
from gwas_mpi.runtime.inputs import Content


@dataclass(frozen=True)
class Recipe:
    """What a step's results depend on. A setting may be a group of options, a list of settings, or another recipe."""

    inputs: Sequence[Path]
    contents: Mapping[Path, Content]
    settings: Sequence[object]

    def by_content(self, with_times: bool) -> str:
        """The same wherever the inputs are. `with_times` adds the time of each that is too large to be read whole."""
        files = [(found.digest, found.time * (with_times and found.is_sampled)) for found in self.contents.values()]

        def show(setting: Recipe | Options) -> str:
            if isinstance(setting, Recipe):
                return repr(setting.by_content(with_times))
            placeless = copy.copy(setting)
            for item in fields(setting):
                object.__setattr__(placeless, item.name, self._without_place(getattr(setting, item.name)))
            return placeless.identity()

        return _digest(files, [_shown(setting, show) for setting in self.settings])

    def by_place(self) -> str:
        """As release 0.3.0 wrote it in folders and checkpoints: from each input's place, size and time of change."""
        files = [(str(path.resolve()), self.contents[path].size, self.contents[path].time) for path in self.inputs]

        def show(setting: Recipe | Options) -> str:
            return repr(setting.by_place()) if isinstance(setting, Recipe) else setting.identity()

        return _digest(files, [_shown(setting, show) for setting in self.settings])

    def _without_place(self, value: Any) -> Any:
        """An option's value, with an input's digest for its path, and one word for any folder that holds an input."""
        if isinstance(value, tuple):
            return tuple(map(self._without_place, value))
        if isinstance(value, str | Path) and Path(value) in self.contents:
            return type(value)(self.contents[Path(value)].digest)
        if isinstance(value, Path) and any(path.parent == value for path in self.inputs):
            return Path("folder")
        return value


def fingerprint(*settings: object) -> str:
    """Of settings that name no file."""
    return Recipe([], {}, settings).by_place()


def _shown(setting: object, show: Callable[[Recipe | Options], str]) -> str:
    if isinstance(setting, list):
        return f"[{', '.join(_shown(item, show) for item in setting)}]"
    return show(setting) if isinstance(setting, Recipe | Options) else repr(setting)


def _digest(files: Sequence[object], shown: Sequence[str]) -> str:
    as_tuple = f"({shown[0]},)" if len(shown) == 1 else f"({', '.join(shown)})"
    return hashlib.sha256(f"({files!r}, {as_tuple})".encode()).hexdigest()[:16]
