"""The boundary as C grows, up to the hard margin, with a wide kernel and with a narrow one."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons

import kernax

X, y = make_moons(100, noise=0.22, random_state=3)
figure, grid = plt.subplots(2, 4, figsize=(14, 6), sharex=True, sharey=True, layout="constrained")
for row, gamma in zip(grid, [0.7, 8.0], strict=True):
    for ax, C in zip(row, [1, 10, 100, np.inf], strict=True):
        model = kernax.SVC(C=C, gamma=gamma).fit(X, y)
        kernax.plot.decision_regions(model, X, y, ax).set_title(f"γ = {gamma:g}, C = {C:g}")
        print(f"{ax.get_title()}: {len(model.support_)} support vectors, accuracy {model.score(X, y):.2f}")
plt.show()
