"""The ways in which a solver holds a function, and their preconditioners."""
