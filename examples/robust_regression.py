"""Four losses under outliers, and a band between two quantiles."""

import matplotlib.pyplot as plt
import numpy as np

import kernax
from kernax.losses import Absolute, EpsilonInsensitive, Huber, Quantile, Squared

random = np.random.default_rng(0)
x = np.linspace(0, 6, 300)
X, truth = x[:, None], np.sin(x)
noisy = truth + (0.05 + x / 15) * random.normal(size=300)
spoilt = noisy + 5 * (random.random(300) < 0.1)


def fitted(loss, y):
    return kernax.KernelRegressor(loss, C=10, gamma=0.3, solver="exact").fit(X, y).predict(X)


figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 3.8), layout="constrained")
losses = {
    "squared": Squared(),
    "absolute": Absolute(),
    "ε-insensitive": EpsilonInsensitive(0.2),
    "Huber": Huber(0.3),
}
kernax.plot.loss_functions(losses, left)

middle.scatter(x, spoilt, s=6, color="grey")
for name, loss in losses.items():
    curve = fitted(loss, spoilt)
    middle.plot(x, curve)
    print(f"{name}: {np.abs(curve - truth).mean():.2f} from the truth")
middle.set_title("One target in ten is an outlier")

low, high = (fitted(Quantile(share), noisy) for share in (0.05, 0.95))
right.scatter(x, noisy, s=6, color="grey")
right.fill_between(x, low, high, alpha=0.3)
right.set_title("From the 5% to the 95% quantile")
print(f"The band holds {np.mean((low <= noisy) & (noisy <= high)):.0%} of the rows")
plt.show()
