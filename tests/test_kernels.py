import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline as ScipySpline
from scipy.spatial.distance import cdist
from scipy.stats import norm
from sklearn.gaussian_process.kernels import Matern as SklearnMatern
from sklearn.metrics import pairwise

import kernax
from kernax import kernels

X, Z = np.split(np.random.default_rng(0).uniform(0.1, 2, size=(65, 4)), [40])
GAMMAS = np.array([0.1, 0.5, 1.0, 2.0])
MEANS = np.array([0.5, 1.5])


def spline(X, Z, gamma, degree):
    basis = ScipySpline.basis_element(np.arange(degree + 2) - (degree + 1) / 2, extrapolate=False)
    return np.prod(np.nan_to_num(basis(gamma * (X[:, None] - Z))) / basis(0), axis=2)


def likelihood(X):
    return norm.pdf(X[:, :1], MEANS)


CASES = {
    "linear": (kernels.Linear(), pairwise.linear_kernel(X, Z)),
    "poly": (kernels.Polynomial(0.3, 4, 0.5), pairwise.polynomial_kernel(X, Z, 4, 0.3, 0.5)),
    "poly-fraction": (kernels.Polynomial(0.3, 1.5, 1), pairwise.polynomial_kernel(X, Z, 1.5, 0.3, 1)),
    "sigmoid": (kernels.Sigmoid(0.1, -1.0), pairwise.sigmoid_kernel(X, Z, 0.1, -1)),
    "cosine": (kernels.Cosine(), pairwise.cosine_similarity(X, Z)),
    "rbf": (kernels.RBF(0.7), pairwise.rbf_kernel(X, Z, 0.7)),
    "rbf-vector": (kernels.RBF(GAMMAS), np.exp(-cdist(X, Z, "sqeuclidean", w=GAMMAS))),
    "exponential": (kernels.Exponential(0.7), np.exp(-0.7 * cdist(X, Z))),
    "exponential-vector": (kernels.Exponential(GAMMAS), np.exp(-cdist(X * GAMMAS, Z * GAMMAS))),
    "laplacian": (kernels.Laplacian(0.7), pairwise.laplacian_kernel(X, Z, 0.7)),
    "matern-1.5": (kernels.Matern(0.5), SklearnMatern(2.0, nu=1.5)(X, Z)),
    "matern-2.5": (kernels.Matern(GAMMAS.tolist(), nu=2.5), SklearnMatern(1 / GAMMAS, nu=2.5)(X, Z)),
    "bspline-1": (kernels.BSpline(0.7, degree=1), spline(X, Z, 0.7, 1)),
    "bspline-5": (kernels.BSpline(GAMMAS, degree=5), spline(X, Z, GAMMAS, 5)),
    "chi2": (kernels.Chi2(0.7), pairwise.chi2_kernel(X, Z, 0.7)),
    "additive-chi2": (kernels.AdditiveChi2(), pairwise.additive_chi2_kernel(X, Z)),
    "conditional": (
        kernels.ConditionalExpectation(
            lambda X: jax.scipy.stats.norm.logpdf(X[:, :1], MEANS), np.array([0.3, 0.7])
        ),
        likelihood(X) * [0.3, 0.7] @ likelihood(Z).T,
    ),
    "algebra": (
        np.float64(2) * kernels.RBF(0.7).on([0, 2]) * kernels.Linear().on(3) + kernels.Laplacian(1) * 0.5,
        2 * pairwise.rbf_kernel(X[:, ::2], Z[:, ::2], 0.7) * np.outer(X[:, 3], Z[:, 3])
        + pairwise.laplacian_kernel(X, Z, 1) / 2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gram_matches_an_independent_formula(name, float64):
    kernel, expected = CASES[name]
    assert_allclose(kernax.gram(kernel, X, Z), expected, rtol=1e-10, atol=1e-12)
    assert_allclose(jax.jit(kernel.diagonal)(X), np.diag(kernax.gram(kernel, X)), rtol=1e-10, atol=1e-12)
    if kernel.has_product_form:
        from_products = kernel.from_products(X @ Z.T, (X**2).sum(1)[:, None], (Z**2).sum(1))
        assert_allclose(from_products, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("n_features", [1, 7, 37])
def test_padding_features_changes_nothing(n_features, float64):
    A, B = np.random.default_rng(0).uniform(size=(2, 20, n_features))
    for kernel, expected in [
        (kernels.Laplacian(0.1), pairwise.laplacian_kernel(A, B, 0.1)),
        (kernels.Chi2(0.1), pairwise.chi2_kernel(A, B, 0.1)),
        (kernels.BSpline(0.3), spline(A, B, 0.3, 3)),
        (kernels.RBF(0.1), pairwise.rbf_kernel(A, B, 0.1)),
    ]:
        assert_allclose(kernel(A, B), expected, rtol=1e-10)


@given(st.integers(1, 700), st.integers(1, 700), st.sampled_from([(), (3,)]))
def test_matvec_is_the_dense_product(n_rows, n_columns, extra):
    rng = np.random.default_rng(n_rows)
    A = rng.normal(size=(n_rows, 2))
    B = rng.normal(size=(n_columns, 2))
    V = rng.normal(size=(n_columns, *extra))
    assert_allclose(kernax.matvec(kernels.RBF(0.5), A, B, V), pairwise.rbf_kernel(A, B, 0.5) @ V, atol=1e-4)


@pytest.mark.slow
def test_matvec_over_many_tiles_holds_only_a_few():
    rng = np.random.default_rng(1)
    A, v = rng.normal(size=(5000, 3)).astype(np.float32), rng.normal(size=5000).astype(np.float32)

    def total(gamma, A):
        return kernax.matvec(kernels.RBF(gamma), A, A, v) @ v

    K = pairwise.rbf_kernel(A.astype(float), gamma=0.5)
    value, slope = jax.value_and_grad(total)(0.5, A)
    assert_allclose([value, slope], [v @ K @ v, v @ (K * np.log(K + 1e-300) / 0.5) @ v], rtol=1e-3)
    program = jax.jit(jax.grad(total, (0, 1))).lower(0.5, A).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 5000**2 / 2


@pytest.mark.parametrize("kernel", [kernels.RBF(), kernels.Matern(), kernels.Exponential() * kernels.RBF()])
@pytest.mark.parametrize(("shift", "dtype"), [(1e9, np.float64), (1e4, np.float32)])
def test_distant_data_loses_no_digits(kernel, shift, dtype):
    grid = np.round(X * 8) / 8
    assert_allclose(kernax.gram(kernel, (grid + shift).astype(dtype)), kernax.gram(kernel, grid), atol=1e-5)


@pytest.mark.parametrize("n_features", [2, 40])
@pytest.mark.parametrize("kind", [kernels.Exponential, kernels.Matern])
def test_zero_distance_has_value_one_and_the_right_gradient(kind, n_features):
    A = np.repeat(np.random.default_rng(2).normal(size=(5, n_features)), 2, axis=0)
    assert_allclose(np.diag(kernax.gram(kind(0.3), A), 1)[::2], 1, atol=1e-5)

    def total(gamma, A):
        return kernax.gram(kind(gamma), A).sum()

    by_gamma, by_rows = jax.grad(total, (0, 1))(0.3, A)
    assert np.isfinite(by_rows).all()
    assert_allclose(by_gamma, (total(0.301, A) - total(0.299, A)) / 0.002, rtol=5e-3)


@pytest.mark.parametrize("n_centers", [1, 25])  # the two ways of forming a block
@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [
        (kernels.RBF(GAMMAS), 2 * GAMMAS),
        (kernels.Matern(GAMMAS, nu=1.5), 3 * GAMMAS**2),
        (kernels.Matern(GAMMAS, nu=2.5), 5 / 3 * GAMMAS**2),
        (kernels.BSpline(GAMMAS), 3 * GAMMAS**2),
    ],
)
def test_second_derivatives_at_the_centres(kernel, curvature, n_centers):
    centers = Z[:n_centers]
    hessian = jax.hessian(lambda x, own: kernel(x[None], centers)[0] @ own)
    found = jax.jit(jax.vmap(hessian))(centers, np.eye(n_centers))
    assert_allclose(found, np.broadcast_to(-np.diag(curvature), found.shape), rtol=0.01, atol=1e-3)


def test_user_kernel_on_pytree_rows_never_sees_padding():
    class Labelled(kernels.Kernel):
        bonus: float

        def __call__(self, X, Z):
            unit_x, unit_z = (
                rows["x"] / jnp.linalg.norm(rows["x"], axis=1, keepdims=True) for rows in (X, Z)
            )
            return unit_x @ unit_z.T + self.bonus * (X["tag"][:, None] == Z["tag"])

    tags = np.arange(40) % 3
    rows = {"x": X, "tag": tags}
    expected = (pairwise.cosine_similarity(X) + 2 * (tags[:, None] == tags)).sum(1)
    assert_allclose(kernax.matvec(Labelled(2.0), rows, rows, np.ones(40)), expected, rtol=1e-5)


def test_kernels_with_the_same_fields_never_share_a_program():
    assert jax.tree.structure(kernels.RBF(1.0)) != jax.tree.structure(kernels.Laplacian(1.0))


def test_gram_maps_over_gamma():
    stack = jax.jit(jax.vmap(lambda gamma: kernax.gram(kernels.RBF(gamma), X, Z)))(GAMMAS)
    assert_allclose(stack, [pairwise.rbf_kernel(X, Z, gamma) for gamma in GAMMAS], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernax.gram(kernels.RBF(-1.0), X), "gamma must be finite and at least 0, but is -1"),
        (lambda: kernax.gram(kernels.RBF(GAMMAS[:3]), X), r"shape \(3,\), but X has 4 features"),
        (lambda: kernax.gram(kernels.RBF(), X, Z[:, :3]), r"shape \(4,\), but .* \(3,\)"),
        (lambda: kernax.gram(kernels.RBF(), X[:, 0]), "2-D array"),
        (lambda: kernax.gram(kernels.RBF(), X * np.nan), "finite numbers .* nan"),
        (lambda: kernax.gram(kernels.Chi2(), -X), "χ² kernel, X must be"),
        (lambda: kernax.gram(-1 * kernels.RBF(), X), "multiplier"),
        (lambda: kernax.gram(kernels.RBF().on([4]), X), "X has 4 features"),
        (lambda: kernax.matvec(kernels.RBF(), X, Z, np.ones(40)), "Z's 25 rows"),
        (lambda: kernels.Matern(nu=0.5), "Exponential"),
        (lambda: kernels.BSpline(degree=2), "odd"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ["rbf", "exponential", "bspline-1", "matern-2.5", "poly", "algebra"])
def test_mercer_kernels_pass(name):
    report = kernax.check_mercer(CASES[name][0], X)
    assert report
    assert (report.min_spectrum is None) == (name in ("poly", "algebra"))


def test_each_mercer_test_catches_its_own_violation():
    class Box(kernels.Kernel):
        def __call__(self, X, Z):
            return jnp.all(jnp.abs(X[:, None] - Z) < 0.5, axis=2) * 1.0

    class Lopsided(kernels.Kernel):
        def __call__(self, X, Z):
            return X @ Z.T + X[:, :1] - Z[:, 0]

    # Rows this far apart have the identity as their Gram matrix, so only the transform can tell.
    box = kernax.check_mercer(Box(), np.arange(10.0)[:, None])
    assert not box and box.min_eigenvalue == 1 and box.min_spectrum < -0.1
    assert kernax.check_mercer(kernels.Sigmoid(1.0, -1.0), X).min_eigenvalue < -1e-3
    assert kernax.check_mercer(Lopsided(), X).asymmetry > 0.1
