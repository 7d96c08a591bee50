PYTHON ?= python3
VENV ?= .venv
# scikit-learn-intelex cannot be imported on Python 3.15.
PEERS_PYTHON ?= python3.14
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal --maxprocesses 4
# These two variables pin OpenBLAS to slow kernels on some machines, which would flatter kernax.
TIMED := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m

.PHONY: demo test test-slow test-long lint api peers bench bench-quick bench-wide

demo: $(VENV)/.has-core
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow

test-long: $(VENV)/.has-test
	KERNAX_PROBLEMS=5000 $(PYTEST) tests/test_random_problems.py tests/test_random_learning.py

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: $(VENV)/.has-docs
	$(BIN)/sphinx-build -q -W docs/api build/api

# For example: make bench DATA=~/data CASES="magic ridge-kin40k"
bench: $(VENV)/.has-bench peers
	$(TIMED) benchmarks $(if $(DATA),--data $(DATA)) $(CASES)

bench-quick: $(VENV)/.has-core
	$(TIMED) benchmarks.quick $(CASES)

bench-wide: $(VENV)/.has-bench peers
	$(TIMED) benchmarks.wide $(CASES)

peers: .venv-peers/.has-peers

.venv-peers/.has-peers: pyproject.toml
	$(PEERS_PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --group peers
	touch $@

include gpu.mk

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter-out core,$*),[$*])"
	touch $@
