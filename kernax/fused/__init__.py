"""Pallas kernels for NVIDIA GPUs. Each computes what plain XLA does elsewhere, from the same formulas."""
