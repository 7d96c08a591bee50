"""Inputs that have broken other kernel libraries. Each test runs on every estimator that it can apply to."""

import _thread
import gc
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import LOSSES, classification, objective, regression, scores, slow
from scipy import sparse
from scipy.optimize import minimize_scalar
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_predict

import kernax
from kernax import (
    SVC,
    SVR,
    KernelClassifier,
    KernelRegressor,
    KernelRidge,
    KernelRidgeCV,
    NuSVC,
    NuSVR,
    OneClassSVM,
)
from kernax._runtime.progress import Progress
from kernax.kernels import RBF

STEPS_ONLY = {"solver": "sgd", "n_centers": "all", "max_iter": 100_000, "random_state": 0}
SGD_CLASSIFIER, SGD_REGRESSOR = KernelClassifier(**STEPS_ONLY), KernelRegressor(**STEPS_ONLY)
ESTIMATORS = [
    SVC(),
    SVR(),
    OneClassSVM(),
    KernelRidge(kernel="rbf", gamma="scale"),
    KernelRidgeCV(kernel="rbf", gamma="scale"),
    KernelClassifier(random_state=0),
    SGD_REGRESSOR,
    *slow([NuSVC(), NuSVR(), SGD_CLASSIFIER, KernelRegressor(random_state=0)]),
]


def is_sgd(model):
    return model.get_params().get("n_centers") == "all" and hasattr(model, "solver")


@pytest.fixture(params=ESTIMATORS, ids=lambda model: type(model).__name__ + "-sgd" * is_sgd(model))
def case(request):
    model = clone(request.param)
    return model, *(classification() if is_classifier(model) else regression())


def refit(model, X, y, new, weights=None, **parameters):
    model = clone(model).set_params(**parameters).fit(X, y, sample_weight=weights)
    if is_sgd(model) and model.kernel != "sigmoid":
        assert model.solver_ == "sgd" and model.converged_
    return scores(model, new)


def slack(model):
    """How far two fits that each meet their tolerance may differ."""
    return 0.2 if is_sgd(model) else 0.01


@pytest.mark.parametrize(("shift", "dtype"), [(1e4, np.float32), (1e4, float), (1e9, float)])
def test_shifted_data(case, shift, dtype):
    model, X, y = case
    far = (X + shift).astype(dtype)
    near = far.astype(float) - shift
    assert_allclose(refit(model, far, y, far), refit(model, near, y, near), atol=slack(model))


