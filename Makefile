# The targets set up what they need in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MATRIX ?= 2.11.0 2.13.0 2.14.1 2.16.0
BIN := $(VENV)/bin

# Bytecode is written as modules are first used, which halves the time of an install.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint seams thorough matrix gpu install

demo: $(VENV)/.installed
	$(BIN)/fxgraft demo $(ARGS)

test: install
	$(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

seams: install
	$(BIN)/pytest -q -n 2 -m seam $(ARGS)

thorough: install
	$(BIN)/pytest -q -n 2 --dist worksteal --thorough $(ARGS)

# Every version runs, even after one has failed.
matrix:
	@failed=; for version in $(MATRIX); do \
		$(MAKE) test VENV=.venv-$$version TORCH=torch==$$version || failed="$$failed $$version"; \
	done; test -z "$$failed" || { echo "The tests fail on torch$$failed"; exit 1; }

# The one target that installs nothing: it uses the torch that the machine has.
gpu:
	$(PYTHON) benchmarks/gpu.py

install: $(VENV)/.installed-dev

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)" numpy --editable ".[hf]"
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) "$(TORCH)" --editable ".[dev]"
	touch $@
