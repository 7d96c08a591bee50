"""A fit as an operation that JAX can differentiate: the solvers forwards, and `pull_back` backwards."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from kernax._runtime.arrays import FLOAT64, Array, cast, is_float, namespace, on_host
from kernax._runtime.checkpoint import Checkpoint
from kernax._runtime.compiling import full_precision, is_traced
from kernax._runtime.fingerprint import fingerprint
from kernax._runtime.hardware import Hardware, using
from kernax._runtime.progress import Progress
from kernax._runtime.pytree import PyTree, static
from kernax.gradients.pull_back import pull_back
from kernax.gradients.routes import Cotangent
from kernax.matrices.precision import float32_error
from kernax.matrices.source import float_dtype
from kernax.solvers.driver import Solution
from kernax.training.arguments import Arguments
from kernax.training.plan import BasisKind, Plan
from kernax.training.result import Expansion, Fit
from kernax.training.run import train
from kernax.training.task import Options, Task

# A model stays in float64 if float32 would move its values by this share of y's spread, or of the margin.
ALLOWED_ERROR = 1e-3
# Where it cannot stay, it does not count as converged beyond this share.
RUINOUS_ERROR = 1e-2


class Result(NamedTuple):
    """The arrays of a model."""

    expansion: Expansion
    intercept: Array
    objective: Array
    converged: Array
    gap: Array
    n_iter: Array


class Residuals(PyTree):
    """What the gradient needs to know of a fit, besides its result."""

    dual: Array
    plan: Plan = static()


class DifferentiableFit(NamedTuple):
    """Everything about a fit that is never traced."""

    options: Options
    hardware: Hardware
    budget: int
    verbose: bool | None
    max_time: float | None
    checkpoint: str | os.PathLike | None

    def __call__(self, arguments: Arguments) -> Result:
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

        def forward(values: dict[int, Array]) -> tuple[Result, Any]:
            values = _once_differentiable(values)
            result, residuals = self.solve(whole(values), is_differentiated=True)
            return result, (values, result, residuals)

        def backward(kept: Any, cotangent: Result) -> tuple[dict[int, Array]]:
            (values, result, residuals), cotangent = kept, _once_differentiable(cotangent)
            gradients = structure.flatten_up_to(
                self.derive(whole(values), result, residuals, cotangent, wants_rows)
            )
            return ({place: _like(value, gradients[place]) for place, value in values.items()},)

        differentiable = jax.custom_vjp(lambda values: self.solve(whole(values))[0])
        differentiable.defvjp(forward, backward)
        return differentiable(traced)

    @contextlib.contextmanager
    def _task(self, arguments: Arguments, hardware: Hardware, *other_values: Any) -> Iterator[Task]:
        traced = is_traced(arguments, other_values)
        with contextlib.nullcontext() if traced else jax.enable_x64(True), using(hardware), full_precision():
            yield arguments.to_task(self.options, self.budget, traced)

    def solve(self, arguments: Arguments, is_differentiated: bool = False) -> tuple[Result, Residuals]:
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
            fit = train(task._replace(is_differentiated=is_differentiated), progress)
            expansion, solution = fit.expansion(), fit.solution
            error = 0 if task.source.is_traced or dtype == FLOAT64 else _float32_share(fit, expansion)
        if is_differentiated:  # JAX will round whatever it is handed
            solution = solution._replace(converged=solution.converged & (error <= RUINOUS_ERROR))
        elif error > ALLOWED_ERROR:
            dtype = FLOAT64
        ending = (solution.intercept, solution.objective, solution.converged, solution.gap, solution.n_iter)
        # All the rows are in the caller's order, so they need no positions.
        expansion = expansion._replace(center_rows=None) if fit.plan.basis == BasisKind.ROWS else expansion
        result = Result(expansion, *map(namespace(ending).asarray, ending))
        return cast((result, Residuals(solution.dual, fit.plan)), dtype)

    def derive(
        self, arguments: Arguments, result: Result, residuals: Residuals, cotangent: Result, wants_rows: bool
    ) -> Arguments:
        dtype, plan = float_dtype(arguments.kernel, arguments.X), residuals.plan
        if len(self.hardware.devices) > 1:
            arguments = on_host(arguments._replace(key=None))._replace(key=arguments.key)
        with self._task(arguments, self.hardware.local, cotangent, result) as task:
            task = task._replace(centers=on_host(result.expansion.center_rows))

            def for_task(numbers: Result) -> Cotangent:
                coef, _, weight_vectors = numbers.expansion
                coef = on_host(weight_vectors.T if plan.basis == BasisKind.FEATURES else coef)
                coef = task.order.gather(task.order.kept, coef) if plan.basis == BasisKind.ROWS else coef
                return cast(
                    Cotangent(coef, *on_host((numbers.intercept, numbers.objective))), task.weights.dtype
                )

            solution = Solution.guess(
                *for_task(result)[:2], cast(on_host(residuals.dual), task.weights.dtype)
            )
            gradients = pull_back(Fit(task, plan, solution), for_task(cotangent), dtype, wants_rows)
            rows, y, weights = jax.tree.map(
                task.order.spread, (gradients.rows, gradients.y, gradients.weights)
            )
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


def _float32_share(fit: Fit, expansion: Expansion) -> float:
    """How far float32 would move the model's values, over the targets' spread."""
    task, intercept = fit.task, fit.solution.intercept
    if not np.isfinite(expansion.coef).all():
        return 0
    centers = task.pool if fit.plan.basis == BasisKind.ROWS else expansion.centers(task.pool)
    error = float32_error(task.source.kernel, centers, expansion.coef, intercept, task.source.rows)
    scale = task.score_scale
    return np.max(error / np.where(scale > 1e-12 * abs(intercept), scale, np.inf))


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
