"""The sparse group lasso in float64, by accelerated proximal gradients. It shares no code with the product."""

import numpy as np
from scipy.special import expit


def standardised(dosages):
    """Mean-imputed and scaled to unit variance; and each variant's standard deviation, which may be 0."""
    centred = np.nan_to_num(dosages - np.nanmean(dosages, axis=1, keepdims=True))
    spread = centred.std(axis=1)
    return centred / np.where(spread > 0, spread, 1)[:, None], spread


class Objective:
    """Over standardised effects b and the coefficients c of `covariates`, which include the intercept."""

    def __init__(self, x, y, covariates, binary, group=None, mix=0.5, exponent=0, weights=None):
        """`group` is -1 for a variant in none."""
        self.x, self.y, self.covariates, self.binary = x, y, covariates, binary
        self.weights = np.full(len(y), 1 / len(y)) if weights is None else weights / np.sum(weights)
        group = np.full(len(x), -1) if group is None else group
        self.group = np.unique(np.where(group < 0, -1 - np.arange(len(x)), group), return_inverse=True)[1]
        sizes = np.bincount(self.group, x.any(axis=1))
        self.l1, self.l2 = mix, (1 - mix) * np.maximum(sizes, 1) ** exponent

    def lengths(self, values):
        return np.sqrt(np.bincount(self.group, values**2))

    def losses(self, b, c):
        predictor = b @ self.x + c @ self.covariates
        return np.logaddexp(0, predictor) - self.y * predictor if self.binary else (self.y - predictor) ** 2 / 2

    def value(self, b, c, lambda_):
        return self.weights @ self.losses(b, c) + lambda_ * (self.l1 * np.abs(b).sum() + self.l2 @ self.lengths(b))

    def gradients(self, b, c):
        predictor = b @ self.x + c @ self.covariates
        residual = self.weights * (self.y - (expit(predictor) if self.binary else predictor))
        return self.x @ residual, self.covariates @ residual

    def violation(self, b, c, lambda_):
        """The distance from 0 to the subdifferential, in the worst group, over lambda."""
        (g, free), radius = self.gradients(b, c), self.lengths(b)
        pull = g - lambda_ * b * (self.l2 / np.maximum(radius, 1e-300))[self.group]
        left = np.where(b != 0, pull - lambda_ * self.l1 * np.sign(b), _soft(pull, lambda_ * self.l1))
        breach = self.lengths(left) - np.where(radius > 0, 0, lambda_ * self.l2)
        return max(breach.max(), (np.abs(free) / np.sqrt((self.covariates**2).mean(axis=1))).max()) / lambda_

    def solve(self, lambda_, tolerance=1e-7):
        n, design = len(self.x), np.vstack([self.x, self.covariates]) * np.sqrt(self.weights)
        vector = np.ones(len(design))
        for _ in range(30):
            vector = design @ (vector / np.linalg.norm(vector) @ design)
        step = (4 if self.binary else 1) / (1.1 * np.linalg.norm(vector))
        point = ahead = np.zeros(len(design))
        age = 0
        for iteration in range(100_000):
            new = ahead + step * np.concatenate(self.gradients(ahead[:n], ahead[n:]))
            b = _soft(new[:n], step * lambda_ * self.l1)
            new[:n] = b * np.maximum(1 - step * lambda_ * self.l2 / np.maximum(self.lengths(b), 1e-300), 0)[self.group]
            age = 0 if (ahead - new) @ (new - point) > 0 else age + 1
            point, ahead = new, new + age / (age + 3) * (new - point)
            if iteration % 20 == 0 and self.violation(point[:n], point[n:], lambda_) < tolerance:
                return point[:n], point[n:]
        raise AssertionError("the reference did not converge")


def _soft(values, threshold):
    return np.sign(values) * np.maximum(np.abs(values) - threshold, 0)
