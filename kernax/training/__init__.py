"""From a task to coefficients: the choice of centres, solver, basis and precision."""
