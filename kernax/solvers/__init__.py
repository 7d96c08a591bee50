"""Solvers. Each is a state and a bounded step, and `driver` runs them all."""
