"""One-against-one classification: a problem for each pair of classes, all solved as one batch."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import expit
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils._param_validation import Hidden, StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from kernax._runtime.arrays import bucket
from kernax._runtime.machine import budget_in_bytes, require_memory
from kernax.estimators.base import select_rows
from kernax.estimators.probability import (
    SAMPLE_ROWS,
    count_observations,
    couple,
    deal_folds,
    fit_sigmoid,
    repeats_are_copies,
)
from kernax.estimators.repeats import Distinct
from kernax.estimators.svm import SupportVectorMachine
from kernax.estimators.targets import encode_labels, read_labels
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.problem import Problem
from kernax.solvers.dual.solver import DualSolver

# The folds' tolerance is this many times `tol`, which is still far less than the choice of folds changes.
FOLD_TOL = 20
# A variable's bounds, target, coefficient and residual, in the list of problems and in their stack.
BYTES_PER_VARIABLE = 200
# This stands in for the infinite offset that svm-train gives a class of weight zero.
FAR = 1e100


class Pair(NamedTuple):
    rows: np.ndarray
    signs: np.ndarray
    """+1 on the first class, as in LIBSVM."""
    columns: np.ndarray
    """Each row has a coefficient against every other class, and this is the place of the pair's."""
    weights: np.ndarray


