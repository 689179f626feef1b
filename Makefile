PYTHON ?= python3
VENV ?= $(if $(TORCH),.cache/venv-$(TORCH),.venv)
BIN := $(VENV)/bin
READY := $(VENV)/.installed

# Without cached bytecode, each of the tests' ranks would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

PYTEST = $(BIN)/python $(PYTEST_WRAPPER) -m pytest --numprocesses 2 --dist loadfile
# The newest release of each older minor one. `MEGATRON=0.19.2 make test` takes that release.
OTHERS = $(shell $(BIN)/python -c 'from tests.support.releases import OTHERS; print(*OTHERS)')

.PHONY: venv demo test recipes test-releases test-all test-npu test-cuda peers bench lint docs lock

venv: $(READY)

$(READY): pyproject.toml setup.py constraints.txt
	@test -x $(BIN)/python || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || { \
		echo "mindspeed_adapter needs Python 3.12 or newer, and '$(PYTHON)' is older or missing."; \
		echo "Install one (for example 'pyenv install 3.12' or 'uv python install 3.12'),"; \
		echo "then run: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	sed '$(if $(TORCH),s/^torch==.*/torch==$(TORCH)/)' constraints.txt > $(VENV)/constraints.txt
	$(BIN)/python -m pip install --quiet --constraint $(VENV)/constraints.txt --editable '.[dev]'
	touch $@

demo: venv
	$(BIN)/python examples/demo.py

test: venv
	$(PYTEST)

# One at a time: each fills two cores, and Ray gives up if it is starved as it starts.
recipes: venv
	$(BIN)/python -m pytest -m recipe

# The releases against each other, the longer end-to-end tests, and then each
# feature once on the other ones.
test-releases: venv
	$(PYTEST) -m '(across or ci) and not slow'
	set -e; for release in $(or $(OTHERS),$(error No release is listed)); do \
		MEGATRON=$$release $(PYTEST) -m releases; done

# Tests with the `across` mark run every release themselves, or need only one.
test-all: venv
	$(PYTEST) -m 'not timed'
	$(BIN)/python -m pytest -m timed
	set -e; for release in $(or $(OTHERS),$(error No release is listed)); do \
		MEGATRON=$$release $(PYTEST) -m 'not timed and not across'; \
		MEGATRON=$$release $(BIN)/python -m pytest -m timed; done

# The whole NPU lane on each chip. `make test-npu TORCH=2.12.0` takes that torch and its torch_npu.
test-npu: venv
	NPU_CHIPS='A2 A5' $(PYTEST) -m '' tests/npu tests/test_recipes.py

# What one GPU can show.
test-cuda: venv
	TEST_PLATFORM=cuda $(BIN)/python -m pytest tests/platforms/test_one_rank.py tests/optim \
		tests/test_parity.py tests/rl/test_offload.py tests/rl/test_trainer.py

# Other projects' published wheels, each in an environment of its own.
peers: venv
	$(PYTEST) -m '' tests/peers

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
