"""The Mahalanobis kernel, deep kernels, users' own fields, and searches over them."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from problems import classification, regression, scores
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.compose import make_column_transformer
from sklearn.metrics import f1_score, make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import kernax
from kernax import GradientSearchCV, KernelRidge, losses, plot
from kernax.kernels import RBF, Kernel, Mahalanobis, Warp
from kernax.tuning import stages

METRIC = np.array([[1.0, 0.2], [0.0, 0.1], [0.3, -0.5]])


class Bump(Kernel):
    width: float = 30.0
    share: float = 0.9

    def __call__(self, X, Z):
        return self.share * RBF(self.width**-2)(X, Z)

    def validate(self, X):
        if self.share > 1:
            raise ValueError("share must be at most 1")


def by_formula(X, Z):
    return np.exp(-(cdist(X @ METRIC, Z @ METRIC) ** 1.3))


@pytest.mark.parametrize("n_rows", [120, pytest.param(2500, marks=pytest.mark.slow)])
def test_an_svm_with_a_metric_has_libsvms_answer(n_rows, tmp_path):
    X, y = classification(n_rows)
    kernax.save(kernax.SVC(kernel=Mahalanobis(METRIC, 1.3)).fit(X + 1e4, y), tmp_path / "model.npz")
    expected = svm.SVC(kernel=by_formula).fit(X, y)
    assert_allclose(scores(kernax.load(tmp_path / "model.npz"), X + 1e4), scores(expected, X), atol=0.01)


def test_a_warp_is_a_broken_line():
    X, knots, values = regression()[0], np.array([[-1.0, 0, 0, 1]] * 3), np.array([[0.0, 2, 2, 3]] * 3)
    warped = np.interp(X, knots[0], values[0])
    assert_allclose(
        kernax.gram(Mahalanobis(METRIC, 1.3, Warp(knots, values)), X), by_formula(warped, warped), atol=1e-5
    )


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (Mahalanobis(METRIC, 2.5), "power must be above 0 and at most 2"),
        (Mahalanobis(METRIC.T), "but X has 3 features"),
        (RBF().after(lambda X: X[:, :2]), "one row at a time"),
    ],
)
def test_bad_kernels_are_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernax.SVC(kernel=kernel).fit(*classification())


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_gradients_reach_a_networks_weights():
    X, y = regression(60)
    network = equinox.nn.MLP(3, 2, 8, 1, jnp.tanh, key=jax.random.key(0))

    def by_fit(kernel):
        return jnp.sum(kernax.fit(kernel, losses.Squared(), X[:40], y[:40], fit_intercept=False)(X[40:]) ** 2)

    def by_solve(network):
        mapped = jax.vmap(network)(X)
        K = jnp.exp(-jnp.sum((mapped[:, None] - mapped[:40]) ** 2, axis=2))
        return jnp.sum((K[40:] @ jnp.linalg.solve(K[:40] + jnp.eye(40), y[:40])) ** 2)

    found, expected = (
        jax.grad(by_fit)(RBF().after(network)).feature_map,
        equinox.filter_grad(by_solve)(network),
    )
    assert_allclose(found.layers[0].weight, expected.layers[0].weight, rtol=1e-5, atol=1e-8)


def test_a_kernels_and_a_losss_fields_are_parameters():
    model = kernax.KernelRegressor(losses.Huber(), kernel=2 * Bump())
    assert model.set_params(loss__delta=0.3, kernel__kernel__width=2.0).get_params()["loss__delta"] == 0.3
    assert (model.loss.delta, model.kernel.kernel.width, model.kernel.scale) == (0.3, 2.0, 2)
    grid = GridSearchCV(
        make_pipeline(KernelRidge(kernel=Bump())), {"kernelridge__kernel__width": [30.0, 1.5]}
    )
    assert grid.fit(*regression()).best_estimator_[0].kernel_.width == 1.5
    with pytest.raises(ValueError, match=r"Choose among.*kernel__width"):
        KernelRidge(kernel=Bump()).set_params(kernel__gamma=1)


@pytest.mark.slow
def test_a_search_tunes_a_users_own_fields_within_their_limits():
    search = GradientSearchCV(KernelRidge(kernel=Bump())).fit(*regression())
    assert search.best_params_["kernel"].width < 5 and search.best_params_["kernel"].share <= 1
    assert search.best_score_ > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("kind", [KernelRidge, kernax.SVC])
def test_a_learned_metric_finds_a_slanted_direction_among_heavy_tails(kind, tmp_path):
    X = np.random.default_rng(0).normal(size=(900, 6))
    y = np.sin(2 * (X[:, 0] + X[:, 1] - X[:, 2]))
    X[:, 0], y = np.exp(2 * X[:, 0]), y > 0 if kind is kernax.SVC else y
    kernax.save(GradientSearchCV(kind(kernel="mahalanobis")).fit(X[:600], y[:600]), tmp_path / "search.npz")
    search = kernax.load(tmp_path / "search.npz")
    assert search.score(X[600:], y[600:]) > 0.87
    bars = plot.feature_relevance(search, ax=Figure().subplots()).get_yticklabels()
    assert {label.get_text() for label in bars[-3:]} == {"x0", "x1", "x2"}
    assert len(plot.tuning_history(search, ax=Figure().subplots()).lines) == 2


@pytest.mark.slow
def test_a_metric_that_does_not_help_is_turned_down():
    X = np.random.default_rng(0).normal(size=(120, 3))
    y = np.cos(np.linalg.norm(X, axis=1)) + np.random.default_rng(1).normal(size=120)
    kernel = GradientSearchCV(KernelRidge(kernel=Mahalanobis(power=2))).fit(X, y).best_params_["kernel"]
    assert np.ndim(kernel.metric) == 0 and 0 < kernel.power <= 2


@pytest.mark.slow
def test_scoring_picks_the_winner_with_the_users_labels():
    X, y = classification()
    y, scorer = np.where(y > 0, "yes", "no"), make_scorer(f1_score, pos_label="yes")
    search = GradientSearchCV(kernax.SVC(), scoring=scorer, max_iter=2, per_feature=False).fit(X, y)
    table = pd.DataFrame(search.cv_results_)
    expected = [cross_val_score(kernax.SVC(**own), X, y, scoring=scorer).mean() for own in table["params"]]
    assert_allclose(table["mean_test_score"], expected, atol=0.01)
    assert len(table) == 3 and search.best_score_ == table["mean_test_score"].max()
    assert search.score(X, y) == f1_score(y, search.predict(X), pos_label="yes")


def test_a_rare_category_keeps_its_gamma_and_its_name():
    X, y = regression()
    table = pd.DataFrame({"size": X[:, 0], "kind": ["rare"] + ["usual"] * 119})
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["kind"]), remainder="passthrough"
    )
    search = GradientSearchCV(make_pipeline(encoder, KernelRidge(kernel="rbf")), per_feature=True, max_iter=4)
    assert search.fit(table, y).best_params_["kernelridge__gamma"].shape == (3,)
    labels = plot.feature_relevance(search, ax=Figure().subplots()).get_yticklabels()
    assert "onehotencoder__kind_rare" in [label.get_text() for label in labels]


def test_trials_on_many_rows_use_a_sample_with_every_class():
    rows = stages.SearchRows(kernax.SVC(), np.zeros((1000, 1)), np.arange(1000) == 700, {})
    train, held_out = rows.capped((np.arange(900), np.arange(900, 1000)), 50)
    assert len(train) == len(held_out) == 50 and 700 in train and train.max() < 900 <= held_out.min()


@pytest.mark.parametrize("n_features", [20, 3000])
def test_the_functions_take_sparse_rows(n_features):
    X = sparse.random_array((100, n_features), density=5 / n_features, rng=0, format="coo")
    y, K = np.asarray(X.sum(1)), rbf_kernel(X)
    kernel = RBF(1 / n_features)
    assert_allclose(kernax.gram(kernel, X), K, atol=1e-5)
    assert_allclose(kernax.matvec(kernel, X, X.toarray(), y), K @ y, rtol=1e-5)
    model = kernax.fit(kernel, losses.Squared(), X, y, solver="exact", fit_intercept=False)
    assert_allclose(model(X.tocsr()), K @ np.linalg.solve(K + np.eye(100), y), rtol=1e-3)
