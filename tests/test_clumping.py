import numpy as np
import reference
from support import codes_of, read_bed

from gwas_mpi.backend.layout import pack
from gwas_mpi.structure.clumping import clump


def test_clumps_follow_priority_window_and_chromosome(small, backend):
    rng = np.random.default_rng(0)
    dosages = read_bed(small.geno[0])[0][:60, :500]
    dosages[58], dosages[59] = dosages[0], 1
    chromosome, position = (np.arange(60) >= 58).astype(int), np.arange(60) % 58 * 100
    order = rng.permutation(60)
    dosages, chromosome, position = dosages[order], chromosome[order], position[order]
    x = reference.centred(dosages)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-9)
    linked = ((x @ x.T) ** 2 > 0.3) & (np.abs(position - position[:, None]) <= 300)
    linked &= chromosome == chromosome[:, None]
    expected = np.full(60, -1)
    for j in range(60):
        if expected[j] < 0:
            expected[linked[j] & (expected < 0)] = expected[j] = j
    found = clump(backend, pack(codes_of(dosages)).__getitem__, 500, chromosome, position, 0.3, 300)
    assert found.tolist() == expected.tolist()
    assert 10 < len(set(found)) < 55
