"""Checks and times the CUDA path on a real card, on data made on the spot. It runs from a bare checkout.

    python benchmarks/gpu.py correct|kernels|jobs --out DIR [--parts ...]

A run stops after eight minutes. It writes RUN.log and RUN.jsonl in DIR as it goes. A part that fails or is not reached
is recorded, and the run goes on. `jobs` needs 55 GB of disk. `--toy` takes tiny sizes, to check this script on the
host emulation: it measures nothing.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))
RUNS = ("correct", "kernels", "jobs")
SECONDS = 480
"""A card is often lent for ten minutes at a time."""
CORES_A_PART = 2
"""Where the parts of a run time nothing, they go side by side."""


class Setting:
    """What a part is given."""

    def __init__(self, options, part):
        self.toy, self.mice, self.data = options.toy, options.mice, options.data or options.work / "data"
        self.work, self._part, self._path = options.work / part, part, options.out / f"{options.run}.jsonl"

    def record(self, **values):
        line = json.dumps({"part": self._part, **values})
        with self._path.open("a") as file:
            file.write(line + "\n")
        print(line, flush=True)


def said_by(*command):
    if not shutil.which(command[0]):
        return None
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout.strip() or None


def machine(setting):
    import cupy
    import numba

    from gwas_mpi.backend.cuda.card import gpu_names
    from gwas_mpi.runtime.memory import free_memory

    setting.record(
        commit=said_by("git", "describe", "--always", "--dirty"),
        cards=gpu_names(),
        driver=said_by("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        cupy=getattr(cupy, "__version__", None),
        numba=numba.__version__,
        cores=numba.get_num_threads(),
        threading_layer=numba.threading_layer(),
        free_memory_gb=round(free_memory() / 1e9),
        free_disk_gb=round(shutil.disk_usage(setting.work).free / 1e9),
    )


def run_part(options, part, deadline):
    """In a process of its own, so that a crash or a hang ends only this part. Returns whether it ended well."""
    start, outcome = time.monotonic(), "not reached"
    command = [sys.executable, __file__, *sys.argv[1:], "--work", options.work, "--inner", part]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with (options.out / f"{options.run}.log").open("a") as log:
        if start < deadline:
            environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
            try:
                outcome = "failed" if process.wait(deadline - start) else "done"
            except subprocess.TimeoutExpired:
                outcome = "out of time"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        Setting(options, part).record(outcome=outcome, seconds=round(time.monotonic() - start, 1))
    return outcome == "done"


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", help="default: all of the run's")
    parser.add_argument("--work", type=Path, help="where the temporary files go")
    parser.add_argument("--data", type=Path, help="where `jobs` keeps its simulated studies, for later runs too")
    parser.add_argument("--mice", type=Path, help="the folder of GEMMA's gzipped example, for `correct`")
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--inner", help=argparse.SUPPRESS)
    options = parser.parse_args()
    module = import_module(f"gpu_{options.run}")
    if unknown := set(options.parts or ()) - set(module.PARTS):
        parser.error(f"{options.run} has no part {', '.join(unknown)}; it has {', '.join(module.PARTS)}")
    return options, module


def main():
    start, (options, module) = time.monotonic(), parse()
    if options.inner:
        setting = Setting(options, options.inner)
        setting.work.mkdir()
        return (module.PARTS | {"machine": machine})[options.inner](setting)
    options.out.mkdir(parents=True, exist_ok=True)
    for suffix in ("log", "jsonl"):
        (options.out / f"{options.run}.{suffix}").unlink(missing_ok=True)
    parts = options.parts or [part for part in module.PARTS if part != "mice" or options.mice]
    n_at_once = 1 if module.IS_TIMED else max(1, len(os.sched_getaffinity(0)) // CORES_A_PART)
    with tempfile.TemporaryDirectory(dir=options.work) as work, ThreadPoolExecutor(n_at_once) as pool:
        options.work, deadline = Path(work), start + options.seconds
        ended_well = {"machine": run_part(options, "machine", deadline)}
        ended_well |= zip(parts, pool.map(lambda part: run_part(options, part, deadline), parts), strict=True)
    failed = [part for part, well in ended_well.items() if not well]
    return f"{', '.join(failed)} did not end well; see {options.out / options.run}.log" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
