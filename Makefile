PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test quick lint gpu-test

demo: $(READY)
	$(BIN)/gwas-mpi demo --out demo --overwrite

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal $(PYTEST_OPTIONS)

# For use between commits.
quick: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow' $(PYTEST_OPTIONS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs a GPU, and the cuda12 or cuda13 extra in .venv.
gpu-test: $(READY)
	status=0; for run in correct kernels jobs; do \
	  $(BIN)/python benchmarks/gpu.py $$run --out gpu-results || status=1; \
	done; exit $$status

$(READY): pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
