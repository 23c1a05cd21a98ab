"""The commands as functions: files in, files out.

Each takes its command's options as keyword arguments (`--test-geno` is `test_geno`); `gwas_mpi.options` lists them.
Bad input raises GwasError. Under a launcher, every rank must make the same call.
"""
