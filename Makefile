# The interpreter whose torch `make run` tests. Nothing is installed there: gpucts lives in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# For the project's own tests, and for `make run` where $(PYTHON) has no torch.
TORCH ?= torch==2.13.0
HAS_TORCH := $(shell '$(PYTHON)' -B -c "import importlib.util as u; print('yes' * bool(u.find_spec('torch')))")
OWN_TORCH := $(VENV)/torch-$(firstword $(shell echo '$(TORCH)' | cksum)).stamp

.PHONY: run test lint install dev bench bench-parts mutants docs
.DEFAULT_GOAL := run

run: install
	$(BIN)/gpucts run $(if $(HAS_TORCH),--python='$(PYTHON)') $(ARGS)

test: lint
	$(BIN)/pytest tests -n 2 --dist worksteal $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: dev
	$(BIN)/python scripts/generate_docs.py

bench: install
	$(BIN)/python benchmarks/commands $(if $(HAS_TORCH),--python='$(PYTHON)') $(ARGS)

bench-parts: dev
	@status=0; for script in benchmarks/[a-z]*.py; do echo "== $$script"; $(BIN)/python $$script || status=1; done; \
		exit $$status

mutants: install
	$(BIN)/python mutants/run.py --jobs 2 $(if $(HAS_TORCH),--extra=--python='$(PYTHON)') $(ARGS)

install: $(VENV)/run.stamp $(if $(HAS_TORCH),,$(OWN_TORCH))

dev: $(VENV)/dev.stamp $(OWN_TORCH)

$(BIN)/pip:
	'$(PYTHON)' -B -m venv $(VENV)

$(OWN_TORCH): | $(BIN)/pip
	rm -f $(VENV)/torch-*.stamp
	$(BIN)/pip install --quiet '$(TORCH)'
	touch $@

$(VENV)/run.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/run.stamp

include tests/rocm/rocm.mk
include scripts/versions.mk
include tests/cuda/cuda.mk
