"""The functional entry point."""

import contextlib
from typing import Literal

import jax
import numpy as np
import optax

from kernax._arrays import Array, Rows, bucket, cast, count_rows, home, namespace, on_host, take
from kernax._checks import require, require_non_negative, require_positive
from kernax._compile import is_traced
from kernax._hardware import DeviceChoice, choose_hardware, using
from kernax.kernels import Kernel, Linear
from kernax.losses import JointLoss, Loss
from kernax.matrices.memory import budget_in_bytes
from kernax.matrices.products import check_pair, check_rows
from kernax.matrices.source import FLOAT64, Source, float_dtype
from kernax.model import Model
from kernax.solve import Task, count_centers, solve
from kernax.solvers.driver import Progress, Settings, Solution


def fit(
    kernel: Kernel,
    loss: Loss,
    X: Rows,
    y: Array,
    *,
    C: Array = 1.0,
    solver: Literal["sgd", "exact"] = "sgd",
    tol: float | None = None,
    max_iter: int | None = None,
    key: Array | None = None,
    sample_weight: Array | None = None,
    fit_intercept: bool = True,
    n_centers: int | Literal["auto", "all"] = "auto",
    centers: Rows | None = None,
    init: Model | None = None,
    optimizer: optax.GradientTransformation | None = None,
    memory_budget: float | str | None = None,
    verbose: bool | None = None,
    device: DeviceChoice = None,
) -> Model:
    """Minimise ½‖f‖² + C Σ_i w_i·loss(y_i, f(x_i)) over f(x) = Σ_j a_j·k(z_j, x) + b.

    It works under `jit` and `vmap`, where it computes in the dtype of its input. Called directly,
    it goes to float64 where it needs to. Nothing warns here, so look at `model.converged`.

    Args:
        kernel: A `kernax.kernels.Kernel`.
        loss: A `kernax.losses.Loss`.
        X: The rows: an array, or any pytree of arrays that `kernel` reads.
        y: A target for each row, or a column of them for each of several problems. Binary labels
            are ±1. A joint loss takes one-hot rows or, outside a trace, class numbers from 0.
        C: The weight of the loss against the penalty.
        solver: "sgd" takes stochastic subgradient steps, and "exact" solves the dual.
        tol: The relative gap at which to stop: by default 1e-2 for "sgd" and 1e-3 for "exact".
        max_iter: A limit on epochs, or on the exact solver's iterations.
        key: Shuffles the rows, and so chooses the centres. The default is a fixed key.
        sample_weight: The weights w.
        fit_intercept: Whether to fit b, which is not penalised.
        n_centers: How many rows serve as the centres z. "auto" is up to 4,096 for "sgd".
        centers: Rows to use as the centres instead.
        init: A model on the same centres to start from.
        optimizer: Replaces `optax.sgd(1.0)`. It sees gradients already scaled to a safe step.
        memory_budget: Megabytes, or text such as "2GB". The default is half of the device's memory.
        verbose: Whether to show progress. By default, long fits do in a terminal or notebook.
        device: "cpu", "gpu", "gpu:1", a `jax.Device`, or a `Mesh` to share the rows among several.
            The default is where X is, if that is an accelerator or a mesh, and otherwise JAX's own.

    >>> from kernax import kernels, losses
    >>> X, y = np.array([[0.0], [1.0], [3.0], [4.0]]), np.array([-1, -1, 1, 1])
    >>> model = fit(kernels.RBF(gamma=0.5), losses.Hinge(), X, y, C=10.0)
    >>> bool(model.converged), np.sign(model(np.array([[0.5], [3.5]]))).tolist()
    (True, [-1.0, 1.0])
    """
    with using(choose_hardware(device, X)):
        X = check_rows(kernel, "X", X)
        n_rows = count_rows(X)
        targets = _check_targets(loss, y, n_rows)
        weights = _check_weights(sample_weight, n_rows)
        _check_settings(C, solver, tol, max_iter)
        dtype = float_dtype(kernel, X)
        order = _shuffle(key, n_rows)
        if centers is None:
            count = count_centers(n_centers, n_rows, solver, type(kernel) is Linear)
            rows, chosen = X, None if count is None else _draw_centers(order, weights, count)
        else:
            X, centers = check_pair(kernel, X, centers)
            rows = jax.tree.map(lambda *parts: home(parts).concatenate(parts), X, centers)
            chosen = np.arange(n_rows, count_rows(rows))

        traced = is_traced(kernel, loss, rows, targets, weights, C, order, init, tol)
        with contextlib.nullcontext() if traced else jax.enable_x64(True), Progress(verbose) as progress:
            kernel_on_host, loss, C, init = on_host((kernel, loss, C, init))
            data = (loss, take(targets.reshape(n_rows, -1) * 1.0, order), take(weights, order), C * 1.0)
            source = Source(kernel_on_host, rows, order, budget_in_bytes(memory_budget), is_traced=traced)
            task = Task(source, *cast(data, dtype if traced else FLOAT64))._replace(centers=chosen)
            start = None if init is None else _warm_start(task, init)
            solution = solve(task, solver, Settings(fit_intercept, tol, max_iter, progress), optimizer, start)
        return _to_model(task, solution, X, targets.shape[1:], dtype).replace(kernel=kernel)


