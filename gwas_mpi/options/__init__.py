"""Every option, declared once. The CLI's flags and the API's keyword arguments are both made from these groups."""

from gwas_mpi.options import clusters, finemapping, gwas, penalised, reporting, simulation

COMMANDS = gwas.COMMANDS | finemapping.COMMANDS | penalised.COMMANDS | reporting.COMMANDS | simulation.COMMANDS
COMMANDS |= clusters.COMMANDS
FUNCTIONS = COMMANDS | {"monte_carlo": penalised.MONTE_CARLO}
"""Those of the Python API. Each is in the module of gwas_mpi/commands that has its name."""
