"""Seeded random problems, judged by their optimality conditions, by LIBSVM and by dense solves.

Set KERNAX_PROBLEMS for the long mode: `make test-long` tries 5,000.
"""

import functools
import itertools
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import LOSSES
from scipy import sparse
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.metrics.pairwise import pairwise_kernels

import kernax

N_PROBLEMS = int(os.environ.get("KERNAX_PROBLEMS", "24"))
KINDS = ["SVC", "SVR", "KernelRidge", "NuSVC", "NuSVR", "OneClassSVM", "KernelClassifier", "KernelRegressor"]
# The first problems share their shapes, so that the short mode compiles little.
N_PLAIN = 24
# These reach faults of rounding: a variable paired with itself, and long float32 sums of one sign.
TELLING_SEEDS = {1849, 2020, 2785}


class Problem:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.kind, is_plain = KINDS[seed % 8], seed < N_PLAIN
        is_stochastic, is_large = seed % 8 >= 6, not is_plain and seed % 101 == 0
        n = (
            random.integers(1800, 2300)
            if is_large
            else random.integers(80, 140)
            if is_plain or is_stochastic
            else random.integers(12, 280)
        )
        d = 3 if is_plain or is_stochastic or is_large else random.choice([1, 3, 12])
        scale, self.unit = 10 ** random.uniform(-3, 3), 10 ** random.uniform(-1, 1)
        X = random.normal(size=(n, d)) * (random.random((n, d)) < 0.9)
        signal = np.sin(2 * X[:, 0]) + X[:, -1] / 2 + random.uniform(0.1, 1) * random.normal(size=n)
        n_classes = 3 if self.kind in ("SVC", "NuSVC") and not is_plain and random.random() < 0.3 else 2
        has_classes = self.kind in ("SVC", "NuSVC", "KernelClassifier")
        self.X = scale * X
        self.y = np.argsort(np.argsort(signal)) * n_classes // n if has_classes else self.unit * signal
        self.weights = random.integers(1, 4, n).astype(float) if random.random() < 0.5 else np.ones(n)
        kernel = (
            "rbf" if is_plain or is_large else random.choice(["rbf", "rbf", "laplacian", "poly", "linear"])
        )
        self.kernel = {
            "kernel": str(kernel),
            "gamma": 10 ** random.uniform(-1.5, 0.5) / d / scale ** (2 - (kernel == "laplacian")),
            "coef0": 1,
        }
        if kernel == "linear":
            self.X = X
        self.C = 10 ** random.uniform(-2, 2)
        self.nu = random.uniform(0.05, 0.95) if self.kind != "NuSVC" else random.uniform(0.3, 0.5)
        self.model = getattr(kernax, self.kind)(**self.kernel)
        wanted = {
            "C": self.C,
            "alpha": 1 / self.C,
            "nu": self.nu,
            "epsilon": 0.1,
            "random_state": 0,
            "decision_function_shape": "ovo",
        }
        self.options = {name: value for name, value in wanted.items() if name in self.model.get_params()}
        self.model.set_params(**self.options)
        if is_stochastic:
            self.model.set_params(n_centers="all")

    @functools.cached_property
    def K(self):
        parameters = {"gamma": self.kernel["gamma"], "coef0": 1, "degree": 3}
        return pairwise_kernels(self.X, metric=self.kernel["kernel"], filter_params=True, **parameters)

    @property
    def shape(self):
        """Problems of one shape share their compiled programs, so they are run together."""
        return self.X.shape[1], self.kernel["kernel"], self.kind, len(self.y)

    def scores(self, model, X):
        return getattr(model, "decision_function", model.predict)(X)


def dual_parts(problem, model):
    """For each binary problem: its rows, their coefficients and targets, and its intercept."""
    coef = np.zeros((len(model.dual_coef_), len(problem.y)))
    coef[:, model.support_] = model.dual_coef_
    if not is_classifier(model):
        yield (
            np.arange(len(problem.y)),
            coef[0],
            problem.y * (problem.kind != "OneClassSVM"),
            model.intercept_[0],
        )
        return
    for number, (first, second) in enumerate(itertools.combinations(model.classes_, 2)):
        rows = np.flatnonzero(np.isin(problem.y, (first, second)))
        flip = -1 if len(model.classes_) == 2 else 1
        is_first = problem.y[rows] == first
        yield (
            rows,
            flip * coef[np.where(is_first, second - 1, first), rows],
            2.0 * is_first - 1,
            flip * model.intercept_[number],
        )


def check_svm(problem, model):
    options = {name: value for name, value in problem.options.items() if name != "random_state"}
    theirs = getattr(svm, problem.kind)(kernel="precomputed", max_iter=10**6, **options).fit(
        problem.K, problem.y, problem.weights
    )
    for (rows, a, y, b), (_, other, _, _) in zip(
        dual_parts(problem, model), dual_parts(problem, theirs), strict=True
    ):
        K, weights = problem.K[np.ix_(rows, rows)], problem.weights[rows]
        residual = y - K @ a - b
        epsilon = 0.1 * (problem.kind == "SVR")
        tol = 1.05e-3
        upper = problem.C * weights
        if problem.kind == "NuSVC":  # it is the C-SVC whose C makes the coefficients add up as ν says
            C = np.abs(a).sum() / (problem.nu * weights.sum())
            other = other * np.abs(a).sum() / np.abs(other).sum()
            upper, tol = C * weights, min(tol * C, 0.0105 if C < 1e3 else 0.105)
        elif problem.kind == "OneClassSVM":
            upper, tol = weights, 2 * tol
        elif problem.kind == "NuSVR":
            is_inside = np.abs(a) < upper * (1 - 1e-9)
            epsilon = np.abs(residual[is_inside]).max(initial=0)
            assert np.abs(a).sum() <= problem.nu * upper.sum() * (1 + 1e-9)
            tol *= 2
        lower = 0 * upper if problem.kind == "OneClassSVM" else -upper
        if is_classifier(model):
            lower, upper = lower * (y < 0), upper * (y > 0)
        margin = 1e-9 * np.abs(a).max(initial=0)
        assert np.all((lower - margin <= a) & (a <= upper + margin))
        assert_allclose(
            a.sum(), problem.nu * weights.sum() * (problem.kind == "OneClassSVM"), atol=100 * margin
        )
        assert np.all((residual - np.where(a >= -margin, epsilon, -epsilon))[a < upper - margin] <= tol)
        assert np.all((residual - np.where(a > margin, epsilon, -epsilon))[a > lower + margin] >= -tol)
        values = [y @ c - epsilon * np.abs(c).sum() - c @ K @ c / 2 for c in (a, other)]
        assert values[0] >= values[1] - tol * np.abs(a - other).sum() - 1e-9 * abs(values[1])


