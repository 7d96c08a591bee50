"""One-against-one classification: a problem for each pair of classes, all solved as one batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from kernax._runtime.arrays import bucket
from kernax._runtime.machine import budget_in_bytes, require_memory
from kernax.estimators._sklearn import Hidden, StrOptions
from kernax.estimators.base import select_rows
from kernax.estimators.parameters import parameter, with_parameters
from kernax.estimators.probability import (
    SAMPLE_ROWS,
    count_observations,
    couple,
    deal_folds,
    fit_sigmoid,
    repeats_are_copies,
)
from kernax.estimators.svm import SupportVectorMachine
from kernax.estimators.targets import encode_labels, read_labels
from kernax.kernels import Linear
from kernax.losses import Hinge
from kernax.matrices.predictor import group_slices
from kernax.model import Model, pair_of
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.problem import Problem
from kernax.solvers.dual.solver import DualSolver
from kernax.training.repeats import Distinct, point_keys
from kernax.training.run import begin_dual
from kernax.training.task import Task

# The folds' tolerance is this many times `tol`, which is still far less than the choice of folds changes.
FOLD_TOL = 20
# A variable's bounds, target, coefficient and residual, in the list of problems and in their stack.
BYTES_PER_VARIABLE = 200
# This stands in for the infinite offset that svm-train gives a class of weight zero.
FAR = 1e100


class Pairs(NamedTuple):
    """The variables of all the pairs of classes, end to end."""

    rows: np.ndarray
    signs: np.ndarray
    """+1 on a pair's first class, as in LIBSVM."""
    columns: np.ndarray
    """Each row has a coefficient against every other class, and this is the place of the pair's."""
    weights: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, groups: np.ndarray, weights: np.ndarray, ranks: np.ndarray) -> Self:
        """A pair's rows are mixed by their `ranks`: long sums of one sign would lose float32's digits."""
        n_classes, mixed = groups[-1] + 1, np.argsort(ranks).astype(np.int32)
        rows, columns = np.repeat(mixed, n_classes - 1), np.tile(np.arange(n_classes - 1), len(mixed))
        numbers, is_first = pair_of(groups[rows], columns, n_classes)
        order = np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")
        rows = rows[order]
        return cls(
            rows, np.where(is_first[order], 1.0, -1.0), columns[order], weights[rows], np.bincount(numbers)
        )

    @property
    def runs(self) -> list[slice]:
        return group_slices(self.sizes.tolist())


def sign_for(n_classes: int) -> int:
    """LIBSVM's values favour a pair's first class. With two classes, scikit-learn's favour the second."""
    return -1 if n_classes == 2 else 1


