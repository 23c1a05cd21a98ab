"""Results' tables, and those as pandas data frames. Only `to_pandas` needs pandas."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.results.associations import LAYOUTS
from gwas_mpi.io.results.reading import read_table


class TraitTables:
    """A result with one table a trait."""

    tables: dict[str, Path]

    def to_pandas(self, trait: str | None = None) -> Any:
        """One trait's table; or all of them, with a first column `trait`."""
        if trait is not None:
            if trait not in self.tables:
                raise GwasError(f"there is no table for {trait}, but for {few(list(self.tables), 20) or 'no trait'}")
            return read_table(self.tables[trait]).to_pandas()
        parts = ((name, read_table(path)) for name, path in self.tables.items())
        named = [table.add_column(0, "trait", pa.repeat(name, len(table))) for name, table in parts]
        return pa.concat_tables(named or [pa.table({})], promote_options="permissive").to_pandas()


class AssociationTables(TraitTables):
    """Its `tables` are of the fullest of the layouts that were asked for."""

    def tables_in(self, format: str) -> dict[str, Path]:
        """Each trait's table in one of those layouts."""
        if format not in LAYOUTS:
            raise GwasError(f"the format must be one of {', '.join(LAYOUTS)}, not {format!r}")
        paths = {}
        for trait, path in self.tables.items():
            suffix = next(layout.suffix for layout in LAYOUTS.values() if path.name.endswith(layout.suffix))
            paths[trait] = path.with_name(path.name.removesuffix(suffix) + LAYOUTS[format].suffix)
            if not paths[trait].exists():
                raise GwasError(f"there is no {paths[trait]}; add {format} to --format")
        return paths
