"""The options of `finemap`."""

from gwas_mpi.options.base import Command

COMMANDS: dict[str, Command] = {}
