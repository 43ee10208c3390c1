PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEMO_INSTALLED := $(VENV)/.installed-demo
# An editable install holds a copy of the Hydra presets.
INSTALL_INPUTS := pyproject.toml requirements-dev.txt configs/search_path.py $(wildcard configs/*/*.yaml)

.PHONY: demo test lint wheel

demo: $(DEMO_INSTALLED)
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

# As constraints, the requirements pin torch and add no package.
$(DEMO_INSTALLED): $(INSTALL_INPUTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c requirements-dev.txt -e .
	touch $@

$(INSTALLED): $(INSTALL_INPUTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r requirements-dev.txt -e .
	touch $@ $(DEMO_INSTALLED)