def _check_targets(loss: Loss, y: Array, n_rows: int) -> Array:
    if not isinstance(loss, Loss):
        raise TypeError(f"loss must be a kernax.losses.Loss, such as Hinge(), but is {loss!r}.")
    loss.validate()
    y = on_host(home(y).asarray(y))
    if y.ndim not in (1, 2) or len(y) != n_rows:
        raise ValueError(f"y has shape {y.shape}, but needs one entry or row for each of X's {n_rows} rows.")
    require("y", y, np.isfinite, "finite numbers")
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
    return y[:, None] == np.arange(y.max() + 1)


def _check_weights(sample_weight: Array | None, n_rows: int) -> Array:
    weights = (
        np.ones(n_rows) if sample_weight is None else on_host(home(sample_weight).asarray(sample_weight))
    )
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {n_rows} rows.")
    require_non_negative("sample_weight", weights)
    require_positive("The sum of sample_weight", weights.sum())
    return weights * 1.0


def _check_settings(C: Array, solver: str, tol: float | None, max_iter: int | None) -> None:
    if solver not in ("sgd", "exact"):
        raise ValueError(f"solver must be 'sgd' or 'exact', but is {solver!r}.")
    if np.ndim(C):
        raise ValueError(f"C must be one number, but has shape {np.shape(C)}. To try several, use jax.vmap.")
    for name, value in (("C", C), ("tol", tol), ("max_iter", max_iter)):
        if value is not None:
            require_positive(name, value)


def _shuffle(key: Array | None, n_rows: int) -> Array:
    if key is None:
        return np.random.default_rng(0).permutation(n_rows)
    bits = on_host(jax.random.bits(key, (bucket(n_rows),), np.uint32))[:n_rows]
    return namespace(bits).argsort(bits, stable=True)


def _draw_centers(order: Array, weights: Array, count: int) -> Array:
    """The first shuffled rows, passing over those of weight zero."""
    xp = namespace(order, weights)
    return take(order, xp.argsort(take(weights, order) == 0, stable=True)[:count])


def _warm_start(task: Task, init: Model) -> Solution:
    coef = init.coef.reshape(len(init.coef), -1)
    n_centers = task.source.size if task.centers is None else len(task.centers)
    if coef.shape[1] != task.y.shape[1] or not (task.is_linear or len(coef) == n_centers):
        raise ValueError(
            f"init has {len(coef)} centres and {coef.shape[1]} target(s), "
            f"but this fit has {n_centers} and {task.y.shape[1]}."
        )
    if task.is_linear:
        coef = init.centers.T @ coef
    elif task.centers is None:
        coef = take(coef, task.source.index)
    coef, intercept = cast((coef, init.intercept.reshape(-1)), task.y.dtype)
    return Solution.guess(coef, intercept, coef if task.centers is None and not task.is_linear else None)


def _to_model(
    task: Task, solution: Solution, X: Rows, target_shape: tuple[int, ...], dtype: np.dtype
) -> Model:
    coef, order = solution.coef, task.source.index
    if task.is_linear:
        # Each weight vector serves as a centre, so the model's formula holds as it stands.
        centers, coef = coef.T, np.eye(coef.shape[1])
    elif task.centers is None:
        centers, coef = X, take(coef, namespace(order).argsort(order))
    else:
        centers = take(task.source.rows, task.centers)
    coef, intercept = coef.reshape(len(coef), *target_shape), solution.intercept.reshape(target_shape)
    numbers = cast(
        (coef, intercept, solution.objective, solution.converged, solution.gap, solution.n_iter), dtype
    )
    return Model(task.source.kernel, centers, *jax.device_put(numbers))
