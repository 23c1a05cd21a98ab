"""The output folder that `finemap --hits` starts from: its tables, and what they were tested with."""

import logging
from dataclasses import fields, replace
from pathlib import Path

from gwas_mpi.errors import GwasError
from gwas_mpi.io.results import model_file
from gwas_mpi.io.results.associations import association_files
from gwas_mpi.io.results.findings import association_record, given_path, given_paths
from gwas_mpi.options.base import flag
from gwas_mpi.options.common import Filters
from gwas_mpi.options.finemapping import Regions

log = logging.getLogger(__name__)


class Hits:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tables = association_files(folder)
        if not self.tables:
            raise GwasError(f"--hits: {folder} has no association table; give the output folder of `run` or `test`")
        self._record = association_record(folder) or {"options": {}}
        self.min_info: float = self._record["options"].get("min_info", 0)
        self.of_region = bool(self._record["options"].get("region"))
        """Whether only a region was tested, so that the tables say nothing of its surroundings."""

    @property
    def model(self) -> Path | None:
        """The one that the hits were tested with: in the folder, or else where `test` took it."""
        candidates = [self._folder / model_file.NAME, given_path(self._record, "model")]
        paths = [path for path in candidates if path and path.exists()]
        tested = self._record.get("model_identity")
        same = [path for path in paths if tested in (None, model_file.ModelReader(path).identity)]
        if paths and not same:
            raise GwasError(f"--hits: {paths[-1]} is no longer the model that they were tested with; run `test` again")
        return next(iter(same), None)

    def inherit_lists(self, own: Filters) -> Filters:
        """Each list of samples or variants that `own` lacks is the one that the hits were tested with."""
        inherited = {}
        for name in (field.name for field in fields(own)):
            paths = [] if getattr(own, name) else given_paths(self._record, name)
            for path in paths:
                if not path.is_file():
                    raise GwasError(
                        f"--hits was tested with {flag(name)} {path}, which is gone; give {flag(name)} again"
                    )
                log.info("Taking %s %s from --hits", flag(name), path)
            if paths:
                inherited[name] = tuple(path.resolve() for path in paths)
        return replace(own, **inherited)

    def inherit_limits(self, own: Regions) -> Regions:
        """The same for the least minor allele count and frequency."""
        tested = self._record["options"]
        return replace(
            own, min_mac=own.min_mac or tested.get("min_mac", 0), min_maf=own.min_maf or tested.get("min_maf", 0.0)
        )
