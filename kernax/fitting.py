"""The functional entry point."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import optax

from kernax._arrays import Array, Rows, cast, count_rows, home, is_float, namespace, on_host, take
from kernax._checks import require_positive
from kernax._compile import is_traced
from kernax._hardware import DeviceChoice, Hardware, choose_hardware, using
from kernax.arguments import Arguments, warm_start
from kernax.growth import check_n_centers, train
from kernax.implicit import Cotangent, pull_back
from kernax.kernels import Kernel, Linear
from kernax.losses import JointLoss, Loss
from kernax.matrices.memory import budget_in_bytes
from kernax.matrices.products import as_rows
from kernax.matrices.source import float_dtype
from kernax.model import Model
from kernax.solvers.checkpoint import Checkpoint, fingerprint
from kernax.solvers.driver import Progress, Settings, Solution
from kernax.task import Task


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
    max_centers: int | None = None,
    centers: Rows | None = None,
    init: Model | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_time: float | None = None,
    checkpoint: str | os.PathLike | None = None,
    memory_budget: float | str | None = None,
    verbose: bool | None = None,
    device: DeviceChoice = None,
) -> Model:
    """Minimise ½‖f‖² + C Σ_i w_i·loss(y_i, f(x_i)) over f(x) = Σ_j a_j·k(z_j, x) + b.

    `jax.grad` reaches the kernel, the loss, X, y, C, the weights and the centres. Under `jit` and `vmap`
    it computes in the dtype of its input; otherwise it goes to float64 where it needs to. Nothing warns
    here, so look at `model.converged`.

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
        n_centers: How many rows serve as the centres z. For "sgd", "auto" adds centres until they stop
            helping on held-out rows or, under `jit`, takes up to 4,096.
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

    >>> from kernax import kernels, losses
    >>> X, y = np.array([[0.0], [1.0], [3.0], [4.0]]), np.array([-1, -1, 1, 1])
    >>> model = fit(kernels.RBF(gamma=0.5), losses.Hinge(), X, y, C=10.0)
    >>> bool(model.converged), np.sign(model(np.array([[0.5], [3.5]]))).tolist()
    (True, [-1.0, 1.0])
    """
    if solver not in ("sgd", "exact"):
        raise ValueError(f"solver must be 'sgd' or 'exact', but is {solver!r}.")
    for name, value in ("tol", tol), ("max_iter", max_iter), ("max_time", max_time):
        if value is not None:
            require_positive(name, value)
    check_n_centers(n_centers, max_centers)
    hardware = choose_hardware(device, X)
    with using(hardware):
        X, centers, budget = (
            as_rows(X),
            None if centers is None else as_rows(centers),
            budget_in_bytes(memory_budget),
        )
    if init is not None and centers is None and n_centers == "auto" and type(kernel) is not Linear:
        n_centers, centers = "all", None if len(init.coef) == count_rows(X) else init.centers
    y, sample_weight = (None if part is None else home(part).asarray(part) for part in (y, sample_weight))
    arguments = Arguments(kernel, loss, X, centers, y, sample_weight, C, key, init, tol)
    options = _Options(solver, fit_intercept, n_centers, max_centers, max_iter, optimizer)
    found = _Fit(options, hardware, budget, verbose, max_time, checkpoint)(arguments)

    target_shape = found.coef.shape[1:] if y.ndim == 2 or isinstance(loss, JointLoss) else ()
    coef, centers = found.coef, X if centers is None else centers
    if found.centers is not None:
        centers = take(centers, found.centers)
    elif found.weight_vectors is not None:
        # Each weight vector serves as a centre, so the model's formula holds as it stands.
        centers = found.weight_vectors
    coef, intercept = coef.reshape(len(coef), *target_shape), found.intercept.reshape(target_shape)
    with using(hardware.local):
        numbers = jax.device_put((coef, intercept, found.objective, found.converged, found.gap, found.n_iter))
    return Model(kernel, centers, *numbers)


class _Options(NamedTuple):
    solver: str
    fit_intercept: bool
    n_centers: int | str
    max_centers: int | None
    max_iter: int | None
    optimizer: optax.GradientTransformation | None


class _Found(NamedTuple):
    coef: Array
    """In the order of the caller's rows or of `centers`, or the identity if there are weight vectors."""
    weight_vectors: Array | None
    centers: Array | None
    intercept: Array
    objective: Array
    converged: Array
    gap: Array
    n_iter: Array


