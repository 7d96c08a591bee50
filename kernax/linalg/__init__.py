"""Linear algebra: conjugate gradients, and the factorisations that precondition them."""