@pytest.mark.parametrize("model", [SVC(), *slow([SGD_CLASSIFIER]), KernelClassifier()], ids=repr)
def test_overlapping_classes_at_large_C(model):
    X, y = classification(280)
    theirs, ours = svm.SVC(C=1e5, gamma=1e-3).fit(X, y), clone(model).set_params(C=1e5, gamma=1e-3).fit(X, y)
    values = [
        objective(
            LOSSES["hinge"],
            getattr(m, "support_vectors_", X),
            m.dual_coef_.ravel(),
            m.intercept_,
            X,
            y,
            1e5,
            1e-3,
        )
        for m in (ours, theirs)
    ]
    assert (
        values[0] <= values[1] * (1 + slack(model) / 20) and abs(ours.score(X, y) - theirs.score(X, y)) < 0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", [SVC(), KernelClassifier()], ids=repr)
def test_one_column_near_1e7(model):
    X, y = classification(200)
    X[:, 1] = 1e7 * (1 + X[:, 1] / 10)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = clone(model).set_params(kernel="linear", C=25).fit(X, y)
    assert np.isfinite(scores(model, X)).all() and bool(caught) != model.converged_
    if caught:
        assert "Scale the features" in str(caught[-1].message)
        return
    # A claim to have converged must stand against the best model that ignores that column.
    rival = svm.SVC(kernel="linear", C=25).fit(X[:, ::2], y)
    reached, bound = (
        np.sum(own.coef_**2) / 2 + 25 * LOSSES["hinge"](y, scores(own, rows)).sum()
        for own, rows in ((model, X), (rival, X[:, ::2]))
    )
    assert reached < 1.01 * bound


@pytest.mark.slow
@pytest.mark.parametrize("model", [SVR(), SGD_REGRESSOR, KernelRegressor()], ids=repr)
@pytest.mark.parametrize("degree", [10, 40, 400])
def test_polynomial_of_high_degree(model, degree):
    x = np.arange(5.0)
    try:
        model = clone(model).set_params(kernel="poly", degree=degree).fit(x[:, None], x)
    except ValueError as error:
        assert "overflow" in str(error) and degree > 10
        return
    # The kernel has one feature, so large that its weight costs nothing.
    feature, tube = (x / 4) ** degree, LOSSES["epsilon_insensitive"]
    least = minimize_scalar(lambda b: tube(x, b + (3.9 - b) * feature).sum(), bounds=(0, 4)).fun
    assert tube(x, model.predict(x[:, None])).sum() < 1.02 * least


@pytest.mark.parametrize("alpha", [0, 1e-10])
@pytest.mark.parametrize("n_centers", ["all", *slow([10])])
def test_ridge_on_repeated_rows_without_a_penalty(alpha, n_centers):
    X, y = regression(10)
    X, y = np.tile(X, (2, 1)), np.append(y, y + 1)
    model = KernelRidge(alpha, kernel="rbf", gamma=1.0, centers=None if n_centers == "all" else X[:10]).fit(
        X, y
    )
    assert_allclose(model.predict(X[:10]), y[:10] + 0.5, atol=1e-3)


@pytest.mark.slow
def test_stiff_ridge_on_15000_rows():
    X, y = regression(15000)
    model = KernelRidge(1e-3, kernel="rbf", gamma=0.3).fit(X, y)
    fitted = np.concatenate([rbf_kernel(part, X, gamma=0.3) @ model.dual_coef_ for part in np.split(X, 15)])
    # The residual bounds the error of the fitted values.
    assert np.sqrt(np.mean((fitted + 1e-3 * model.dual_coef_ - y) ** 2)) < 2e-5
    assert_allclose(model.predict(X), fitted, atol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_sigmoid_kernel(case):
    model, X, y = case
    if is_sgd(model):
        model.set_params(max_iter=1000)  # there is no minimum to converge to
    assert np.isfinite(refit(model, X, y, X, kernel="sigmoid", gamma=2.0, coef0=-1)).all()


def test_an_asymmetric_kernel_is_named(case):
    model, X, y = case
    with pytest.raises(ValueError, match="not symmetric"):
        model.set_params(kernel="precomputed").fit(np.tril(rbf_kernel(X)), y)


@pytest.mark.parametrize("model", [SVC(), *slow([SGD_CLASSIFIER]), KernelClassifier()], ids=repr)
def test_every_row_twice_and_one_pair_opposed(model):
    X, y = classification(60)
    X, y = np.tile(X, (2, 1)), np.concatenate([y, -y[:1], y[1:]])
    assert_allclose(refit(model, X, y, X), svm.SVC().fit(X, y).decision_function(X), atol=slack(model))


@pytest.mark.filterwarnings("ignore:NuSVC found no margin")
def test_constant_X(case):
    model, X, y = case
    assert model.fit(np.full_like(X, 0.1), y).kernel_.gamma == 1 and np.isfinite(scores(model, X)).all()


@pytest.mark.parametrize("n_classes", [2, *slow([3])])
@pytest.mark.parametrize("model", [SVC(), KernelClassifier(), KernelClassifier("squared_hinge")], ids=repr)
def test_hard_margin_on_classes_that_overlap(model, n_classes):
    with pytest.raises(ValueError, match="cannot be separated"):
        clone(model).set_params(kernel="linear", C=np.inf).fit(*classification(n_classes=n_classes))


@pytest.mark.slow
def test_joint_hard_margin_separates():
    X, y = classification(n_classes=3)
    assert KernelClassifier(C=np.inf, gamma=5).fit(X, y).score(X, y) == 1


def test_zero_and_whole_number_weights(case):
    model, X, y = case
    counts = np.arange(len(y)) % 4
    if isinstance(model, KernelRidgeCV):
        model.set_params(alphas=[0.1])  # leaving out one of several repeats is another matter
    if is_classifier(model):
        model.set_params(class_weight="balanced")
        y = np.where(counts == 0, 7, y)
    repeated = refit(model, np.repeat(X, counts, axis=0), np.repeat(y, counts), X)
    assert_allclose(scores(model.fit(X, y, sample_weight=counts), X), repeated, atol=1e-6)
    if hasattr(model, "support_"):
        assert counts[model.support_].all() and np.array_equal(X[model.support_], model.support_vectors_)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X, y: (X, y, np.nan * y), "sample_weight contains NaN"),
        (lambda X, y: (X, y, 0 * y), "at least one non-zero"),
        (lambda X, y: (X * np.nan, y, None), "X contains NaN"),
        (lambda X, y: (X * np.inf, y, None), "X contains infinity"),
        (lambda X, y: (X, y * np.inf, None), "y contains infinity"),
        (lambda X, y: (X[:0], y[:0], None), "0 sample"),
        (lambda X, y: (X, 0 * y, None), "two classes"),
    ],
)
def test_unusable_data_is_named(case, spoil, message):
    model, X, y = case
    X, y, weights = spoil(X, y)
    if (message == "two classes" and not is_classifier(model)) or (
        message[0] == "y" and isinstance(model, OneClassSVM)
    ):
        assert np.isfinite(refit(model, X, y, X)).all()
        return
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, sample_weight=weights)


