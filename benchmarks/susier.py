"""susieR as a peer: Debian's r-cran-susier, with its defaults, on one thread."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Fit(NamedTuple):
    seconds: float
    pip: np.ndarray
    sets: list[np.ndarray]


def installed():
    probe = ["Rscript", "-e", "library(susieR)"]
    return bool(shutil.which("Rscript")) and subprocess.run(probe, capture_output=True).returncode == 0


def put(folder, name, calls, trait):
    """Leaves a problem for `run`. `calls` are int8 [n_variants, n_samples]."""
    folder.mkdir(parents=True, exist_ok=True)
    calls.tofile(folder / f"{name}.calls")
    trait.astype(float).tofile(folder / f"{name}.trait")


def run(mode, folder):
    """Fits by name. `mode` is "n3", or for the problems in `folder`, "individual" or the faster "sufficient"."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = ["Rscript", Path(__file__).with_suffix(".R"), mode, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    rows = (line.split("\t") for line in done.stdout.splitlines())
    return {
        name: Fit(
            float(seconds),
            np.array(pip.split(","), float),
            [np.array(members.split(","), int) - 1 for members in sets.split(";") if members],
        )
        for name, seconds, pip, sets in rows
    }
