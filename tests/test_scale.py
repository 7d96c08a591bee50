"""Many centres, streamed rows, and fits that are stopped and resumed."""

import math
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import LOSSES, classification, features, objective, regression
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

import kernax
from kernax import SVC, KernelClassifier, KernelRegressor, KernelRidge
from kernax._runtime import checkpoint, machine
from kernax._runtime.arrays import FLOAT32, FLOAT64
from kernax._runtime.progress import Progress
from kernax.bases.basis import Centers
from kernax.bases.blocks import block_length
from kernax.linalg.triangular import lower_times, times_own_transpose
from kernax.matrices.source import Source
from kernax.solvers import driver
from kernax.training.sampling import hold_out
from kernax.training.task import Options, Task


def true_objective(model, loss, X, y):
    return objective(
        LOSSES[loss], model.centers_, model.dual_coef_, model.intercept_, X, y, model.C, model.gamma
    )


@pytest.mark.slow
@pytest.mark.parametrize("C", [1e-3, 10.0])
def test_blocks_of_centres_reach_the_objective_of_whole_matrices(C, resize):
    X, y = classification(6000, d=5)
    model = KernelClassifier(C=C, gamma=0.5, n_centers=500, max_iter=300, random_state=0)
    whole = clone(model).fit(X, y)
    resize(few_centers=64, whole_centers=64, blocks=(64,))
    model.set_params(warm_start=True).fit(X, y)
    assert_array_equal(model.centers_, whole.centers_)
    assert_allclose([model.objective_, true_objective(model, "hinge", X, y)], whole.objective_, rtol=0.01)
    assert model.solver_ == whole.solver_ == "sgd" and (model.plan_.block, whole.plan_.block) == (64, None)
    assert model.n_iter_ >= model.fit(X, y).n_iter_


def test_many_centres_need_no_square_matrix(float64):
    """The solver's programs are traced for 32,768 centres, and every array in them is measured."""
    n_centers, n_rows = 32768, 73728
    X = np.zeros((n_rows, 4), np.float32)
    matrix = Source(kernax.kernels.RBF(), X, np.arange(n_rows), 2**40).matrix(FLOAT32, np.arange(n_centers))

    def prepare(matrix):
        centers = Centers.of(matrix, FLOAT64, True, block_length(n_centers, 2**40))
        return centers.precondition(jnp.ones(n_rows), 1.0)

    shapes = re.findall(r"f\d\d\[([\d,]+)\]", str(jax.make_jaxpr(prepare)(matrix)))
    assert n_centers < max(math.prod(map(int, shape.split(","))) for shape in shapes) < n_centers**2 / 8


@pytest.mark.parametrize(("fit_intercept", "alpha"), [(False, 0.1), (True, [0.01, 10.0])])
def test_ridge_on_centres_is_ridge_on_their_features(fit_intercept, alpha):
    X, y = regression(3000)
    y, weights = np.column_stack([y + 100 * fit_intercept, X[:, 1]]), np.arange(3000) % 3
    model = KernelRidge(alpha, kernel="rbf", gamma=1.0, n_centers=100, fit_intercept=fit_intercept).fit(
        X, y, weights
    )
    design = features(X, model.X_fit_, 1.0)
    expected = Ridge(np.array(alpha), fit_intercept=fit_intercept).fit(design, y, weights).predict(design)
    assert np.std(model.predict(X) - expected) < 2e-3
    assert_allclose(
        model.set_params(centers=model.X_fit_, tol=1e-7).fit(X, y, weights).predict(X), expected, atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_own_centres_are_used(convert):
    X, y = regression(200)
    centers = np.random.default_rng(1).normal(size=(20, 3))
    design = features(X, centers, 0.5)
    model = KernelRegressor("squared", gamma=0.5, centers=convert(centers), tol=1e-4).fit(convert(X), y)
    assert model.solver_ == "sgd"
    assert_allclose(model.predict(X), Ridge().fit(design, y).predict(design), atol=0.02)


@pytest.mark.slow
def test_a_rare_class_is_among_the_centres_and_the_held_out_rows():
    X, y = classification(10000)
    X[:10], y[:10] = 8 + X[:10] / 10, 5
    model = KernelClassifier(n_centers=32, multi_class="ovr", random_state=0).fit(X, y)
    assert (model.centers_ > 7).all(1).any() and (model.predict(X[:10]) == 5).all()
    signs, source = np.where(y == 5, 1, -1)[:, None], Source(None, X, np.arange(10000), 0)
    rare_first = Task(source, None, kernax.losses.Hinge(), signs, np.ones(10000), 1.0, Options())
    assert np.sum(hold_out(rare_first) < 10) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frequency", "options", "limit"),
    [(1, {}, "held-out loss"), (8, {"max_centers": 100}, "max_centers"), (8, {"solver": "auto"}, "all rows")],
)
def test_auto_grows_until_it_has_a_reason_to_stop(frequency, options, limit, resize):
    resize(first_centers=16, exact_rows=0)
    X = np.random.default_rng(0).uniform(-1, 1, size=(5000, 2))
    y = np.sin(frequency * X).prod(1) + 0.1 * np.random.default_rng(1).normal(size=5000)
    model = KernelRegressor(gamma=frequency**2 / 2, random_state=0, **{"solver": "sgd"} | options).fit(X, y)
    assert model.centers_limit_ == limit
    assert list(model.held_out_losses_)[:2] == [16, 64] and min(model.held_out_losses_.values()) > 0
    assert (
        len(model.centers_) in {"held-out loss": (16, 64), "max_centers": (100,), "all rows": (5000,)}[limit]
    )
    assert_allclose(
        model.objective_, true_objective(model, "epsilon_insensitive", X, y), rtol=5e-3
    )  # of every row
    assert limit == "max_centers" or np.std(model.predict(X) - y) < 0.105


