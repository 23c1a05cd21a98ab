"""Every option, declared once. The CLI's flags and the API's keyword arguments are both made from these groups."""

from typing import Any

from gwas_mpi.options import clusters, finemapping, gwas, penalised, reporting, simulation

COMMANDS = gwas.COMMANDS | finemapping.COMMANDS | penalised.COMMANDS | reporting.COMMANDS | simulation.COMMANDS
COMMANDS |= clusters.COMMANDS


def parse(command: str, arguments: dict[str, Any]) -> list[Any]:
    """The option groups of `command`, from its keyword arguments."""
    return COMMANDS[command].parse(arguments)
