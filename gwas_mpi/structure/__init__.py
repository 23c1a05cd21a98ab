"""Ancestry, relatives and LD, found from the genotypes."""
