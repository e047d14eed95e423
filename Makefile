# ONNX Runtime has no build for a later Python than that of .python-version.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

# The development tools are installed without bytecode. Python compiles the few modules that are used, and must keep
# the result, or each process that a test starts would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest

demo: .venv/installed
	$(BIN)/rnnkit demo

# mypy takes most of a minute on one core, so it runs beside the tests.
test: .venv/installed-dev
	$(MAKE) -j 2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(MYPY_FLAGS)
	$(BIN)/lint-imports --no-logo

pytest: .venv/installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python tools/install.py -q --compile -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python tools/install.py -q --no-compile -e ".[dev]"
	touch .venv/installed $@
