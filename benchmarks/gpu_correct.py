"""The parts of `gpu.py correct`. Each stops with an error if the card is wrong."""

import gzip
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
from tools import read_table

import gwas_mpi
from gwas_mpi.backend import open_backend
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.errors import StoppedError
from gwas_mpi.runtime import snapshots

IS_TIMED = False
ROOT = Path(__file__).parents[1]
GWAS_MPI = (sys.executable, "-m", "gwas_mpi")
MOST_GAP = 0.05
"""Between two devices' results, relative to their length. Rounding can tip the choice between two good priors."""
UNPOOLED_CHECK = """
import cupy, gwas_mpi
if hasattr(cupy.cuda, "set_allocator"):
    cupy.cuda.set_allocator(None)  # the pool would hide an overrun
raise SystemExit(gwas_mpi.doctor(device="cuda").error)
"""


def call(*command, **variables):
    subprocess.run(list(map(str, command)), check=True, cwd=ROOT, env=os.environ | variables)


def doctor(setting):
    call(*GWAS_MPI, "doctor", "--device", "cuda")


def contract(setting):
    """The kernels' tests against float64 NumPy. The emulation has its own turn at them, so a toy run takes one."""
    tests = [*sorted(ROOT.glob("tests/test_*kernels.py")), ROOT / "tests/test_association.py"]
    chosen = ("-k", "cuda and test_counts") if setting.toy else ("-k", "cuda", "--gpu")
    call(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *tests, *chosen)


