PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint gpu-test

demo: $(READY)
	$(BIN)/gwas-mpi simulate --out demo/cohort --overwrite
	$(BIN)/gwas-mpi run --geno demo/cohort/cohort --pheno demo/cohort/traits.tsv \
		--covar demo/cohort/covariates.tsv --out demo/results --overwrite

test: $(READY)
	$(BIN)/pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs a GPU, and the cuda12 or cuda13 extra in .venv.
gpu-test: $(READY)
	$(BIN)/python benchmarks/gpu.py

$(READY): pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
