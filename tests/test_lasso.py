import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lasso_reference import Objective, standardised
from support import cli, codes_of, read_bed, read_table, value_columns, write_bed, write_table

import gwas_mpi
from gwas_mpi import GwasError
from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.cuda import CudaBackend
from gwas_mpi.backend.layout import pack
from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.backend.rows import Rows
from gwas_mpi.core.families import BINOMIAL, GAUSSIAN
from gwas_mpi.core.traits import Trait
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.tables.groups import read_groups
from gwas_mpi.montecarlo import validation
from gwas_mpi.parallel import Ranks
from gwas_mpi.penalised import hessian, newton, tracer
from gwas_mpi.penalised.genome import Genome, GroupedPlan
from gwas_mpi.penalised.penalty import Penalty
from gwas_mpi.penalised.problem import Fit, Regression
from gwas_mpi.penalised.solver import solve


class Study:
    """Q is quantitative, in awkward units, and B is binary and lacks some samples. Genes interleave."""

    def __init__(self, small, folder):
        dosages, chromosome = read_bed(small.geno[0])
        self.dosages, values = dosages[:900].copy(), value_columns(small.pheno)[0]
        self.dosages[5], self.dosages[::7] = 2, 2 - self.dosages[::7]
        self.covariates = np.vstack([np.ones(len(values)), value_columns(small.covar)])
        self.traits = {"Q": 500 + 30 * values, "B": np.where(np.arange(len(values)) % 9, values > 0.7, np.nan)}
        self.group = np.where(np.arange(900) % 10 < 8, np.arange(900) // 20 * 2 + np.arange(900) % 2, -1)
        self.groups = folder / "genes.txt"
        self.groups.write_text("".join(f"v{j} gene{g}\n" for j, g in enumerate(self.group) if g >= 0))
        geno, pheno = (
            write_bed(folder / "g", self.dosages, chromosome[:900]),
            write_table(folder / "y.tsv", self.traits),
        )
        self.inputs = {"geno": geno, "pheno": pheno, "covar": small.covar, "device": "cpu", "quiet": True}

    def solutions(self, result, trait, **penalty):
        """The reference's objective, and each point of the product's path on its scale."""
        kept = ~np.isnan(self.traits[trait])
        (x, spread), mean = standardised(self.dosages[:, kept]), np.nanmean(self.dosages[:, kept], axis=1)
        objective = Objective(x, self.traits[trait][kept], self.covariates[:, kept], trait == "B", **penalty)
        table, path, fixed = (read_table(files[trait]) for files in (result.tables, result.paths, result.covariates))
        points = []
        for step, lambda_ in zip(path["step"], path["lambda"], strict=True):
            beta, own, c = np.zeros(len(x)), table["step"] == step, fixed["beta"][fixed["step"] == step]
            beta[[int(name[1:]) for name in table["rsid"][own]]] = table["beta"][own]
            c[0] += beta @ mean
            points.append((beta * spread, c, lambda_))
        return objective, points, path


@pytest.fixture(scope="module")
def study(small, tmp_path_factory):
    return Study(small, tmp_path_factory.mktemp("lasso"))


@pytest.mark.parametrize(("mix", "exponent"), [(1, 0), (0.5, 0), (0, 0.5)])
def test_every_point_of_a_path_is_the_optimum(study, tmp_path, mix, exponent):
    options = {"groups": study.groups, "mix": mix, "group_weight": "sqrt" if exponent else "none"}
    result = gwas_mpi.lasso(**study.inputs, **options, max_active=120, out=tmp_path)
    assert not result.failed
    for trait in study.traits:
        objective, points, path = study.solutions(result, trait, group=study.group, mix=mix, exponent=exponent)
        assert max(objective.violation(*point) for point in points) < 5e-4
        assert objective.violation(*points[0][:2], 0.998 * points[0][2]) > 5e-4
        np.testing.assert_allclose(path["objective"], [objective.value(*point) for point in points], rtol=1e-5)
        assert path["n_active"].tolist() == [np.count_nonzero(b) for b, _, _ in points]
        assert path["n_active"][0] == 0
        assert (119 if mix == 1 else 105) <= path["n_active"][-1] <= 120
        assert path["converged"].all()
        assert 0 < path["kkt_violation"].max() <= 1e-4
        b, c, lambda_ = points[-1]
        expected = objective.solve(lambda_, 1e-5)
        assert objective.value(b, c, lambda_) == pytest.approx(objective.value(*expected, lambda_), rel=1e-7)
        np.testing.assert_allclose(b, expected[0], atol=2e-3 * np.abs(b).max())


def test_one_small_lambda_and_its_weights_in_score(study, tmp_path):
    result = gwas_mpi.lasso(**study.inputs, traits="Q", lambda_=0.15, out=tmp_path)
    objective, [(b, c, lambda_)], path = study.solutions(result, "Q")
    assert (lambda_, path["chosen"][0]) == (0.15, 1)
    assert np.count_nonzero(b) > 400
    assert objective.violation(b, c, lambda_) < 1e-3
    about = {"geno": study.inputs["geno"], "out": tmp_path, "device": "cpu", "quiet": True}
    scores = gwas_mpi.score(pgs=result.weights["Q"], **about).scores["Q.lasso"]
    np.testing.assert_allclose(scores - scores.mean(), b @ objective.x, atol=2e-3)
    whole = gwas_mpi.lasso(**study.inputs, traits="Q", lambda_="2,3", out=tmp_path / "path")
    with pytest.raises(GwasError, match="holds a whole lasso path"):
        gwas_mpi.score(pgs=whole.tables["Q"], **about, overwrite=True)


def test_cross_validation_stops_past_the_least_error(study, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "_FIRST_STRETCH", 20)
    paths = [
        read_table(gwas_mpi.lasso(**study.inputs, traits="Q", cv=5, cv_rule=rule, out=tmp_path / rule).paths["Q"])
        for rule in ("min", "1se")
    ]
    (best, sparse), error = (int(path["chosen"].argmax()) for path in paths), paths[0]["cv_error"]
    assert 0 < sparse < best == error.argmin() < len(error) - 3
    np.testing.assert_allclose(np.diff(np.log(paths[0]["lambda"])), np.log(0.01) / 99, rtol=1e-4)
    assert error[sparse] <= error[best] + paths[0]["cv_standard_error"][best] < error[sparse - 1]
    whole = gwas_mpi.lasso(**study.inputs, traits="Q", cv=5, max_active=50, out=tmp_path / "in one stretch")
    expected = read_table(whole.paths["Q"])["cv_error"][:-1]
    np.testing.assert_allclose(error[: len(expected)], expected, rtol=1e-4)
    assert error[0] == pytest.approx(paths[0]["loss"][0], rel=0.02)
    assert paths[0]["loss"][best] < error[best] < 0.75 * error[0]


def regression_of(dosages, trait, covariates, penalty, backend=None):
    codes, backend = codes_of(dosages), backend or CpuBackend()
    counts = np.stack([(codes == code).sum(axis=1) for code in range(4)], axis=1)
    plan = GroupedPlan(counts, np.zeros(len(codes), int), penalty)
    genotypes = GenotypeOperator(
        backend, Ranks(), plan, dosages.shape[1], Rows(backend, backend.to_device(pack(codes)))
    )
    return Regression(Genome(genotypes, penalty), trait, covariates)


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([1, 0.5, 0.1, 0]), st.sampled_from([0, 0.3]))
def test_awkward_problems_meet_the_kkt_conditions(seed, binary, mix, missing):
    """Singletons, twins, near twins, an outlier, a rare category, rare cases, and uneven weights."""
    rng = np.random.default_rng(seed)
    n, p = rng.integers(60, 400), rng.integers(8, 500)
    dosages = rng.binomial(2, rng.beta(0.3, 0.6, (p, 1)), (p, n)).astype(float)
    dosages[1::4] = dosages[0::4][: len(dosages[1::4])]
    dosages[rng.random((p, n)) < missing * rng.random((p, 1)) ** 3] = np.nan
    dosages = dosages[np.nanstd(dosages, axis=1) > 0]
    x, spread = standardised(dosages)
    covariates = np.vstack([rng.normal(size=n), np.arange(n) < 3, x[-1]])
    y = x[:3].sum(axis=0) + covariates[0] + rng.standard_t(2, n)
    y = (y > np.quantile(y, rng.choice([0.5, 0.88]))).astype(float) if binary else y
    group = np.cumsum(rng.random(len(x)) < (0.3 if mix < 1 else 1))
    edges = np.flatnonzero(np.diff(group, prepend=-1, append=-1)).astype(np.int32)
    regression = regression_of(
        dosages, Trait("y", y, BINOMIAL if binary else GAUSSIAN), covariates, Penalty(edges, mix)
    )
    weights = rng.poisson(1.0, n)
    fits = [Fit(lambdas=[0.9, 0.5, 0.2], relative=True), Fit(max_active=6, weights=weights, held_out=weights == 0)]
    for fit, path in zip(fits, solve(regression, fits), strict=True):
        objective = Objective(x, y, np.vstack([np.ones(n), covariates]), binary, group, mix, 0, fit.weights)
        assert path.converged
        assert len(path.points) == max(len(fit.lambdas), 1)
        for point in path.points:
            b, c = np.zeros(len(x)), point.covariates.copy()
            b[point.variants] = point.beta * spread[point.variants]
            c[0] += point.beta @ np.nanmean(dosages[point.variants], axis=1)
            assert objective.violation(b, c, point.lambda_) < 1e-3 + 2e-6 / point.lambda_
    assert len(point.variants) <= 6
    assert point.held_out_loss == pytest.approx(objective.losses(b, c)[weights == 0].mean(), rel=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_remembering_gram_matrices_changes_nothing(study, monkeypatch, cuda_visible, device):
    monkeypatch.setattr(hessian, "LARGE", 0)
    rng, dosages = np.random.default_rng(0), study.dosages[6:66, :300]
    dosages, curvature = dosages[np.nanstd(dosages, axis=1) > 0], rng.uniform(0.1, 0.25, 300)
    with cuda_visible():
        backend, found = CpuBackend() if device == "cpu" else CudaBackend(0), []
        trait, covariates = Trait("y", curvature, GAUSSIAN), study.covariates[1:, :300]
        regression = regression_of(dosages, trait, covariates, Penalty(np.arange(len(dosages) + 1)), backend)
        for remember in (False, True):
            hessians = hessian.Hessians(regression)
            hessians.may_remember = remember
            for variants in (np.arange(5, 45), np.delete(np.arange(50), [9, 20])):
                out = backend.empty((len(variants),) * 2, np.float32)
                hessians.make(variants, regression.genome.fetch(variants), curvature, False, out)
            found.append(backend.to_host(out))
    np.testing.assert_array_equal(*found)
    x, basis = standardised(dosages[variants])[0] * curvature**0.5, study.covariates[:, :300] * curvature**0.5
    x -= x @ np.linalg.pinv(basis) @ basis
    np.testing.assert_allclose(found[0], x @ x.T, atol=0.03 * (x**2).sum(axis=1).max())


def test_a_fit_says_when_it_falls_short(study, tmp_path, monkeypatch):
    monkeypatch.setattr(tracer, "MAX_ACTIVE", 60)
    result = gwas_mpi.lasso(**study.inputs, lambda_="5,0.5", out=tmp_path / "dense")
    assert list(result.failed) == ["Q"]
    assert "needs over 60 active variants" in result.failed["Q"]
    assert read_table(result.paths["Q"])["lambda"].tolist() == [5]
    assert read_table(result.paths["B"])["n_active"].tolist() == [0, 0]
    monkeypatch.setattr(newton, "_MAX_STEPS", 1)
    result = gwas_mpi.lasso(**study.inputs, traits="B", lambda_=0.04, out=tmp_path / "hurried")
    assert "did not converge" in result.failed["B"]
    path = read_table(result.paths["B"])
    assert (path["converged"][0], path["kkt_violation"][0] > 1e-4) == (0, True)


@pytest.mark.slow
def test_ranks_and_streaming_give_the_same_bytes(study, tmp_path):
    expected = gwas_mpi.lasso(**study.inputs, groups=study.groups, cv=2, max_active=40, out=tmp_path / "one")
    inputs = [f"--{name}={study.inputs[name]}" for name in ("geno", "pheno", "covar", "device")]
    options = ["--groups", study.groups, "--cv", 2, "--max-active", 40, "--memory", "20K", "--threads", 1]
    done = cli("lasso", *inputs, *options, "--out", tmp_path / "three", ranks=3)
    assert done.returncode == 0, done.stderr
    for path in (*expected.tables.values(), *expected.paths.values()):
        assert (tmp_path / "three" / path.name).read_bytes() == path.read_bytes()


def test_cuda_gives_the_path_of_the_cpu(study, cuda_visible, tmp_path):
    (tmp_path / "some.txt").write_text("".join(f"v{j}\n" for j in range(40)))
    options = {
        "traits": "B",
        "extract": tmp_path / "some.txt",
        "groups": study.groups,
        "max_active": 8,
        "n_lambdas": 30,
    }
    expected = read_table(gwas_mpi.lasso(**study.inputs, **options, out=tmp_path / "cpu").tables["B"])
    with cuda_visible():
        result = gwas_mpi.lasso(**study.inputs | {"device": "cuda"}, **options, out=tmp_path / "gpu")
    found = read_table(result.tables["B"])
    assert not result.failed
    assert found["rsid"].tolist() == expected["rsid"].tolist()
    np.testing.assert_allclose(found["beta"], expected["beta"], atol=2e-4)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "table.tsv",
            "# made by hand\ngene\tnote\tSNP\nA\t\tv1\nA\tx y\tv2\nB\t\tv2\nB\t\tv3\nNA\t\tv0\nB\t\tabsent\n",
        ),
        ("plain.txt", "v1 A missense\n\nv2  A lof\nv3 B lof\n"),
        ("sheet.csv", '"rsid","group"\r\n"v1","A"\r\n"v2","A"\r\n"v3","B"\r\n'),
        ("ranges.txt", "chr1 2000 3000 A\n1 3000 4000 B\n2 1 9000 C\n"),
        ("named.tsv", "#gene\tchrom\tstart\tend\nA\t1\t2000\t3000\nB\t1\t3500\t4999\n"),
        ("genes.bed", "chr1\t1000\t3000\tA\nchr1\t3000\t4000\tB\n"),
    ],
)
def test_files_of_groups(study, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    group, names = read_groups(tmp_path / name, GenotypeFiles([study.inputs["geno"]]).variants)
    assert [names[g] if g >= 0 else "" for g in group[:5]] == ["", "A", "A", "B", ""]
    assert (group[5:] < 0).all()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("rs1 A\n", {}, "puts none of the variants"),
        ("v1 A\nv2\n", {}, "line 2: expected rsid and gene"),
        ("1 5 9 A\n1 9 5 B\n", {}, "line 2: '9' to '5' is not an interval"),
        ("", {}, "is empty"),
        (None, {"mix": 0.2}, "need --groups"),
        (None, {"lambda_": 0}, "--lambda must be above 0"),
        (None, {"max_active": 10**6}, "--max-active must be from 1 to 5,000"),
        (None, {"min_mac": 10**6}, "no variant that varies"),
    ],
)
def test_bad_input_is_refused(study, tmp_path, text, options, message):
    if text is not None:
        options = {"groups": tmp_path / "genes.txt"}
        options["groups"].write_text(text)
    with pytest.raises(GwasError, match=message):
        gwas_mpi.lasso(**study.inputs, **options, out=tmp_path / "out")