class PairwiseClassifier(ClassifierMixin, SupportVectorMachine):
    _parameter_constraints: ClassVar[dict[str, list]] = {
        **SupportVectorMachine._parameter_constraints,
        # scikit-learn's own default is the word, which means False.
        "probability": ["boolean", Hidden(StrOptions({"deprecated"}))],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "decision_function_shape": [StrOptions({"ovr", "ovo"})],
        "break_ties": ["boolean"],
        "random_state": ["random_state"],
    }
    probability: bool | str
    class_weight: Any
    decision_function_shape: str
    break_ties: bool
    random_state: Any

    def _problem(self, pair: Pair) -> Problem:
        raise NotImplementedError

    def _scale(self, outcome: Outcome) -> float:
        """What turns a problem's coefficients into those of a model with its margin at ±1."""
        return 1.0

    def _solve(self, solver: DualSolver, problems: Sequence[Problem]) -> list[Outcome]:
        return solver.solve(problems)

    def _check_feasible(self, class_totals: np.ndarray) -> None:
        pass

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit labels of any type."""
        with self._fitting(X, y, sample_weight) as progress:
            X, y = self._read(X, reset=True), read_labels(y)
            sample_weight = self._read_weights(sample_weight, X, y)
            self.classes_, codes, self.class_weight_, factors = encode_labels(
                y, sample_weight, self.class_weight
            )
            n_classes, C = len(self.classes_), getattr(self, "C", 1.0)
            self._label_order = np.arange(n_classes)  # who wins ties; a model file has an order of its own
            self._check_size(np.bincount(codes))
            source, distinct = self._prepare(X, codes, sample_weight, factors)
            by_class = np.argsort(codes[distinct.index], kind="stable")
            source, distinct = self._centred(source.select(by_class)), distinct.reordered(by_class)
            groups = codes[distinct.index]
            pairs = _make_pairs(groups, distinct.weights, by_class)
            self._check_feasible(np.bincount(groups, distinct.weights))

            # With two classes, scikit-learn's scores are positive for the second.
            flip = -1 if n_classes == 2 else 1
            problems = [self._problem(pair) for pair in pairs]
            if (previous := self._previous(distinct, n_classes - 1)) is not None:
                problems = [
                    problem.starting_near(flip * previous[pair.rows, pair.columns] / scale)
                    for problem, pair, scale in zip(problems, pairs, self._scales, strict=True)
                ]
            solver = self._solver(source, progress, hard_margin=bool(np.isinf(C)))
            outcomes = self._solve(solver, problems)
            self._scales: np.ndarray = np.array([self._scale(outcome) for outcome in outcomes])
            coef, bound = np.zeros((2, source.size, n_classes - 1))
            for pair, outcome, scale in zip(pairs, outcomes, self._scales, strict=True):
                coef[pair.rows, pair.columns] = flip * scale * outcome.coef
                bound[pair.rows, pair.columns] = C * scale
            intercept = flip * self._scales * [outcome.multipliers.mean() for outcome in outcomes]
            self._keep(source, X, distinct, coef, bound, intercept, outcomes, groups)

            sigmoids = np.empty((0, 2))
            if self._wants_probabilities:
                observations = self._observations(X, sample_weight, distinct, by_class)
                importance = distinct.weights / factors[distinct.index]
                sigmoids = self._calibrate(solver, pairs, outcomes, groups, observations, importance)
            self.probA_, self.probB_ = sigmoids[:, 0], sigmoids[:, 1]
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

    def _observations(self, X: Any, weights: np.ndarray, distinct: Distinct, ranks: np.ndarray) -> np.ndarray:
        """How many independent observations each distinct row stands for. `ranks` is their shuffled order."""
        counts = count_observations(weights, distinct.group)
        if counts.max() > 1 and self._has_feature_rows:
            sample = select_rows(X, distinct.index[ranks < SAMPLE_ROWS])
            if repeats_are_copies(sample, len(counts)):
                return np.ones_like(counts)
        return counts

    def _calibrate(
        self,
        solver: DualSolver,
        pairs: Sequence[Pair],
        outcomes: Sequence[Outcome],
        groups: np.ndarray,
        observations: np.ndarray,
        importance: np.ndarray,
    ) -> np.ndarray:
        """Platt's sigmoid for each pair, fitted to cross-validated decision values."""
        held_out = deal_folds(observations, groups, self._draw_seed(solver.options.progress))
        by_fold = [self._fold_values(solver, pairs, outcomes, groups, shares) for shares in held_out]
        sigmoids = []
        for pair, *values in zip(pairs, *by_fold, strict=True):
            folds, rows = np.nonzero(held_out[:, pair.rows])
            weights = (held_out[:, pair.rows] * importance[pair.rows])[folds, rows]
            sizes = (observations[pair.rows] @ (pair.signs == sign) for sign in (1, -1))
            sigmoids.append(fit_sigmoid(np.array(values)[folds, rows], pair.signs[rows], weights, *sizes))
        return np.array(sigmoids)

    def _fold_values(
        self,
        solver: DualSolver,
        pairs: Sequence[Pair],
        outcomes: Sequence[Outcome],
        groups: np.ndarray,
        held_out: np.ndarray,
    ) -> list[np.ndarray]:
        """Each pair's decision values, when it is fitted without this share of each row's weight."""
        kept = 1 - held_out
        # A model that had never met a class would give all its rows to the other.
        kept[np.bincount(groups, kept)[groups] == 0] = 1
        problems = [
            self._problem(pair._replace(weights=pair.weights * kept[pair.rows]))
            ._replace(tol=FOLD_TOL * self.tol)
            .starting_near(whole.coef)
            for pair, whole in zip(pairs, outcomes, strict=True)
        ]
        # Rows stay in even with no weight, so their residuals give their decision values.
        return [
            self._scale(outcome) * (problem.variables.y - outcome.residual + outcome.multipliers.mean())
            for problem, outcome in zip(problems, self._solve(solver, problems), strict=True)
        ]

    def _combine(self, sums: np.ndarray) -> np.ndarray:
        if sums.shape[1] == 1:  # two classes, or a linear model, have one column for each pair already
            return sums[:, 0]
        first, second = np.triu_indices(len(self.classes_), 1)
        return sums[:, first, second - 1] + sums[:, second, first]

    def _for_first(self, sums: np.ndarray) -> np.ndarray:
        """Each pair's decision value, positive for its first class."""
        return (self._combine(sums) + self.intercept_) * (-1 if len(self.classes_) == 2 else 1)

    def _tally(self, for_first: np.ndarray, for_second: np.ndarray) -> np.ndarray:
        """Each class's total over its pairs."""
        n_classes = len(self.classes_)
        first, second = np.triu_indices(n_classes, 1)
        table = np.zeros((n_classes, n_classes, len(for_first)), for_first.dtype)
        table[first, second], table[second, first] = for_first.T, for_second.T
        return table.sum(axis=1).T

    def _ranked(self, sums: np.ndarray) -> np.ndarray:
        """Votes, plus a confidence too small to overturn a vote."""
        values = self._for_first(sums)
        finite = np.clip(values, -FAR, FAR)
        confidence = self._tally(finite, -finite)
        return self._tally(values >= 0, values < 0) + confidence / (3 * (np.abs(confidence) + 1))

    def decision_function(self, X: Any) -> np.ndarray:
        """One score with two classes. With more, one for each class or, for "ovo", for each pair."""
        check_is_fitted(self)
        if len(self.classes_) == 2:
            return self._evaluate(X, lambda sums: -self._for_first(sums)[:, 0])
        return self._evaluate(X, self._ranked if self.decision_function_shape == "ovr" else self._for_first)

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins most pairs. A tie goes to the first, unless `break_ties` is set."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")

        def winners(sums: np.ndarray) -> np.ndarray:
            if self.break_ties and len(self.classes_) > 2:
                return self._ranked(sums).argmax(axis=1)
            values = self._for_first(sums)
            first_wins = values > 0
            if not values.all():  # LIBSVM gives a pair's draw to the class that it lists later
                first, second = np.argsort(self._label_order)[
                    np.stack(np.triu_indices(len(self.classes_), 1))
                ]
                first_wins |= (values == 0) & (first > second)
            return self._label_order[
                self._tally(first_wins, ~first_wins)[:, self._label_order].argmax(axis=1)
            ]

        return self._evaluate(X, lambda sums: self.classes_[winners(sums)])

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

        def probabilities(sums: np.ndarray) -> np.ndarray:
            values = self._for_first(sums)
            log_odds = np.where(
                np.isinf(values), values, -(self.probA_ * values.clip(-FAR, FAR) + self.probB_)
            )
            return couple(expit(log_odds), len(self.classes_))

        return self._evaluate(X, probabilities)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))


def _make_pairs(groups: np.ndarray, weights: np.ndarray, ranks: np.ndarray) -> list[Pair]:
    """A pair's rows are mixed by their `ranks`: long sums of one sign would lose float32's digits."""
    members = np.split(np.arange(len(groups), dtype=np.int32), np.flatnonzero(np.diff(groups)) + 1)
    pairs = []
    for first, second in zip(*np.triu_indices(len(members), 1), strict=True):
        rows = np.concatenate([members[first], members[second]])
        rows = rows[np.argsort(ranks[rows], kind="stable")]
        is_first = groups[rows] == first
        pairs.append(
            Pair(rows, np.where(is_first, 1.0, -1.0), np.where(is_first, second - 1, first), weights[rows])
        )
    return pairs
