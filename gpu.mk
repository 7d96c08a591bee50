.PHONY: check-gpu check-gpu-interpreted test-gpu bench-gpu

# The CUDA compiler is 1 GB, so it has an environment of its own.
GPU_VENV ?= .venv-gpu
GPU_PYTHON ?= $(GPU_VENV)/bin/python
# Mosaic GPU keeps to the first card that it compiles for, so each card has its own process.
CARDS ?= h100 rtx4090 t4
# pip leaves the byte code to the first import, since most modules are never imported.
CHECK := JAX_PLATFORMS=cpu KERNAX_CACHE=off PYTHONDONTWRITEBYTECODE= \
	$(GPU_PYTHON) -m pytest -q --tb=short -p no:cacheprovider --confcutdir tests/gpu
# Turing has no fused kernels. The longest parts come first, so that two cores finish together.
PARTS := $(CARDS:%=programs-for-%) interpreted $(patsubst %,kernels-for-%,$(filter-out t4,$(CARDS)))

check-gpu: $(GPU_VENV)/.has-check-gpu
	$(MAKE) --no-print-directory --keep-going --jobs 2 --output-sync $(PARTS:%=check-gpu-%)

check-gpu-programs-for-%:
	$(CHECK) --card $* tests/gpu/test_compiled_programs.py

check-gpu-kernels-for-%:
	$(CHECK) --card $* tests/gpu/test_compiled_kernels.py

check-gpu-interpreted:
	$(CHECK) $(patsubst %,tests/gpu/test_%.py,fused_product fused_smo descent runner the_checks)

$(GPU_VENV)/.has-check-gpu: pyproject.toml
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_PYTHON) -m pip install --quiet --no-compile --editable ".[check-gpu]"
	touch $@

# These two install nothing, so they need no network: they run in the Python that has JAX for CUDA.
test-gpu:
	$(PYTHON) -m benchmarks.gpu_tests $(if $(REHEARSE),--rehearse)

bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(if $(REHEARSE),--rehearse) $(if $(DATA),--data $(DATA)) $(CASES)
