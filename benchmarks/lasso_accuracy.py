"""The lasso's coefficients against glmnet's, and the group objective against a conic solver's.

    python benchmarks/lasso_accuracy.py --work DIR --cvxpy PYTHON

Needs Rscript with glmnet. PYTHON is the interpreter of an environment with CVXPY. Both peers get exactly mean-imputed
dosages, and objectives are evaluated in float64 from the written tables.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from lasso_speed import LIKELIHOODS, row
from tools import product, read_bim, read_table, simulate

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from lasso_reference import Objective, standardised
from support import read_bed, value_columns

GLMNET = """
a <- commandArgs(TRUE); get <- function(name) readBin(file.path(a[1], name), "double", 1e8)
y <- get("y"); x <- matrix(get("x"), length(y)); free <- as.integer(a[3]); p <- ncol(x) - free
fit <- glmnet::glmnet(x, y, a[2], lambda = get("lambda") * p / ncol(x), penalty.factor = rep(1:0, c(p, free)),
                      thresh = 1e-13, maxit = 1e7)
writeBin(as.vector(as.matrix(coef(fit))), file.path(a[1], "fit"))
"""
CONIC = """
import sys, cvxpy as cp, numpy as np
d = np.load(sys.argv[1]); x, y, mix = d["x"], d["y"], float(d["mix"])
b, c = cp.Variable(len(x)), cp.Variable(len(d["covariates"]))
eta = x.T @ b + d["covariates"].T @ c
loss = cp.sum(cp.logistic(eta)) - y @ eta if d["binary"] else cp.sum_squares(y - eta) / 2
lengths = sum(cp.norm(b[np.flatnonzero(d["group"] == g)]) for g in np.unique(d["group"]))
penalty = len(y) * float(d["lambda_"]) * (mix * cp.norm1(b) + (1 - mix) * lengths)
cp.Problem(cp.Minimize(loss + penalty)).solve("CLARABEL")
np.savez(sys.argv[1], b=b.value, c=c.value)
"""


class Problem:
    def __init__(self, folder, **design):
        self.job, self.folder = simulate(folder, n_traits=2, missing_rate=0.02, seed=5, **design), folder
        dosages = read_bed(self.job.geno.with_suffix(".bed"))[0]
        (self.x, self.spread), self.mean = standardised(dosages), np.nanmean(dosages, axis=1)
        self.covariates = np.vstack([np.ones(dosages.shape[1]), value_columns(self.job.covar)])

    def path(self, trait, **options):
        """Lambdas, standardised effects [n_lambdas, n_variants], and the covariates' coefficients."""
        inputs = {"geno": self.job.geno, "pheno": self.job.pheno, "covar": self.job.covar, "traits": trait}
        result = product.lasso(**inputs, **options, out=self.folder / "ours", overwrite=True, quiet=True, device="cpu")
        lambdas, table = read_table(result.paths[trait])["lambda"], read_table(result.tables[trait])
        place = {name: j for j, name in enumerate(read_bim(self.job.geno)["rsid"])}
        beta = np.zeros((len(lambdas), len(place)))
        beta[table["step"] - 1, [place[name] for name in table["rsid"]]] = table["beta"]
        fixed = read_table(result.covariates[trait])["beta"].reshape(len(lambdas), -1).copy()
        fixed[:, 0] += beta @ self.mean
        return lambdas, beta * self.spread, fixed


def against_glmnet(work):
    problem = Problem(work / "plain", samples=3000, variants=4400, prevalence="0,0.3")
    row("Loss", "Lambdas", "Largest gap, over the largest effect", "Active in one only", "Objective, over glmnet's - 1")
    for trait, likelihood in LIKELIHOODS.items():
        y, varies = read_table(problem.job.pheno)[trait].astype(float), problem.spread > 0
        lambdas, b, c = problem.path(trait, max_active=300)
        raw = problem.x[varies] * problem.spread[varies, None]
        for name, array in {"x": np.vstack([raw, problem.covariates[1:]]), "y": y, "lambda": lambdas}.items():
            array.tofile(work / name)
        family = "gaussian" if likelihood == "linear" else "binomial"
        subprocess.run(["Rscript", "-e", GLMNET, work, family, str(len(problem.covariates) - 1)], check=True)
        fit, b = np.fromfile(work / "fit").reshape(len(lambdas), -1), b[:, varies]
        theirs, fixed = fit[:, 1 : 1 + len(raw)] * problem.spread[varies], np.delete(fit, 1 + np.arange(len(raw)), 1)
        objective = Objective(problem.x[varies], y, problem.covariates, family == "binomial")
        ratio = objective.value(b[-1], c[-1], lambdas[-1]) / objective.value(theirs[-1], fixed[-1], lambdas[-1])
        differ = f"{((b != 0) != (theirs != 0))[1:].sum()} of {np.count_nonzero(b)}"
        row(likelihood, len(lambdas), np.abs(b - theirs).max() / np.abs(b).max(), differ, ratio - 1)


def against_a_conic_solver(work, python):
    design = {"samples": 500, "variants": 400, "chromosomes": 2, "causal_variants": 12, "causal_genes": 3}
    problem = Problem(work / "grouped", design="rare-variants", gene_size=10, **design)
    genes, y = work / "grouped/genes.tsv", read_table(problem.job.pheno)["Y1"].astype(float)
    group = np.unique(read_table(genes)["gene"], return_inverse=True)[1]
    row("Loss", "Mix", "Active", "Objective", "Clarabel's", "Over it - 1")
    for binary, mix in ((False, 0.5), (True, 0.5), (True, 0)):
        options = {"groups": genes, "mix": mix, "max_active": 100, "quantitative": [] if binary else ["Y1"]}
        lambda_, b, c = (values[-1] for values in problem.path("Y1", **options))
        data = {"x": problem.x, "y": y, "covariates": problem.covariates, "binary": binary, "group": group, "mix": mix}
        np.savez(work / "conic.npz", **data, lambda_=lambda_)
        subprocess.run([python, "-c", CONIC, work / "conic.npz"], check=True)
        objective, fit = Objective(**data), np.load(work / "conic.npz")
        ours, theirs = objective.value(b, c, lambda_), objective.value(fit["b"], fit["c"], lambda_)
        row(
            "logistic" if binary else "linear",
            mix,
            np.count_nonzero(b),
            f"{ours:.9f}",
            f"{theirs:.9f}",
            ours / theirs - 1,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cvxpy", default=sys.executable)
    options = parser.parse_args()
    against_glmnet(options.work)
    against_a_conic_solver(options.work, options.cvxpy)


if __name__ == "__main__":
    main()