@pytest.mark.slow
def test_auto_warns_when_memory_stops_it():
    X, y = regression(5000)
    with pytest.warns(ConvergenceWarning, match="all that the memory budget allows"):
        assert KernelRegressor(memory_budget=2, solver="sgd").fit(X, y).centers_limit_ == "memory_budget"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [72, 94, 97])
def test_a_start_too_fine_for_float32_is_still_certified(seed):
    """The last fit of a growth starts at a float64 answer, which no float32 step improves on."""
    X, y = regression(5000)
    model = KernelRegressor(max_centers=128, solver="sgd", random_state=seed).fit(X, y)
    assert model.solver_ == "sgd" and model.converged_
    assert model.n_iter_ < 20


@pytest.fixture
def on_disk(tmp_path, monkeypatch, resize):
    monkeypatch.setattr(machine, "LARGE_FILE", 0)
    resize(chunk_entries=2**16)

    def store(X):
        np.save(tmp_path / "X.npy", X)
        return np.load(tmp_path / "X.npy", mmap_mode="r")

    return store


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "kernel", "dtype"),
    [("hinge", "rbf", np.float32), ("huber", "rbf", np.int16), ("logistic", "linear", float)],
)
def test_a_file_sorted_by_target_is_streamed_to_the_same_objective(loss, kernel, dtype, on_disk):
    X, y = (regression if loss == "huber" else classification)(40000)
    X, y = (20 * X[np.argsort(y)]).astype(dtype), np.sort(y)
    model = (KernelRegressor if loss == "huber" else KernelClassifier)(loss, kernel=kernel, random_state=0)
    model.set_params(centers=X[::625] if kernel == "rbf" else None)
    in_memory = clone(model).fit(X, y)
    assert_allclose(model.fit(on_disk(X), y).objective_, in_memory.objective_, rtol=0.01)
    assert_array_equal(model.predict(on_disk(X)), model.predict(X))


@pytest.mark.slow
@pytest.mark.parametrize(("fit_intercept", "alpha"), [(False, 0.1), (True, [0.01, 10.0])])
def test_ridge_streams_a_sorted_file_to_ridge_on_the_features(fit_intercept, alpha, on_disk):
    X, y = regression(40000)
    X, y = X[np.argsort(y)].astype(np.float32), np.sort(y)
    y, weights = np.column_stack([y + 100 * fit_intercept, X[:, 1]]), np.arange(40000) % 3
    model = KernelRidge(alpha, kernel="rbf", gamma=1.0, n_centers=100, fit_intercept=fit_intercept, tol=1e-7)
    model.fit(on_disk(X), y, weights)
    design = features(X.astype(float), model.X_fit_.astype(float), 1.0)
    expected = Ridge(np.array(alpha), fit_intercept=fit_intercept).fit(design, y, weights).predict(design)
    assert "chunk" in model.plan_.reason and model.converged_
    assert_allclose(model.predict(X), expected, atol=2e-3)