class _Fit(NamedTuple):
    """Everything about a fit that is never traced."""

    options: _Options
    hardware: Hardware
    budget: int
    verbose: bool | None
    max_time: float | None
    checkpoint: str | os.PathLike | None

    def __call__(self, arguments: Arguments) -> _Found:
        """Under `grad` alone the solvers get concrete values, and run just as they do when called directly."""
        leaves, structure = jax.tree.flatten(arguments)
        # Only what is traced passes through JAX, which would round the rest to float32.
        traced = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        if not traced:
            return self.solve(arguments)[0]
        wants_rows = namespace(arguments.X, arguments.centers) is not np

        def whole(values: dict[int, Array]) -> Arguments:
            return structure.unflatten([values.get(place, leaf) for place, leaf in enumerate(leaves)])

        def forward(values: dict[int, Array]) -> tuple[_Found, Any]:
            found, dual = self.solve(whole(values))
            return found, (values, found, dual)

        def backward(kept: Any, cotangent: _Found) -> tuple[dict[int, Array]]:
            values, found, dual = kept
            gradients = structure.flatten_up_to(
                self.derive(whole(values), found, dual, cotangent, wants_rows)
            )
            return (
                {
                    place: namespace(gradients[place]).asarray(gradients[place], jax.typeof(value).dtype)
                    if is_float(value)
                    else None
                    for place, value in values.items()
                },
            )

        differentiable = jax.custom_vjp(lambda values: forward(values)[0])
        differentiable.defvjp(forward, backward)
        return differentiable(traced)

    @contextlib.contextmanager
    def _task(self, arguments: Arguments, hardware: Hardware, *other_values: Any) -> Iterator[Task]:
        traced = is_traced(arguments, other_values)
        with contextlib.nullcontext() if traced else jax.enable_x64(True), using(hardware):
            yield arguments.to_task(self.budget, self.options.solver == "sgd", traced)

    def solve(self, arguments: Arguments) -> tuple[_Found, Array]:
        solver, fit_intercept, n_centers, max_centers, max_iter, optimizer = self.options
        if (self.max_time or self.checkpoint) and is_traced(arguments):
            raise ValueError("max_time and checkpoint need Python, so they cannot be used under jit or vmap.")
        checkpoint = (
            Checkpoint(self.checkpoint, fingerprint(arguments, self.options)) if self.checkpoint else None
        )
        dtype = float_dtype(arguments.kernel, arguments.X)
        with (
            Progress(self.verbose, self.max_time, checkpoint) as progress,
            self._task(arguments, self.hardware) as task,
        ):
            settings, start = (
                Settings(fit_intercept, arguments.tol, max_iter, progress),
                functools.partial(warm_start, arguments.init),
            )
            task, solution, _ = train(task, solver, settings, optimizer, n_centers, max_centers, start)
        coef, weight_vectors = solution.coef, None
        if task.is_linear:
            coef, weight_vectors = np.eye(coef.shape[1]), coef.T
        elif task.centers is None:
            coef = _unshuffled(coef, task)
        ending = (solution.intercept, solution.objective, solution.converged, solution.gap, solution.n_iter)
        found = cast(
            _Found(coef, weight_vectors, task.centers, *map(namespace(ending).asarray, ending)), dtype
        )
        return found, cast(solution.dual, dtype)

    def derive(
        self, arguments: Arguments, found: _Found, dual: Array, cotangent: _Found, wants_rows: bool
    ) -> Arguments:
        dtype, hardware = float_dtype(arguments.kernel, arguments.X), self.hardware.local
        if len(self.hardware.devices) > 1:
            arguments = on_host(arguments._replace(key=None))._replace(key=arguments.key)
        with self._task(arguments, hardware, cotangent, found) as task:
            task, is_exact = task._replace(centers=on_host(found.centers)), self.options.solver == "exact"

            def for_task(numbers: _Found) -> Cotangent:
                coef = on_host(numbers.weight_vectors.T if task.is_linear else numbers.coef)
                coef = take(coef, task.source.index) if task.centers is None and not task.is_linear else coef
                return cast(
                    Cotangent(coef, *on_host((numbers.intercept, numbers.objective))), task.weights.dtype
                )

            solution = Solution.guess(*for_task(found)[:2], cast(on_host(dual), task.weights.dtype))
            gradients = pull_back(
                task, solution, for_task(cotangent), is_exact, self.options.fit_intercept, dtype, wants_rows
            )
            rows, y, weights = _unshuffled((gradients.rows, gradients.y, gradients.weights), task)
            centers = gradients.centers
            if wants_rows and arguments.centers is None and task.centers is not None:
                rows = jax.tree.map(
                    lambda whole, part: jax.numpy.asarray(whole).at[task.centers].add(part), rows, centers
                )
            rows = on_host(rows)
        nothing = jax.tree.map(
            lambda leaf: np.zeros(np.shape(leaf)), arguments._replace(X=None, centers=None)
        )
        has_weights, has_centers = arguments.sample_weight is not None, arguments.centers is not None
        return nothing._replace(
            kernel=gradients.kernel,
            loss=gradients.loss,
            X=rows if wants_rows else arguments.X,
            centers=centers if wants_rows and has_centers else arguments.centers,
            y=y.reshape(arguments.y.shape) if y.size == arguments.y.size else arguments.y,
            sample_weight=weights if has_weights else None,
            C=gradients.C,
        )


def _unshuffled(tree: Any, task: Task) -> Any:
    return take(tree, namespace(task.source.index).argsort(task.source.index))
