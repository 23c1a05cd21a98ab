"""Genotype formats. `source.py` says what a format provides."""
