"""run.json: what wrote each file of an output folder, and with which inputs and options."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gwas_mpi.core.records import Cause, Count, Counted, Failure
from gwas_mpi.errors import GwasError

RECORD = "run.json"
OF_FOLDER = ("outputs", "trait_of", "seals", "made_from")
"""The entries that describe the folder's files. The rest are the latest command's, and `earlier` has the others'."""
_OLD_LABELS = {
    "samples genotyped": (Counted.SAMPLES, ""),
    "samples in the trait table too": (Counted.SAMPLES, "not in the trait table"),
    "samples with every covariate too": (Counted.SAMPLES, "lacking a covariate"),
    "samples tested": (Counted.SAMPLES, "without any usable trait, or not in the tested genotypes"),
    "samples": (Counted.SAMPLES, "without the trait"),
    "variants genotyped": (Counted.VARIANTS, ""),
    "variants to test from": (Counted.VARIANTS, ""),
    "variants on modelled chromosomes": (Counted.VARIANTS, "on chromosome 0, Y, XY, PAR or MT"),
    "called often enough": (Counted.VARIANTS, "under --model-call-rate"),
    "common enough": (Counted.VARIANTS, "too rare, or constant"),
    "in the model": (Counted.VARIANTS, "thinned to --model-variants"),
    "variants that vary": (Counted.VARIANTS, "constant in these samples"),
}
"""What a count is of, and why the rest went, in the records of version 0.3.0 and earlier. They have labels alone."""


def read_record(folder: Path) -> dict[str, Any]:
    """The folder's run.json, or an empty one."""
    if not (folder / RECORD).exists():
        return {"outputs": {}}
    try:
        record = json.loads((folder / RECORD).read_text())
        dict(record["outputs"])
    except (ValueError, KeyError, TypeError):
        raise GwasError(f"{folder / RECORD} is not a record of gwas-mpi; move it, or change --out") from None
    return record


def command_records(record: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The last record of each command that wrote to the folder, the latest last."""
    latest = {name: value for name, value in record.items() if name not in (*OF_FOLDER, "earlier")}
    return record.get("earlier", {}) | ({latest["command"]: latest} if "command" in latest else {})


def with_commands(record: Mapping[str, Any], commands: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """A folder's record with these as its `command_records`."""
    earlier = dict(commands)
    latest = earlier.popitem()[1] if earlier else {}
    return (
        latest | {"trait_of": {}} | {name: record[name] for name in OF_FOLDER if name in record} | {"earlier": earlier}
    )


def count_entries(counts: Iterable[Count]) -> dict[str, Any]:
    """A record's `tallies`, and its `counts`: the same numbers by group and label, for people and scripts."""
    by_label: dict[str, Any] = {}
    tallies = []
    for count in counts:
        own = by_label.setdefault(count.group, {}) if count.group else by_label
        own[count.label] = count.n
        tallies.append(asdict(count))
    return {"counts": by_label, "tallies": tallies}


def counts_of(record: Mapping[str, Any]) -> list[Count]:
    if "tallies" in record:
        return [Count(**tally | {"of": Counted(tally["of"])}) for tally in record["tallies"]]
    return list(_from_labels(record.get("counts", {})))


def _from_labels(counts: Mapping[str, Any], group: str = "") -> Iterator[Count]:
    for label, n in counts.items():
        if isinstance(n, dict):
            yield from _from_labels(n, group=label)
        elif dropped := re.fullmatch(r"variants (too rare|under --min-info|with no result) for (.*)", label, re.DOTALL):
            reason = "under --min-mac or --min-maf" if dropped[1] == "too rare" else dropped[1]
            yield Count(label, n, Counted.VARIANTS, reason, group, trait=dropped[2])
        elif filtered := re.fullmatch(r"(samples|variants) .*(--[a-z-]+)", label):
            yield Count(label, n, Counted(filtered[1]), f"by {filtered[2]}", group)
        else:
            of, reason = _OLD_LABELS.get(label, (Counted.OTHER, ""))
            yield Count(label, n, of, reason, group)


def failure_entries(failures: Mapping[str, Failure]) -> dict[str, Any]:
    return {
        "failed": {trait: failure.message for trait, failure in failures.items()},
        "causes": {trait: failure.cause for trait, failure in failures.items()},
    }


def failures_of(record: Mapping[str, Any]) -> dict[str, Failure]:
    """A record of version 0.3.0 or earlier has no causes, and only its words tell one."""
    failures = {}
    for trait, message in record.get("failed", {}).items():
        told = Cause.NOT_CONVERGED if "converge" in message else Cause.UNUSABLE
        failures[trait] = Failure(Cause(record.get("causes", {}).get(trait, told)), message)
    return failures
