"""A fit as an operation that JAX can differentiate: the solvers forwards, and `implicit` backwards."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from kernax._runtime.arrays import FLOAT64, Array, cast, is_float, namespace, on_host, take
from kernax._runtime.checkpoint import Checkpoint
from kernax._runtime.compiling import full_precision, is_traced
from kernax._runtime.fingerprint import fingerprint
from kernax._runtime.hardware import Hardware, using
from kernax._runtime.pytree import PyTree, static
from kernax.gradients.pull_back import pull_back
from kernax.gradients.routes import Cotangent
from kernax.matrices.precision import float32_error
from kernax.matrices.source import float_dtype
from kernax.solvers.driver import Progress, Settings, Solution
from kernax.solvers.spread import robust_spread
from kernax.training.arguments import Arguments, warm_start
from kernax.training.growth import train
from kernax.training.task import Task

# A model stays in float64 if float32 would move its values by this share of y's spread, or of the margin.
ALLOWED_ERROR = 1e-3
# Where it cannot stay, it does not count as converged beyond this share.
RUINOUS_ERROR = 1e-2


class Options(NamedTuple):
    solver: str
    fit_intercept: bool
    n_centers: int | str
    max_centers: int | None
    max_iter: int | None
    optimizer: optax.GradientTransformation | None


class Found(NamedTuple):
    coef: Array
    """In the order of the caller's rows or of `centers`, or the identity if there are weight vectors."""
    weight_vectors: Array
    centers: Array | None
    intercept: Array
    objective: Array
    converged: Array
    gap: Array
    n_iter: Array


class Trail(PyTree):
    """What the gradient needs to know of a fit, besides its result."""

    dual: Array
    is_exact: bool = static()


class DifferentiableFit(NamedTuple):
    """Everything about a fit that is never traced."""

    options: Options
    hardware: Hardware
    budget: int
    verbose: bool | None
    max_time: float | None
    checkpoint: str | os.PathLike | None

    def __call__(self, arguments: Arguments) -> Found:
        """Under `grad` alone the solvers get concrete values, and run as they do when called directly."""
        leaves: list[Any] = jax.tree.leaves(arguments)
        structure: Any = jax.tree.structure(arguments)
        # Only what is traced passes through JAX, which would round the rest to float32.
        traced = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        if not traced:
            return self.solve(arguments)[0]
        wants_rows = namespace(arguments.X, arguments.centers) is not np

        def whole(values: dict[int, Array]) -> Arguments:
            return structure.unflatten([values.get(place, leaf) for place, leaf in enumerate(leaves)])

        def forward(values: dict[int, Array]) -> tuple[Found, Any]:
            values = _once_differentiable(values)
            found, trail = self.solve(whole(values), is_differentiated=True)
            return found, (values, found, trail)

        def backward(kept: Any, cotangent: Found) -> tuple[dict[int, Array]]:
            (values, found, trail), cotangent = kept, _once_differentiable(cotangent)
            gradients = structure.flatten_up_to(
                self.derive(whole(values), found, trail, cotangent, wants_rows)
            )
            return ({place: _like(value, gradients[place]) for place, value in values.items()},)

        differentiable = jax.custom_vjp(lambda values: self.solve(whole(values))[0])
        differentiable.defvjp(forward, backward)
        return differentiable(traced)

    @contextlib.contextmanager
    def _task(self, arguments: Arguments, hardware: Hardware, *other_values: Any) -> Iterator[Task]:
        traced = is_traced(arguments, other_values)
        with contextlib.nullcontext() if traced else jax.enable_x64(True), using(hardware), full_precision():
            yield arguments.to_task(self.budget, self.options.solver == "sgd", traced)

    def solve(self, arguments: Arguments, is_differentiated: bool = False) -> tuple[Found, Trail]:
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
            settings = Settings(fit_intercept, arguments.tol, max_iter, progress)
            task = task._replace(is_differentiated=is_differentiated)
            start = functools.partial(warm_start, arguments.init)
            task, solution, _ = train(task, solver, settings, optimizer, n_centers, max_centers, start)
            error = 0 if task.source.is_traced or dtype == FLOAT64 else _float32_share(task, solution)
        if is_differentiated:  # JAX will round whatever it is handed
            solution = solution._replace(converged=solution.converged & (error <= RUINOUS_ERROR))
        elif error > ALLOWED_ERROR:
            dtype = FLOAT64
        coef, weight_vectors = solution.coef, None
        if task.is_linear:
            coef, weight_vectors = np.eye(coef.shape[1]), coef.T
        elif task.centers is None:
            coef = _unshuffled(coef, task)
        ending = (solution.intercept, solution.objective, solution.converged, solution.gap, solution.n_iter)
        found = cast(
            Found(coef, weight_vectors, task.centers, *map(namespace(ending).asarray, ending)), dtype
        )
        return found, Trail(cast(solution.dual, dtype), bool(solution.exact_solver))

    def derive(
        self, arguments: Arguments, found: Found, trail: Trail, cotangent: Found, wants_rows: bool
    ) -> Arguments:
        dtype, hardware = float_dtype(arguments.kernel, arguments.X), self.hardware.local
        if len(self.hardware.devices) > 1:
            arguments = on_host(arguments._replace(key=None))._replace(key=arguments.key)
        with self._task(arguments, hardware, cotangent, found) as task:
            task, is_exact = task._replace(centers=on_host(found.centers)), trail.is_exact

            def for_task(numbers: Found) -> Cotangent:
                coef = on_host(numbers.weight_vectors.T if task.is_linear else numbers.coef)
                coef = take(coef, task.source.index) if task.centers is None and not task.is_linear else coef
                return cast(
                    Cotangent(coef, *on_host((numbers.intercept, numbers.objective))), task.weights.dtype
                )

            solution = Solution.guess(*for_task(found)[:2], cast(on_host(trail.dual), task.weights.dtype))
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
        # An argument that is not a traced float stands in for its gradient, which is never read.
        return arguments._replace(
            kernel=gradients.kernel,
            loss=gradients.loss,
            X=rows if wants_rows else arguments.X,
            centers=centers if wants_rows and arguments.centers is not None else arguments.centers,
            y=y.reshape(arguments.y.shape) if y.size == arguments.y.size else arguments.y,
            sample_weight=None if arguments.sample_weight is None else weights,
            C=gradients.C,
            **jax.tree.map(
                lambda leaf: np.zeros(np.shape(leaf)), {"init": arguments.init, "tol": arguments.tol}
            ),
        )


