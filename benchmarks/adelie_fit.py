"""adelie's side of lasso_speed.py. It runs in an environment with adelie and bed-reader.

Reads a .bed, converts it to adelie's SNP matrix, and fits the lasso to `--max-active` variants on the same grid of
lambdas as gwas-mpi. Penalty factors stand in for standardising, which is adelie's fastest way.
"""

import argparse
import time
from pathlib import Path

import adelie
import numpy as np
from bed_reader import open_bed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("geno", "pheno", "covar", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--trait", required=True)
    parser.add_argument("--max-active", type=int, required=True)
    parser.add_argument("--halves", type=int, default=0, help="fit this many half-samples in turn")
    parser.add_argument("--dtype", default="float64")
    options = parser.parse_args()
    dtype = getattr(np, options.dtype)

    calls = open_bed(options.geno.with_suffix(".bed")).read(dtype="int8", num_threads=1)
    stored = adelie.io.snp_unphased(str(options.out.with_suffix(".snpdat")))
    stored.write(calls)
    del calls
    snps = adelie.matrix.snp_unphased(stored, dtype=dtype)
    y = np.genfromtxt(options.pheno, names=True, usecols=[options.trait])[options.trait].astype(dtype)
    covariates = np.loadtxt(options.covar, str, skiprows=1)[:, 2:].astype(dtype)
    (n, p), n_covariates, binary = snps.shape, covariates.shape[1], len(np.unique(y)) == 2
    uniform, means, squares = np.full(n, 1 / n, dtype), np.empty(p, dtype), np.empty(p, dtype)
    snps.mul(np.ones(n, dtype), uniform, means)
    snps.sq_mul(uniform, squares)
    penalty = np.concatenate([np.zeros(n_covariates, dtype), np.sqrt(np.maximum(squares - means**2, 1e-9))])
    matrix = adelie.matrix.concatenate([adelie.matrix.dense(np.asfortranarray(covariates)), snps], axis=1)

    def n_active(state):
        return np.count_nonzero(state.screen_beta) - n_covariates

    rng, seconds = np.random.default_rng(0), []
    for weights in [(rng.permutation(n) % 2).astype(dtype) for _ in range(options.halves)] or [uniform]:
        start = time.perf_counter()
        model = (adelie.glm.binomial if binary else adelie.glm.gaussian)(y, weights=weights / weights.sum())
        state = adelie.grpnet(
            matrix, model, penalty=penalty, progress_bar=False, exit_cond=lambda s: n_active(s) >= options.max_active
        )
        seconds.append(time.perf_counter() - start)
    np.savez(options.out, seconds=seconds, beta=state.betas.toarray(), intercept=state.intercepts)


if __name__ == "__main__":
    main()
