"""Generalised least squares for close relatives: a quantitative trait is tested on V^-1 r, not on its LOCO residual r.

V = I + c A, where A is the kinship without its diagonal, and c is how alike the relatives' residuals are. The
difference r - V^-1 r joins the prediction, so step 2 does no more work. The variance ratio holds for any residual, so
an error in c costs only power.
"""

from dataclasses import replace

import numpy as np

from gwas_mpi.backend.device import Device
from gwas_mpi.backend.layout import Array
from gwas_mpi.core.covariates import orthonormal_basis, project_out
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.core.traits import Trait
from gwas_mpi.mixed.loco import LocoFit
from gwas_mpi.mixed.population import PopulationStructure
from gwas_mpi.streams import stream

_LEAST_GAIN = 0.002
"""Of the chi-square, which gains about c^2 tr(A^2) / n. A smaller one is not worth the solves."""
_DEVIATIONS = 2.0
"""By which c must stand clear of 0."""
_LEAST_EIGENVALUE = 0.15
"""Of V. It bounds c, which keeps V positive definite whatever the pairs."""
_TOLERANCE = 0.02
"""Of a solve's residual. The power lost is about its square."""


class RelativeWeighting:
    """Solves on the host, for just the samples that have a relative."""

    def __init__(self, device: Device, structure: PopulationStructure) -> None:
        from scipy.sparse import csr_array
        from scipy.sparse.linalg import eigsh

        self._device = device
        self._structure = structure
        kinship = structure.kinship
        self._related, place = np.unique(kinship.pairs, return_inverse=True)
        size = len(self._related)
        half = csr_array((kinship.values.astype(np.float32), tuple(place.reshape(-1, 2).T)), shape=(size, size))
        self._between = half + half.T
        start = stream(0, "eigenvalue").standard_normal(size)
        [lowest] = eigsh(self._between.astype(float), 1, which="SA", v0=start, tol=0.01, return_eigenvectors=False)
        self._most = (1 - _LEAST_EIGENVALUE) / -lowest

    @staticmethod
    def may_gain(kinship: Kinship) -> bool:
        """Even if c were 1."""
        squares = 2 * float(kinship.values @ kinship.values)
        return squares > max(_LEAST_GAIN * len(kinship.diagonal), 2 * _DEVIATIONS**2)

    def __call__(self, trait: Trait, fit: LocoFit, probes: Array | None) -> LocoFit:
        """The trait is on the device. `probes` are made-up effects, for a `fit` that has none of its own."""
        device = self._device
        observed = trait.observed.astype(float)
        related = device.to_device(self._related)
        mask = device.to_host(observed[related]).astype(np.float32)
        basis = orthonormal_basis(self._structure.everyone.covariates, observed).astype(np.float32)
        observed = observed.astype(np.float32)
        residuals = project_out(trait.less(0.0).astype(np.float32) - fit.predictions, basis, observed) * observed
        n_observed = float(observed.sum())
        variance = float((residuals[:-1] ** 2).sum()) / (len(residuals) - 1) / n_observed
        residuals = device.to_host(device.xp.take(residuals, related, axis=1))
        squares = float(mask @ (self._between.power(2) @ mask))
        alike = float((residuals[:-1].T * (self._between @ residuals[:-1].T)).mean(axis=1).sum()) / variance
        if alike**2 <= max(_LEAST_GAIN * n_observed, 2 * _DEVIATIONS**2) * squares or alike < 0:
            return fit
        c = min(alike / squares, self._most)
        fit.predictions[:, related] += device.to_device(self._taken(residuals, c, mask))

        probes, kept = fit.probes or (project_out(probes, basis, observed),) * 2
        taken = self._taken(device.to_host(probes[:, related]) * mask, c, mask)
        share = 1 - float((taken * device.to_host(kept[:, related])).sum()) / float((probes * kept * observed).sum())
        return replace(fit, attenuation=share * fit.attenuation)

    def _taken(self, rows: np.ndarray, c: float, mask: np.ndarray) -> np.ndarray:
        """rows - rows V^-1 among the samples of the `mask`, by conjugate gradients."""
        from scipy.sparse import diags_array, eye_array
        from scipy.sparse.linalg import cg

        kept = diags_array(mask)
        covariance = (eye_array(len(mask), dtype=np.float32) + np.float32(c) * (kept @ self._between @ kept)).tocsr()
        return rows - np.array([cg(covariance, row, rtol=_TOLERANCE)[0] for row in rows], np.float32)
