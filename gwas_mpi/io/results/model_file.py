"""model.h5: what step 1 leaves for step 2. docs/formats.md describes the layout."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from gwas_mpi.backend.arrays import on_host
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.null_model import Absorption, LocoOffset
from gwas_mpi.core.traits import Trait
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes.hdf5 import Format, get_samples, get_text, put_samples, put_text
from gwas_mpi.io.genotypes.hdf5_writing import open_for_writing
from gwas_mpi.io.tables import chromosomes
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.mixed.fit import TraitFit
from gwas_mpi.mixed.population import PopulationStructure

NAME = "model.h5"
FORMAT = Format("gwas-mpi model", 2)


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
        self._path = path
        self._analysed = analysed
        self._place = {name: i for i, name in enumerate(traits)}
        with FORMAT.create(path) as file:
            file.attrs["identity"] = identity
            put_samples(file, samples.take(analysed))
            put_text(file, "covariate_names", covariate_names)
            file["covariates"] = covariates[:, analysed]
            file.create_group("groups")
            file.create_group("traits")

    def add_group(self, samples: np.ndarray, structure: PopulationStructure, segment_of: dict[str, int]) -> None:
        """Starts a group of traits, whose arrays run over these of the genotyped `samples`."""
        with open_for_writing(self._path, "r+") as file:
            group = file["groups"].create_group(str(len(file["groups"])))
            group["samples"] = np.searchsorted(self._analysed, samples)
            group["segments"] = list(segment_of.values())
            group["components"] = on_host(structure.components)
            group["loco_components"] = on_host(structure.loco_components)
            group.update({f"kinship_{name}": array for name, array in vars(structure.kinship).items()})
            put_text(group, "chromosomes", list(segment_of))

    def add_trait(self, fit: TraitFit) -> None:
        """Adds a trait to the last group."""
        with open_for_writing(self._path, "r+") as file:
            node = file["traits"].create_group(str(self._place[fit.trait.name]))
            h2 = fit.heritability
            node.attrs.update(name=fit.trait.name, group=len(file["groups"]) - 1, binary=fit.trait.family is BINOMIAL)
            node.attrs.update(h2=h2.total, h2_standard_error=h2.standard_error, held_out_r2=fit.held_out_r2)
            if fit.prior:
                node.attrs.update({f"prior_{key}": value for key, value in asdict(fit.prior).items()})
            node.update(values=fit.trait.values, variance_ratio=fit.variance_ratio, response=fit.attenuation)
            node.create_dataset("predictions", data=fit.predictions, chunks=(1, len(fit.trait.values)), fletcher32=True)
            for segment, absorption in enumerate(fit.absorptions):
                node.create_dataset(f"absorption/{segment}/directions", data=absorption.directions, fletcher32=True)
                node[f"absorption/{segment}/shares"] = absorption.shares


@dataclass(frozen=True)
class StoredGroup:
    """Arrays run over the group's samples."""

    covariates: np.ndarray
    """The user's, then the principal components."""
    loco_components: np.ndarray  # [n_segments + 1, n, n_samples]
    kinship: Kinship
    segment_of: dict[str, int]

    def segment(self, chromosome: str, species: chromosomes.ChromosomeSet) -> int:
        """The one that leaves this chromosome out, or -1 for the whole genome."""
        return self.segment_of.get(species.find_modelled(chromosome, self.segment_of) or "", -1)


class ModelReader:
    def __init__(self, path: Path) -> None:
        self.path = path / NAME if path.is_dir() else path
        if not self.path.is_file():
            raise GwasError(f"--model: {self.path} does not exist; give the output folder of `fit`")
        with FORMAT.read(self.path) as file:
            self.identity: str = file.attrs["identity"]
            self.samples = get_samples(file, self.path)
            self._covariates = file["covariates"][:]
            nodes = [file["traits"][key] for key in sorted(file["traits"], key=int)]
            self._nodes = {node.attrs["name"]: (node.name, int(node.attrs["group"])) for node in nodes}
            self.families = {node.attrs["name"]: BINOMIAL if node.attrs["binary"] else GAUSSIAN for node in nodes}
            self.n_groups = len(file["groups"])
            names = (name for group in file["groups"].values() for name in get_text(group, "chromosomes"))
            self.chromosomes = list(dict.fromkeys(map(chromosomes.plain, names)))
        self._factors: dict[str, np.ndarray] = {}
        """Each trait's variance ratio and attenuation [2, n_segments + 1], once read."""

    def members(self, index: int) -> tuple[list[str], np.ndarray]:
        """A group's traits, and the places of its samples in `samples`."""
        with FORMAT.read(self.path) as file:
            samples = file["groups"][str(index)]["samples"][:]
        return [name for name, (_, group) in self._nodes.items() if group == index], samples

    def group(self, index: int) -> StoredGroup:
        with FORMAT.read(self.path) as file:
            node = file["groups"][str(index)]
            names = map(chromosomes.plain, get_text(node, "chromosomes"))  # earlier releases knew fewer spellings
            return StoredGroup(
                covariates=np.vstack([self._covariates[:, node["samples"][:]], node["components"][:]]),
                loco_components=node["loco_components"][:],
                kinship=Kinship(*(node[f"kinship_{name}"][:] for name in ("diagonal", "pairs", "values"))),
                segment_of=dict(zip(names, node["segments"][:].tolist(), strict=True)),
            )

    def traits(self, names: Sequence[str]) -> list[Trait]:
        """Each over the samples of its group."""
        with FORMAT.read(self.path) as file:
            return [Trait(name, file[self._nodes[name][0]]["values"][:], self.families[name]) for name in names]

    def offsets(self, names: Sequence[str], segment: int) -> list[LocoOffset]:
        """Of one segment alone."""
        offsets = []
        with FORMAT.read(self.path) as file:
            for name in names:
                node = self._nodes[name][0]
                if name not in self._factors:
                    self._factors[name] = np.array([file[f"{node}/variance_ratio"][:], file[f"{node}/response"][:]])
                variance_ratio, attenuation = self._factors[name][:, segment].tolist()
                absorption = None
                if stored := file.get(f"{node}/absorption"):
                    own = stored[str(segment % len(stored))]
                    absorption = Absorption(own["directions"][:], own["shares"][:])
                prediction = file[f"{node}/predictions"][segment]
                offsets.append(LocoOffset(prediction, variance_ratio, attenuation, absorption))
        return offsets
