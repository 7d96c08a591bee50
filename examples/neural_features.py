"""Training a small network through an exact SVM: the SVM is refitted, and differentiated, at every step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kernax

random = np.random.default_rng(0)
X = random.normal(size=(1800, 20)).astype(np.float32)
directions = np.linalg.qr(random.normal(size=(20, 2)))[0]
y = np.sign((X @ directions).prod(1))  # exclusive or, in a hidden plane
test, pool = slice(1000), np.arange(1000, 1800)


def features(layers, X):
    return jnp.tanh(X @ layers[0]) @ layers[1]


def svm(X, y):
    return kernax.fit(kernax.kernels.RBF(0.5), kernax.losses.Hinge(), X, y, solver="exact")


@jax.grad
def gradient(layers, train, held_out):
    model = svm(features(layers, X[train]), y[train])
    return jax.nn.softplus(-3 * y[held_out] * model(features(layers, X[held_out]))).mean()


layers = [random.normal(size=shape).astype(np.float32) / shape[0] ** 0.5 for shape in [(20, 16), (16, 4)]]
optimizer = optax.adamw(0.03, weight_decay=0.3)
state = optimizer.init(layers)
for _ in range(120):
    updates, state = optimizer.update(
        gradient(layers, *np.split(random.permutation(pool), [250])), state, layers
    )
    layers = optax.apply_updates(layers, updates)

for name, rows in ("raw", X / 20**0.5), ("learnt", features(layers, X)):
    accuracy = np.mean(np.sign(svm(rows[pool], y[pool])(rows[test])) == y[test])
    print(f"Test accuracy on {name} features: {accuracy:.2f}")