def test_class_weights_reach_every_pair_and_fold():
    X, y = classification(280, n_classes=3)
    options = {"class_weight": {0: 20, 2: 0.05}, "decision_function_shape": "ovo"}
    model = SVC(probability=True, random_state=0, **options).fit(X, y)
    assert_allclose(model.decision_function(X), svm.SVC(**options).fit(X, y).decision_function(X), atol=0.01)
    # Folds fitted without the weights would calibrate other decision values than the model's.
    values = cross_val_predict(svm.SVC(**options), X, y, method="decision_function")[y > 0, 2]
    calibrated = 1 / (1 + np.exp(model.probA_[2] * values + model.probB_[2]))
    best = LogisticRegression(C=1e6).fit(values[:, None], y[y > 0] == 1).predict_proba(values[:, None])
    assert log_loss(y[y > 0] == 1, calibrated) < log_loss(y[y > 0] == 1, best) + 0.03


@pytest.mark.parametrize("model", [SVR(), NuSVR(), SGD_REGRESSOR, KernelRegressor()], ids=repr)
def test_constant_target(model):
    X, _ = regression()
    model = clone(model).fit(X, np.full(len(X), 3.5))
    assert_allclose(model.predict(X + 1), 3.5, atol=1e-9)
    assert not model.dual_coef_.any() and len(getattr(model, "support_", [])) == 0


@pytest.mark.parametrize("nu", [1.0, 0.3, 1e-6])
def test_one_class_flags_about_nu(nu):
    X, _ = regression(280)
    model = OneClassSVM(nu=nu).fit(X)
    assert np.isfinite(model.offset_) and abs(np.mean(model.predict(X) < 0) - nu) < 0.03
    assert np.isfinite(model.fit(np.ones((20, 3))).offset_) and model.predict([[9, 9, 9]]) == -1


@pytest.mark.slow
def test_nu_too_small_for_a_margin():
    X, y = classification(200)
    model, theirs = NuSVC(nu=0.15, gamma=0.1).fit(X, y), svm.NuSVC(nu=0.15, gamma=0.1, tol=1e-9).fit(X, y)
    assert model.score(X, y) >= 0.85 and np.mean(model.predict(X) == theirs.predict(X)) > 0.98
    with pytest.warns(ConvergenceWarning, match="no margin.*Raise nu"):
        assert not NuSVC(nu=0.1, kernel="linear").fit(X, y).converged_


