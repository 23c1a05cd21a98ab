"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import gwas_mpi

PACKAGE = Path(gwas_mpi.__file__).parent
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"commands"},
    {"reporting"},
    {"study"},
    {"runtime"},
    {"io.results"},
    {"io.genotypes"},
    {"io.tables", "io"},
    {"montecarlo"},
    {"mixed", "assoc", "finemapping", "penalised", "simulation"},
    {"structure"},
    {"core"},
    {"backend"},
    {"options", "parallel", "progress", "streams", "shipped"},
    {"jit"},
    {"checkpoints"},
    {"errors", "limits"},
]
"""A part imports only from later rows."""
LAYER_OF = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
METHODS = LAYERS[LAYER_OF["mixed"]]


def part_of(module):
    names = module.split(".")[1:] or ["__init__"]
    return ".".join(names[:2]) if ".".join(names[:2]) in LAYER_OF else names[0]


def imported_parts(path):
    """Also those that a function imports. The package itself has the version and the commands, and loads nothing."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gwas_mpi."):
            yield from (part_of(f"{node.module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (part_of(alias.name) for alias in node.names if alias.name.startswith("gwas_mpi."))


def sources_of(part):
    for path in sorted(PACKAGE.rglob("*.py")):
        if part_of(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)) == part:
            yield path


def test_every_file_is_in_a_layer():
    assert {path for part in LAYER_OF for path in sources_of(part)} == set(PACKAGE.rglob("*.py"))


@pytest.mark.parametrize("part", sorted(LAYER_OF))
def test_imports_point_down(part):
    allowed = {other for other, depth in LAYER_OF.items() if depth > LAYER_OF[part]} | {part}
    if part == "montecarlo":
        allowed -= METHODS - {"penalised"}
    upward = {(path.name, other) for path in sources_of(part) for other in imported_parts(path) if other not in allowed}
    assert not upward
