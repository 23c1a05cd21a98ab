"""Results as pandas data frames. Only these functions need pandas."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from gwas_mpi.errors import GwasError, few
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
