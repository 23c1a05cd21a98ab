import gzip
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import HOST_CUDA

import gwas_mpi
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.cuda import CudaBackend

pytest_plugins = ["needs"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# Test processes share the cores, and idle threads and ranks would spin against each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on a real card, and fail without one")


def pytest_itemcollected(item):
    """The stand-in for CuPy compiles its kernels. A test whose parameter chooses the CPU launches none."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    on_cpu = "cpu" in (parameters.get("backend"), parameters.get("device"))
    if "cuda_visible" in item.fixturenames and not on_cpu and not item.config.getoption("--gpu"):
        item.add_marker(pytest.mark.needs("g++"))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("stand_in")])
        items[:] = [item for item in items if not item.get_closest_marker("stand_in")]


@pytest.fixture(scope="session")
def cuda_visible(request, tmp_path_factory):
    """A context in which `import cupy` gives the host double, or with --gpu the real CuPy."""
    # Compiled kernels are named by their source, so pytest's cache may keep them from run to run.
    make_folder = request.config.cache.mkdir if hasattr(request.config, "cache") else tmp_path_factory.mktemp
    cache = os.environ.get("HOST_CUDA_CACHE") or str(make_folder("host_cuda"))

    @contextmanager
    def visible():
        with pytest.MonkeyPatch.context() as patch:
            if not request.config.getoption("--gpu"):
                patch.setenv("HOST_CUDA_CACHE", cache)
                patch.syspath_prepend(HOST_CUDA)
                # Each context has a machine of its own.
                for name in ("cupy", "cupy.arrays", "cupy.machine", "cupy.modules"):
                    patch.setitem(sys.modules, name, None)
                    del sys.modules[name]
            yield

    return visible


@pytest.fixture(params=["cpu", "cuda"])
def backend(request, cuda_visible):
    if request.param == "cpu":
        yield CpuBackend()
    else:
        with cuda_visible():
            yield CudaBackend(0)


@pytest.fixture(scope="session")
def public():
    return Path(os.environ["GWAS_MPI_PUBLIC_DATA"])


@pytest.fixture(scope="session")
def mice(public, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("mice") / "mice"
    for suffix in (".bed", ".bim", ".fam"):
        prefix.with_suffix(suffix).write_bytes(gzip.decompress((public / f"mice/mouse_hs1940{suffix}.gz").read_bytes()))
    return prefix


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A simulated study whose sizes divide nothing evenly."""
    design = {"samples": 1203, "variants": 1801, "chromosomes": 5, "n_traits": 3, "missing_rate": 0.02, "h2": 0.6}
    return gwas_mpi.simulate(out=tmp_path_factory.mktemp("small"), device="cpu", quiet=True, seed=3, **design)


@pytest.fixture(scope="session")
def small_run(small, tmp_path_factory):
    inputs = {"geno": small.geno, "pheno": small.pheno, "covar": small.covar}
    return gwas_mpi.run(**inputs, out=tmp_path_factory.mktemp("small_run"), device="cpu", quiet=True)
