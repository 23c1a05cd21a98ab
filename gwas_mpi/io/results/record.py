"""run.json: what wrote each file of an output folder, and with which inputs and options."""

import json
from pathlib import Path
from typing import Any

from gwas_mpi.errors import GwasError

RECORD = "run.json"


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
