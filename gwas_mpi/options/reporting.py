"""The options of `report`."""

from gwas_mpi.options.base import Command

COMMANDS: dict[str, Command] = {}
