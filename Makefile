PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint wheel

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# Each file's tests stay in one process, because some share a multi-process job.
test: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(INSTALLED)
	.ci/check-install $(BIN)/python

# An editable install holds a copy of the Hydra presets.
$(INSTALLED): pyproject.toml requirements-dev.txt configs/search_path.py $(wildcard configs/*/*.yaml)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r requirements-dev.txt -e .
	touch $@
