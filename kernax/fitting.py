"""The functional entry point."""

import os
from typing import Literal

import jax
from scipy import sparse

from kernax._runtime.arrays import Array, Rows, count_rows, device_namespace, widest_float
from kernax._runtime.checks import require_positive
from kernax._runtime.compiling import is_traced
from kernax._runtime.hardware import DeviceChoice, choose_hardware, using
from kernax._runtime.machine import budget_in_bytes
from kernax.gradients.rule import DifferentiableFit
from kernax.kernels import Kernel, Linear
from kernax.losses import JointLoss, Loss
from kernax.matrices.products import as_rows
from kernax.matrices.sparse import canonical, unsparse
from kernax.model import Model
from kernax.solvers.driver import Transformation
from kernax.training.arguments import Arguments
from kernax.training.task import Options


def fit(
    kernel: Kernel,
    loss: Loss,
    X: Rows,
    y: Array,
    *,
    C: Array = 1.0,
    solver: Literal["auto", "sgd", "exact"] = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    key: Array | None = None,
    sample_weight: Array | None = None,
    fit_intercept: bool = True,
    n_centers: int | Literal["auto", "all"] = "auto",
    max_centers: int | None = None,
    centers: Rows | None = None,
    init: Model | None = None,
    optimizer: Transformation | None = None,
    max_time: float | None = None,
    checkpoint: str | os.PathLike | None = None,
    memory_budget: float | str | None = None,
    verbose: bool | None = None,
    device: DeviceChoice = None,
) -> Model:
    """Minimise ½‖f‖² + C Σ_i w_i·loss(y_i, f(x_i)) over f(x) = Σ_j a_j·k(z_j, x) + b.

    Derivatives reach the kernel, the loss, X, y, C, the weights and the centres. Under `jit` and `vmap`
    it computes in the dtype of its input; otherwise it goes to float64 where it needs to, and so does the
    model. Nothing warns here, so look at `model.converged`.

    Args:
        kernel: A `kernax.kernels.Kernel`.
        loss: A `kernax.losses.Loss`.
        X: The rows: an array, a SciPy sparse matrix, or any pytree of arrays that `kernel` reads.
        y: A target for each row, or a column of them for each of several problems. Binary labels
            are ±1. A joint loss takes one-hot rows or, outside a trace, class numbers from 0.
        C: The weight of the loss against the penalty.
        solver: "sgd" takes stochastic subgradient steps, and "exact" solves the dual. "auto" takes
            whichever should be the quicker.
        tol: The relative gap at which to stop: by default 1e-2 for "sgd" and 1e-3 for "exact".
        max_iter: A limit on epochs or, with solver="exact", on that solver's iterations.
        key: Shuffles the rows, and so chooses the centres. The default is a fixed key.
        sample_weight: The weights w.
        fit_intercept: Whether to fit b, which is not penalised.
        n_centers: How many rows serve as the centres z. "auto" adds centres until they stop helping on
            held-out rows, or uses every row where that is the quicker. Under `jit` it cannot add any,
            so where a direct call would, it takes 4,096.
        max_centers: The most that "auto" may choose.
        centers: Rows to use as the centres instead.
        init: A model on the same centres to start from.
        optimizer: Replaces `optax.sgd(1.0)`. It sees gradients already scaled to a safe step.
        max_time: Seconds after which to return the best model so far.
        checkpoint: A folder from which the same call can go on, if this one is killed.
        memory_budget: Megabytes, or text such as "2GB". The default is half of the device's memory.
        verbose: Whether to show progress. By default, long fits do in a terminal or notebook.
        device: "cpu", "gpu", "gpu:1", a `jax.Device`, or a `Mesh` to share the rows among several.
            The default is where X is, if that is an accelerator or a mesh, and otherwise JAX's own.

    >>> import numpy as np
    >>> from kernax import kernels, losses
    >>> X, y = np.array([[0.0], [1.0], [3.0], [4.0]]), np.array([-1, -1, 1, 1])
    >>> model = fit(kernels.RBF(gamma=0.5), losses.Hinge(), X, y, C=10.0)
    >>> bool(model.converged), np.sign(model(np.array([[0.5], [3.5]]))).tolist()
    (True, [-1.0, 1.0])
    """
    options = Options(solver, n_centers, max_centers, fit_intercept, tol, max_iter, optimizer)
    options.validate()
    if max_time is not None:
        require_positive("max_time", max_time)
    _check_column_names(X, centers)
    hardware = choose_hardware(device, X)
    with using(hardware):
        X, centers = (
            rows if rows is None or sparse.issparse(rows) else as_rows(rows) for rows in (X, centers)
        )
        budget = budget_in_bytes(memory_budget)
    if init is not None and centers is None and n_centers == "auto" and type(kernel) is not Linear:
        centers = None if len(init.coef) == count_rows(X) else init.centers
    traced = is_traced(kernel, loss, X, centers, y, sample_weight, C, key, init)
    own_kernel, tables, callback = unsparse(kernel, [X, centers], budget, traced)
    y, sample_weight = (
        None if part is None else device_namespace(part).asarray(part) for part in (y, sample_weight)
    )
    arguments = Arguments(own_kernel, loss, tables[0], tables[1], y, sample_weight, C, key, init, tol)
    differentiable = DifferentiableFit(
        options._replace(tol=None), hardware, budget, verbose, max_time, checkpoint
    )
    expansion, intercept, *ending = differentiable(arguments)

    if not callback:  # only wide rows stay sparse in the model
        X, centers = tables
    centers = X if centers is None else centers
    if callback:
        centers = canonical(centers)[slice(None) if expansion.center_rows is None else expansion.center_rows]
    elif expansion.center_rows is not None or expansion.weight_vectors is not None:
        centers = expansion.centers(centers)
    score_shape = expansion.coef.shape[1:] if y.ndim == 2 or isinstance(loss, JointLoss) else ()
    coef = expansion.coef.reshape(len(expansion.coef), *score_shape)
    numbers = (coef, intercept.reshape(score_shape), *ending)
    if coef.dtype.itemsize <= widest_float().itemsize:  # JAX would round a wider model
        with using(hardware.local):
            numbers = jax.device_put(numbers)
    return Model(kernel, centers, *numbers)


def _check_column_names(X: Rows, centers: Rows | None) -> None:
    """Data frames are read by position."""
    own, others = (list(getattr(frame, "columns", ())) for frame in (X, centers))
    if own and others and own != others:
        raise ValueError(f"centers has the columns {others}, but X has {own}. Pass centers[X.columns].")
