"""A pytest plugin that leaves out the tests whose programs or data are absent, and says how many and why."""

import os
import shutil
from collections import Counter

import pytest

PUBLIC_DATA = "GWAS_MPI_PUBLIC_DATA"
VARIABLE_OF_MARKER = {"public_data": PUBLIC_DATA, "cluster": "GWAS_MPI_CLUSTER"}
LEFT_OUT = pytest.StashKey[list[list[str]]]()
"""For each test that was left out, all that it lacks."""


def pytest_addoption(parser):
    parser.addoption("--strict-needs", action="store_true", help="fail if a test lacks anything but the public data")


def pytest_configure(config):
    config.stash[LEFT_OUT] = []


def lacking(item):
    programs = {name for marker in item.iter_markers("needs") for name in marker.args}
    variables = [name for marker, name in VARIABLE_OF_MARKER.items() if item.get_closest_marker(marker)]
    absent = [name for name in sorted(programs) if not shutil.which(name)]
    return absent + [name for name in variables if not os.environ.get(name)]


@pytest.hookimpl(trylast=True)  # after -k and -m, so that only the tests that were asked for count
def pytest_collection_modifyitems(config, items):
    lacks = {item: absent for item in items if (absent := lacking(item))}
    config.hook.pytest_deselected(items=list(lacks))
    items[:] = [item for item in items if item not in lacks]
    config.stash[LEFT_OUT] = list(lacks.values())
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = config.stash[LEFT_OUT]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect, and each collects every test. One that crashed has no output."""
    if hasattr(node, "workeroutput"):
        node.config.stash[LEFT_OUT] = node.workeroutput.get("left_out", [])


def is_refused(config):
    absent = {name for lacks in config.stash[LEFT_OUT] for name in lacks}
    return config.getoption("--strict-needs") and bool(absent - {PUBLIC_DATA})


def pytest_sessionfinish(session):
    if is_refused(session.config) and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    left_out = config.stash[LEFT_OUT]
    counts = Counter(name for lacks in left_out for name in lacks)
    if left_out:
        reasons = ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()))
        terminalreporter.write_line(f"{len(left_out)} test(s) left out for want of: {reasons}", yellow=True)
    if is_refused(config):
        terminalreporter.write_line(f"FAILED: with --strict-needs, only {PUBLIC_DATA} may be wanting", red=True)
