PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BORROWED := tests/test_scikit_learns_own.py

.PHONY: demo test test-scikit-learn test-gpu lint bench bench-gpu

demo: $(VENV)/.has-core
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal --maxprocesses 4 --ignore $(BORROWED)

test-scikit-learn: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n 2 $(BORROWED)

# The GPU targets install nothing, so they need no network: they run in the Python that has JAX for CUDA.
test-gpu:
	$(PYTHON) -c "import jax; print(jax.devices('gpu'))"
	KERNAX_FUSED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false timeout 480 $(PYTHON) -m pytest -q -n 8 \
		$(addprefix tests/test_,fused.py devices.py svm.py sgd.py ridge.py functional.py)

bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(if $(DATA),--data $(DATA)) $(CASES)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For example: make bench DATA=~/data CASES="magic ridge-kin40k"
bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(if $(DATA),--data $(DATA)) $(CASES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter-out core,$*),[$*])"
	touch $@
