"""Reading and writing files without the product's code, and running the product as users do."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import gwas_mpi
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.layout import pack
from gwas_mpi.backend.operator import GenotypeOperator, VariantPlan
from gwas_mpi.backend.rows import Rows
from gwas_mpi.parallel import Ranks

HOST_CUDA = Path(__file__).parent / "cuda_host"
BIN = Path(sys.executable).parent
DOSAGE_OF_CODE = np.array([2, np.nan, 1, 0])


def codes_of(dosages):
    return np.select([dosages == 2, dosages == 1, dosages == 0], [0, 2, 3], 1).astype(np.uint8)


def unpack(rows, n_samples):
    return (rows[:, :, None] >> np.array([0, 2, 4, 6], np.uint8) & 3).reshape(len(rows), -1)[:, :n_samples]


def read_bed(path):
    """ALT dosages [n_variants, n_samples] with NaN, and each variant's chromosome."""
    path = Path(path)
    n_samples = len(path.with_suffix(".fam").read_text().splitlines())
    rows = np.fromfile(path.with_suffix(".bed"), np.uint8, offset=3).reshape(-1, (n_samples + 3) // 4)
    chromosome = np.array([line.split()[0] for line in path.with_suffix(".bim").read_text().splitlines()])
    return DOSAGE_OF_CODE[unpack(rows, n_samples)], chromosome


def write_bed(prefix, dosages, chromosomes, samples=None, names=None):
    n_variants, n_samples = dosages.shape
    Path(f"{prefix}.bed").write_bytes(b"\x6c\x1b\x01" + pack(codes_of(dosages))[:, : (n_samples + 3) // 4].tobytes())
    names = [f"v{j}" for j in range(n_variants)] if names is None else names
    lines = (
        f"{c}\t{name}\t0\t{1000 * (j + 1)}\tA\tG\n" for j, (c, name) in enumerate(zip(chromosomes, names, strict=True))
    )
    Path(f"{prefix}.bim").write_text("".join(lines))
    samples = range(n_samples) if samples is None else samples
    Path(f"{prefix}.fam").write_text("".join(f"0 S{i + 1} 0 0 0 -9\n" for i in samples))
    return str(prefix)


def read_table(path):
    """Columns as float arrays where they are numbers, else as strings."""
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rt") as file:
        header, *rows = (line.rstrip("\n").split("\t") for line in file)
    table = {}
    for name, cells in zip(header, zip(*rows, strict=True) if rows else [()] * len(header), strict=True):
        try:
            table[name] = np.array([np.nan if cell == "NA" else float(cell) for cell in cells])
        except ValueError:
            table[name] = np.array(cells)
    return table


def write_table(path, columns, ids=None):
    ids = [f"S{i + 1}" for i in range(len(next(iter(columns.values()))))] if ids is None else ids
    rows = [["IID", *columns], *zip(ids, *columns.values(), strict=True)]
    Path(path).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def value_columns(path):
    return np.array([column for name, column in read_table(path).items() if name not in ("FID", "IID")])


def z_scores(path):
    table = read_table(path)
    return table["beta"] / table["standard_error"]


def correlation(x, y):
    both = ~np.isnan(x + y)
    return np.corrcoef(x[both], y[both])[0, 1]


def run(out, **options):
    return gwas_mpi.run(out=out, **{"device": "cpu", "quiet": True, "no_report": True} | options)


def simulate(out, **options):
    return gwas_mpi.simulate(out=out, device="cpu", quiet=True, **options)


def cli(*arguments, ranks=1, environment=None):
    launcher = [BIN / "mpiexec", "-n", ranks] if ranks > 1 else []
    command = [*launcher, sys.executable, "-m", "gwas_mpi", *arguments]
    environment = os.environ | (environment or {})
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280, env=environment)


SIGNALLED = """
import os, sys, gwas_mpi.cli
from gwas_mpi.runtime import snapshots
from gwas_mpi.progress import Progress
number, stage, interval = int(sys.argv.pop(1)), sys.argv.pop(1), float(sys.argv.pop(1))
snapshots.INTERVAL, snapshots.WORTH_KEEPING, calls = interval, 0, []
def update(self, *_):
    calls.append(self._name)
    if calls.count(stage) == 2 - (stage in ("Checking variants", "Finding relatives")):
        os.kill(os.getpid(), number)
Progress.update = update
if stage == "Publishing":
    import pathlib
    move = pathlib.Path.replace
    pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), number) if "Y2.assoc" in a.name else move(a, b)
gwas_mpi.cli.main()
"""


def signalled(number, stage, *arguments, interval=0, ranks=1, device="cpu"):
    launcher = [BIN / "mpiexec", "-n", ranks] if ranks > 1 else []
    command = [
        *launcher,
        sys.executable,
        "-c",
        SIGNALLED,
        int(number),
        stage,
        interval,
        *arguments,
        f"--device={device}",
    ]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280)


def operator_for(dosages, segment, backend=None):
    backend, codes = backend or CpuBackend(), codes_of(dosages)
    plan = VariantPlan(np.stack([(codes == code).sum(axis=1) for code in range(4)], axis=1), np.asarray(segment))
    return GenotypeOperator(backend, Ranks(), plan, dosages.shape[1], Rows(backend, backend.to_device(pack(codes))))


def batches_of_eight(files, index, subset, ranks=None):
    """Stands in for `GenotypeFiles.batches`, so that a tiny file takes many reads."""
    return ((1, index[start : start + 8]) for start in range(0, len(index), 8))
