"""Gradients through a fit, from the conditions that hold at its optimum, whichever solver found it.

There, the model is f = Σ_i cost_i·pull_i·k(x_i, ·), projected on the centres, and the pulls cancel if it
has an intercept. Each loss says how its pulls respond to a small change (`Loss.linearize`). One linear
solve then turns the gradient with respect to the model into two weights for each row: `score_adjoint`, on the
row's score, and `pull_adjoint`, on its pull. What remains is to differentiate a sum with those weights.
"""
