"""A training problem, before any choice of solver."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from kernax._runtime.arrays import Array
from kernax.kernels import Linear
from kernax.losses import JointLoss, Loss
from kernax.matrices.source import Source

# The preconditioner of a linear model is a square matrix with this many rows at most.
MAX_FEATURES = 4096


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


class Task(NamedTuple):
    """Minimise ½‖f‖² + C Σ_i weights_i·loss(y_i, f(x_i)) for each column of y."""

    source: Source
    loss: Loss
    y: Array | ClassColumns
    weights: Array
    C: Array
    centers: Array | None = None
    """Positions in the source's rows, or in its given centres. None stands for every row in use."""
    is_streamed: bool = False
    """Whether the rows are too many to remember something about each."""
    is_differentiated: bool = False
    """Whether a gradient will be taken, which needs a closer approach to the optimum than a model does."""

    @property
    def is_linear(self) -> bool:
        """Whether the solution has one coefficient for each feature, not for each centre."""
        source = self.source
        is_plain = type(source.kernel) is Linear and self.centers is None
        return is_plain and source.rows.shape[1] <= (
            MAX_FEATURES if self.is_streamed else min(source.size, MAX_FEATURES)
        )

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
