"""Seeded random problems, judged by their optimality conditions, by LIBSVM and by dense solves.

Set KERNAX_PROBLEMS for the long mode: `make test-long` tries 5,000.
"""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import LOSSES, scores, slow
from random_problems import TELLING_SEEDS, Problem, gram, seeds
from scipy import sparse
from sklearn import svm
from sklearn.base import clone, is_classifier

from kernax._runtime.sizes import CPU

# On these, stochastic steps of the usual length go round in circles.
CIRCLING_SEEDS = {3551}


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
    theirs = getattr(svm, problem.kind)(kernel="precomputed", max_iter=10**6, **problem.options).fit(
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


def check_objective(problem, model):
    """Against LIBSVM's, on the span of the model's centres."""
    if problem.route != "default" or problem.kernel != "linear":  # there, steps come first and may suffice
        assert model.solver_ == ("sgd" if problem.route in ("steps", "centres") else "exact")
    K = between_centres = problem.K
    if problem.route == "centres":
        between_centres = gram("rbf", problem.gamma, model.centers_, model.centers_)
        values, vectors = np.linalg.eigh(between_centres)
        kept = values > 1e-7 * values[-1]
        features = (
            gram("rbf", problem.gamma, problem.X, model.centers_) @ vectors[:, kept] / values[kept] ** 0.5
        )
        K = features @ features.T
    peer = svm.SVC if problem.has_classes else svm.SVR
    theirs = peer(kernel="precomputed", C=problem.C, max_iter=10**6).fit(K, problem.y, problem.weights)
    loss = LOSSES["hinge" if problem.has_classes else "epsilon_insensitive"]
    y = 2 * problem.y - 1 if problem.has_classes else problem.y
    a, rows = theirs.dual_coef_[0], theirs.support_
    best = a @ K[np.ix_(rows, rows)] @ a / 2 + problem.C * problem.weights @ loss(y, scores(theirs, K))
    is_linear = problem.kernel == "linear"
    norm = np.sum(model.coef_**2) if is_linear else model.dual_coef_ @ between_centres @ model.dual_coef_
    reached = norm / 2 + problem.C * problem.weights @ loss(y, scores(model, problem.X))
    assert reached <= 1.01 * best + 1e-12
    assert_allclose(model.objective_, reached, rtol=1e-3, atol=1e-12)


def changes_that_apply(problem):
    changes = ["order", "sparse", "budget", "batch"]
    if problem.weights.max() > 1:
        changes.append("repeats")
    if problem.has_classes:
        changes.append("labels")
    if problem.kernel in ("rbf", "laplacian") and problem.kind in ("SVC", "SVR", "KernelRidge"):
        changes.append("shift")
    return changes


def check_an_invariance(problem, model):
    X, y, weights, other = problem.X, problem.y, problem.weights, clone(model)
    is_float64 = len(y) <= CPU.float64_rows
    expected, new, tolerance = scores(model, X), X, 1e-7 if is_float64 else 1e-3
    change = problem.random.choice(changes_that_apply(problem))
    if change == "order":
        order = problem.random.permutation(len(y))
        X, y, weights = X[order], y[order], weights[order]
    elif change == "repeats":
        X, y, weights = np.repeat(X, weights.astype(int), axis=0), np.repeat(y, weights.astype(int)), None
    elif change == "sparse":
        X = new = sparse.csr_array(X)
    elif change == "labels":
        y = np.array(["a", "b", "c"])[y]
    elif change == "budget":
        other.set_params(memory_budget=200 if problem.is_large else 40)
        tolerance = 1e-3 * problem.unit if problem.kind == "KernelRidge" else tolerance
    elif change == "batch":
        new, expected, tolerance = X[:1], expected[:1], 1e-3 * problem.unit
    elif change == "shift":
        X = new = X + 1e3 * np.ptp(X, axis=0).max()
        tolerance = 0.03 * problem.unit
    if problem.kind == "NuSVC":  # rounding changes its path, and it divides its tolerance by its margin
        tolerance = max(tolerance, min(1e-3 * np.max(np.abs(model.dual_coef_)), 0.2))
    other.fit(X, y, sample_weight=weights)
    # Any change in rounding sends stochastic steps along another path.
    if hasattr(other, "objective_") and (change == "budget" or not is_float64):
        assert_allclose(other.objective_, model.objective_, rtol=0.01)
    else:
        assert_allclose(
            scores(other, new),
            expected,
            atol=tolerance
            * max(np.abs(expected - (problem.layout == "offset") * np.mean(expected)).max(), 1),
            err_msg=change,
        )


@pytest.mark.filterwarnings("ignore:Solver terminated early", "ignore:NuSVC found no margin")
@pytest.mark.parametrize(
    "seed",
    [
        *sorted(set(seeds(0.76)) - TELLING_SEEDS - CIRCLING_SEEDS, key=lambda seed: Problem(seed).shape),
        *slow(TELLING_SEEDS | CIRCLING_SEEDS),
    ],
)
def test_random_problem(seed):
    problem = Problem(seed)
    model = problem.model.fit(problem.X, problem.y, sample_weight=problem.weights)
    if problem.kind == "NuSVC" and not model.converged_:
        check_no_margin(problem, model)
        return
    assert model.converged_
    assert len(problem.y) > CPU.float64_rows or model.model_.precision == "float64"
    if problem.kind == "KernelRidge":
        expected = problem.K @ np.linalg.solve(
            problem.K + np.diag(1 / (problem.C * problem.weights)), problem.y
        )
        assert_allclose(model.predict(problem.X), expected, atol=1e-3 * problem.y.std())
    else:
        (check_objective if problem.has_loss else check_svm)(problem, model)
    check_an_invariance(problem, model)
