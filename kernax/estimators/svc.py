"""Support vector classifiers with scikit-learn's interface and LIBSVM's answers."""

from collections.abc import Sequence
from decimal import ROUND_DOWN, Context

import numpy as np

from kernax.estimators.pairs import Pairs, PairwiseClassifier
from kernax.estimators.parameters import COST, FRACTION, parameter, with_parameters
from kernax.losses import Hinge
from kernax.solvers.dual import formulations
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.problem import Problem
from kernax.solvers.dual.solver import DualSolver, go_on

# A margin that has not shown itself at this tolerance counts as none.
LEAST_TOL = 1e-8
# The gap should end within the first share of the margin. Past the second, the margin is in doubt.
WANTED_GAP, DOUBTFUL_GAP = 0.01, 0.1
# Where there is no margin SMO crawls, so tightening gets this many steps for each row.
TIGHTENING_STEPS = 500


@with_parameters
class SVC(PairwiseClassifier):
    """The C-support vector classifier, with the parameters and attributes of `sklearn.svm.SVC`.

    These differ from scikit-learn's, or are new:

    Args:
        kernel: Also any other kernel's name, or a `kernax.kernels.Kernel`.
        gamma: Also one for each feature.
        cache_size: Megabytes for kernel values. By default the problem and the machine decide.
        verbose: Whether to print the plan and show progress. None shows the progress of long fits, in a
            terminal or notebook.
        warm_start: Whether to start from the last fit, where that had as many rows and classes.
        memory_budget: Megabytes, or text such as "2GB". The default is half of the device's memory.
        device: "cpu", "gpu", "gpu:1", a `jax.Device`, or a `Mesh` to share the rows among several.
        max_time: Seconds after which to keep the best model so far.
        checkpoint: A folder from which the same fit can go on, if this one is killed.

    Attributes:
        converged_, gap_: Whether the freshly checked optimality gap is within `tol`, and that gap.
        model_: The decision values as a `Model`. With more than two classes, it gives one for each pair.
        plan_: How the model was fitted. Print it.
        label_order_: The places in `classes_`, in the order in which they win ties. A model file has its own.

    >>> model = SVC(kernel="linear").fit([[-2], [-1], [1], [2]], ["no", "no", "yes", "yes"])
    >>> model.support_.tolist(), model.predict([[0.5]]).tolist()
    ([1, 2], ['yes'])
    """

    C: float = parameter(COST, default=1.0)

    @property
    def _cost(self) -> float:
        return float(self.C)

    def _problems(self, pairs: Pairs) -> list[Problem]:
        whole = formulations.for_loss(Hinge(), pairs.rows, pairs.signs, pairs.weights, self._cost, self.tol)
        return [whole.part(run) for run in pairs.runs]


@with_parameters
class NuSVC(PairwiseClassifier):
    """`SVC` with ν in place of C: at most that share of rows violate the margin, and at least it support it.

    >>> NuSVC(nu=0.5).fit([[-2], [-1], [1], [2]], [0, 0, 1, 1]).predict([[0.5]]).tolist()
    [1]
    """

    nu: float = parameter(FRACTION, default=0.5)

    def _check_feasible(self, class_totals: np.ndarray) -> None:
        limit = largest_nu(class_totals)
        if self.nu > limit * (1 + 1e-12):
            advice = Context(prec=3, rounding=ROUND_DOWN).create_decimal_from_float(limit * (1 + 1e-13))
            raise ValueError(
                f"specified nu is infeasible: nu={self.nu} is more than twice the smaller class's share "
                f"of some pair of classes. Use nu <= {advice.normalize():f}, or class_weight='balanced'."
            )

    def _problems(self, pairs: Pairs) -> list[Problem]:
        return [
            formulations.nu_classification(
                pairs.rows[run], pairs.signs[run], pairs.weights[run], self.nu, self.tol
            )
            for run in pairs.runs
        ]

    def _solve(self, solver: DualSolver, problems: Sequence[Problem]) -> list[Outcome]:
        """The model is divided by its margin, so a thin one magnifies the gap. Then `tol` is tightened."""
        outcomes, progress = solver.solve(problems), solver.settings.progress
        while any(is_thin := list(map(_can_sharpen, problems, outcomes))) and not progress.must_stop:
            problems = [
                problem._replace(tol=max(problem.tol / 30, LEAST_TOL)) if thin else problem
                for problem, thin in zip(problems, is_thin, strict=True)
            ]
            outcomes = go_on(problems, outcomes, is_thin, lambda some: solver.solve(some, TIGHTENING_STEPS))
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


def _can_sharpen(problem: Problem, outcome: Outcome) -> bool:
    return _is_uncertain(outcome, WANTED_GAP) and outcome.worst_gap <= problem.tol and problem.tol > LEAST_TOL
