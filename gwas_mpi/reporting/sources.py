"""What a report takes from beyond the tables: genotypes for LD, and the traits themselves. Either may be gone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np

from gwas_mpi.backend.base import Backend
from gwas_mpi.errors import GwasError, StoppedError
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.io.results import model_file
from gwas_mpi.io.results.findings import Findings, Record, given_paths, model_folder, working_folder
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.io.tables.variants import PLACE
from gwas_mpi.options.common import Genotypes, Tables
from gwas_mpi.reporting.statistics import adjusted, effective_gain, excess_kurtosis
from gwas_mpi.reporting.track import HASH_BITS, Track
from gwas_mpi.reporting.track_files import variant_keys
from gwas_mpi.study.groups import TraitGroup, align_model
from gwas_mpi.study.tables import read_study

_ENTRY = np.dtype([("key", "i8"), ("record", "i8"), ("size", "i4"), ("file", "i4"), ("allele", "i2")])
_CALLS, _DOSAGES = 4 * 10**9, 4 * 10**8
"""The most genotypes to read for a trait's clumps, and again for its plots."""


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Turns an input that is gone or damaged into a sentence."""
    try:
        yield
    except StoppedError:
        raise
    except (GwasError, OSError) as error:
        problems.append(str(error))


class GenotypeLdReference:
    """A `reporting.loci.LdReference`. The variants are listed when the first is looked for, at 26 bytes each."""

    def __init__(self, backend: Backend, files: GenotypeFiles, candidates: np.ndarray, most: int) -> None:
        """LD is measured in at most `most` of the `candidates`, evenly spaced."""
        keep = np.zeros(len(files.samples), bool)
        keep[candidates[np.linspace(0, len(candidates) - 1, min(most, len(candidates))).round().astype(int)]] = True
        self.backend = backend
        self.files = files
        self._subset = SampleSubset(keep)
        self.n_samples = self._subset.n_samples
        self.budget = int(np.clip((_DOSAGES if files.has_dosages else _CALLS) // len(keep), 2000, 200_000))

    @cached_property
    def _index(self) -> tuple[dict[str, slice], np.ndarray, np.ndarray]:
        """Each chromosome's run of the entries, the entries in order of key, and those keys."""
        parts: dict[str, list[np.ndarray]] = {}
        for run in (run for number in range(len(self.files.files)) for run in self.files.listing(number)):
            names, chromosome = run.spellings
            entries = np.empty(len(run), _ENTRY)
            entries["key"] = variant_keys(run.position.to_numpy(), run.alt, run.ref, run.rsid)
            for name in ("record", "size", "file", "allele"):
                entries[name] = getattr(run, name).to_numpy()
            for c, name in enumerate(names):
                own = entries if len(names) == 1 else entries[chromosome == c]
                parts.setdefault(chromosomes.plain(name), []).append(own)
        whole = np.empty(sum(len(part) for own in parts.values() for part in own), _ENTRY)
        runs = {}
        start = 0
        for name in list(parts):
            joined = np.concatenate(parts.pop(name))
            runs[name] = slice(start, start + len(joined))
            start += len(joined)
            joined.take(np.argsort(joined["key"], kind="stable"), out=whole[runs[name]], mode="clip")
        return runs, whole, whole["key"].copy()

    def find(self, track: Track, rows: np.ndarray) -> np.ndarray:
        runs, _, keys = self._index
        chromosome = track.chromosome(rows)
        found = np.full(len(rows), -1)
        for c in np.unique(chromosome).tolist():
            if name := chromosomes.find(track.names[c], runs):
                wanted = track.key[rows[chromosome == c]]
                run = runs[name]
                at = np.minimum(run.start + np.searchsorted(keys[run], wanted), run.stop - 1)
                found[chromosome == c] = np.where(keys[at] == wanted, at, -1)
        return found

    def read(self, variants: np.ndarray, subset: SampleSubset | None = None) -> np.ndarray:
        entries = self._index[1][variants]
        places = np.empty(len(variants), PLACE)
        for name in PLACE.names or ():
            places[name] = entries["key"] >> HASH_BITS if name == "position" else entries[name]
        return self.files.read(places, subset or self._subset)

    @cached_property
    def everyone(self) -> SampleSubset:
        return SampleSubset(np.ones(len(self.files.samples), bool))


