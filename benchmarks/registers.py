"""What the CUDA compiler reports of each kernel: registers, spills and shared memory. It needs nvcc, but no GPU.

python benchmarks/registers.py [--architectures sm_80 sm_90]
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from gwas_mpi.backend.cuda.launcher import THREADS
from gwas_mpi.backend.cuda.source import OPTIONS

REPORT = r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers([^\n]*)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", default=["sm_90"])
    print("| Kernel | For | Registers | Blocks that they allow | Shared KB | Stack | Spilled |\n" + "|---" * 7 + "|")
    for architecture in parser.parse_args().architectures:
        for source in sorted((Path(__file__).parents[1] / "kernels").glob("*.cu")):
            with tempfile.NamedTemporaryFile(suffix=".cubin") as out:
                command = ["nvcc", *OPTIONS, f"-arch={architecture}", "-Xptxas=-v", "-cubin", "-o", out.name, source]
                log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            for name, stack, spilled, registers, rest in re.findall(REPORT, log, re.DOTALL):
                shared = sum(map(int, re.findall(r"(\d+) bytes smem", rest))) / 1024
                blocks = min(16, 2**16 // (THREADS * (-(-int(registers) // 8) * 8)))
                print(f"| {name} | {architecture} | {registers} | {blocks} | {shared:.0f} | {stack} | {spilled} |")


if __name__ == "__main__":
    main()
