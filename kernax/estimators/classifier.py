"""Classification with any loss."""

from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from kernax import losses
from kernax._runtime.progress import Progress
from kernax.estimators._sklearn import StrOptions
from kernax.estimators.online import OnlineRiskMinimizer
from kernax.estimators.parameters import parameter, with_parameters
from kernax.estimators.targets import encode_labels, read_label_matrix, read_labels
from kernax.training.task import class_targets


@with_parameters
class KernelClassifier(ClassifierMixin, OnlineRiskMinimizer):
    """A kernel classifier for any loss and any number of rows. It has no learning rate to tune.

    Args:
        loss: "hinge", "squared_hinge", "huberized_hinge", "logistic", or a `kernax.losses.Loss`.
        kernel: A name, a `kernax.kernels.Kernel`, "precomputed", or a function of two batches of rows.
        gamma: A number, one for each feature, "scale" or "auto".
        C: The weight of the loss against the penalty.
        multi_class: "joint" learns all classes at once, by the multi-class hinge or softmax. "ovr" is
            one class against the rest, which is also what losses with no joint form do.
        degree: For "poly" and "bspline".
        coef0: For "poly" and "sigmoid".
        solver: "sgd" takes stochastic subgradient steps, and "exact" solves the dual. "auto" takes
            whichever should be the quicker.
        n_centers: How many rows serve as centres, or "all". "auto" adds centres until they stop helping
            on held-out rows, or uses every row where that is the quicker.
        max_centers: The most that "auto" may choose.
        centers: Rows to use as the centres instead.
        fit_intercept: Whether to fit a constant, which is not penalised.
        class_weight: A weight for each label, or "balanced".
        tol: The relative gap at which to stop: by default 1e-2 for "sgd" and 1e-3 for "exact".
        max_iter: A limit on epochs or, with solver="exact", on that solver's iterations.
        optimizer: Replaces `optax.sgd(1.0)`. It sees gradients already scaled to a safe step.
        warm_start: Whether to start from the last fit, where it has the same centres.
        memory_budget: Megabytes, or text such as "2GB". The default is half of the device's memory.
        device: "cpu", "gpu", "gpu:1", a `jax.Device`, or a `Mesh` to share the rows among several.
        max_time: Seconds after which to keep the best model so far.
        checkpoint: A folder from which the same fit can go on, if this one is killed.
        verbose: Whether to print the plan and show progress. By default, long fits show their progress
            in a terminal or notebook.
        random_state: Seeds the choice of centres and the order of rows.

    Attributes:
        classes_: The sorted labels or, for a matrix of labels, the numbers of its columns.
        label_dtype_: That matrix's dtype, which predictions have too, or else None.
        centers_, dual_coef_, intercept_: The scores are `kernel_(X, centers_) @ dual_coef_ + intercept_`.
        centers_limit_: What decided their number: "held-out loss", "all rows", or a parameter's name.
        held_out_losses_: The mean held-out loss at each number of centres that "auto" tried.
        model_: The scores as a `Model`, which JAX can transform.
        plan_: How the model was fitted, and why. Print it.
        objective_: The value minimised.
        solver_: The one that finished the fit.
        converged_, gap_, n_iter_: How the fit ended.
        device_: Where it ran.

    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["same", "same", "other", "other"]
    >>> KernelClassifier(C=10).fit(X, y).predict([[0.9, 0.9]]).tolist()
    ['same']
    """

    _LOSSES: ClassVar[dict[str, losses.Loss]] = {
        "hinge": losses.Hinge(),
        "squared_hinge": losses.SquaredHinge(),
        "huberized_hinge": losses.HuberizedHinge(),
        "logistic": losses.Logistic(),
    }
    _JOINT_FORMS: ClassVar[dict[type, losses.Loss]] = {
        losses.Hinge: losses.MulticlassHinge(),
        losses.Logistic: losses.Softmax(),
    }
    loss: str | losses.Loss = parameter(StrOptions(set(_LOSSES)), losses.Loss, default="hinge", kw_only=False)
    multi_class: str = parameter(StrOptions({"joint", "ovr"}), default="joint")
    class_weight: Any = parameter(StrOptions({"balanced"}), dict, None, default=None)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fit labels of any type, or a 0/1 matrix with a column for each of several labels.

        With metadata routing, `params` go to the callbacks.
        """
        with self._fitting(X, y, sample_weight, params) as progress:
            X, matrix = self._read(X, reset=True), read_label_matrix(y)
            self.label_dtype_ = None if matrix is None else matrix.dtype.name
            if matrix is not None:
                self._fit_several(X, matrix, self._read_weights(sample_weight, X, matrix), progress)
                return self
            y = read_labels(y)
            sample_weight = self._read_weights(sample_weight, X, y)
            self.classes_, codes, _, factors = encode_labels(y, sample_weight, self.class_weight)
            self.loss_ = self._choose_loss(len(self.classes_))
            rows = self._minimize(
                self.loss_, X, self._targets(codes), sample_weight, progress, class_factors=factors
            )
            self._start_stream(X, rows, codes, sample_weight * factors)
        return self

    def _fit_several(self, X: Any, labels: np.ndarray, weights: np.ndarray, progress: Progress) -> None:
        self.classes_, self.loss_ = np.arange(labels.shape[1]), self._choose_loss(2)
        if self.class_weight is not None or isinstance(self.loss_, losses.JointLoss):
            raise ValueError(
                f"With several labels a row has no one class, but class_weight is {self.class_weight!r} and "
                f"loss is {self.loss!r}. Use sample_weight for weights, and a loss for two classes."
            )
        self._minimize(self.loss_, X, np.where(labels, 1.0, -1.0), weights, progress)

    @property
    def _has_several_labels(self) -> bool:
        return getattr(self, "label_dtype_", None) is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, **params: Any
    ) -> Self:
        """Learn from one more batch of rows. The first call must list all the `classes`."""
        is_first = not hasattr(self, "classes_")
        with self._fitting(X, y, sample_weight, params, "partial_fit") as progress:
            if self._has_several_labels:
                raise ValueError(
                    "partial_fit takes one label for each row, but this model has several. Use fit."
                )
            X, y = self._read(X, reset=is_first), read_labels(y)
            if is_first and classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            listed = self.classes_ if classes is None else np.unique(classes)
            if not (is_first or np.array_equal(listed, self.classes_)):
                raise ValueError(
                    f"classes={classes!r} is not the same as on the last call, {self.classes_!r}."
                )
            if unknown := np.setdiff1d(y, listed).tolist():
                raise ValueError(
                    f"y has the label {unknown[0]!r}, which is not among the classes {listed.tolist()}."
                )
            if self.class_weight == "balanced":
                raise ValueError(
                    "class_weight='balanced' needs all of y. For partial_fit, give a dict of weights."
                )
            factors = encode_labels(listed, np.ones(len(listed)), self.class_weight).factors
            self.classes_ = listed
            self.loss_ = self._choose_loss(len(listed))
            codes = np.searchsorted(listed, y)
            weights = self._read_weights(sample_weight, X, y) * factors[codes]
            self._learn(X, codes, weights, progress)
        return self

    def _choose_loss(self, n_classes: int) -> losses.Loss:
        loss = self._LOSSES[self.loss] if isinstance(self.loss, str) else self.loss
        return (
            self._JOINT_FORMS.get(type(loss), loss) if n_classes > 2 and self.multi_class == "joint" else loss
        )

    def _targets(self, y: np.ndarray) -> Any:
        return class_targets(y, len(self.classes_), isinstance(self.loss_, losses.JointLoss))

    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class or, with two classes, one score that is positive for the second."""
        if self._has_several_labels:
            return self._evaluate(X)
        return self._evaluate(
            X, lambda scores: scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores
        )

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score or, with several labels, a 0/1 matrix."""
        if self._has_several_labels:
            return self._evaluate(X, lambda scores: (scores > 0).astype(self.label_dtype_))
        return self._evaluate(
            X, lambda scores: self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0) * 1]
        )

    def _has_probabilities(self) -> bool:
        if not (self.loss == "logistic" or isinstance(self.loss, losses.Logistic | losses.Softmax)):
            raise AttributeError(f"Probabilities need loss='logistic', but loss is {self.loss!r}.")
        return True

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, without underflow."""
        return self._evaluate(X, self._log_probabilities)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, for the logistic loss."""
        return self._evaluate(X, lambda scores: np.exp(self._log_probabilities(scores)))

    def _log_probabilities(self, scores: np.ndarray) -> np.ndarray:
        if self._has_several_labels:
            return log_expit(scores)
        if not isinstance(self.loss_, losses.Softmax):
            scores = log_expit(scores if scores.ndim == 2 else np.column_stack([-scores, scores]))
        return log_softmax(scores, axis=1)