@pytest.mark.parametrize("length", [7, 64, 100, 101])
def test_products_in_strips_are_the_plain_products(length, resize, float64):
    resize(shortest_strip=8)
    A = np.random.default_rng(length).normal(size=(length, length + 5))
    lower = np.tril(A[:, :length])
    assert_allclose(jax.jit(lower_times)(lower, A), lower @ A, atol=1e-12)
    assert_allclose(jax.jit(times_own_transpose)(A), A @ A.T, atol=1e-12)


def test_a_preconditioner_built_in_runs_of_rows_is_the_same(resize, float64):
    X, _ = regression(1000)
    matrix = Source.of(kernax.kernels.RBF(2.0), X, np.arange(1000), 2**30).matrix(FLOAT64, np.arange(60))
    basis, stiffness = Centers.of(matrix, FLOAT64, True, None), 1.0 * (np.arange(matrix.height) < 1000)
    whole = jax.jit(lambda: basis.precondition(stiffness, 1.0).root.corner)()
    resize(feature_entries=12000, shortest_strip=16)
    assert_allclose(jax.jit(lambda: basis.precondition(stiffness, 1.0).root.corner)(), whole, atol=1e-9)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [KernelClassifier, KernelRidge])
def test_a_file_is_never_copied_whole(kind, on_disk):
    X, y = classification(100_000, d=400)
    X, model = on_disk(X.astype(np.float32)), kind(kernel="rbf", n_centers=64, tol=0.1)
    assert peak_bytes(lambda: model.fit(X, y).predict(X)) < X.nbytes / 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_thousand_classes_hold_no_array_of_rows_by_classes():
    random = np.random.default_rng(0)
    y = np.arange(40000) % 1000
    X = random.normal(size=(1000, 16))[y] + random.normal(size=(40000, 16)) / 4
    model = KernelClassifier("logistic", C=10, n_centers=64, max_iter=2)
    assert peak_bytes(lambda: model.fit(X, y).predict(X)) < 8 * 40000 * 1000 / 2
    assert model.score(X, y) > 0.95


LONG_FITS = {
    "sgd": KernelClassifier(n_centers=64, C=100),
    "stream": KernelClassifier(n_centers=64, memory_budget=1),
    "dual": SVC(C=1000, gamma=5.0),
    "cg": KernelRidge(kernel="rbf", memory_budget=30),
}


@pytest.fixture
def one_step_at_a_time(monkeypatch):
    monkeypatch.setattr(driver, "SECONDS_PER_CALL", 0)
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpoint, "SAVING_SHARE", np.inf)
    monkeypatch.setattr("kernax.solvers.dual.solver.FIRST_STEPS", 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG_FITS)
def test_a_killed_fit_resumes_to_the_same_model(name, tmp_path, monkeypatch, one_step_at_a_time):
    X, y = classification(5000)
    model, reports, fatal = clone(LONG_FITS[name]), [], [0]

    def report(progress, status, share_done=None):
        reports.append(status)
        if len(reports) == fatal[0]:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "report", report)
    expected = clone(model).set_params(checkpoint=tmp_path / "whole").fit(X, y).dual_coef_
    n_steps = len(reports)
    fatal[0] = n_steps + max(n_steps // 2, 1)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint=tmp_path / "killed").fit(X, y)
    assert_array_equal(model.fit(X, y).dual_coef_, expected)
    assert n_steps > 1 and len(reports) == 2 * n_steps  # no step was taken twice


def test_a_checkpoint_of_another_fit_is_refused(tmp_path):
    X, y = classification()
    model = SVC(checkpoint=tmp_path).fit(X, y)
    for other, rows in (
        (model, X + 1e-9),
        (clone(model).set_params(C=2), X),
        (clone(model).set_params(kernel=kernax.kernels.RBF()), X),
    ):
        with pytest.raises(ValueError, match="other data, other settings"):
            other.fit(rows, y)
    assert clone(model).set_params(max_time=100).fit(X, y).converged_


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG_FITS)
def test_out_of_time_gives_the_model_so_far(name, one_step_at_a_time):
    X, y = classification(5000)
    with pytest.warns(ConvergenceWarning, match="^max_time=1e-09 "):
        model = clone(LONG_FITS[name]).set_params(max_time=1e-9).fit(X, y)
    assert not model.converged_ and np.mean(np.sign(model.predict(X)) == y) > 0.7
