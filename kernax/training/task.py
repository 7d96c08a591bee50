"""A training problem, before any choice of solver."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from kernax._runtime.arrays import FLOAT64, Array, cast, count_rows, namespace, on_host, take
from kernax._runtime.checks import require_positive
from kernax.losses import JointLoss, Loss, Squared
from kernax.matrices.source import Source
from kernax.model import Model
from kernax.solvers.driver import Transformation
from kernax.solvers.spread import robust_spread
from kernax.training.repeats import Distinct, Shuffled

SOLVERS = ("auto", "sgd", "exact")


@dataclasses.dataclass(frozen=True)
class ClassColumns:
    """A rows × classes array of targets that holds only each row's class, until NumPy asks for it."""

    codes: np.ndarray
    n_classes: int
    elsewhere: float
    """The target in the other classes' columns."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.n_classes

    def __getitem__(self, rows: Any) -> "ClassColumns":
        return dataclasses.replace(self, codes=self.codes[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.where(self.codes[:, None] == np.arange(self.n_classes), 1.0, self.elsewhere)


def class_targets(codes: np.ndarray, n_classes: int, is_joint: bool) -> Any:
    """One-hot rows for a joint loss, and otherwise signs: one column of them, or one for each class."""
    if n_classes == 2 and not is_joint:
        return 2.0 * codes - 1
    return ClassColumns(codes, n_classes, 0.0 if is_joint else -1.0)


class Options(NamedTuple):
    """What the user has asked for. The defaults are an SVM's."""

    solver: str = "exact"
    n_centers: int | str = "all"
    max_centers: int | None = None
    fit_intercept: bool = True
    tol: float | None = None
    max_iter: int | None = None
    optimizer: Transformation | None = None
    cache_bytes: float = np.inf
    shrinking: bool = True

    def validate(self) -> None:
        if self.solver not in SOLVERS:
            raise ValueError(f"solver must be 'auto', 'sgd' or 'exact', but is {self.solver!r}.")
        for name, value in ("tol", self.tol), ("max_iter", self.max_iter):
            if value is not None:
                require_positive(name, value)
        for name, words in ("n_centers", ("auto", "all")), ("max_centers", (None,)):
            count = getattr(self, name)
            is_count = isinstance(count, int | np.integer) and not isinstance(count, bool) and count > 0
            if not (is_count or count in words):
                allowed = ", ".join(map(repr, words))
                raise ValueError(f"{name} must be {allowed} or a whole number above 0, but is {count!r}.")


class WarmStart(NamedTuple):
    model: Model
    center_rows: Array = None
    """The caller's rows that were its centres, if that is known."""
    dual: np.ndarray | None = None
    """In the caller's order."""
    is_required: bool = False
    """Whether it is an error if the model does not suit the task."""


class Task(NamedTuple):
    """Minimise ½‖f‖² + C Σ_i weights_i·loss(y_i, f(x_i)) for each column of y. Rows are in `order`."""

    source: Source
    order: Distinct | Shuffled
    loss: Loss
    y: Array | ClassColumns
    weights: Array
    C: Array
    """For the squared loss it may have an entry for each column of y."""
    options: Options
    centers: Array = None
    """Positions in the source's rows, or in its given centres. None leaves them to the plan."""
    pool: Any = None
    """Those rows or centres as the caller gave them, for a model to take its own from."""
    score_shape: tuple[int, ...] = ()
    """Of one row of the caller's y."""
    is_streamed: bool = False
    """Whether the rows are too many to remember something about each."""
    is_differentiated: bool = False
    """Whether a gradient will be taken, which needs a closer approach to the optimum than a model does."""
    warm_start: WarmStart | None = None
    problem_sizes: np.ndarray | None = None
    """The lengths of the dual problems, if an SVM states those itself."""

    @classmethod
    def of(
        cls,
        source: Source,
        order: Distinct | Shuffled,
        loss: Loss,
        y: Any,
        C: Array,
        options: Options,
        pool: Any = None,
    ) -> "Task":
        """`y` is in the caller's order."""
        score_shape = y.shape[1:]
        if isinstance(y, ClassColumns):
            y = np.asarray(y) if source.is_traced else y[order.index]
        if not isinstance(y, ClassColumns):
            y = take(y.reshape(len(y), -1), order.index) * 1.0
        dtype = source.widest_dtype if source.is_traced else FLOAT64
        loss, y, weights, C = cast((on_host(loss), y, order.weights, C * 1.0), dtype)
        given = None if source.given_centers is None else np.arange(count_rows(source.given_centers))
        return cls(source, order, loss, y, weights, C, options, given, pool, score_shape)

    @property
    def is_constrained(self) -> bool:
        """Whether C is infinite, which makes the loss a constraint."""
        return namespace(self.C) is np and bool(np.all(np.isinf(self.C)))

    @property
    def is_least_squares(self) -> bool:
        return type(self.loss) is Squared

    @property
    def score_scale(self) -> Array:
        """What errors in the scores are measured against: the margin, or each column's spread."""
        has_margin = self.loss.needs_signs or isinstance(self.loss, JointLoss)
        return 1.0 if has_margin else robust_spread(np.asarray(self.y), self.weights)

    def with_dense_targets(self) -> "Task":
        return self._replace(y=namespace(self.y).asarray(self.y))

    @property
    def classes(self) -> np.ndarray | None:
        """A number for each row's class, if the loss has classes and they are not traced."""
        if isinstance(self.y, ClassColumns):
            return self.y.codes
        if not (
            isinstance(self.y, np.ndarray) and (self.loss.needs_signs or isinstance(self.loss, JointLoss))
        ):
            return None
        return self.y.argmax(1) if self.y.shape[1] > 1 else (self.y[:, 0] > 0).view(np.int8)
