"""`kernax train`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor

from kernax.cli.models import build_estimator, require_writable, training_rows, write_model
from kernax.cli.predict import regression_scores
from kernax.estimators.one_class import OneClassSVM
from kernax.estimators.probability import stratified_folds
from kernax.estimators.svc import NuSVC, largest_nu
from kernax.estimators.svr import SVR, NuSVR
from kernax.estimators.targets import encode_labels
from kernax.io.data import Data, read_data


def run(options: Namespace) -> None:
    data, path = read_data(options.data), options.model or f"{Path(options.data).name}.model"
    estimator = build_estimator(options, data)
    X, indices = training_rows(estimator, data, options.data)
    if options.folds is not None:
        predictions = cross_validate(estimator, X, data, options.folds, options.seed)
        if is_regressor(estimator):
            print("\n".join(f"Cross Validation {score}" for score in regression_scores(data.y, predictions)))
        else:
            print(f"Cross Validation Accuracy = {100 * np.mean(predictions == data.y):g}%")
        return
    require_writable(path, options.data)
    estimator.fit(X, data.y, sample_weight=data.weights)
    complete(estimator, X, data, indices, options)
    write_model(estimator, path, options.format)
    if not options.quiet:
        print(f"optimization finished, #iter = {np.sum(estimator.n_iter_)}")
        print(f"Total nSV = {len(getattr(estimator, 'support_', estimator.dual_coef_))}")


def complete(estimator: Any, X: Any, data: Data, indices: np.ndarray, options: Namespace) -> None:
    """Add what a model file holds besides the fit."""
    estimator.feature_indices_ = indices
    if is_classifier(estimator):
        # LIBSVM lists the labels as they first appear, except that +1 comes before −1.
        order = np.argsort([np.argmax(data.y == label) for label in estimator.classes_])
        estimator.label_order_ = np.array([1, 0]) if estimator.classes_.tolist() == [-1, 1] else order
    elif options.probability and isinstance(estimator, SVR | NuSVR):
        errors = np.abs(data.y - cross_validate(estimator, X, data, 5, options.seed))
        # The scale of a Laplace distribution, without errors beyond five of its standard deviations.
        estimator.noise_scale_ = errors[errors <= 5 * 2**0.5 * errors.mean()].mean()
    elif options.probability and isinstance(estimator, OneClassSVM):
        estimator.density_marks_ = _density_marks(np.sort(estimator.decision_function(X)))


def _density_marks(scores: np.ndarray) -> np.ndarray:
    """The middles of five equal groups of rows on each side of the boundary."""
    outside, inside = scores[scores < 0], scores[scores >= 0]
    if min(len(outside), len(inside)) < 5:
        raise ValueError(
            "One-class probabilities need five rows on each side of the boundary. "
            "Change -n, or leave out -b 1."
        )
    edges = np.hstack(
        [outside[np.arange(5) * len(outside) // 5], 0, inside[np.arange(1, 6) * len(inside) // 5 - 1]]
    )
    return (edges[:-1] + edges[1:]) / 2


def cross_validate(estimator: Any, X: Any, data: Data, n_folds: int, seed: int) -> np.ndarray:
    """Each row's prediction from the other folds. Classes are dealt out evenly, however small."""
    if n_folds < 2:
        raise ValueError(f"-v is {n_folds}, but cross-validation needs 2 folds or more.")
    folds = stratified_folds(data.y * is_classifier(estimator), n_folds, np.random.default_rng(seed))
    weights = np.ones(len(data.y)) if data.weights is None else data.weights
    estimator = clone(estimator).set_params(checkpoint=None)
    if is_classifier(estimator):
        labels = encode_labels(data.y, weights, estimator.class_weight)
        weighted = weights * labels.factors
        if isinstance(estimator, NuSVC):
            estimator._check_feasible(np.bincount(labels.codes, weighted))
    predictions = np.zeros_like(data.y)
    for fold in np.unique(folds):
        train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        rows, model = X[:, train] if estimator.kernel == "precomputed" else X, clone(estimator)
        if is_classifier(model):
            totals = np.bincount(labels.codes[train], weighted[train])
            if np.count_nonzero(totals) < 2:
                predictions[test] = labels.classes[totals.argmax()]
                continue
            _suit_to_fold(model, data.y[train], totals[totals > 0])
        model.fit(rows[train], data.y[train], sample_weight=weights[train])
        predictions[test] = _most_likely(model, rows[test])
    return predictions


def _suit_to_fold(classifier: Any, y: np.ndarray, class_totals: np.ndarray) -> None:
    """Settings that suit the whole file must not fail on a fold that has less of a rare class, or none."""
    if classifier.class_weight:
        present = {label: weight for label, weight in classifier.class_weight.items() if label in y}
        classifier.set_params(class_weight=present or None)
    if isinstance(classifier, NuSVC):
        classifier.set_params(nu=min(classifier.nu, largest_nu(class_totals)))


def _most_likely(estimator: Any, X: Any) -> np.ndarray:
    """As in LIBSVM, probabilities decide wherever there are any."""
    if not hasattr(estimator, "predict_proba"):
        return estimator.predict(X)
    return estimator.classes_[estimator.predict_proba(X).argmax(1)]
