"""The linear system behind a gradient, when every row is a centre.

With the loss's Hessian written SSᵀ, it finds g = S·x and β such that

    x + Sᵀ(K·g + β) = Sᵀ·coef_bar,    Σ_i g_i = intercept_bar.

Only the rows where S is not zero take part. For a support vector machine, those are the free ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from kernax._runtime.arrays import Array, bucket, namespace, on_host, pad, ratio, take
from kernax._runtime.compiling import compiled, is_traced
from kernax._runtime.progress import Progress
from kernax._runtime.pytree import PyTree, static
from kernax.linalg.cg import ConjugateGradients
from kernax.linalg.cholesky import Cholesky
from kernax.linalg.curvature import HessianRoot
from kernax.matrices.buffers import movable
from kernax.matrices.matrix import KernelMatrix, Selection
from kernax.solvers.driver import run

# This many rows are factored exactly. A trace cannot see how many are free, and pays for them all.
LEADING_ROWS, TRACED_LEADING_ROWS = 4608, 2304
MAX_ITER = 1000


class Adjoint(NamedTuple):
    score_adjoint: Array
    """g."""
    shift: Array
    """β."""
    converged: Array


class _System(PyTree):
    """x ↦ x + SᵀKS·x, among the x that leave each column's sum unchanged."""

    matrix: KernelMatrix
    root: HessianRoot
    sum_inverse: Array
    """The pseudo-inverse of Σ_i S_i·S_iᵀ, or zeros without an intercept."""

    def with_sums(self, sums: Array) -> Array:
        """The least x for which S·x adds up to `sums`."""
        return self.root.transposed(self.sum_inverse @ sums)

    def project(self, x: Array) -> Array:
        return self.root.project(x) - self.with_sums(self.root(x).sum(0))

    def unprojected(self, x: Array) -> Array:
        return self.root.system(self.matrix, x)

    def __call__(self, x: Array) -> Array:
        return self.project(self.unprojected(x))


class _LeadingInverse(PyTree):
    """Block elimination that is exact on the leading rows, and takes the remainder to be diagonal."""

    system: _System
    factors: Cholesky
    """With a leading axis over the columns of the root."""
    diagonal: Array
    n_leading: int = static()

    def __call__(self, x: Array) -> Array:
        matrix, scale, n_leading = self.system.matrix, self.system.root.scale, self.n_leading

        def solve(V: Array) -> Array:
            columns = V.T.reshape(scale.shape[1], -1, n_leading).swapaxes(1, 2)
            solved = lax.map(lambda pair: pair[0](pair[1]), (self.factors, columns))
            solved = solved.swapaxes(1, 2).reshape(-1, n_leading).T
            # An indefinite kernel may have no factor, and then the iteration goes without.
            return jnp.where(jnp.isfinite(solved).all(0), solved, V)

        solved = solve(x[:n_leading])
        if len(x) == n_leading:
            return self.system.project(solved)
        n_rest = jnp.maximum(matrix.n_rows - n_leading, 0)
        leading = Selection(matrix.rows.index[:n_leading], jnp.where(n_rest > 0, n_leading, 0))
        rest, (first, later) = Selection(matrix.rows.index[n_leading:], n_rest), jnp.split(scale, [n_leading])
        remainder = (x[n_leading:] - later * matrix.product(first * solved, rest, leading)) / self.diagonal
        solved -= solve(first * matrix.product(later * remainder, leading, rest))
        return self.system.project(jnp.vstack([solved, remainder]))


def solve_adjoint(
    matrix: KernelMatrix,
    root: HessianRoot,
    coef_bar: Array,
    intercept_bar: Array,
    *,
    fit_intercept: bool,
    is_joint: bool,
    tol: float,
    budget: int,
) -> Adjoint:
    """`root` and `coef_bar` are padded like the matrix. A `root` of one column serves every column."""
    xp, is_free = namespace(root), root.scale.any(1)
    length, n_leading = len(is_free), TRACED_LEADING_ROWS
    if not is_traced(matrix, root):
        # Each length compiles a program, so small ones are far apart.
        count = int(is_free.sum())
        length = min(next((n for n in (288, 1152) if count <= n), bucket(count)), length)
        n_leading = LEADING_ROWS
    while n_leading > 72 and (root.scale.shape[1] + 4) * 8 * n_leading**2 > budget / 2:
        n_leading //= 2
    order, size = xp.argsort(~is_free, stable=True), xp.maximum(is_free.sum(), 1)
    rows, root, coef_bar = take((movable(matrix.X, matrix.hardware), root, coef_bar), order[:length])
    matrix = matrix.replace(X=rows, Z=rows, n_rows=size, n_columns=size)
    found = on_host(
        _solve(matrix, root, coef_bar, intercept_bar, fit_intercept, tol, min(length, n_leading), is_joint)
    )
    return found._replace(score_adjoint=take(pad(found.score_adjoint, len(order)), xp.argsort(order)))


@compiled("n_leading", "is_joint")
def _solve(
    matrix: KernelMatrix,
    root: HessianRoot,
    coef_bar: Array,
    intercept_bar: Array,
    fit_intercept: Array,
    tol: Array,
    n_leading: int,
    is_joint: bool,
) -> Adjoint:
    totals = jnp.broadcast_to(jnp.sum(root.scale**2, 0), intercept_bar.shape)
    if is_joint:
        along = root.scale * root.v
        sum_inverse = jnp.linalg.pinv(
            jnp.diag(totals) - along.T @ along, hermitian=True, rtol=1e3 * jnp.finfo(totals.dtype).eps
        )
    else:
        sum_inverse = jnp.diag(ratio(1, totals))
    system = _System(matrix, root, fit_intercept * sum_inverse)

    def factor(scale: Array) -> tuple[Cholesky, Array]:
        def block(rows: Array, columns: Array) -> Array:
            values = matrix.block(matrix.rows.index[rows], matrix.rows.index[columns])
            return (rows[:, None] == columns) + scale[rows, None] * values * scale[columns]

        found = Cholesky.from_blocks(block, n_leading, jnp.minimum(matrix.n_rows, n_leading))
        # The last pivots show how much of a row the leading ones leave unexplained.
        pivots = jnp.diag(found.tiles[-1]) ** -2
        last = scale[n_leading - len(pivots) :]
        return found, jnp.maximum(ratio(jnp.sum(pivots - 1), jnp.sum(last**2)), 0)

    factors, unexplained = lax.map(factor, root.scale[:n_leading].T)
    inverse = _LeadingInverse(system, factors, 1 + root.scale[n_leading:] ** 2 * unexplained, n_leading)

    start, target = system.with_sums(intercept_bar), root.transposed(coef_bar)
    rhs = target - system.unprojected(start)
    reference = jnp.linalg.norm(rhs, axis=None if is_joint else 0)
    solver = ConjugateGradients(system, inverse, reference, tol, MAX_ITER, is_joint)
    state = run(solver, solver.start(system.project(rhs)), Progress(False))
    x = start + state.solution
    shift = system.sum_inverse @ root(target - system.unprojected(x)).sum(0)
    return Adjoint(root(x), shift, state.status.gap <= tol)