def exact(setting):
    """X'R and XB of whole numbers, bit for bit, at the far end of more codes than 32 bits can index."""
    n_samples, n_variants, n_checked = (256, 40, 20) if setting.toy else (405_248, 44_000, 2048)
    rng, card, cpu = np.random.default_rng(0), open_backend("cuda"), CpuBackend()
    last = cpu.empty((n_checked, n_samples // 4), np.uint8)
    last[:] = rng.integers(256, size=last.shape, dtype=np.uint8)
    codes = card.xp.zeros((n_variants, n_samples // 4), np.uint8)
    codes[-n_checked:] = card.to_device(last)
    tables = rng.integers(33, size=(n_variants, 4), dtype=np.uint8)
    for n_rows in (1,) if setting.toy else (1, 24, 70):
        rows = rng.standard_normal((n_rows, n_samples), np.float32)
        effects = rng.integers(-127, 128, (n_rows, n_checked)).astype(np.float32)
        effects[:, 0] = 127
        found = []
        for backend, own in ((card, codes), (cpu, last)):
            put, out = backend.to_device, backend.xp.zeros(rows.shape, np.float32)
            sums = backend.dot_digits(own, put(tables[-len(own) :]), backend.to_digits(put(rows), 2).digits)
            backend.add_product(
                own[-n_checked:], put(tables[-n_checked:]), put(np.zeros(n_checked)), put(effects), 1, out
            )
            found.append([backend.to_host(sums[:, -n_checked:]), backend.to_host(out)])
        is_equal = [bool(np.array_equal(*pair)) for pair in zip(*found, strict=True)]
        setting.record(rows=n_rows, gigabytes=codes.nbytes / 1e9, equal=is_equal)
        if not all(is_equal):
            raise SystemExit("a product differs from the CPU's")


def sanitizer(setting):
    """Every kernel's self-check, watched for stray accesses, races, unwritten memory and broken barriers."""
    call(sys.executable, "-c", UNPOOLED_CHECK)  # compiles, so that the tools watch only the kernels
    for tool in () if setting.toy else ("memcheck", "racecheck", "initcheck", "synccheck"):
        call("compute-sanitizer", "--tool", tool, "--error-exitcode", 1, sys.executable, "-c", UNPOOLED_CHECK)
        setting.record(tool=tool, errors=0)


def small_study(setting, samples=4000, **design):
    sizes = {"samples": samples, "variants": 4000, "chromosomes": 4, "n_traits": 2}
    if setting.toy:
        sizes = {"samples": 200, "variants": 40, "chromosomes": 2, "n_traits": 1, "polygenicity": 0.1, "siblings": 0}
    design = sizes | {"prevalence": "0,0.3", "h2": 0.7} | design
    study = gwas_mpi.simulate(out=setting.work / "study", device="cuda", quiet=True, **design)
    return {"geno": study.geno[0], "pheno": study.pheno, "covar": study.covar}


def values(command, out, column, **options):
    result = getattr(gwas_mpi, command)(out=out, quiet=True, **options)
    return result.to_pandas()[column].to_numpy(float)


def compare(setting, name, found, expected, most=MOST_GAP):
    gap = np.linalg.norm(np.nan_to_num(found - expected)) / np.linalg.norm(np.nan_to_num(expected))
    setting.record(check=name, gap=float(gap), length=len(expected))
    return gap <= most and np.array_equal(np.isnan(found), np.isnan(expected))


def against_the_cpu(setting, checks):
    """Each check is a name, a command, its options, and the column to compare."""
    wrong = []
    for name, command, options, column in checks:
        cpu, card = (
            values(command, setting.work / f"{name}-{d}", column, device=d, **options) for d in ("cpu", "cuda")
        )
        if not compare(setting, name, card, cpu):
            wrong.append(name)
    if wrong:
        raise SystemExit(f"these disagree with the CPU: {', '.join(wrong)}")


def gwas(setting):
    """There are enough samples for LD to be taken from a few of them."""
    inputs = small_study(setting, samples=13_000)
    samples, rng = read_table(inputs["pheno"])["IID"], np.random.default_rng(0)
    dosages = {"geno": gwas_mpi.Cohort(rng.uniform(0, 2, (len(samples), 30)), samples=samples), "no_model": True}
    weights = setting.work / "weights.tsv"
    weights.write_text("IID w\n" + "".join(f"{name} {rng.lognormal()}\n" for name in samples))
    stored = {"geno": inputs["geno"], "model": setting.work / "run-cpu"}
    checks = [
        ("run", "run", inputs | {"no_report": True}, "beta"),
        ("score", "score", stored, "Y1"),
        ("weights", "test", stored | {"weights": weights, "traits": "Y1"}, "standard_error"),
        ("dosages", "test", inputs | dosages, "beta"),
        ("recessive", "test", inputs | dosages | {"coding": "recessive", "covar": None}, "beta"),
    ]
    against_the_cpu(setting, checks)


def engines(setting):
    """The emulation takes minutes over stochastic VI, and its tests cover that."""
    inputs = small_study(setting) | {"no_report": True}
    checks = [("ess", "run", inputs | {"calibration": "ess"}, "standard_error")]
    checks += [] if setting.toy else [("svi", "run", inputs | {"engine": "svi", "memory": "1M"}, "beta")]
    against_the_cpu(setting, checks)


def methods(setting):
    inputs, few = small_study(setting), 2 if setting.toy else 20
    sparse, locus = inputs | {"max_active": few}, inputs | {"region": "1:1-20000000"}
    checks = [(method, "finemap", locus | {"method": method}, "pip") for method in ("susie", "auto", "esnn")]
    checks = checks[:1] if setting.toy else checks
    checks += [
        ("lasso", "lasso", sparse, "beta"),
        ("stability", "stability", sparse | {"replicates": few}, "selection_probability"),
        ("permute", "permute", inputs | {"replicates": 20}, "z"),
        ("bootstrap", "bootstrap", sparse | {"replicates": few}, "beta"),
    ]
    against_the_cpu(setting, checks)


def weights_of(folder):
    return np.concatenate([read_table(path)["beta"] for path in sorted(folder.glob("*.pgs.tsv.gz"))])


def fit(inputs, out, *options, launcher=(), **variables):
    words = [f"--{name}={value}" for name, value in inputs.items()]
    call(*launcher, *GWAS_MPI, "fit", *words, "--device=cuda", "--quiet", "--out", out, *options, **variables)
    return weights_of(out)


def interrupted(setting):
    """A fit that streams its genotypes, and one that is stopped within its passes, against a plain one."""
    inputs, work = small_study(setting), setting.work
    expected = fit(inputs, work / "plain")
    # CuPy's limit makes the card one that holds only a part of the genotypes, and a trait at a time.
    small_card = {"HOST_CUDA_MEMORY": "20000000"} if setting.toy else {"CUPY_GPU_MEMORY_LIMIT": "110000000"}
    streamed = fit(inputs, work / "streamed", "--memory=1K" if setting.toy else "--memory=2M", **small_card)

    def keep_and_stop(loop, state):
        loop._save(state, due=True)
        raise StoppedError

    turn, snapshots._StoredLoop.turn = snapshots._StoredLoop.turn, keep_and_stop
    try:
        gwas_mpi.fit(**inputs, out=work / "resumed", device="cuda", quiet=True)
    except StoppedError:
        snapshots._StoredLoop.turn = turn
    resumed = fit(inputs, work / "resumed")
    logs = [(work / name / "run.log").read_text() for name in ("streamed", "resumed")]
    if "read at each pass" not in logs[0] or "Going on from a snapshot" not in logs[1]:
        raise SystemExit("the fits did not stream and resume")
    agree = [compare(setting, "streamed", streamed, expected, 1e-3), compare(setting, "resumed", resumed, expected, 0)]
    if not all(agree):
        raise SystemExit("a streamed or resumed fit differs")


def two_ranks():
    """Their launcher. They share one card, unless there are more."""
    if not (mpiexec := shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")):
        raise SystemExit("there is no mpiexec; install the mpich extra")
    return mpiexec, "-n", 2


def ranks(setting):
    inputs = small_study(setting)
    two = fit(inputs, setting.work / "two", launcher=two_ranks())
    if not compare(setting, "two ranks", two, fit(inputs, setting.work / "one")):
        raise SystemExit("two ranks disagree with one")


def mice(setting):
    """Both steps on real mice, who are all related."""
    prefix = setting.work / "mice"
    for suffix in (".bed", ".bim", ".fam"):
        prefix.with_suffix(suffix).write_bytes(
            gzip.decompress((setting.mice / f"mouse_hs1940{suffix}.gz").read_bytes())
        )
    rows = (line.split() for line in prefix.with_suffix(".fam").read_text().splitlines())
    pheno = setting.work / "traits.tsv"
    pheno.write_text("IID CD8 MCH\n" + "".join(f"{row[1]} {row[5]} {row[10]}\n" for row in rows))
    command = [*GWAS_MPI, "run", "--geno", prefix, "--pheno", pheno, "--no-report", "--quiet"]
    # Each is held against the CPU at the same rank count, since that alone can tip the choice of prior in the mice.
    setups = {"one rank": command, "two ranks, streaming": [*two_ranks(), *command, "--memory=1M"]}
    for name, device in product(setups, ("cpu", "cuda")):
        call(*setups[name], f"--device={device}", "--out", setting.work / name / device)
    for name, trait in product(setups, ("CD8", "MCH")):
        tables = (read_table(setting.work / name / device / f"{trait}.assoc.tsv.gz") for device in ("cpu", "cuda"))
        z = np.array([table["beta"] / table["standard_error"] for table in tables])
        z = z[:, np.isfinite(z).all(axis=0)]
        correlation, (cpu, card) = np.corrcoef(z)[0, 1], (z**2).mean(axis=1)
        setting.record(check=name, trait=trait, variants=z.shape[1], correlation=correlation, mean_chi2=[cpu, card])
        if not (correlation > 0.999 and abs(card / cpu - 1) < 0.01):
            raise SystemExit(f"{trait} disagrees with the CPU")


PARTS = {
    part.__name__: part
    for part in (doctor, contract, exact, sanitizer, gwas, engines, methods, interrupted, ranks, mice)
}
