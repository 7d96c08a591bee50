"""A kernel and a loss of your own, and a test of Mercer's condition."""

import jax.numpy as jnp
import numpy as np

import kernax


class Tanimoto(kernax.kernels.Kernel):
    """The share of two fingerprints' bits that they have in common."""

    def __call__(self, X, Z):
        shared = X @ Z.T
        return shared / (X.sum(1)[:, None] + Z.sum(1) - shared)


class Neighbours(Tanimoto):
    """It looks like a similarity too, but it is not an inner product."""

    def __call__(self, X, Z):
        return 1.0 * (super().__call__(X, Z) > 0.2)


class LogCosh(kernax.losses.Loss):
    def value(self, y, f):
        return jnp.logaddexp(y - f, f - y) - jnp.log(2)


random = np.random.default_rng(0)
X = 1.0 * (random.random((600, 64)) < 0.25)
y = X[:, :8] @ random.normal(size=8) + X[:, 8] * X[:, 9] + 0.1 * random.standard_t(2, size=600)

for kernel in Tanimoto(), Neighbours():
    report = kernax.check_mercer(kernel, X)
    print(f"{type(kernel).__name__}: Mercer {report.is_mercer}, least eigenvalue {report.min_eigenvalue:.2g}")

model = kernax.KernelRegressor(LogCosh(), kernel=Tanimoto(), C=10, random_state=0).fit(X[:500], y[:500])
print(f"Test R² {model.score(X[500:], y[500:]):.2f}")
