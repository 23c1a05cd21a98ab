"""Slow and obvious float64 versions of the product's mathematics."""

import numpy as np


def centred(dosages):
    """Mean-imputed and centred rows."""
    return np.nan_to_num(dosages - np.nanmean(dosages, axis=1, keepdims=True))


def adjusted(rows, covariates):
    """Residuals of `rows` [n, n_samples] on an intercept and `covariates`, and the degrees of freedom left."""
    design = np.vstack([np.ones(rows.shape[-1]), covariates]).T
    coefficients, _, rank, _ = np.linalg.lstsq(design, rows.T, rcond=1e-10)
    return rows - (design @ coefficients).T, len(design) - rank


def score_test(dosages, values, covariates):
    """beta and z of each variant, on the samples that have `values`."""
    kept = ~np.isnan(values)
    x, dof = adjusted(centred(dosages[:, kept]), covariates[:, kept])
    r, squares = adjusted(values[kept], covariates[:, kept])[0], (x * x).sum(axis=1)
    squares[squares < 1e-8] = np.nan
    return x @ r / squares, x @ r / np.sqrt(squares * (r @ r) / dof)


def score_test_in_called(dosages, values, covariates):
    """`score_test` of each variant, without the samples that lack its call."""
    rows = [score_test(x[None], np.where(np.isnan(x), np.nan, values), covariates) for x in dosages]
    return np.array(rows)[:, :, 0].T


def spike_and_slab_mean(z, slab, noise, sparsity):
    """E[u | z] for z ~ N(u, noise) and u ~ sparsity N(0, slab) + (1 - sparsity) delta_0, by Bayes' rule."""
    with np.errstate(divide="ignore"):
        log_in = np.log(sparsity) - np.log(slab + noise) / 2 - z**2 / (slab + noise) / 2
        log_out = np.log(1 - sparsity) - np.log(noise) / 2 - z**2 / noise / 2
    return np.exp(log_in - np.logaddexp(log_in, log_out)) * slab / (slab + noise) * z


def coordinate_ascent(x, y, slabs, noise, sparsity, n_passes, effects=None):
    """Mean-field updates, one variant at a time. `slabs` are the prior variances of the effects."""
    effects = np.zeros(len(x)) if effects is None else effects.astype(float)
    residual, norms = y - effects @ x, np.linalg.norm(x, axis=1)
    for _ in range(n_passes):
        for j, norm in enumerate(norms):
            z = x[j] @ residual / norm + norm * effects[j]
            new = spike_and_slab_mean(z, slabs[j] * norm**2, noise, sparsity) / norm
            residual -= (new - effects[j]) * x[j]
            effects[j] = new
    return effects, residual


def haseman_elston(x, y, dof, bin_of):
    """The exact moment estimates of each bin's share, from adjusted `x` and `y`."""
    x = x / np.sqrt((x * x).sum(axis=1, keepdims=True) / dof)
    kernels = [x[bin_of == k].T @ x[bin_of == k] / (bin_of == k).sum() for k in range(bin_of.max() + 1)]
    left = [[(a * b).sum() for b in kernels] + [np.trace(a)] for a in kernels]
    left.append([np.trace(a) for a in kernels] + [dof])
    return np.linalg.solve(left, [y @ a @ y for a in kernels] + [y @ y])[:-1] / (y @ y / dof)


def mixed_model_z(x, y, kinship):
    """z of each row of `x` in the exact linear mixed model with an intercept, h2 by REML on a grid."""
    eigenvalues, vectors = np.linalg.eigh(kinship)
    y, ones, fits = y @ vectors, vectors.sum(axis=0), []
    for h2 in np.arange(0.02, 0.95, 0.02):
        w = (h2 * eigenvalues + 1 - h2) ** -0.5
        q = ones * w / np.linalg.norm(ones * w)
        r = y * w - q * (q @ (y * w))
        fits.append((np.log(w).sum() - np.log(np.linalg.norm(ones * w)) - (len(y) - 1) / 2 * np.log(r @ r), w, q, r))
    _, w, q, r = max(fits, key=lambda fit: fit[0])
    x = x @ vectors * w
    x -= np.outer(x @ q, q)
    return x @ r / np.sqrt(np.maximum((x * x).sum(axis=1), 1e-9) * (r @ r) / (len(y) - 1))


def logistic_fit(design, y, offset=0.0, firth=False, free=None):
    """Coefficients, probabilities and (penalised) log-likelihood. Only the rows `free` of `design` are fitted."""
    free, coefficients = slice(free), np.zeros(len(design))
    for _ in range(500):
        p = 1 / (1 + np.exp(-(offset + coefficients @ design)))
        information = design * p * (1 - p) @ design.T
        leverage = p * (1 - p) * (design * np.linalg.solve(information, design)).sum(axis=0)
        step = np.linalg.solve(information[free, free], design[free] @ (y - p + firth * leverage * (0.5 - p)))
        coefficients[free] += step / max(1.25, np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            return coefficients, p, np.log(np.where(y, p, 1 - p)).sum() + firth * np.linalg.slogdet(information)[1] / 2
    raise AssertionError("the reference did not converge")


def exact_firth(x, y, design, offset):
    """The estimate and the likelihood-ratio statistic of `x`, with every coefficient refitted."""
    design = np.vstack([design, x])
    full, null = logistic_fit(design, y, offset, firth=True), logistic_fit(design, y, offset, firth=True, free=-1)
    return full[0][-1], 2 * (full[2] - null[2])