def recorded_genotypes(findings: Findings) -> GenotypeFiles:
    """Those that the latest tests in each folder read. Raises GwasError if they are gone or have changed."""
    tests: dict[Path, Record] = {}
    for commands in (("run", "test"), ("finemap",)):
        for record in findings.records:
            if record["command"] in commands and record["options"].get("geno"):
                tests.setdefault(record["folder"], record)
    if not tests:
        raise GwasError("no run.json names them")
    names = []
    sizes = set()
    for record in tests.values():
        options = record["options"]
        base = working_folder(record) or Path()
        names += [str((base / name).resolve()) for name in options.get("test_geno") or options["geno"]]
        sizes |= {*record["input_bytes"].values()}
    sample = base / options["sample"] if options.get("sample") else None
    files = GenotypeFiles.of(Genotypes(geno=tuple(names), sample=sample, ref_last=options.get("ref_last", False)))
    if changed := [path for path in files.paths if path.stat().st_size not in sizes]:
        raise GwasError(f"{changed[0]} has changed since it was analysed")
    return files


@dataclass(frozen=True)
class Phenotype:
    """What a trait's own values say."""

    n: int
    n_cases: int | None
    values: np.ndarray
    """Adjusted for the covariates, over the genotyped samples; NaN where missing."""
    kurtosis: float
    gain: float | None = None


class Phenotypes:
    """From the model of the latest analysis, or from its tables if it had none."""

    def __init__(self, findings: Findings, folders: list[Path], samples: Samples | None) -> None:
        record = findings.latest("run", "test") or findings.latest("fit", "finemap")
        self._model = None
        self._study = None
        self._groups: dict[str, TraitGroup] = {}
        self._n_samples = len(samples or ())
        self.analysed = np.arange(self._n_samples)
        self._last: tuple[int, model_file.StoredGroup] | None = None
        options = record["options"] if record else {}
        self._weighted = bool(options.get("weights"))
        recorded = model_folder(record) if record else None
        if recorded:
            folders = [recorded, *folders]
        paths = [folder / model_file.NAME for folder in folders if (folder / model_file.NAME).is_file()]
        if paths and not options.get("no_model"):
            self._model = model_file.ModelReader(paths[0])
            groups = align_model(self._model, samples)
            self._groups = {name: group for group in groups for name in group.traits}
            if samples:
                self.analysed = np.flatnonzero(np.any([group.has_sample for group in groups], axis=0))
        elif record and samples and options.get("pheno"):
            given = {item.name: options[item.name] for item in fields(Tables) if item.name in options}
            given |= {name: given_paths(record, name) for name in ("pheno", "covar")}
            self._study = read_study(samples, Tables(**given))

    def _group(self, index: int) -> model_file.StoredGroup:
        assert self._model
        if not self._last or self._last[0] != index:
            self._last = index, self._model.group(index)
        return self._last[1]

    def measure(self, name: str) -> Phenotype | None:
        gain = None
        analysed = self._study.traits if self._study else []
        trait = next((trait for trait in analysed if trait.name == name and trait.observed.any()), None)
        if self._model and name in self._groups:
            group = self._groups[name]
            stored = self._group(group.number)
            [trait] = self._model.traits([name])
            covariates = stored.covariates
            rows = group.rows
            if not self._weighted:
                segments = range(len(stored.loco_components) - 1)
                gain = effective_gain(trait, covariates, [self._model.offsets([name], s)[0] for s in segments])
        elif self._study and trait:
            covariates = self._study.covariates
            rows = np.arange(self._n_samples)
        else:
            return None
        own = adjusted(trait, covariates)
        values = np.full(self._n_samples, np.nan)
        values[rows >= 0] = own[rows[rows >= 0]]
        return Phenotype(int(trait.observed.sum()), trait.n_cases, values, excess_kurtosis(own), gain)
