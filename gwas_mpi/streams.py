"""Random streams, keyed by the seed and a purpose. No key holds a rank, so results do not depend on the rank count."""

import zlib

import numpy as np

from gwas_mpi.jit import kernel


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])
    """`purpose` is part of the seed, so rewording one changes the results."""


@kernel
def hashed(key: np.uint32, counter: int) -> np.uint32:
    """32 random bits for each `counter`, for kernels whose draws must not depend on their order.

    The counter is spread by 2^32 over the golden ratio, and then mixed by two rounds of xorshift and multiply.
    """
    x = np.uint32(np.uint32(counter) * np.uint32(0x9E3779B1) + key)
    x = np.uint32(np.uint32(x ^ x >> np.uint32(16)) * np.uint32(0x7FEB352D))
    x = np.uint32(np.uint32(x ^ x >> np.uint32(15)) * np.uint32(0x846CA68B))
    return np.uint32(x ^ x >> np.uint32(16))
