"""The hard inputs again, through the functional core and the command line."""

import functools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import LOSSES, classification, objective, regression, slow
from sklearn import svm

import kernax
from kernax.cli.main import main
from kernax.io.data import format_rows
from kernax.kernels import RBF, Linear, Polynomial, Sigmoid
from kernax.losses import EpsilonInsensitive, Hinge, Squared


@pytest.fixture(params=[*slow(["sgd"]), "exact"])
def solver(request):
    return request.param


@pytest.fixture
def fit(solver):
    limit = 100_000 if solver == "sgd" else None
    return functools.partial(kernax.fit, solver=solver, n_centers="all", max_iter=limit)


@pytest.fixture
def slack(solver):
    return 0.2 if solver == "sgd" else 0.01


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Train with some flags, and predict on the same rows."""
    monkeypatch.chdir(tmp_path)

    def run(flags, X, y, weights=None, indices=None, predict_flags=""):
        labels = map(str, y) if weights is None else map("{} cost:{}".format, y, weights)
        indices = np.arange(1, X.shape[1] + 1) if indices is None else np.array(indices)
        Path("data").write_text("".join(format_rows(labels, X, indices)))
        main(f"train -q {flags} data model".split())
        main(f"predict -q {predict_flags} data model output".split())
        return np.loadtxt("output", comments="label")

    return run


@pytest.mark.parametrize("shift", [1e4, 1e9])
def test_shifted_data(fit, slack, shift):
    X, y = regression()
    expected = svm.SVR(gamma=0.5).fit(X, y).predict(X)
    assert_allclose(fit(RBF(0.5), EpsilonInsensitive(), X + shift, y)(X + shift), expected, atol=slack)


@pytest.mark.usefixtures("float64")
def test_overlapping_classes_at_large_C(fit):
    X, y = classification(140)
    theirs, ours = svm.SVC(C=1e5, gamma=1e-3).fit(X, y), fit(RBF(1e-3), Hinge(), X, y, C=1e5)
    reached, best = (
        objective(LOSSES["hinge"], *model, X, y, 1e5, 1e-3)
        for model in [
            (X, ours.coef, ours.intercept),
            (X[theirs.support_], *theirs.dual_coef_, theirs.intercept_),
        ]
    )
    assert ours.converged and reached <= 1.01 * best


def test_overflow_is_never_called_converged(fit):
    x = np.arange(5.0)
    assert not fit(Polynomial(degree=400), EpsilonInsensitive(), x[:, None], x).converged


@pytest.mark.usefixtures("float64")
def test_ridge_on_repeated_rows_without_a_penalty(command):
    X, y = regression(10)
    X, y = np.tile(X, (2, 1)), np.append(y, y + 1)
    expected = np.tile(y[:10] + 0.5, 2)
    for C in 1e10, np.inf:
        assert_allclose(kernax.fit(RBF(), Squared(), X, y, C=C, fit_intercept=False)(X), expected, atol=1e-3)
    assert_allclose(command("--ridge 0 -g 1", X, y), expected, atol=1e-3)


def test_sigmoid_kernel(solver):
    X, y = classification()
    assert np.isfinite(kernax.fit(Sigmoid(2.0, -1.0), Hinge(), X, y, solver=solver, n_centers="all")(X)).all()


def test_every_row_twice_and_one_pair_opposed(fit, slack):
    X, y = classification(60)
    X, y = np.tile(X, (2, 1)), np.concatenate([y, -y[:1], y[1:]])
    expected = svm.SVC(gamma=0.5).fit(X, y).decision_function(X)
    assert_allclose(fit(RBF(0.5), Hinge(), X, y)(X), expected, atol=slack)


def test_hard_margin_on_classes_that_overlap():
    X, y = classification()
    with pytest.raises(ValueError, match="cannot be separated"):
        kernax.fit(Linear(), Hinge(), X, y, C=np.inf)


def test_zero_and_whole_number_weights(fit, slack):
    X, y = regression()
    counts = np.arange(len(y)) % 4
    expected = svm.SVR(gamma=0.5).fit(np.repeat(X, counts, axis=0), np.repeat(y, counts)).predict(X)
    model = fit(RBF(0.5), EpsilonInsensitive(), X, y, sample_weight=counts)
    assert_allclose(model(X), expected, atol=slack)
    assert not np.asarray(model.coef)[counts == 0].any()


def test_the_command_on_shifted_weighted_and_constant_data(command):
    (X, y), counts = regression(), np.arange(120) % 4
    expected = svm.SVR(gamma=0.5).fit(np.repeat(X, counts, axis=0), np.repeat(y, counts)).predict(X)
    for shift in 0, 1e4, 1e9:
        assert_allclose(command("-s 3 -g 0.5", X + shift, y, counts), expected, atol=0.01)
    assert np.all(command("-s 3", X, np.full(120, 3.5)) == 3.5)


def test_the_command_on_large_C_opposed_repeats_and_a_sigmoid_kernel(command):
    X, y = classification(140)
    assert np.mean(command("-c 1e5 -g 1e-3", X, y) == svm.SVC(C=1e5, gamma=1e-3).fit(X, y).predict(X)) > 0.98
    assert set(command("-t 3 -g 2 -r -1", X, y)) == {-1, 1}
    X, y = classification(60)
    X, y = np.tile(X, (2, 1)), np.concatenate([y, -y[:1], y[1:]])
    assert_array_equal(command("-g 0.5", X, y), svm.SVC(gamma=0.5).fit(X, y).predict(X))


def test_the_command_names_impossible_problems_and_writes_no_model(command):
    (X, y), x = classification(), np.arange(5.0)
    with pytest.raises(SystemExit, match="overflow"):
        command("-s 3 -t 1 -d 400", x[:, None], x)
    with pytest.raises(SystemExit, match="cannot be separated"):
        command("-t 0 -c inf", X, y)
    with pytest.raises(SystemExit, match="not symmetric"):
        command("-t 4", np.column_stack([np.arange(1, 121), np.tril(X @ X.T)]), y, indices=range(121))
    assert not Path("model").exists()


def test_a_class_of_weight_zero_is_absent(command):
    X, y = classification(n_classes=3)
    expected = svm.SVC(gamma=0.5).fit(X[y != 1], y[y != 1]).predict(X)
    assert_array_equal(command("-g 0.5", X, y, 1 * (y != 1)), expected)
    assert_array_equal(command("-g 0.5 -w1 0", X, y), expected)


@pytest.mark.parametrize(
    ("spoil", "in_the_core", "in_a_file"),
    [
        (lambda X, y: (X, y, np.nan * y), "sample_weight must be finite", "line 1: the cost is 'nan'"),
        (lambda X, y: (X, y, 0 * y), "sum of sample_weight", "at least one non-zero"),
        (lambda X, y: (X * np.nan, y, None), "X must be finite", "line 1: feature 1 is 'nan'"),
        (lambda X, y: (X, y * np.inf, None), "y must be finite", "line 1: the label is"),
        (lambda X, y: (X[:0], y[:0], None), "X has no rows", "it has no rows"),
        (lambda X, y: (X, 0 * y, None), "y must be -1 or", "two classes"),
    ],
)
def test_unusable_data_is_named(command, spoil, in_the_core, in_a_file):
    X, y, weights = spoil(*classification())
    with pytest.raises(ValueError, match=in_the_core):
        kernax.fit(RBF(), Hinge(), X, y, sample_weight=weights)
    with pytest.raises(SystemExit, match=in_a_file):
        command("", X, y, weights)


def test_constant_target(fit):
    X, y = regression()[0], np.full(120, 3.5)
    model = fit(RBF(), EpsilonInsensitive(), X, y)
    assert not np.any(model.coef) and np.all(model(X) == 3.5)


@pytest.mark.parametrize("nu", [1.0, 0.3, 1e-6])
def test_one_class_flags_about_nu(command, nu):
    X, y = regression(140)
    assert abs(np.mean(command(f"-s 2 -n {nu}", X, 0 * y) < 0) - nu) < 0.04


def test_labels_first_seen_out_of_order(command):
    X, y = np.repeat(3 * np.eye(3), 20, axis=0) + regression(60)[0] / 5, np.repeat([9, -4, 2], 20)
    table = command("-b 1", X, y, predict_flags="-b 1")
    assert Path("output").read_text().split()[:4] == ["labels", "9", "-4", "2"]
    assert_array_equal(table[:, 0], y)
    assert_array_equal(table[:, 1:].argmax(1), np.repeat([0, 1, 2], 20))


def test_very_wide_rows(command):
    X, y = regression()
    found = command("-s 3 -g 0.3 --memory-budget 200", X, y, indices=[1_399_999, 5, 70_000])
    assert_allclose(found, svm.SVR(gamma=0.3).fit(X, y).predict(X), atol=0.01)


def test_any_batch_and_dtype_gives_the_same_values(fit):
    X, y = regression()
    X = np.round(3 * X)
    X.flags.writeable = y.flags.writeable = False
    model = fit(RBF(0.1), EpsilonInsensitive(), X, y)
    for rows in X[:1], X[:73], X.astype(np.float32), X.astype(np.int8):
        assert_allclose(model(rows), model(X)[: len(rows)], atol=1e-5)
