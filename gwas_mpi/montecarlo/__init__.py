"""Monte Carlo routines over the genome. A routine describes one replicate; the driver runs many in each pass."""

from gwas_mpi.montecarlo.driver import Replicate, Result, Routine, TraitData
from gwas_mpi.montecarlo.scans import Scan
from gwas_mpi.penalised.genome import Best
from gwas_mpi.penalised.problem import Fit, Path, Point

__all__ = ["Best", "Fit", "Path", "Point", "Replicate", "Result", "Routine", "Scan", "TraitData"]
