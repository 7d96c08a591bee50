"""Train and score a classifier, a regressor and a ridge model on data that ships with scikit-learn."""

import time

from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kernax

runs = [
    (load_digits, "accuracy", kernax.KernelClassifier(C=10, random_state=0)),
    (
        load_diabetes,
        "R²",
        kernax.KernelRegressor("huber", delta=40, gamma=0.02, n_centers=100, random_state=0),
    ),
    (load_diabetes, "R²", kernax.KernelRidge(kernel="rbf", gamma=0.02, fit_intercept=True)),
]
for load, measure, estimator in runs:
    X_train, X_test, y_train, y_test = train_test_split(*load(return_X_y=True), random_state=1)
    start = time.perf_counter()
    model = make_pipeline(StandardScaler(), estimator).fit(X_train, y_train)
    print(
        f"{type(estimator).__name__} on {load.__name__.removeprefix('load_')}: "
        f"test {measure} {model.score(X_test, y_test):.3f}, "
        f"in {time.perf_counter() - start:.1f} s including compilation"
    )
