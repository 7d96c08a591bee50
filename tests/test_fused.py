"""The GPU path. Without a GPU its kernels are interpreted; with one, the same tests run on it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import classification, regression
from sklearn import kernel_ridge, svm

import kernax
from kernax import kernels
from kernax._hardware import Hardware, using
from kernax.fused import launch
from kernax.fused.matvec import fused_matvec
from kernax.solvers.dual.problem import Variables
from kernax.solvers.dual.smo import smo

KERNELS = {
    "rbf": lambda d: kernels.RBF(1 / d),
    "per-feature": lambda d: kernels.RBF(np.linspace(0, 2 / d, d)),
    "exponential": lambda d: kernels.Exponential(d**-0.5),
    "matern": lambda d: kernels.Matern(d**-0.5, nu=2.5),
    "poly": lambda d: kernels.Polynomial(1 / d, degree=3),
    "sigmoid": lambda d: kernels.Sigmoid(1 / d),
    "cosine": lambda d: kernels.Cosine(),
    "sum": lambda d: 2 * kernels.RBF(1 / d) + kernels.Linear() * kernels.Cosine(),
}
SHAPES = [(3, 1), (32, 5), (100, 1), (100, 40)]
CASES = [("rbf", *shape) for shape in SHAPES] + [
    (name, *SHAPES[number % 4]) for number, name in enumerate(list(KERNELS)[1:], -1)
]


def on_gpu_path(is_fused):
    return using(Hardware.current()._replace(is_gpu=True, is_fused=is_fused))


@pytest.fixture(params=[True, False], ids=["fused", "xla"])
def gpu_path(request, recwarn):
    with on_gpu_path(request.param):
        yield
    assert not [warning for warning in recwarn if "plain XLA runs" in str(warning.message)]


def product_problem(d, k):
    rng = np.random.default_rng(d)
    X = rng.normal(size=(300, d)).astype(np.float32)
    return X, np.vstack([X[:50], X[:650:2] + 0.5]), rng.normal(size=(200, k)).astype(np.float32)


@pytest.mark.parametrize(("name", "d", "k"), CASES)
def test_product_is_as_accurate_as_float32(name, d, k):
    kernel, (X, Z, V) = KERNELS[name](d), product_problem(d, k)
    with jax.enable_x64(True):
        exact = np.asarray(kernax.gram(kernel, X.astype(float), Z.astype(float))) @ V
    errors = []
    for is_fused in True, False:
        with on_gpu_path(is_fused):
            program = jax.make_jaxpr(lambda V: kernax.matvec(kernel, X, Z, V))(V)
            assert ("pallas_call" in str(program)) == is_fused
            errors.append(np.linalg.norm(kernax.matvec(kernel, X, Z, V) - exact))
    assert errors[0] <= 4 * errors[1] < 1e-4 * np.linalg.norm(exact)


def test_product_composes_with_grad_and_vmap():
    X, Z, V = product_problem(3, 1)
    results = []
    for is_fused in True, False:
        with on_gpu_path(is_fused):
            total = jax.value_and_grad(lambda gamma: jnp.sum(kernax.matvec(kernels.RBF(gamma), X, Z, V) ** 2))
            results.append(jax.vmap(total)(jnp.array([0.3, 1.0])))
    assert_allclose(*results, rtol=1e-4)


@pytest.mark.parametrize(("name", "n", "n_classes"), [("SVC", 2700, 3), ("NuSVC", 200, 4), ("SVR", 1800, 0)])
def test_svms_have_libsvms_answer(gpu_path, name, n, n_classes):
    X, y = classification(n, n_classes=n_classes) if n_classes else regression(n)
    options = {"decision_function_shape": "ovo"} if n_classes else {}
    options["tol"] = 1e-5 if name == "NuSVC" else 1e-3  # its values are divided by a small margin
    ours, theirs = (getattr(library, name)(**options).fit(X, y) for library in (kernax, svm))
    method = "decision_function" if n_classes else "predict"
    assert_allclose(getattr(ours, method)(X[:200]), getattr(theirs, method)(X[:200]), atol=0.01)


def test_ridge_and_sgd(gpu_path):
    X, y = regression(2400)
    ridge = kernax.KernelRidge(kernel="rbf", gamma=0.1, memory_budget=40).fit(X, y)
    assert_allclose(
        ridge.predict(X), kernel_ridge.KernelRidge(kernel="rbf", gamma=0.1).fit(X, y).predict(X), atol=1e-3
    )
    model = kernax.KernelRegressor(n_centers=100, random_state=0)
    objective = model.fit(X, y).objective_
    assert_allclose(objective, model.set_params(solver="exact").fit(X, y).objective_, rtol=0.01)


def test_costly_entries_are_stored_on_the_device():
    X, y = classification(1300, d=400)
    with on_gpu_path(is_fused=False):
        ours = kernax.SVC().fit(X, y)
    assert_allclose(ours.decision_function(X), svm.SVC().fit(X, y).decision_function(X), atol=0.01)


def test_plain_xla_runs_if_a_kernel_does_not_compile(monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr("kernax.fused.matvec.launch", refuse)
    X, Z, V = product_problem(7, 1)
    with on_gpu_path(True), pytest.warns(RuntimeWarning, match="plain XLA runs.*shared memory"):
        assert_allclose(
            kernax.matvec(kernels.RBF(), X, Z, V), kernax.gram(kernels.RBF(), X, Z) @ V, atol=1e-3
        )


class H100:
    platform, id, process_index = "gpu", 0, 0


def lowered_for_cuda(function, *arguments):
    pytest.importorskip("jax.experimental.pallas.triton", exc_type=ImportError)
    card = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("name", "d", "k"), CASES)
def test_product_lowers_for_cuda(name, d, k, float64):
    hardware, kernel = Hardware((H100(),), True, True), jax.tree.map(np.float32, KERNELS[name](d))
    arguments = (kernel, *product_problem(d, k), np.array([300, 200], np.int32))
    assert "triton" in lowered_for_cuda(lambda *arguments: fused_matvec(hardware, *arguments), *arguments)


@pytest.mark.parametrize(("n_groups", "dtype"), [(1, np.float32), (2, np.float64)])
def test_smo_lowers_for_cuda(n_groups, dtype, float64, monkeypatch):
    monkeypatch.setattr(Hardware, "current", lambda: Hardware((H100(),), True, True))
    monkeypatch.setattr(launch, "_compiles", lambda *_: True)
    numbers, whole_numbers = np.zeros((5, 1152)), np.zeros((5, 1152), np.int32)
    variables = Variables(whole_numbers, *[numbers] * 5, whole_numbers)
    pairs = jax.vmap(lambda *problem: smo(*problem, jnp.array(1e-3), jnp.int32(100), n_groups))
    assert "triton" in lowered_for_cuda(pairs, np.zeros((5, 1152, 1152), dtype), variables, numbers, numbers)
