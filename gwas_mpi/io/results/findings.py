"""What output folders hold: each trait's tables, and the records of the commands that wrote them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gwas_mpi.core.records import Failure
from gwas_mpi.io.results import writing
from gwas_mpi.io.results.associations import LAYOUTS
from gwas_mpi.io.results.reading import read_rows
from gwas_mpi.io.results.record import OF_FOLDER, failures_of, read_record
from gwas_mpi.io.tables.chromosomes import natural_order
from gwas_mpi.options.base import Paths, convert, each

Record = dict[str, Any]
"""One command's entries in run.json, and `folder`: where that file is."""
KINDS = {layout.suffix: "assoc" for layout in LAYOUTS.values()} | {".credible_sets.tsv": "credible_sets"}
KINDS |= {f".{kind}.tsv.gz": kind for kind in ("finemap", "lasso", "stability", "bootstrap")}
KINDS |= {f".{kind}.tsv": kind for kind in ("lasso.path", "stability.summary", "bootstrap.summary")}
KINDS |= {f".{kind}.tsv": kind for kind in ("permute.null", "permute.thresholds")}
"""By suffix. Of several layouts of a trait's associations in one folder, the first is read."""
_LISTS = (*OF_FOLDER, "earlier")


@dataclass
class TraitFindings:
    name: str
    tables: dict[str, list[Path]] = field(default_factory=dict)
    """By kind: one from each folder that has it."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Its row of summary.tsv."""
    failed: dict[str, Failure] = field(default_factory=dict)
    """The reason that each command gave."""

    def table(self, kind: str) -> Path | None:
        return self.tables.get(kind, [None])[0]


@dataclass(frozen=True)
class Findings:
    traits: list[TraitFindings]
    """In the model's order, and then by name."""
    records: list[Record]
    """Folder by folder, the latest first."""

    def latest(self, *commands: str) -> Record | None:
        return next((record for record in self.records if record["command"] in commands), None)


def holds_results(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return any(name.endswith((*KINDS, "summary.tsv")) for name in names) or bool(_records(folder, None))


def read_findings(folders: Sequence[Path], running: Record | None = None) -> Findings:
    """`running` is the record so far of a command that is still writing to the first folder."""
    records = [r for i, folder in enumerate(folders) for r in _records(folder, None if i else running)]
    traits: dict[str, TraitFindings] = {}
    fitted_here: set[str] = set()

    def trait(name: str) -> TraitFindings:
        return traits.setdefault(name, TraitFindings(name))

    for folder in [*folders, *filter(None, map(model_folder, records))]:
        for row in read_rows(folder / "summary.tsv", ("trait",)) if _is_summary(folder / "summary.tsv") else ():
            trait(row["trait"]).summary = trait(row["trait"]).summary or row
            if folder in folders:
                fitted_here.add(row["trait"])
    for record in records:
        for name, failure in failures_of(record).items():
            trait(name).failed.setdefault(record["command"], failure)
    named = {stem: name for name, stem in writing.file_names(list(traits), "").items()}
    for folder in folders:
        trait_of = read_record(folder).get("trait_of", {})
        names = sorted((path.name for path in folder.iterdir()), key=natural_order)
        for suffix, kind in KINDS.items():
            for name in (name for name in names if name.endswith(suffix) and not name.startswith(".")):
                stem = name.removesuffix(suffix)
                paths = trait(trait_of.get(name, named.get(stem, stem))).tables.setdefault(kind, [])
                if not any(path.parent == folder for path in paths):
                    paths.append(folder / name)
    shown = [t for t in traits.values() if t.tables or t.failed or t.name in fitted_here]
    return Findings(sorted(shown, key=lambda t: [] if t.summary else natural_order(t.name)), records)


def _is_summary(path: Path) -> bool:
    """A folder may hold a file of the user's own by this name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(1000).startswith(b"trait\tn\tn_cases\th2\t")


def _records(folder: Path, running: Record | None) -> list[Record]:
    whole = read_record(folder)
    found: dict[str, Record] = {}
    running = json.loads(json.dumps(running or {}, default=str))
    for record in (running or {}, whole, *reversed(whole.get("earlier", {}).values())):
        if record.get("command", "report") != "report":
            own = {name: value for name, value in record.items() if name not in _LISTS}
            found.setdefault(record["command"], {"options": {}, "counts": {}} | own | {"folder": folder})
    return list(found.values())


def working_folder(record: Record) -> Path | None:
    """Where a record's relative paths start: here, or at or above its folder, wherever its inputs have their sizes."""
    folder = record["folder"].resolve()
    sizes = record.get("input_bytes", {})

    def n_found(base: Path) -> int:
        return sum((base / name).is_file() and (base / name).stat().st_size == size for name, size in sizes.items())

    best = max((Path(), folder, *folder.parents), key=n_found)
    return best if n_found(best) else None


def given_path(record: Record, option: str) -> Path | None:
    """The file or folder that a command was given for an option, wherever the command was run from."""
    name = record["options"].get(option)
    return (working_folder(record) or Path()) / name if name else None


def given_paths(record: Record, option: str) -> list[Path]:
    """The same for an option that may be repeated."""
    return [(working_folder(record) or Path()) / path for path in each(convert(record["options"].get(option), Paths))]


def model_folder(record: Record) -> Path | None:
    """The output folder of the `fit` that a command took its model from, if that is still there."""
    path = given_path(record, "model")
    if not path or not path.exists() or record["command"] == "score":
        return None
    return path if path.is_dir() else path.parent


def association_record(folder: Path) -> Record | None:
    """That of the latest command to write association tables to the folder."""
    return Findings([], _records(folder, None)).latest("run", "test")
