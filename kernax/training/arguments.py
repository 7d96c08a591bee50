"""The arguments of `fit`: checked, and turned into a task."""

from typing import NamedTuple

import jax
import numpy as np

from kernax._runtime.arrays import (
    Array,
    Rows,
    bucket,
    count_rows,
    namespace,
    on_host,
    shuffle_runs,
    take,
)
from kernax._runtime.checks import require, require_non_negative, require_positive
from kernax.kernels import Kernel
from kernax.losses import JointLoss, Loss, Quantile
from kernax.matrices.products import check_pair, check_rows
from kernax.matrices.source import Source
from kernax.model import Model
from kernax.training.choose import should_stream
from kernax.training.repeats import Shuffled
from kernax.training.task import ClassColumns, Options, Task, WarmStart


class Arguments(NamedTuple):
    """Those that may be traced."""

    kernel: Kernel
    loss: Loss
    X: Rows
    centers: Rows | None
    y: Array
    sample_weight: Array | None
    C: Array
    key: Array | None
    init: Model | None
    tol: Array | None

    def to_task(self, options: Options, budget: int, is_traced: bool) -> Task:
        kernel, y, weights, C = on_host((self.kernel, self.y, self.sample_weight, self.C))
        X = check_rows(kernel, "X", self.X)
        centers = None if self.centers is None else check_pair(kernel, X, self.centers)[1]
        n_rows = count_rows(X)
        y, weights = _check_targets(self.loss, y, n_rows), _check_weights(weights, n_rows)
        if np.ndim(C):
            raise ValueError(
                f"C must be one number, but has shape {np.shape(C)}. To try several, use jax.vmap."
            )
        require_positive("C", C)
        options = options._replace(tol=None if self.tol is None else float(self.tol))
        is_streamed = not is_traced and should_stream(X, y.shape, C, options, budget)
        index = _shuffle(self.key, n_rows, is_streamed)
        source = Source(kernel, X, index, budget, is_traced=is_traced, given_centers=centers)
        start = None if self.init is None else WarmStart(on_host(self.init), is_required=True)
        order = Shuffled(index, take(weights, index))
        task = Task.of(source, order, self.loss, y, C, options, pool=X if centers is None else centers)
        return task._replace(is_streamed=is_streamed, warm_start=start)


def _check_targets(loss: Loss, y: Array, n_rows: int) -> Array:
    if not isinstance(loss, Loss):
        raise TypeError(f"loss must be a kernax.losses.Loss, such as Hinge(), but is {loss!r}.")
    loss.validate()
    if y.ndim not in (1, 2) or len(y) != n_rows:
        raise ValueError(f"y has shape {y.shape}, but needs one entry or row for each of X's {n_rows} rows.")
    require("y", y, np.isfinite, "finite numbers")
    if isinstance(loss, Quantile) and np.shape(loss.quantile) not in ((), y.shape[1:]):
        raise ValueError(f"y has shape {y.shape}, but needs a column for each quantile in {loss.quantile}.")
    if loss.needs_signs:
        require(f"With {type(loss).__name__}, y", y, lambda y: np.abs(y) == 1, "-1 or +1 (try 2 * y - 1)")
    if not isinstance(loss, JointLoss):
        return y
    if y.ndim == 2:
        require("Each row's sum of one-hot y", y.sum(1), lambda total: np.isclose(total, 1), "1")
        return y
    if namespace(y) is not np:
        raise ValueError("A traced y does not tell the number of classes. Pass jax.nn.one_hot(y, n_classes).")
    require("y", y, lambda y: (y >= 0) & (y % 1 == 0), "class numbers from 0")
    return ClassColumns(y.astype(int), int(y.max()) + 1, 0.0)


def _check_weights(sample_weight: Array | None, n_rows: int) -> Array:
    weights = np.ones(n_rows) if sample_weight is None else sample_weight
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {n_rows} rows.")
    require_non_negative("sample_weight", weights)
    require_positive("The sum of sample_weight", weights.sum())
    return weights * 1.0


def _shuffle(key: Array | None, n_rows: int, in_runs: bool) -> Array:
    if in_runs:
        return shuffle_runs(n_rows, 0 if key is None else int(jax.random.bits(key, (), np.uint32)))
    if key is None:
        return np.random.default_rng(0).permutation(n_rows)
    bits = on_host(jax.random.bits(key, (bucket(n_rows),), np.uint32))[:n_rows]
    return namespace(bits).argsort(bits, stable=True)
