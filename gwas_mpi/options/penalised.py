"""The lasso and the Monte Carlo commands."""

from gwas_mpi.options.base import Command

COMMANDS: dict[str, Command] = {}
