"""Times `report` as a whole process: one trait of many variants, many traits, and a small study.

python benchmarks/report.py --work DIR [--prepare] [CASE ...]

The inputs are made once, by the product's own commands, and kept in DIR. `--prepare` makes them and stops.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from tools import read_table

import gwas_mpi

STUDIES = {
    "small": {"samples": 5000, "variants": 11_000, "n_traits": 4},
    "long": {"samples": 1000, "variants": 10_000_000, "n_traits": 1, "h2": 0.75, "polygenicity": 2e-6},
    "wide": {"samples": 1500, "variants": 11_000, "n_traits": 1000, "h2": 0.5, "polygenicity": 0.001},
}
CASES = {
    "small": ("small", []),
    "small-pdf": ("small", ["--figures", "pdf"]),
    "long": ("long", []),
    "long-2": ("long", ["--threads", "2"]),
    "long-loci": ("long", ["--hit-p", "0.002"]),
    "wide": ("wide", []),
}


def prepare(work, name):
    out, common = work / name / "results", {"quiet": True, "device": "cpu", "threads": 1, "overwrite": True}
    if not (out / "Y1.assoc.tsv.gz").exists():
        study = gwas_mpi.simulate(out=work / name, populations=1, **STUDIES[name], **common)
        inputs = {"geno": study.geno, "pheno": study.pheno, "covar": study.covar, "out": out, **common}
        if name == "small":
            gwas_mpi.run(**inputs, no_report=True)
        else:
            gwas_mpi.test(**inputs, no_model=True)
    return out


def seconds_to_open(page):
    """Until headless Chromium has loaded the page and shown its last trait."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        start = time.perf_counter()
        browser.get(page.as_uri())
        browser.find_element("css selector", "#traits a:last-child").click()
        WebDriverWait(browser, 60, 0.01).until(lambda _: browser.find_element("css selector", ".current .save"))
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--prepare", action="store_true")
    options = parser.parse_args()
    folders = {case: prepare(options.work.resolve(), CASES[case][0]) for case in options.cases}
    print("| Case | Traits | Variants | Loci | Seconds | Peak MB | Page MB | Seconds to open |\n" + "|---" * 8 + "|")
    for case, out in {} if options.prepare else folders.items():
        command = [sys.executable, "-m", "gwas_mpi", "report", "--out", out, "--quiet"]
        command += ["--threads", "1"] * ("--threads" not in CASES[case][1])
        start = time.perf_counter()
        done = subprocess.run(["time", "-f", "%M", *command, *CASES[case][1]], check=True, stderr=subprocess.PIPE)
        seconds, table = time.perf_counter() - start, read_table(out / "report.tsv")
        sizes = f"{len(table['trait']):,} | {max(table['n_variants']):,} | {sum(table['n_loci']):,}"
        megabytes = f"{int(done.stderr.split()[-1]) / 1000:,.0f} | {(out / 'report.html').stat().st_size / 1e6:.1f}"
        print(f"| {case} | {sizes} | {seconds:.1f} | {megabytes} | {seconds_to_open(out / 'report.html'):.1f} |")


if __name__ == "__main__":
    main()
