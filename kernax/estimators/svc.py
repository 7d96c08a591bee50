"""Support vector classifiers with scikit-learn's interface and LIBSVM's answers."""

from collections.abc import Sequence
from decimal import ROUND_DOWN, Context
from os import PathLike
from typing import Any, ClassVar

import numpy as np

from kernax._runtime.hardware import DeviceChoice
from kernax.estimators.pairs import Pair, PairwiseClassifier
from kernax.estimators.svm import COST, FRACTION
from kernax.losses import Hinge
from kernax.solvers.dual import formulations
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.problem import Problem
from kernax.solvers.dual.solver import DualSolver

# A margin that has not shown itself at this tolerance counts as none.
LEAST_TOL = 1e-8
# The gap should end within the first share of the margin. Past the second, the margin is in doubt.
WANTED_GAP, DOUBTFUL_GAP = 0.01, 0.1
# Where there is no margin SMO crawls, so tightening gets this many steps for each row.
TIGHTENING_STEPS = 500


class SVC(PairwiseClassifier):
    """The C-support vector classifier, with the parameters and attributes of `sklearn.svm.SVC`.

    These differ from scikit-learn's, or are new:

    Args:
        kernel: Also any other kernel's name, or a `kernax.kernels.Kernel`.
        gamma: Also one for each feature.
        cache_size: Megabytes for kernel values. By default the problem and the machine decide.
        verbose: Whether to show a progress bar. None shows one on long fits in a terminal or notebook.
        warm_start: Whether to start from the last fit, where that had as many rows and classes.
        memory_budget: Megabytes, or text such as "2GB". The default is half of the device's memory.
        device: "cpu", "gpu", "gpu:1", a `jax.Device`, or a `Mesh` to share the rows among several.
        max_time: Seconds after which to keep the best model so far.
        checkpoint: A folder from which the same fit can go on, if this one is killed.

    Attributes:
        converged_, gap_: Whether the freshly checked optimality gap is within `tol`, and that gap.

    >>> model = SVC(kernel="linear").fit([[-2], [-1], [1], [2]], ["no", "no", "yes", "yes"])
    >>> model.support_.tolist(), model.predict([[0.5]]).tolist()
    ([1, 2], ['yes'])
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **PairwiseClassifier._parameter_constraints,
        "C": [COST],
    }

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: Any = None,
        verbose: bool | None = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
        memory_budget: float | str | None = None,
        device: DeviceChoice = None,
        max_time: float | None = None,
        checkpoint: str | PathLike | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _problem(self, pair: Pair) -> Problem:
        return formulations.for_loss(Hinge(), pair.rows, pair.signs, pair.weights, float(self.C), self.tol)


class NuSVC(PairwiseClassifier):
    """`SVC` with ν in place of C: at most that share of rows violate the margin, and at least it support it.

    >>> NuSVC(nu=0.5).fit([[-2], [-1], [1], [2]], [0, 0, 1, 1]).predict([[0.5]]).tolist()
    [1]
    """

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **PairwiseClassifier._parameter_constraints,
        "nu": [FRACTION],
    }

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: Any = None,
        verbose: bool | None = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
        memory_budget: float | str | None = None,
        device: DeviceChoice = None,
        max_time: float | None = None,
        checkpoint: str | PathLike | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _check_feasible(self, class_totals: np.ndarray) -> None:
        limit = largest_nu(class_totals)
        if self.nu > limit * (1 + 1e-12):
            advice = Context(prec=3, rounding=ROUND_DOWN).create_decimal_from_float(limit * (1 + 1e-13))
            raise ValueError(
                f"specified nu is infeasible: nu={self.nu} is more than twice the smaller class's share "
                f"of some pair of classes. Use nu <= {advice.normalize():f}, or class_weight='balanced'."
            )

    def _problem(self, pair: Pair) -> Problem:
        return formulations.nu_classification(pair.rows, pair.signs, pair.weights, self.nu, self.tol)

    def _solve(self, solver: DualSolver, problems: Sequence[Problem]) -> list[Outcome]:
        """The model is divided by its margin, so a thin one magnifies the gap. Then `tol` is tightened."""
        outcomes, problems = solver.solve(problems), list(problems)

        def can_sharpen(i: int) -> bool:
            return (
                _is_uncertain(outcomes[i], WANTED_GAP)
                and outcomes[i].worst_gap <= problems[i].tol > LEAST_TOL
            )

        while thin := list(filter(can_sharpen, range(len(problems)))):
            for i in thin:
                tighter = max(problems[i].tol / 30, LEAST_TOL)
                problems[i] = problems[i].starting_at(outcomes[i].coef)._replace(tol=tighter)
            for i, outcome in zip(
                thin, solver.solve([problems[i] for i in thin], TIGHTENING_STEPS), strict=True
            ):
                outcomes[i] = outcome._replace(n_iter=outcome.n_iter + outcomes[i].n_iter)
        return outcomes

    def _scale(self, outcome: Outcome) -> float:
        return 1 / _margin(outcome) if _margin(outcome) > 0 else 1.0

    def _objection(self, outcomes: Sequence[Outcome]) -> str | None:
        if not any(_is_uncertain(o, DOUBTFUL_GAP) and o.worst_gap <= self.tol for o in outcomes):
            return None
        return (
            f"NuSVC found no margin: the classes overlap as much as nu={self.nu} allows, so the best model "
            "is all but constant and these predictions are arbitrary. Raise nu, or use SVC."
        )


def largest_nu(class_totals: np.ndarray) -> float:
    """The limit that the most unequal pair of classes sets, from each class's total weight."""
    return formulations.largest_nu(np.array([1, -1]), np.array([class_totals.min(), class_totals.max()]))


def _margin(outcome: Outcome) -> float:
    return (outcome.multipliers[1] - outcome.multipliers[0]) / 2


def _is_uncertain(outcome: Outcome, share: float) -> bool:
    return not _margin(outcome) > max(outcome.worst_gap / share, LEAST_TOL)