def _float32_share(task: Task, solution: Solution) -> float:
    """How far float32 would move the model's values, over the targets' spread."""
    source, coef = task.source, solution.coef
    if not np.isfinite(coef).all():
        return 0
    if task.is_linear:
        centers, coef = coef.T, np.eye(coef.shape[1])
    elif task.centers is None:
        centers, coef = source.rows, _unshuffled(coef, task)
    else:
        centers = take(source.rows if source.given_centers is None else source.given_centers, task.centers)
    error = float32_error(source.kernel, centers, coef, solution.intercept, source.rows)
    spread = robust_spread(task.y, task.weights) if task.classes is None else 1
    return np.max(error / np.where(spread > 1e-12 * abs(solution.intercept), spread, np.inf))


@jax.custom_jvp
def _unchanged(array: Array) -> Array:
    return array


@_unchanged.defjvp
def _refuse_second_derivative(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    raise TypeError(
        "Second derivatives through kernax.fit are not defined: it has only grad, vjp and jacrev. "
        "Take differences of gradients, or hold the fitted model fixed with jax.lax.stop_gradient."
    )


def _once_differentiable(tree: Any) -> Any:
    """Guard what a gradient is computed from. Autodiff of the solvers would give NaN, or worse."""
    return jax.tree.map(
        lambda leaf: _unchanged(leaf) if isinstance(leaf, jax.core.Tracer) and is_float(leaf) else leaf, tree
    )


def _like(value: Array, gradient: Array) -> Array | None:
    return namespace(gradient).asarray(gradient, jax.typeof(value).dtype) if is_float(value) else None


def _unshuffled(tree: Any, task: Task) -> Any:
    return take(tree, namespace(task.source.index).argsort(task.source.index))
