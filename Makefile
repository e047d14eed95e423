# ONNX Runtime has no build for a later Python than that of .python-version.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test lint pytest

demo: .venv/installed
	$(BIN)/rnnkit demo

# mypy takes over a minute on one core, so it runs beside the tests.
test: .venv/installed-dev
	$(MAKE) -j 2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: .venv/installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
