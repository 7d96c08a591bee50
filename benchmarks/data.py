"""Loading and preprocessing a case's data."""

import lzma
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.datasets import fetch_openml, load_svmlight_files
from sklearn.preprocessing import MinMaxScaler, StandardScaler

TEST_ROWS = 20000
# For each set on OpenML: its id, its number of training rows, and whether it comes sorted by class.
OPENML = {
    "mnist": (554, 60000, False),
    "letter": (6, 15000, False),
    "pendigits": (32, 7494, False),
    "magic": (1120, 15216, True),
}


def is_available(name, folder):
    if name == "embeddings":
        return True
    return name in OPENML if folder is None else any(Path(folder).glob(f"{name}.*"))


def embeddings(n_rows=30000, n_features=768, n_topics=200):
    """Made-up rows of unit length around topics of ten classes. Variance falls as 1/rank, as in a model's."""
    random = np.random.default_rng(0)
    spreads, topics = np.arange(1, n_features + 1) ** -0.5, random.integers(n_topics, size=n_rows + 10000)
    X = random.standard_normal((n_topics, n_features))[topics]
    X = (X + 1.5 * random.standard_normal(X.shape)) * spreads
    X = X @ np.linalg.qr(random.standard_normal((n_features, n_features)))[0]
    X, y = X / np.linalg.norm(X, axis=1, keepdims=True), topics % 10
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def read(name, folder):
    """X and y for training and then for testing, from NAME.npz, NAME.{train,test}.xz or OpenML."""
    if name == "embeddings":
        return embeddings()
    if folder is None:
        data_id, n_train, is_sorted = OPENML[name]
        X, labels = fetch_openml(data_id=data_id, return_X_y=True, as_frame=False)
        order = np.random.default_rng(0).permutation(len(X)) if is_sorted else np.arange(len(X))
        X, y = X[order], np.unique(labels, return_inverse=True)[1][order]
        return X[:n_train], y[:n_train], X[n_train:], y[n_train:]
    if (path := Path(folder, f"{name}.npz")).exists():
        with np.load(path) as arrays:
            return [arrays[key] for key in ("X_train", "y_train", "X_test", "y_test")]
    with (
        lzma.open(Path(folder, f"{name}.train.xz")) as train,
        lzma.open(Path(folder, f"{name}.test.xz")) as test,
    ):
        parts = load_svmlight_files([train, test], zero_based=False)
    for X in parts[::2]:  # scikit-learn's SVC takes 32-bit indices only
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return parts


def load(case, folder):
    limits = (case.rows, case.rows, TEST_ROWS, TEST_ROWS)
    X, y, X_test, y_test = (
        part[:n].astype(float) for part, n in zip(read(case.data, folder), limits, strict=True)
    )
    if case.scale == "pixels":
        X, X_test = X / 255, X_test / 255
    elif case.scale != "none":
        X, X_test = (part.toarray() if sparse.issparse(part) else part for part in (X, X_test))
        scaler = StandardScaler(copy=False) if case.scale == "standard" else MinMaxScaler((-1, 1), copy=False)
        X, X_test = scaler.fit_transform(X), scaler.transform(X_test)
    if case.positive:
        y, y_test = np.isin(y, case.positive) * 1, np.isin(y_test, case.positive) * 1
    if case.is_regression:
        y, y_test = (y - y.mean()) / y.std(), (y_test - y.mean()) / y.std()
    return X, y, X_test, y_test
