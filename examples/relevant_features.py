"""Finding the three features that matter among thirty, by tuning a γ for each."""

import matplotlib.pyplot as plt
import numpy as np

import kernax

random = np.random.default_rng(0)
X = random.normal(size=(1000, 30))
y = np.sin(2 * X[:, 3]) + X[:, 11] * X[:, 27] / 2 + 0.1 * random.normal(size=1000)
train, test = slice(600), slice(600, None)

plain = kernax.KernelRidge(kernel="rbf").fit(X[train], y[train])
search = kernax.GradientSearchCV(plain).fit(X[train], y[train])
print(
    f"Test R² {plain.score(X[test], y[test]):.2f} before tuning, {search.score(X[test], y[test]):.2f} after"
)
print("The most relevant features are", np.sort(np.argsort(search.best_params_["gamma"])[-3:]))

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 5), layout="constrained")
kernax.plot.tuning_history(search, left)
kernax.plot.feature_relevance(search, ax=right)
plt.show()
