PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Installed only where $(PYTHON) has no torch of its own: that one is the thing under test.
TORCH ?= torch==2.13.0
TORCH_FOLDER := $(shell $(PYTHON) -c "import importlib.util as u, os; s = u.find_spec('torch'); \
	print(os.path.dirname(os.path.dirname(s.origin)) if s and s.origin else '')")
ifneq ($(findstring $(abspath $(VENV))/,$(TORCH_FOLDER)),)
STAMP := $(or $(firstword $(wildcard $(VENV)/torch-*.stamp)),$(VENV)/torch-own.stamp)
else
# Another torch means another stamp, and so a new environment.
STAMP := $(VENV)/torch-$(firstword $(shell echo '$(TORCH_FOLDER) $(TORCH)' | cksum)).stamp
CREATE := $(PYTHON) -m venv --clear $(VENV)
endif

.PHONY: run test lint install dev bench mutants
.DEFAULT_GOAL := run

run: install
	$(BIN)/gpucts run $(ARGS)

test: lint
	$(BIN)/pytest tests -n 2 $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: dev
	@status=0; for script in benchmarks/[a-z]*.py; do echo "== $$script"; $(BIN)/python $$script || status=1; done; \
		exit $$status

mutants: install
	$(BIN)/python mutants/run.py --jobs 2 $(ARGS)

install: $(VENV)/run.stamp

dev: $(VENV)/dev.stamp

$(STAMP):
	$(CREATE)
ifeq ($(TORCH_FOLDER),)
	$(BIN)/pip install --quiet '$(TORCH)'
else
	$(BIN)/python -c "import pathlib, site, sys; pathlib.Path(site.getsitepackages()[0], 'torch-under-test.pth') \
		.write_text(f'import site; site.addsitedir({sys.argv[1]!r})\n' * (sys.argv[1] not in sys.path))" '$(TORCH_FOLDER)'
endif
	touch $@

$(VENV)/run.stamp: $(STAMP) pyproject.toml
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/dev.stamp: $(STAMP) pyproject.toml
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/run.stamp

include tests/rocm/rocm.mk
