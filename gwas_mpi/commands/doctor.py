"""`doctor`: what this installation can do, and how to mend what it cannot."""

import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from gwas_mpi import __version__
from gwas_mpi.backend import open_backend
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.cpu.isa import ISA
from gwas_mpi.backend.cuda.card import gpu_names, why_no_gpu
from gwas_mpi.backend.selfcheck import check_products, verify_methods
from gwas_mpi.commands.base import command
from gwas_mpi.errors import GwasError
from gwas_mpi.options.clusters import Checking
from gwas_mpi.parallel import Ranks, mpi_library, world


@dataclass(frozen=True)
class Finding:
    topic: str
    status: str
    """"ok"; "absent" for what is missing but not needed; or "broken"."""
    text: str


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]

    @property
    def error(self) -> str | None:
        return "; ".join(f"{f.topic}: {f.text}" for f in self.findings if f.status == "broken") or None


@command
def doctor(checking: Checking) -> Diagnosis:
    """Prints what it finds. Under a launcher, every rank checks its own node and GPU."""
    ranks = Ranks()
    findings = [Finding("Version", "ok", f"gwas-mpi {__version__}, Python {platform.python_version()}")]
    try:
        ranks = world()
        findings.append(_mpi(ranks))
    except GwasError as error:
        findings.append(Finding("MPI", "broken", str(error)))
    own = [*_cpu(ranks), *_gpu(ranks, checking.device)]
    everyone = ranks.allgather(own)
    for finding in dict.fromkeys(finding for theirs in everyone for finding in theirs):
        having = [str(rank) for rank, theirs in enumerate(everyone) if finding in theirs]
        where = "" if len(having) == ranks.size else f" (rank {', '.join(having)})"
        findings.append(Finding(finding.topic, finding.status, finding.text + where))
    if ranks.rank == 0:
        print("\n".join(f"{f.topic:<11} {f.status:<7} {f.text}" for f in findings), flush=True)
    return Diagnosis(findings)


def _mpi(ranks: Ranks) -> Finding:
    try:
        library = mpi_library()
    except (ImportError, RuntimeError):
        return Finding(
            "MPI", "absent", "for more than one rank, load your cluster's MPI module, or add the mpich extra"
        )
    if ranks.size == 1:
        return Finding("MPI", "ok", f"{library}; 1 rank (to check a launcher: mpirun -n 2 gwas-mpi doctor)")
    route = "straight to MPI" if ranks.takes_device_arrays else "through the host"
    n_nodes = sum(ranks.allgather(ranks.local_rank == 0))
    return Finding("MPI", "ok", f"{library}; {ranks.size} ranks on {n_nodes} node(s); GPU buffers go {route}")


def _cpu(ranks: Ranks) -> Iterator[Finding]:
    text = f"{ISA.name} kernels, {ranks.n_cores()} thread(s) a rank"
    if ISA.name == "portable":
        text += "; they are about 20 times as slow as AVX-512's, so prefer a CPU with AVX2"
    yield Finding("CPU", "ok", text)
    try:
        check_products(CpuBackend())
        yield Finding("CPU check", "ok", "the products agree with NumPy")
    except GwasError as error:
        yield Finding("CPU check", "broken", str(error))


def _gpu(ranks: Ranks, device: str) -> Iterator[Finding]:
    if device == "cpu":
        return
    names = sorted(metadata.packages_distributions().get("cupy", []))
    if len(names) > 1:
        yield Finding("CuPy", "broken", f"{' and '.join(names)} overwrite each other; uninstall all, then install one")
    elif names:
        yield Finding("CuPy", "ok", f"{names[0]} {metadata.version(names[0])}")
    if reason := why_no_gpu():
        driver = "" if shutil.which("nvidia-smi") else "; there is no NVIDIA driver here, so try on a GPU node"
        yield Finding("GPU", "broken" if device == "cuda" else "absent", reason + driver)
        return
    yield Finding("GPU", "ok", ", ".join(gpu_names()))
    try:
        backend = open_backend("cuda", ranks.local_rank)
        verify_methods(backend)
        yield Finding("GPU check", "ok", f"every kernel agrees with the CPU on {backend.description}")
    except GwasError as error:
        yield Finding("GPU check", "broken", str(error))
