"""Permutations of residuals that keep the resemblance of relatives.

A family trades places with another of the same shape, member for member; unrelated samples are families of one. That
is exact for any distribution. Members of families whose shape is rare are decorrelated, shuffled among each other, and
correlated again.
"""

from typing import Any

import numpy as np

from gwas_mpi.core.kinship import Kinship
from gwas_mpi.montecarlo.kin_groups import find_families

_MAX_FAMILY = 2_000
"""A larger family is cut at its most distant relationships, since decorrelating it takes time in its size cubed."""
_COMMON = 10
"""Families of one shape that are enough to trade places."""
_STRATUM = 100
"""The fewest families in a stratum of risk, if there are several, so that each leaves many permutations."""
_MAX_STRATA = 20
_MAX_RESEMBLANCE = 0.95
"""The correlation of residuals per unit of relationship. At 1, that of identical twins could not be inverted."""
_LEAST_EIGENVALUE = 0.05
"""Of a family's correlation matrix. Estimated relationships need not make a positive definite one."""


class Exchange:
    def __init__(self, kinship: Kinship, residual: np.ndarray, risks: np.ndarray | None, trait: str) -> None:
        """`residual` has unit variance. Only families of about the same mean risk trade places.

        `risks`, if given, are [n_rows, n_samples], for the rows that will be permuted; or one row for all of them.
        """
        alike: list[np.ndarray] = []
        rare: list[tuple[np.ndarray, np.ndarray]] = []
        family, kinship = find_families(kinship, _MAX_FAMILY, trait)
        sizes = np.bincount(family)
        self.largest_family = int(sizes.max())
        by_family = np.argsort(family, kind="stable")
        for size in np.unique(sizes):
            of_this_size = by_family[sizes[family[by_family]] == size]
            members, related = _relationships(kinship, of_this_size.reshape(-1, size))
            shape = np.zeros(len(members), np.int64)
            if size > 1 and len(members) >= _COMMON:
                shape = np.unique(_degrees(related).reshape(len(members), -1), axis=0, return_inverse=True)[1]
            counts = np.bincount(shape)
            alike += [members[shape == common] for common in np.flatnonzero(counts >= _COMMON)]
            is_rare = counts[shape] < _COMMON
            rare += zip(members[is_rare], related[is_rare], strict=True)
        self._strata = [
            [stratum for members in alike for stratum in _by_risk(members, risk)]
            for risk in ([None] if risks is None else np.atleast_2d(risks))
        ]
        self._rest = np.concatenate([np.zeros(0, np.int64), *(members for members, _ in rare)])
        if rare:
            # Haseman-Elston regression, of the products of relatives' residuals on their relationships.
            products = residual[kinship.pairs].prod(axis=1)
            slope = products @ kinship.values / max(kinship.values @ kinship.values, 1e-9)
            resemblance = np.clip(slope, 0, _MAX_RESEMBLANCE)
            self._root, self._inverse_root = _roots([resemblance * related for _, related in rare])

    def permute(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One permutation of all `rows` [n, n_samples]; or one of each, if each has its own risks."""
        sources = [_draw(strata, rows.shape[1], rng) for strata in self._strata]
        out = rows.take(sources[0], axis=1) if len(sources) == 1 else np.take_along_axis(rows, np.array(sources), 1)
        if len(self._rest):
            decorrelated = self._inverse_root @ rows[:, self._rest].T
            out[:, self._rest] = (self._root @ decorrelated[rng.permutation(len(decorrelated))]).T
        return out


def _draw(strata: list[np.ndarray], n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """Where each sample's residual comes from. A stratum is the members [n, size] of families that trade places."""
    source = np.arange(n_samples)
    for members in strata:
        drawn = members[rng.permutation(len(members))]
        source[members] = rng.permuted(drawn, axis=1) if members.shape[1] == 2 else drawn
    return source


def _relationships(kinship: Kinship, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For families [n, size]: their members, the least connected first, and their relationships [n, size, size]."""
    n_families, size = members.shape
    place = np.full(len(kinship.diagonal), -1)
    place[members.ravel()] = np.arange(members.size)
    own = place[kinship.pairs[:, 0]] >= 0
    first, second = place[kinship.pairs[own]].T
    rows = np.zeros((members.size, size))
    rows[first, second % size] = rows[second, first % size] = kinship.values[own]
    related = rows.reshape(n_families, size, size)
    order = np.argsort((8.0 ** _degrees(related)).sum(axis=2), axis=1, kind="stable")
    each = np.arange(n_families)[:, None]
    return members[each, order], related[each[..., None], order[:, :, None], order[:, None, :]]


def _degrees(related: np.ndarray) -> np.ndarray:
    """4 for identical twins, 3 for the first degree, and so on down to 0 for no relationship."""
    return np.where(related > 0, np.clip(4 + np.rint(np.log2(np.maximum(related, 1e-9))), 1, 4), 0).astype(np.int8)


def _by_risk(members: np.ndarray, risk: np.ndarray | None) -> list[np.ndarray]:
    if risk is None or np.ptp(risk) < 1e-9:
        return [members]
    order = np.argsort(risk[members].mean(axis=1), kind="stable")
    return np.array_split(members[order], int(np.clip(len(members) // _STRATUM, 1, _MAX_STRATA)))


def _roots(blocks: list[np.ndarray]) -> list[Any]:
    """The square root of the identity plus these diagonal blocks, and its inverse, as sparse matrices."""
    from scipy.sparse import block_diag

    spectra = [(np.maximum(1 + values, _LEAST_EIGENVALUE), vectors) for values, vectors in map(np.linalg.eigh, blocks)]
    return [
        block_diag([vectors * values**power @ vectors.T for values, vectors in spectra], "csr") for power in (0.5, -0.5)
    ]
