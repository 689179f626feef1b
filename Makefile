PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: venv demo test recipes bench lint docs lock

venv: $(READY)

$(READY): pyproject.toml setup.py constraints.txt
	@test -x $(BIN)/python || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || { \
		echo "mindspeed_adapter needs Python 3.12 or newer, and '$(PYTHON)' is older or missing."; \
		echo "Install one (for example 'pyenv install 3.12' or 'uv python install 3.12'),"; \
		echo "then run: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: venv
	$(BIN)/python examples/demo.py

test: venv
	$(BIN)/python $(PYTEST_WRAPPER) -m pytest --numprocesses 2 --dist loadfile

recipes: venv
	$(BIN)/python -m pytest -m recipe

bench: venv
	$(BIN)/python -m benchmarks

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: venv
	$(BIN)/python -m ci.docs

lock: venv
	$(BIN)/python -m ci.lock
