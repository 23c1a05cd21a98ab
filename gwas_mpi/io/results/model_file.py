"""model.h5: what step 1 leaves for step 2. docs/formats.md describes the layout."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import h5py
import numpy as np

from gwas_mpi.assoc.base import LocoOffset
from gwas_mpi.backend.arrays import on_host
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.hdf5 import Format, get_samples, get_text, put_samples, put_text
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.mixed.fit import TraitFit
from gwas_mpi.mixed.population import PopulationStructure

NAME = "model.h5"
FORMAT = Format("gwas-mpi model", 1)
_NULL_MODEL = ("predictions", "variance_ratio", "response")


class ModelWriter:
    def __init__(
        self,
        path: Path,
        identity: str,
        samples: Samples,
        analysed: np.ndarray,
        covariates: np.ndarray,
        covariate_names: Sequence[str],
        traits: Sequence[str],
    ) -> None:
        """The model keeps those of the genotyped `samples` that are `analysed`, and orders its traits as `traits`."""
        self._path, self._analysed, self._place = path, analysed, {name: i for i, name in enumerate(traits)}
        with FORMAT.create(path) as file:
            file.attrs["identity"] = identity
            put_samples(file, samples.take(analysed))
            put_text(file, "covariate_names", covariate_names)
            file["covariates"] = covariates[:, analysed]
            file.create_group("groups")
            file.create_group("traits")

    def add_group(self, samples: np.ndarray, structure: PopulationStructure, segment_of: dict[str, int]) -> None:
        """Starts a group of traits, whose arrays run over these of the genotyped `samples`."""
        with h5py.File(self._path, "r+", locking=False) as file:
            group = file["groups"].create_group(str(len(file["groups"])))
            group["samples"], group["segments"] = np.searchsorted(self._analysed, samples), list(segment_of.values())
            group["components"] = on_host(structure.components)
            group["loco_components"] = on_host(structure.loco_components)
            group.update({f"kinship_{name}": array for name, array in vars(structure.kinship).items()})
            put_text(group, "chromosomes", list(segment_of))

    def add_trait(self, fit: TraitFit) -> None:
        """Adds a trait to the last group."""
        with h5py.File(self._path, "r+", locking=False) as file:
            node, h2 = file["traits"].create_group(str(self._place[fit.trait.name])), fit.heritability
            node.attrs.update(name=fit.trait.name, group=len(file["groups"]) - 1, binary=fit.trait.binary)
            node.attrs.update(h2=h2.total, h2_standard_error=h2.standard_error, held_out_r2=fit.held_out_r2)
            node.attrs.update(
                {f"prior_{key}": value for key, value in (asdict(fit.prior) if fit.prior else {}).items()}
            )
            node.update(values=fit.trait.values, variance_ratio=fit.variance_ratio, response=fit.response)
            node.create_dataset("predictions", data=fit.predictions, chunks=(1, len(fit.trait.values)), fletcher32=True)


@dataclass(frozen=True)
class StoredTrait:
    """Arrays run over the samples of the trait's group."""

    trait: Trait
    predictions: np.ndarray  # [n_segments + 1, n_samples]
    variance_ratio: np.ndarray  # [n_segments + 1]
    response: np.ndarray  # [n_segments + 1]


@dataclass(frozen=True)
class StoredGroup:
    samples: np.ndarray
    covariates: np.ndarray
    """The user's, then the principal components."""
    loco_components: np.ndarray  # [n_segments + 1, n, n_samples]
    kinship: Kinship
    segment_of: dict[str, int]
    traits: list[str]

    def segment(self, chromosome: str) -> int:
        """The one that leaves this chromosome out, or -1 for the whole genome."""
        name = "X" if chromosomes.plain(chromosome) in chromosomes.PSEUDOAUTOSOMAL else chromosome
        return self.segment_of.get(chromosomes.find(name, self.segment_of) or "", -1)

    @property
    def n_test_covariates(self) -> int:
        return len(self.covariates) + self.loco_components.shape[1]

    def test_covariates(self, segment: int) -> np.ndarray:
        return np.vstack([self.covariates, self.loco_components[segment]])


def require_traits(wanted: Sequence[str], present: Collection[str]) -> None:
    if absent := [name for name in wanted if name not in present]:
        raise GwasError(f"--traits: the model has no trait {few(absent)}; it has {few(list(present), 20)}")


class ModelReader:
    def __init__(self, path: Path) -> None:
        self.failed: dict[str, str] = {}
        self.path = path / NAME if path.is_dir() else path
        if not self.path.is_file():
            raise GwasError(f"--model: {self.path} does not exist; give the output folder of `fit`")
        with FORMAT.read(self.path) as file:
            self.identity: str = file.attrs["identity"]
            self.samples, self._covariates = get_samples(file, self.path), file["covariates"][:]
            nodes = [file["traits"][key] for key in sorted(file["traits"], key=int)]
            self._nodes = {node.attrs["name"]: (node.name, int(node.attrs["group"])) for node in nodes}
            self.is_binary: dict[str, bool] = {node.attrs["name"]: bool(node.attrs["binary"]) for node in nodes}
            self.n_groups = len(file["groups"])

    def group(self, index: int) -> StoredGroup:
        with FORMAT.read(self.path) as file:
            node = file["groups"][str(index)]
            return StoredGroup(
                samples=node["samples"][:],
                covariates=np.vstack([self._covariates[:, node["samples"][:]], node["components"][:]]),
                loco_components=node["loco_components"][:],
                kinship=Kinship(*(node[f"kinship_{name}"][:] for name in ("diagonal", "pairs", "values"))),
                segment_of=dict(zip(get_text(node, "chromosomes"), node["segments"][:].tolist(), strict=True)),
                traits=[name for name, (_, group) in self._nodes.items() if group == index],
            )

    def trait(self, name: str) -> StoredTrait:
        with FORMAT.read(self.path) as file:
            node = file[self._nodes[name][0]]
            trait = Trait(name, node["values"][:], self.is_binary[name])
            return StoredTrait(trait, *(node[key][:] for key in _NULL_MODEL))

    def traits(self, names: Sequence[str]) -> list[Trait]:
        """Without their predictions."""
        with FORMAT.read(self.path) as file:
            return [Trait(name, file[self._nodes[name][0]]["values"][:], self.is_binary[name]) for name in names]

    def nulls(self, names: Sequence[str], segment: int) -> list[LocoOffset]:
        """Of one segment alone."""
        with FORMAT.read(self.path) as file:
            nodes = (file[self._nodes[name][0]] for name in names)
            return [LocoOffset(*(node[key][segment] for key in _NULL_MODEL)) for node in nodes]
