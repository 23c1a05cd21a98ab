"""Writes BGEN files from the specification, slowly and plainly."""

import struct
import zlib
from itertools import combinations_with_replacement

import numpy as np
import zstandard


def _text(value, code="H"):
    return struct.pack("<" + code, len(value.encode())) + value.encode()


def block(numbers, ploidies, missing, n_alleles, n_bits, phased):
    bits = (np.asarray(numbers, np.uint64)[:, None] >> np.arange(n_bits, dtype=np.uint64) & 1).astype(np.uint8)
    head = struct.pack("<IHBB", len(ploidies), n_alleles, min(ploidies), max(ploidies))
    flags = (np.asarray(ploidies) + 128 * np.asarray(missing)).astype(np.uint8).tobytes()
    return head + flags + bytes([phased, n_bits]) + np.packbits(bits, bitorder="little").tobytes()


def write(path, variants, samples, compression=1):
    """`variants` are (chromosome, position, rsid, alleles, block)."""
    ids = b"".join(map(_text, samples))
    header = struct.pack("<III4sI", 20, len(variants), len(samples), b"bgen", compression | 2 << 2 | 1 << 31)
    parts = [struct.pack("<I", 28 + len(ids)), header, struct.pack("<II", 8 + len(ids), len(samples)), ids]
    for chromosome, position, rsid, alleles, data in variants:
        parts += [_text(""), _text(rsid), _text(str(chromosome)), struct.pack("<IH", position, len(alleles))]
        if compression:
            data = struct.pack("<I", len(data)) + (zlib.compress if compression == 1 else zstandard.compress)(data)
        parts += [*(_text(allele, "I") for allele in alleles), struct.pack("<I", len(data)), data]
    path.write_bytes(b"".join(parts))
    return path


def random_variant(rng, ploidies, n_alleles, n_bits, phased):
    """A block, and each allele's dosage (scaled to two copies) and chance of being heterozygous."""
    top, numbers, missing = 2**n_bits - 1, [], rng.random(len(ploidies)) < 0.1
    dosages, hets = np.full((2, n_alleles, len(ploidies)), np.nan)
    for i, ploidy in enumerate(ploidies):
        genotypes = sorted(
            combinations_with_replacement(range(n_alleles), 1 if phased else ploidy), key=lambda g: g[::-1]
        )
        counts = np.array([np.bincount(genotype, minlength=n_alleles) for genotype in genotypes])
        drawn = rng.multinomial(top, rng.dirichlet(np.full(len(counts), 0.5)), ploidy if phased else 1)
        numbers += (drawn[:, :-1] * ~missing[i]).ravel().tolist()
        if not missing[i]:
            p = drawn / top
            dosages[:, i] = 2 * (p @ counts).sum(axis=0) / ploidy
            hets[:, i] = 1 - (p @ (counts == 0)).prod(axis=0) - (p @ (counts == counts.max())).prod(axis=0)
    return block(numbers, ploidies, missing, n_alleles, n_bits, phased), dosages, hets


def write_probabilities(path, probabilities, chromosomes, haploid=False):
    """8 bits. `probabilities` [n_variants, n_samples, 3] are of 0, 1 and 2 ALT, in 255ths, or NaN; as `write_bed`."""
    variants, ploidies = [], 2 - np.broadcast_to(haploid, probabilities.shape[:2])
    for j, (chromosome, p, ploidy) in enumerate(zip(chromosomes, probabilities, ploidies, strict=True)):
        numbers = np.rint(255 * np.nan_to_num(p[:, :2]))[np.arange(2) < ploidy[:, None]]
        data = block(numbers, ploidy, np.isnan(p[:, 0]), 2, 8, False)
        variants.append((chromosome, 1000 * (j + 1), f"v{j}", "GA", data))
    return write(path, variants, [f"S{i + 1}" for i in range(probabilities.shape[1])])


def certain(dosages):
    return np.where(np.isnan(dosages)[..., None], np.nan, dosages[..., None] == np.arange(3))
