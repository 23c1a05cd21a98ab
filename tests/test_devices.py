"""The kernel variants that this machine would not choose by itself, and the CUDA path as a whole."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core.codegen import get_host_cpu_features
from support import correlation, read_table, run, simulate, z_scores

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.backend import open_backend
from gwas_mpi.backend.cuda import CudaBackend
from gwas_mpi.backend.cuda.source import OPTIONS, kernel_source

KERNELS = sorted(path.stem for path in (Path(__file__).parents[1] / "kernels").glob("*.cu"))
TARGETS = {"portable": {"NUMBA_CPU_NAME": "generic"}}
if "+avx2" in get_host_cpu_features():
    TARGETS["AVX2"] = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}


@pytest.mark.parametrize("variant", TARGETS)
@pytest.mark.slow
def test_cpu_variant_meets_the_contract(variant):
    script = "import sys, pytest; from gwas_mpi.backend.cpu.isa import ISA; print(ISA.name); sys.exit(pytest.main())"
    command = [sys.executable, "-c", script, "-q", "-k", "cpu", str(Path(__file__).with_name("test_kernels.py"))]
    done = subprocess.run(command, env=os.environ | TARGETS[variant], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout.replace("passed", "ok")
    assert done.stdout.startswith(variant)


@pytest.fixture(scope="module")
def nvrtc():
    import nvidia

    folder = next(path.parent for root in nvidia.__path__ for path in Path(root).rglob("libnvrtc.so.*"))
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(next(folder.glob("libnvrtc.so.*"))))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow
def test_kernel_compiles_without_spills(nvrtc, name, architecture):
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), kernel_source(name).encode(), b"kernel.cu", 0, None, None) == 0
    )
    options = [option.encode() for option in (*OPTIONS, f"-arch={architecture}", "--ptxas-options=--warn-on-spills")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (status, log.value.decode().strip()) == (0, "")
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    assert size.value > 0


def test_cuda_without_tensor_cores_passes_the_self_check(cuda_visible, monkeypatch):
    monkeypatch.setenv("HOST_CUDA_FLAGS", "-DPLAIN_MMA")
    with cuda_visible():
        assert open_backend("auto").name == "cuda"


def test_the_self_check_stops_a_wrong_cuda_kernel(cuda_visible, monkeypatch):
    right = CudaBackend.dot_digits
    monkeypatch.setattr(CudaBackend, "dot_digits", lambda *arguments: right(*arguments) * 2)
    with cuda_visible(), pytest.raises(GwasError, match="X'R at 3 columns disagrees with the CPU"):
        open_backend("cuda")


def test_without_cupy_auto_takes_the_cpu_and_cuda_says_why_not(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert open_backend("auto").name == "cpu"
    with pytest.raises(GwasError, match="CuPy does not load"):
        open_backend("cuda")


@pytest.mark.parametrize("engine", ["cavi", "svi"])
@pytest.mark.slow
def test_a_whole_run_on_cuda_matches_the_cpu(cuda_visible, tmp_path, engine, monkeypatch):
    if engine == "svi":  # each epoch takes long in the emulation
        monkeypatch.setattr("gwas_mpi.mixed.search._ROUNDS", 0)
        monkeypatch.setattr("gwas_mpi.mixed.loco.TOLERANCE", 0.05)
    else:  # or rounding could stop one device a pass before the other
        monkeypatch.setattr("gwas_mpi.mixed.fit._WHOLE_TOLERANCE", 0.002)
    design = {"samples": 300, "variants": 60, "chromosomes": 2, "polygenicity": 0.05, "h2": 0.7, "siblings": 0}
    study = simulate(tmp_path / "study", **design, n_traits=2, prevalence=[0.4, 0])
    inputs = {"geno": study.geno, "pheno": study.pheno, "covar": study.covar, "engine": engine}
    inputs |= {"traits": "Y1"} if engine == "svi" else {"memory": "2K"}
    on_cpu = run(tmp_path / "cpu", **inputs)
    with cuda_visible():
        on_gpu = run(tmp_path / "gpu", **inputs, device="cuda")
        scores = gwas_mpi.score(model=on_cpu.model, geno=study.geno, out=tmp_path / "gpu", device="cuda", quiet=True)
    assert "GPU 0" in (tmp_path / "gpu/run.log").read_text()
    assert not on_gpu.failed
    for trait, summary in on_gpu.traits.items():
        assert summary.held_out_r2 > 0.1
        assert summary.h2 == pytest.approx(on_cpu.traits[trait].h2, abs=1e-3)
        found, expected = z_scores(on_gpu.tables[trait]), z_scores(on_cpu.tables[trait])
        assert correlation(found, expected) > 0.9995
        assert np.nanmean(found**2) == pytest.approx(np.nanmean(expected**2), rel=0.01)
        assert correlation(scores.scores[trait], read_table(study.samples)[trait]) > 0.8