@with_parameters
class PairwiseClassifier(ClassifierMixin, SupportVectorMachine):
    # scikit-learn's own default is the word, which means False.
    probability: bool | str = parameter("boolean", Hidden(StrOptions({"deprecated"})), default=False)
    class_weight: Any = parameter(StrOptions({"balanced"}), dict, None, default=None)
    decision_function_shape: str = parameter(StrOptions({"ovr", "ovo"}), default="ovr")
    break_ties: bool = parameter("boolean", default=False)
    random_state: Any = parameter("random_state", default=None)

    def _problems(self, pairs: Pairs) -> list[Problem]:
        raise NotImplementedError

    def _scale(self, outcome: Outcome) -> float:
        """What turns a problem's coefficients into those of a model with its margin at ±1."""
        return 1.0

    def _solve(self, solver: DualSolver, problems: Sequence[Problem]) -> list[Outcome]:
        return solver.solve(problems)

    def _check_feasible(self, class_totals: np.ndarray) -> None:
        pass

    @classmethod
    def from_model(
        cls,
        model: Model,
        classes: Any,
        n_features: int | None = None,
        sigmoids: Any = None,
        **parameters: Any,
    ) -> Self:
        """The fitted SVM whose support vectors are the centres of `model`, in runs of its `class_sizes`.

        `classes` are the sorted labels, and `sigmoids` is a pair of arrays like `probA_` and `probB_`.
        """
        estimator = cls(kernel=model.kernel, probability=sigmoids is not None).set_params(**parameters)
        estimator.classes_, estimator.label_order_ = np.asarray(classes), np.arange(len(classes))
        estimator.probA_, estimator.probB_ = np.empty((2, 0)) if sigmoids is None else sigmoids
        estimator._scales = np.ones(np.size(model.intercept))
        estimator._adopt(model, n_features)
        return estimator

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Fit labels of any type. With metadata routing, `params` go to the callbacks."""
        with self._fitting(X, y, sample_weight, params) as progress:
            X, y = self._read(X, reset=True), read_labels(y)
            sample_weight = self._read_weights(sample_weight, X, y)
            self.classes_, codes, self.class_weight_, factors = encode_labels(
                y, sample_weight, self.class_weight
            )
            n_classes, sign = len(self.classes_), sign_for(len(self.classes_))
            self.label_order_ = np.arange(n_classes)
            self._check_size(np.bincount(codes))
            source, distinct = self._prepare(X, codes, sample_weight, class_factors=factors)
            by_class = np.argsort(codes[distinct.index], kind="stable")
            source, distinct = source.select(by_class), distinct.reordered(by_class)
            source = source.centred() if type(source.kernel) is Linear else source
            groups = codes[distinct.index]
            self._check_feasible(np.bincount(groups, distinct.weights))

            pairs = Pairs.of(groups, distinct.weights, by_class)
            problems = self._problems(pairs)
            if (previous := self._previous(distinct, n_classes - 1)) is not None:
                guess = sign * previous[pairs.rows, pairs.columns] / np.repeat(self._scales, pairs.sizes)
                problems = [
                    problem.starting_near(guess[run])
                    for problem, run in zip(problems, pairs.runs, strict=True)
                ]
            task = Task.of(source, distinct, Hinge(), codes, self._cost, self._options, X)
            plan, solver = begin_dual(task._replace(problem_sizes=pairs.sizes), progress)
            outcomes = self._solve(solver, problems)
            progress.end_stage()

            self._scales: np.ndarray = np.array([self._scale(outcome) for outcome in outcomes])
            (coef, bound), scales = (
                np.zeros((2, source.size, n_classes - 1)),
                np.repeat(self._scales, pairs.sizes),
            )
            coef[pairs.rows, pairs.columns] = (
                sign * scales * np.concatenate([outcome.coef for outcome in outcomes])
            )
            bound[pairs.rows, pairs.columns] = self._cost * scales
            intercept = sign * self._scales * np.mean([outcome.multipliers for outcome in outcomes], axis=1)

            sigmoids = np.empty((0, 2))
            if self._wants_probabilities and not any(outcome.is_inseparable for outcome in outcomes):
                observations = self._observations(X, sample_weight, distinct)
                importance = distinct.weights / factors[distinct.index]
                progress.begin_stage("folds for the probabilities", FOLD_TOL * self.tol)
                sigmoids = self._calibrate(solver, pairs, outcomes, groups, observations, importance)
                progress.end_stage()
            self.probA_, self.probB_ = sigmoids[:, 0], sigmoids[:, 1]
            self._report(task, plan, coef, intercept, outcomes, progress)
            self._keep_support(task, coef, bound, groups)
        return self

    def _check_size(self, class_sizes: np.ndarray) -> None:
        n_classes = len(class_sizes)
        n_pairs = n_classes * (n_classes - 1) // 2
        n_variables = max((n_classes - 1) * class_sizes.sum(), n_pairs * bucket(2 * class_sizes.min()))
        job = f"Fitting all {n_pairs:,} pairs of {n_classes:,} classes"
        remedy = "use KernelClassifier, which learns all classes at once"
        require_memory(BYTES_PER_VARIABLE * n_variables, budget_in_bytes(self.memory_budget), job, remedy)

    @property
    def _wants_probabilities(self) -> bool:
        return bool(self.probability) and self.probability != "deprecated"

    def _observations(self, X: Any, weights: np.ndarray, distinct: Distinct) -> np.ndarray:
        """How many independent observations each distinct row stands for."""
        counts = count_observations(weights, distinct.group)
        if counts.max() > 1 and self._has_feature_rows:
            # Random points, each with all the labels that it has.
            rows = distinct.index[np.argsort(point_keys(X)[distinct.index])[:SAMPLE_ROWS]]
            sample = select_rows(X, rows)
            if repeats_are_copies(sample, len(counts)):
                return np.ones_like(counts)
        return counts

    def _calibrate(
        self,
        solver: DualSolver,
        pairs: Pairs,
        outcomes: Sequence[Outcome],
        groups: np.ndarray,
        observations: np.ndarray,
        importance: np.ndarray,
    ) -> np.ndarray:
        """Platt's sigmoid for each pair, fitted to cross-validated decision values."""
        held_out = deal_folds(observations, groups, self._draw_seed(solver.settings.progress))
        by_fold = [self._fold_values(solver, pairs, outcomes, groups, shares) for shares in held_out]
        sigmoids = []
        for run, *folds in zip(pairs.runs, *by_fold, strict=True):
            rows, signs, values = pairs.rows[run], pairs.signs[run], np.array(folds)
            # A fold that ran out of time has values on only some rows.
            is_used = (held_out[:, rows] > 0) & np.isfinite(values)
            weights = (held_out[:, rows] * importance[rows])[is_used]
            sizes = (observations[rows] @ (signs == sign) for sign in (1, -1))
            sigmoids.append(fit_sigmoid(values[is_used], signs[np.nonzero(is_used)[1]], weights, *sizes))
        return np.array(sigmoids)

    def _fold_values(
        self,
        solver: DualSolver,
        pairs: Pairs,
        outcomes: Sequence[Outcome],
        groups: np.ndarray,
        held_out: np.ndarray,
    ) -> list[np.ndarray]:
        """Each pair's decision values, when it is fitted without this share of each row's weight."""
        kept = 1 - held_out
        # A model that had never met a class would give all its rows to the other.
        kept[np.bincount(groups, kept)[groups] == 0] = 1
        problems = self._problems(pairs._replace(weights=pairs.weights * kept[pairs.rows]))
        problems = [
            problem._replace(tol=FOLD_TOL * self.tol).starting_near(whole.coef)
            for problem, whole in zip(problems, outcomes, strict=True)
        ]
        # Rows stay in even with no weight, so their residuals give their decision values.
        return [
            self._scale(outcome) * (problem.variables.y - outcome.residual + outcome.multipliers.mean())
            for problem, outcome in zip(problems, self._solve(solver, problems), strict=True)
        ]

    def _for_first(self, values: np.ndarray) -> np.ndarray:
        """Each pair's decision value, positive for its first class."""
        return sign_for(len(self.classes_)) * values.reshape(len(values), -1)

    def _tally(self, for_first: np.ndarray, for_second: np.ndarray) -> np.ndarray:
        """Each class's total over its pairs."""
        n_classes = len(self.classes_)
        first, second = np.triu_indices(n_classes, 1)
        table = np.zeros((n_classes, n_classes, len(for_first)), for_first.dtype)
        table[first, second], table[second, first] = for_first.T, for_second.T
        return table.sum(axis=1).T

    def _ranked(self, scores: np.ndarray) -> np.ndarray:
        """Votes, plus a confidence too small to overturn a vote."""
        values = self._for_first(scores)
        finite = np.clip(values, -FAR, FAR)
        confidence = self._tally(finite, -finite)
        return self._tally(values >= 0, values < 0) + confidence / (3 * (np.abs(confidence) + 1))

    def decision_function(self, X: Any) -> np.ndarray:
        """One score with two classes. With more, one for each class or, for "ovo", for each pair."""
        check_is_fitted(self)
        if len(self.classes_) == 2:
            return self._evaluate(X)
        return self._evaluate(X, self._ranked if self.decision_function_shape == "ovr" else self._for_first)

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins most pairs. A tie goes to the first, unless `break_ties` is set."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")

        def winners(scores: np.ndarray) -> np.ndarray:
            if self.break_ties and len(self.classes_) > 2:
                return self._ranked(scores).argmax(axis=1)
            values = self._for_first(scores)
            first_wins = values > 0
            if not values.all():  # LIBSVM gives a pair's draw to the class that it lists later
                first, second = np.argsort(self.label_order_)[
                    np.stack(np.triu_indices(len(self.classes_), 1))
                ]
                first_wins |= (values == 0) & (first > second)
            return self.label_order_[
                self._tally(first_wins, ~first_wins)[:, self.label_order_].argmax(axis=1)
            ]

        return self._evaluate(X, lambda scores: self.classes_[winners(scores)])

    def _has_probabilities(self) -> bool:
        if not self._wants_probabilities:
            raise AttributeError("predict_proba is not available when probability=False")
        return True

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, by Platt scaling and pairwise coupling."""
        check_is_fitted(self)
        if len(self.probA_) < len(self.intercept_):
            raise NotFittedError("predict_proba is not available when fitted with probability=False")

        def probabilities(scores: np.ndarray) -> np.ndarray:
            values = self._for_first(scores)
            log_odds = np.where(
                np.isinf(values), values, -(self.probA_ * values.clip(-FAR, FAR) + self.probB_)
            )
            return couple(expit(log_odds), len(self.classes_))

        return self._evaluate(X, probabilities)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))
