"""A fit as an operation that JAX can differentiate: the solvers forwards, and `pull_back` backwards."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax._runtime.arrays import FLOAT64, Array, cast, is_float, namespace, on_host, take
from kernax._runtime.checkpoint import Checkpoint
from kernax._runtime.compiling import full_precision, is_traced
from kernax._runtime.fingerprint import fingerprint
from kernax._runtime.hardware import Hardware, using
from kernax._runtime.progress import Progress
from kernax._runtime.pytree import PyTree, static
from kernax.gradients.linear_map import linear_map, with_derivatives_of
from kernax.gradients.optimum import follow_optimum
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

    @property
    def varying(self) -> list[Array]:
        """The arrays that have derivatives."""
        coef, _, weight_vectors = self.expansion
        return [coef if weight_vectors is None else weight_vectors, self.intercept, self.objective]

    def with_varying(self, arrays: list[Array]) -> "Result":
        name = "coef" if self.expansion.weight_vectors is None else "weight_vectors"
        expansion = self.expansion._replace(**{name: arrays[0]})
        return self._replace(expansion=expansion, intercept=arrays[1], objective=arrays[2])


class Residuals(PyTree):
    """What the gradient needs to know of a fit, besides its result."""

    dual: Array
    """In the caller's order."""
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

        def whole(values: dict[int, Array]) -> Arguments:
            return structure.unflatten([values.get(place, leaf) for place, leaf in enumerate(leaves)])

        wants_rows = namespace(arguments.X, arguments.centers) is not np
        return _Rule(self, whole, structure, wants_rows).differentiable(traced)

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
        dual = task.order.spread(solution.dual) if is_differentiated and solution.dual is not None else None
        return cast((result, Residuals(dual, fit.plan)), dtype)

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

            dual = take(cast(on_host(residuals.dual), task.weights.dtype), task.order.index)
            solution = Solution.guess(*for_task(result)[:2], dual)
            gradients = pull_back(Fit(task, plan, solution), for_task(cotangent), dtype, wants_rows)
            rows, y, weights = jax.tree.map(
                task.order.spread, (gradients.rows, gradients.y, gradients.weights)
            )
            centers = gradients.centers
            if wants_rows and arguments.centers is None and task.centers is not None:
                rows = jax.tree.map(
                    lambda whole, part: jnp.asarray(whole).at[task.centers].add(part), rows, centers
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


type Values = dict[int, Array]
"""The traced leaves of the arguments, by their places."""
type Found = tuple[Result, Residuals]


class _Rule(NamedTuple):
    """The solvers give the result, `pull_back` its gradients, and `follow_optimum` all other derivatives."""

    fit: DifferentiableFit
    whole: Callable[[Values], Arguments]
    structure: Any
    wants_rows: bool

    def differentiable(self, values: Values) -> Result:
        plain = jax.custom_jvp(lambda values: self.fit.solve(self.whole(values))[0])
        # To the outer levels of a second derivative the solver's answer is a constant, so it runs untraced.
        solved = jax.custom_jvp(lambda values: self.fit.solve(self.whole(values), is_differentiated=True))
        attached = jax.custom_jvp(lambda values, found: found[0])

        @solved.defjvp
        def hold_still(primals: tuple, _: tuple) -> tuple[Found, Found]:
            found = solved(*primals)
            return found, jax.tree.map(_no_tangent, found)

        @attached.defjvp
        def derive(primals: tuple, tangents: tuple) -> tuple[Result, Result]:
            return attached(*primals), self._push_forward(primals[0], primals[1], tangents[0])

        plain.defjvp(lambda primals, tangents: derive((*primals, solved(*primals)), tangents))
        return plain(values)

    def _push_forward(self, values: Values, found: Found, tangents: Values) -> Result:
        places = [place for place, value in values.items() if is_float(value)]
        constants = jax.tree.leaves((values, found))
        layout: Any = jax.tree.structure((values, found))

        def follow(constants: list[Array], floats: list[Array]) -> list[Array]:
            values, (result, residuals) = layout.unflatten(constants)
            arguments = self.whole(values | dict(zip(places, floats, strict=True)))
            optimum = lax.stop_gradient((result.expansion, result.intercept, residuals.dual))
            with using(self.fit.hardware.local), full_precision():
                return follow_optimum(
                    arguments, *optimum, residuals.plan, self.fit.options.fit_intercept, self.fit.budget
                )

        def floats_of(constants: list[Array]) -> list[Array]:
            return [jnp.asarray(layout.unflatten(constants)[0][place]) for place in places]

        def forward(constants: list[Array], inputs: list[Array]) -> list[Array]:
            return jax.jvp(functools.partial(follow, constants), [floats_of(constants)], [inputs])[1]

        def transposed_smoothly(constants: list[Array], bars: list[Array]) -> list[Array]:
            results, transposed = jax.vjp(functools.partial(follow, constants), floats_of(constants))
            return transposed([bar.astype(own.dtype) for bar, own in zip(bars, results, strict=True)])[0]

        def transposed(constants: list[Array], bars: list[Array]) -> list[Array]:
            values, (result, residuals) = layout.unflatten(constants)
            found = self.fit.derive(
                self.whole(values), result, residuals, result.with_varying(bars), self.wants_rows
            )
            gradients = self.structure.flatten_up_to(found)
            return [
                namespace(gradients[place]).asarray(gradients[place], jax.typeof(values[place]).dtype)
                for place in places
            ]

        backward = with_derivatives_of(transposed_smoothly, transposed)
        changes = linear_map(
            forward, backward, constants, [tangents[place] for place in places], found[0].varying
        )
        return jax.tree.map(_no_tangent, found[0]).with_varying(changes)


def _no_tangent(array: Array) -> np.ndarray:
    return np.zeros(np.shape(array), jax.typeof(array).dtype if is_float(array) else jax.dtypes.float0)
