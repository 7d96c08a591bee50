.PHONY: test-gpu bench-gpu

# The GPU targets install nothing, so they need no network: they run in the Python that has JAX for CUDA.
test-gpu:
	$(PYTHON) -c "import jax; print(jax.devices('gpu'))"
	KERNAX_FUSED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false timeout 480 $(PYTHON) -m pytest -q -n 8 -m "not slow" \
		$(addprefix tests/test_,fused.py devices.py svm.py sgd.py ridge.py functional.py gradients.py)

bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(if $(DATA),--data $(DATA)) $(CASES)