def check_no_margin(problem, model):
    """Some pair has feasible coefficients whose function is within `tol` of zero, as its optimum must be."""
    sizes = []
    for rows, a, y, _ in dual_parts(problem, model):
        weights = problem.weights[rows]
        a = a * problem.nu * weights.sum() / np.abs(a).sum()
        assert np.all((a * y >= 0) & (a * y <= weights * (1 + 1e-9)))
        assert abs(a.sum()) < 1e-9 * np.abs(a).sum()
        sizes.append(a @ problem.K[np.ix_(rows, rows)] @ a / np.abs(a).sum())
    assert min(sizes) < 1e-3


def check_stochastic(problem, model):
    is_hinge = problem.kind == "KernelClassifier"
    theirs = (svm.SVC if is_hinge else svm.SVR)(kernel="precomputed", C=problem.C, max_iter=10**6).fit(
        problem.K, problem.y, problem.weights
    )
    loss = LOSSES["hinge" if is_hinge else "epsilon_insensitive"]
    y = 2 * problem.y - 1 if is_hinge else problem.y
    a, rows = theirs.dual_coef_[0], theirs.support_
    best = a @ problem.K[np.ix_(rows, rows)] @ a / 2 + problem.C * problem.weights @ loss(
        y, problem.scores(theirs, problem.K)
    )
    norm = (
        np.sum(model.coef_**2)
        if problem.kernel["kernel"] == "linear"
        else model.dual_coef_ @ problem.K @ model.dual_coef_
    )
    reached = norm / 2 + problem.C * problem.weights @ loss(y, problem.scores(model, problem.X))
    assert reached <= 1.01 * best + 1e-12
    assert_allclose(model.objective_, reached, rtol=1e-3, atol=1e-12)


def check_an_invariance(problem, model):
    X, y, weights, other = problem.X, problem.y, problem.weights, clone(model)
    # Above 1,152 rows kernel values are float32.
    expected, new, tolerance = problem.scores(model, X), X, 1e-7 if len(y) <= 1152 else 1e-3
    change = problem.random.choice(["order", "repeats", "sparse", "labels", "budget", "batch", "shift"])
    if change == "order":
        order = problem.random.permutation(len(y))
        X, y, weights = X[order], y[order], weights[order]
    elif change == "repeats":
        X, y, weights = np.repeat(X, weights.astype(int), axis=0), np.repeat(y, weights.astype(int)), None
    elif change == "sparse":
        X = new = sparse.csr_array(X)
    elif change == "labels" and is_classifier(model):
        y = np.array(["a", "b", "c"])[y]
    elif change == "budget":
        other.set_params(memory_budget=40)
        tolerance = 1e-3 * problem.unit if problem.kind == "KernelRidge" else tolerance
    elif change == "batch":
        new, expected, tolerance = X[:1], expected[:1], 1e-3 * problem.unit
    elif (
        change == "shift"
        and problem.kernel["kernel"] in ("rbf", "laplacian")
        and problem.kind in ("SVC", "SVR", "KernelRidge")
    ):
        X = new = X + 1e3 * np.abs(X).max()
        tolerance = 0.03 * problem.unit
    if problem.kind == "NuSVC":  # rounding changes its path, and it divides its tolerance by its margin
        tolerance = max(tolerance, min(1e-3 * np.max(np.abs(model.dual_coef_)), 0.2))
    other.fit(X, y, sample_weight=weights)
    # Any change in rounding sends stochastic steps along another path.
    if hasattr(other, "objective_") and (change in ("budget", "shift") or len(problem.y) > 1152):
        assert_allclose(other.objective_, model.objective_, rtol=0.01)
    else:
        assert_allclose(
            problem.scores(other, new),
            expected,
            atol=tolerance * max(np.abs(expected).max(), 1),
            err_msg=change,
        )


@pytest.mark.filterwarnings("ignore:Solver terminated early", "ignore:NuSVC found no margin")
@pytest.mark.parametrize(
    "seed", sorted({*range(N_PROBLEMS), *TELLING_SEEDS}, key=lambda seed: Problem(seed).shape)
)
def test_random_problem(seed):
    problem = Problem(seed)
    model = problem.model.fit(problem.X, problem.y, sample_weight=problem.weights)
    if problem.kind == "NuSVC" and not model.converged_:
        check_no_margin(problem, model)
        return
    assert model.converged_
    if problem.kind == "KernelRidge":
        expected = problem.K @ np.linalg.solve(
            problem.K + np.diag(1 / (problem.C * problem.weights)), problem.y
        )
        assert_allclose(model.predict(problem.X), expected, atol=1e-3 * problem.y.std())
    else:
        (check_stochastic if hasattr(model, "objective_") else check_svm)(problem, model)
    check_an_invariance(problem, model)
