"""The choice of plan, which needs no compiling, and what a time limit does to it."""

import numpy as np
import optax
import pytest

from kernax import kernels, losses
from kernax._runtime.hardware import Hardware, using
from kernax.matrices.source import Source
from kernax.training.choose import choose_plan, should_stream
from kernax.training.pace import Pace, cut_to_time
from kernax.training.repeats import Shuffled
from kernax.training.task import Options, Task

GB = 2**30
RIDGE = {"loss": losses.Squared(), "solver": "exact"}
LINEAR = {"kernel": kernels.Linear()}


def task_of(n, d=10, k=1, kernel=None, loss=None, C=1.0, budget=12 * GB, traced=False, grad=False, **options):
    X, index = np.broadcast_to(np.float32(1), (n, d)), np.arange(n)
    options = Options(**{"solver": "auto", "n_centers": "auto"} | options)
    source = Source(kernel or kernels.RBF(), X, index, budget, is_traced=traced)
    task = Task.of(source, Shuffled(index, np.ones(n)), loss or losses.Hinge(), np.ones((n, k)), C, options)
    return task._replace(is_streamed=should_stream(X, (n, k), C, options, budget), is_differentiated=grad)


# The task, the plan's title, and any of its other fields.
CASES = [
    ({"n": 100}, "SMO on 100 rows", {"allowed_rounding": 0, "tol": 1e-3}),
    ({"n": 65536}, "SMO on 65,536 rows", {"allowed_rounding": 1e-3, "storage": "recomputed when needed"}),
    ({"n": 65537}, "stochastic steps on 512 centres", {"grows": True, "tol": 1e-2}),
    ({"n": 50000, "k": 4}, "stochastic steps on 512 centres", {"grows": True}),
    ({"n": 20000, "loss": losses.Logistic()}, "Newton's method on 20,000 rows", {"rank": 576}),
    ({"n": 70000, "loss": losses.Logistic()}, "stochastic steps on 512 centres", {"grows": True}),
    ({"n": 900, "k": 3, "loss": losses.MulticlassHinge()}, "moves between classes on 900 rows", {}),
    ({"n": 900, "kernel": kernels.Sigmoid()}, "stochastic steps on 900 rows", {"fallback": None}),
    ({"n": 900, "optimizer": optax.adam(0.1)}, "stochastic steps on 900 rows", {}),
    # A solver's name means what it says, and a limit only limits.
    ({"n": 100, "solver": "sgd"}, "stochastic steps on 100 rows", {"fallback": None, "max_iter": None}),
    ({"n": 100, "solver": "sgd", "grad": True}, "stochastic steps on 100 rows", {}),
    ({"n": 10**5, "solver": "exact", "tol": 0.1}, "SMO on 100,000 rows", {"tol": 0.1}),
    ({"n": 100, "max_iter": 7}, "SMO on 100 rows", {"max_iter": 700}),
    ({"n": 100, "max_iter": 7, "solver": "exact"}, "SMO on 100 rows", {"max_iter": 7}),
    ({"n": 900, "n_centers": 50, "max_iter": 7}, "stochastic steps on 50 centres", {"fallback": None}),
    ({"n": 900, "n_centers": 50, "max_iter": 999}, "stochastic steps on 50 centres", {"max_iter": 256}),
    ({"n": 100, "tol": 0.1}, "SMO on 100 rows", {"tol": 1e-3}),
    (
        {"n": 100, "tol": 5e-4, "loss": losses.Squared()},
        "a Cholesky factorisation on 100 rows",
        {"tol": 1e-5},
    ),
    ({"n": 10**5, "C": np.inf}, "SMO on 100,000 rows", {}),
    # Centres.
    ({"n": 900, "n_centers": 5000}, "stochastic steps on 900 rows", {"centers_limit": "all rows"}),
    ({"n": 900, "max_centers": 50}, "stochastic steps on 50 centres", {"centers_limit": "max_centers"}),
    ({"n": 10**5, "n_centers": 4096}, "stochastic steps on 4,096 centres", {"block": None}),
    ({"n": 10**5, "n_centers": 4097}, "stochastic steps on 4,097 centres", {"block": 1024}),
    ({"n": 10**6, "budget": GB // 8}, "streamed stochastic steps on 512 centres", {"fallback": None}),
    ({"n": 10**5} | LINEAR, "stochastic steps on 10 features", {"allowed_rounding": 0}),
    ({"n": 10**5, "d": 5000} | LINEAR, "SMO on 100,000 rows", {}),
    # Gradients and traces.
    ({"n": 900, "n_centers": 50, "grad": True}, "SMO on 50 centres", {"aim": 1e-6, "tol": 1e-3}),
    ({"n": 9000, "grad": True}, "SMO on 9,000 rows", {"aim": 1e-3}),
    ({"n": 9000, "traced": True}, "SMO on 9,000 rows", {}),
    ({"n": 10**5, "traced": True}, "stochastic steps on 4,096 centres", {"grows": False, "fallback": None}),
    # Ridge.
    ({"n": 2304} | RIDGE, "a Cholesky factorisation on 2,304 rows", {}),
    ({"n": 2304, "k": 2, "C": np.array([1, 2])} | RIDGE, "an eigendecomposition on 2,304 rows", {}),
    ({"n": 9000} | RIDGE, "conjugate gradients on 9,000 rows", {"storage": "computed once and stored"}),
    ({"n": 9000, "k": 1000} | RIDGE, "a Cholesky factorisation on 9,000 rows", {}),
    ({"n": 9000, "budget": GB // 4} | RIDGE, "conjugate gradients on 9,000 rows", {"fallback": None}),
    ({"n": 9000, "n_centers": 99} | RIDGE, "conjugate gradients on 99 centres", {"tol": 1e-3}),
    ({"n": 9000, "d": 5000} | RIDGE | LINEAR, "linear least squares on 5,000 features", {}),
    # Costly entries are kept.
    ({"n": 9000, "d": 784}, "SMO on 9,000 rows", {"storage": "cached by column"}),
    ({"n": 2000, "d": 784}, "SMO on 2,000 rows", {"storage": "recomputed when needed"}),
]


@pytest.mark.parametrize(("task", "title", "fields"), CASES, ids=[title for _, title, _ in CASES])
def test_choice_of_plan(task, title, fields, compilations):
    plan = choose_plan(task_of(**task))
    assert plan.title == title and {name: getattr(plan, name) for name in fields} == fields
    assert title in str(plan) and plan.reason in str(plan)
    assert sum(size for _, size in plan.memory) <= plan.budget
    assert not compilations


def test_a_gpu_has_sizes_of_its_own():
    with using(Hardware.current()._replace(is_gpu=True)):
        assert choose_plan(task_of(10**5, n_centers=8192)).block is None
        assert choose_plan(task_of(9000, d=784)).storage == "computed once and stored"


def test_needs_that_fit_one_by_one_but_not_together_are_refused_with_their_sum():
    task = {"n": 10**6, "n_centers": 2048} | RIDGE
    rows, preconditioner = (size for _, size in choose_plan(task_of(**task)).memory)
    with pytest.raises(MemoryError, match=f"memory_budget={(rows + preconditioner) // 2**20 + 1} or more"):
        choose_plan(task_of(**task, budget=max(rows, preconditioner) + 1))


def test_steps_cannot_meet_a_hard_margin():
    with pytest.raises(ValueError, match="C=inf needs the exact solver"):
        choose_plan(task_of(100, C=np.inf, solver="sgd"))


@pytest.mark.parametrize(
    ("task", "seconds", "title"),
    [
        ({"n_centers": 16384}, 1000, "stochastic steps on 16,384 centres"),
        ({"n_centers": 16384}, 10, "stochastic steps on 2,048 centres"),
        ({"n_centers": 16384}, 0, "stochastic steps on 256 centres"),
        (RIDGE, 10, "conjugate gradients on 1,024 centres"),
        ({"solver": "exact"}, 0, "SMO on 300,000 rows"),
    ],
)
def test_a_plan_that_could_not_get_under_way_in_time_gets_fewer_centres(task, seconds, title):
    task = task_of(300_000, **task)
    planned = choose_plan(task)
    _, plan = cut_to_time(task, planned, Pace(entry=1e-9, multiply_add=2e-11), seconds)
    assert plan.title == title and (plan.centers_limit == "max_time") == (title != planned.title)
