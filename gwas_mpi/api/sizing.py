"""Memory: what a fit sets aside, and what each job of a study asks for (its main arrays, with a third to spare)."""

from dataclasses import dataclass

_PROGRAM = 600e6
"""Python, and Numba while it compiles."""
_SPARE = 4 / 3


def working_bytes(n_models: int, n_samples: int, n_variants: int) -> int:
    """What a rank's fit of `n_models` at a time needs beside its genotypes."""
    return 4 * (n_models * (10 * n_samples + 3 * n_variants) + 512 * n_variants) + 2**29


@dataclass(frozen=True)
class Sizes:
    """Methods give the bytes of one rank."""

    n_samples: int
    n_variants: int
    n_model_variants: int
    n_tested: int
    n_traits: int
    n_covariates: int
    n_threads: int

    def _tables(self) -> float:
        return self.n_samples * (400 + 40 * self.n_traits + 60 * self.n_covariates)

    def fit(self, n_ranks: int, gpu: bool, limit: int | None) -> float:
        """With a `gpu` the genotypes are on the card, and more models are fitted at a time."""
        n_models, shard = min(64 * self.n_traits, 1280 if gpu else 256), self.n_model_variants // n_ranks
        genotypes = 0 if gpu else min(shard * self.n_samples / 4, limit or float("inf"))
        models = working_bytes(n_models, self.n_samples, shard)
        return _PROGRAM + 1.12 * genotypes + _SPARE * (models + self._tables() + 400 * self.n_variants)

    def test(self) -> float:
        traits = min(2**31, min(self.n_traits, 128) * self.n_samples * (20 * (self.n_covariates + 17) + 150))
        batches = self.n_threads * (100e6 + 130 * self.n_samples + 0.5e6 * min(self.n_traits, 128))
        return _PROGRAM + _SPARE * (3 * traits + batches + 0.5 * self._tables())

    def finemap(self, dosages: bool) -> float:
        """For loci of up to 20,000 variants."""
        locus = min(self.n_tested, 20_000) * (self.n_samples * (2 if dosages else 0.4) + 4000) + 2**29
        return _PROGRAM + _SPARE * (locus + self._tables() + 400 * self.n_tested)

    def report(self) -> float:
        return 2 * _PROGRAM + _SPARE * 400 * self.n_tested
