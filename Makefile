# Every target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MATRIX ?= 2.11.0 2.13.0 2.14.1 2.16.0
BIN := $(VENV)/bin

.PHONY: demo test lint matrix

demo: $(VENV)/.installed
	$(BIN)/fxgraft demo $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every version runs, even after one has failed.
matrix:
	@failed=; for version in $(MATRIX); do \
		$(MAKE) test VENV=.venv-$$version TORCH=torch==$$version || failed="$$failed $$version"; \
	done; test -z "$$failed" || { echo "The tests fail on torch$$failed"; exit 1; }

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" numpy --editable ".[hf]"
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