@pytest.mark.parametrize(
    "model", [SVC(probability=True), KernelClassifier("logistic", solver="exact")], ids=repr
)
@pytest.mark.parametrize("names", [["pear", "fig", "apple"], [True, False], [9, -4, 2]])
def test_columns_follow_the_sorted_labels(model, names):
    X = np.repeat(3 * np.eye(3)[: len(names)], 20, axis=0) + regression(20 * len(names))[0] / 5
    model = clone(model).fit(X, y := np.repeat(names, 20))
    assert model.classes_.tolist() == sorted(names) and model.predict(X).tolist() == y.tolist()
    assert_array_equal(model.classes_[model.predict_proba(X).argmax(1)], y)


@pytest.mark.slow
def test_offsets_past_32_bits():
    X = np.random.default_rng(0).normal(size=(2_200_000, 2)).astype(np.float32)
    few, V = X[:1100], np.ones(1100, np.float32)
    assert_allclose(kernax.matvec(RBF(), X, few, V)[-5:], rbf_kernel(X[-5:], few, gamma=1).sum(1), rtol=1e-4)
    assert_allclose(
        kernax.matvec(RBF(), few, X, X[:, 0] ** 2)[-5:],
        rbf_kernel(few[-5:], X, gamma=1) @ X[:, 0] ** 2,
        rtol=1e-3,
    )
    X, y = X[:50000], np.hypot(*X[:50000].T) > 1
    assert SVC(C=10).fit(X, y).score(X, y) > 0.995


def test_any_batch_gives_the_same_values(case):
    model, X, y = case
    model.fit(X, y)
    assert_allclose(scores(model, X[7:8]), scores(model, X)[7:8], atol=1e-12)
    assert_allclose(scores(model, X[:73])[-1], scores(model, X)[72], atol=1e-12)
    for row, message in (np.nan * X[:1], "contains NaN"), (X[:1, :2], "has 2 features"):
        with pytest.raises(ValueError, match=message):
            scores(model, row)


@pytest.mark.slow
def test_untidy_and_very_wide_sparse_rows(case):
    model, X, y = case
    columns = np.tile(np.array([1_399_999, 5, 70_000, 5], np.int64), len(X))
    values = np.column_stack([X[:, 2], X[:, 0] / 4, X[:, 1], 3 * X[:, 0] / 4]).ravel()
    wide = sparse.csr_array((values, columns, 4 * np.arange(len(X) + 1)), (len(X), 1_400_000))
    expected = refit(model, X, y, X, gamma=0.3)
    assert_allclose(refit(model, wide, y, wide, gamma=0.3, memory_budget=200), expected, atol=slack(model))
    assert_array_equal(wide.indices, columns)


def test_other_dtypes_read_only_arrays_and_swapped_columns(case):
    model, X, y = case
    X = np.round(3 * X)
    X.flags.writeable = y.flags.writeable = False
    expected = scores(model.fit(X, y), X)
    for dtype in np.float32, np.int8:
        assert_allclose(scores(model, X.astype(dtype)), expected, atol=1e-12)
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="same order"):
        model.fit(frame, y).predict(frame[list("bac")])


def test_precomputed_kernel_in_cross_validation(case):
    model, X, y = case
    options = {"cv": 3, "method": "decision_function" if is_classifier(model) else "predict"}
    named = cross_val_predict(model.set_params(gamma=0.3), X, y, **options)
    table = cross_val_predict(model.set_params(kernel="precomputed"), rbf_kernel(X, gamma=0.3), y, **options)
    assert_allclose(table, named, atol=slack(model))


