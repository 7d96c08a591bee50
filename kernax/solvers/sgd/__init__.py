"""Stochastic subgradient descent on ½‖f‖² + Σ_i cost_i·loss(y_i, f(x_i)).

Three things make it fast, and free of settings:

- Each row remembers its last subgradient, and a step uses only the change, so the noise dies out.
- That subgradient is of the loss smoothed around the remembered one, so kinks do not make it jump.
- Steps are preconditioned, which fixes their safe length.

Together they are the stochastic primal-dual method of Chambolle, Ehrhardt, Richtárik and Schönlieb
(2018). The remembered subgradients also bound the optimum from below, and the solver stops when the
objective is within `tol` of that bound.
"""
