"""Support vector regression on a noisy sinc. A wider tube leaves fewer support vectors."""

import matplotlib.pyplot as plt
import numpy as np

import kernax

X = np.linspace(-3, 3, 100)[:, None]
y = np.sinc(X[:, 0]) + 0.15 * np.random.default_rng(0).normal(size=100)
figure, row = plt.subplots(1, 3, figsize=(13, 3.6), sharey=True, layout="constrained")
for ax, epsilon in zip(row, [0.1, 0.2, 0.5], strict=True):
    model = kernax.SVR(C=10, gamma=1.0, epsilon=epsilon).fit(X, y)
    kernax.plot.regression_fit(model, X, y, ax)
    print(f"ε = {epsilon}: {len(model.support_)} support vectors")
plt.show()