def test_200_sizes_leave_memory_flat_and_compile_little(compilations):
    X, y = classification(280)
    live = []
    for size in range(80, 280):
        SVC().fit(X[:size], y[:size]).predict(X[:size])
        if size in (179, 279):
            gc.collect()
            live.append(len(jax.live_arrays()))
    assert live[1] <= live[0] and len(compilations) < 15


def test_threads_give_the_results_of_taking_turns(case):
    model, X, y = case

    def job(gamma):
        return refit(model, X, y, X, gamma=gamma)

    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(job, [0.1, 0.2, 0.4, 0.8])), list(map(job, [0.1, 0.2, 0.4, 0.8])))


@pytest.mark.slow
def test_worker_processes_give_the_results_of_taking_turns():
    searches = [
        GridSearchCV(SVR(), {"C": [0.1, 10]}, cv=2, n_jobs=n_jobs).fit(*regression()) for n_jobs in (1, 2)
    ]
    assert_array_equal(*(search.cv_results_["mean_test_score"] for search in searches))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [SVR(C=1e6, tol=1e-9), KernelRegressor(solver="sgd", max_iter=10**6, tol=1e-12, n_centers=64)],
    ids=repr,
)
def test_ctrl_c_stops_a_fit_at_its_next_step(model, monkeypatch):
    reports = []

    def report(progress, status, share_done=None):
        reports.append(status)
        if len(reports) == 1:
            interrupter = threading.Thread(target=_thread.interrupt_main)
            interrupter.start(), interrupter.join()

    monkeypatch.setattr(Progress, "report", report)
    with pytest.raises(KeyboardInterrupt):
        (model := clone(model)).fit(*regression(2000))
    assert len(reports) == 1 and not reports[0].done and not hasattr(model, "dual_coef_")


@pytest.mark.parametrize(
    "model",
    [SVC(), SVR(), KernelRidge(kernel="rbf"), KernelRidgeCV(), KernelClassifier(solver="exact")],
    ids=repr,
)
def test_a_job_past_the_budget_is_refused_with_its_size(model):
    with pytest.raises(MemoryError, match=r"needs [\d,]+ MB.*Set memory_budget=\d+"):
        clone(model).set_params(memory_budget=5).fit(*classification(20000, d=50))


UNDER_A_CAP = """
import re, resource, sys, kernax
from problems import classification
from sklearn.base import clone
def size(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
model, (X, y) = eval(sys.argv[1]).set_params(memory_budget=400), classification(30000, d=int(sys.argv[2]))
clone(model).set_params(max_iter=1).fit(X, y)  # the budget leaves out compiling
before, cap = size("VmRSS"), size("VmData") + 2**30
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
model.fit(X, y).predict(X)
print((size("VmHWM") - before) // 2**20)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("model", "n_features"),
    [("SVC()", 400), ("KernelRidge(kernel='rbf')", 5), ("KernelClassifier(n_centers=1024)", 5)],
)
def test_ten_times_the_rows_stay_within_the_budget_under_a_cap(model, n_features):
    """The Gram matrix would take 3.6 GB. The cap counts address space, so it is looser than the budget."""
    command = [sys.executable, "-c", UNDER_A_CAP, f"kernax.{model}", str(n_features)]
    output = subprocess.run(
        command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True
    ).stdout
    assert int(output) <= 400


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3])
def test_float32_sums_of_a_wide_kernel_keep_their_digits(n_classes):
    X, y = classification(1700, n_classes=n_classes)
    model = SVC(C=30, gamma=0.02, decision_function_shape="ovo").fit(X, y)
    K, (first, second) = rbf_kernel(X, model.support_vectors_, gamma=0.02), np.cumsum(model.n_support_)[:2]
    expected = K[:, :second] @ model.dual_coef_[0, :second] + model.intercept_[0]
    assert first > 288  # so whole tiles have one sign
    assert_allclose(model.decision_function(X).reshape(len(X), -1)[:, 0], expected, atol=1e-3)
