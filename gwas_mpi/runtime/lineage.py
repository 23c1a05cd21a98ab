"""Which results of an output folder came from which others, and so go when those are replaced."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gwas_mpi.io.results import model_file, pgs
from gwas_mpi.io.results.associations import LAYOUTS
from gwas_mpi.io.results.findings import working_folder
from gwas_mpi.io.results.record import command_records

REPORT = "report"
"""Every report has this one fingerprint, so that a new one replaces the last."""
_HITS = "hits"
"""As a source, the association tables of a file's own trait."""
_WRITERS = {
    (model_file.NAME,): ("fit", "run"),
    (".finemap.tsv.gz", ".credible_sets.tsv"): ("finemap",),
    (".permute.tsv.gz", ".permute.null.tsv", ".permute.thresholds.tsv"): ("permute",),
    ("scores.tsv",): ("score",),
}
"""By the ends of their names, the files besides association tables that may come from others, and their commands."""


def sources_of(record: Mapping[str, Any], folder: Path, base: Path) -> list[str]:
    """The results in `folder` that a command with this record takes, when it is run from `base`."""
    inputs = ((base / name).resolve() for name in record.get("input_bytes", ()))
    names = [path.name for path in inputs if path.parent == folder.resolve()]
    sources = [name for name in names if name == model_file.NAME or name.endswith(pgs.SUFFIX)]
    if record["command"] == "run":
        sources.append(model_file.NAME)
    hits = record.get("options", {}).get("hits")
    if hits and (base / hits).resolve() == folder.resolve():
        sources.append(_HITS)
    return sources


class Lineage:
    """Of the files that a folder's run.json lists."""

    def __init__(self, record: Mapping[str, Any], folder: Path, trait_of: Mapping[str, str]) -> None:
        """`trait_of` has the traits of the files to come."""
        self._record = record
        self._folder = folder
        self._outputs: dict[str, str] = record["outputs"]
        self._trait_of = record.get("trait_of", {}) | dict(trait_of)
        self._sources: dict[str, list[str]] = dict(record.get("made_from", {}))

    def displaced(self, names: Collection[str], step: str) -> set[str]:
        """The files of other steps that cannot stay beside these, and all that came from them."""
        others = {name for name, made_by in self._outputs.items() if made_by != step}
        tested = set(filter(None, map(self._tested_trait, names)))
        going = {name for name in others if name in names or self._tested_trait(name) in tested}
        while True:
            tested = set(filter(None, map(self._tested_trait, going)))
            following = {name for name in others - going if going and self._comes_from(name, going, tested)}
            if not following:
                return going
            going |= following

    def outdated_commands(self, going: Collection[str]) -> set[str]:
        """Those that have no results left. The record of `run` stays as long as its model."""
        staying = self._outputs.keys() - set(going)
        gone, left = ({command for name in names for command in self._writers(name)} for names in (going, staying))
        return gone - left

    def _writers(self, name: str) -> tuple[str, ...]:
        if self._tested_trait(name):
            return ("test",)
        return next((commands for ends, commands in _WRITERS.items() if name.endswith(ends)), ())

    def _tested_trait(self, name: str) -> str | None:
        """The trait of an association table in any format, or of a file that describes one."""
        table = name.removesuffix("-meta.yaml")
        suffix = next((layout.suffix for layout in LAYOUTS.values() if table.endswith(layout.suffix)), None)
        return self._trait_of.get(table, table.removesuffix(suffix)) if suffix else None

    def _comes_from(self, name: str, going: set[str], tested: set[str]) -> bool:
        """`tested` are the traits whose association tables are `going`."""
        step = self._outputs[name]
        if step == REPORT or (model_file.NAME in going and step == self._outputs[model_file.NAME]):
            return True
        if step not in self._sources:
            self._sources[step] = self._inferred_sources(name)
        trait = self._trait_of.get(name, name.removesuffix(".gz").rsplit(".", 2)[0])  # as in TRAIT.finemap.tsv.gz
        return not going.isdisjoint(self._sources[step]) or (_HITS in self._sources[step] and trait in tested)

    def _inferred_sources(self, name: str) -> list[str]:
        """Release 0.3.0 recorded no sources, so they are those of the latest command that writes such a file."""
        commands = ("test", "run") if self._tested_trait(name) else self._writers(name)
        for command, record in reversed(command_records(self._record).items()):
            if command in commands:
                return sources_of(record, self._folder, working_folder(record | {"folder": self._folder}) or Path())
        return []
