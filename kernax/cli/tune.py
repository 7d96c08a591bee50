"""`kernax tune`."""

from argparse import Namespace

import numpy as np
from sklearn.base import is_classifier

from kernax.cli.models import build_estimator, require_writable, training_rows, write_model
from kernax.cli.train import complete
from kernax.io.data import read_data
from kernax.tuning.gradient_search import GradientSearchCV

FLAGS = {"C": "-c", "gamma": "-g", "epsilon": "-p", "alpha": "--ridge"}


def run(options: Namespace) -> None:
    data = read_data(options.data)
    estimator = build_estimator(options, data)
    if options.per_feature and not options.model:
        raise ValueError(
            "A gamma for each feature cannot be passed to kernax train, so name a model file too."
        )
    if options.model:
        require_writable(options.model, options.data)
    X, indices = training_rows(estimator, data, options.data)
    search = GradientSearchCV(
        estimator,
        cv=options.folds,
        per_feature=options.per_feature and "auto",
        verbose=estimator.verbose,
        random_state=options.seed,
    ).fit(X, data.y, sample_weight=data.weights)
    if options.model:
        complete(search.best_estimator_, X, data, indices, options)
        write_model(search.best_estimator_, options.model, options.format)
    score = (
        f"Accuracy = {100 * search.best_score_:g}%"
        if is_classifier(estimator)
        else f"R^2 = {search.best_score_:g}"
    )
    if not options.quiet:
        print(f"Cross Validation {score}")
    print(
        *(
            f"{FLAGS[name]} {','.join(f'{v:.4g}' for v in np.ravel(value))}"
            for name, value in search.best_params_.items()
        )
    )
