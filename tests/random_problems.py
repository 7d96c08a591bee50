"""Seeded random problems on the kinds of data that people have: discrete, repeated, offset and lopsided."""

import functools
import os

import numpy as np
from scipy.spatial.distance import cdist

import kernax
from kernax._runtime.sizes import CPU

N_PROBLEMS = int(os.environ.get("KERNAX_PROBLEMS", "40"))
KINDS = ["SVC", "SVR", "KernelRidge", "NuSVC", "NuSVR", "OneClassSVM", "KernelClassifier", "KernelRegressor"]
LAYOUTS = ["continuous", "discrete", "repeated", "rare column", "mixed units", "offset"]
# The first problems share their shapes, so that the short mode compiles little.
N_PLAIN = 28
# These reach faults of rounding: a variable paired with itself, and long float32 sums of one sign.
TELLING_SEEDS = {1849, 2020, 2785}
# The numbers of rows past which the precision, the working set, the factorisation or the centres change.
THRESHOLDS = {
    "KernelRidge": [CPU.float64_rows, CPU.direct_rows],
    "KernelClassifier": [CPU.float64_rows, CPU.whole_problem, CPU.few_rows],
    "KernelRegressor": [CPU.float64_rows, CPU.whole_problem, CPU.few_rows],
}
ROUTES = {
    "default": {},
    "exact": {"solver": "exact"},
    "steps": {"solver": "sgd", "n_centers": "all", "max_iter": 100_000},
    "centres": {"solver": "sgd", "n_centers": 64, "max_iter": 100_000},
}


def seeds(share):
    """The seeds of a test that has this share of all the problems."""
    return range(round(share * N_PROBLEMS))


def lay_out(X, layout, random):
    """Standard normal rows made untidy: the values that the targets follow, and those that a model sees."""
    n, d = X.shape
    if layout == "discrete":
        X = np.digitize(X, [0] if random.random() < 0.5 else [-1, 0, 1]) - 0.5
    elif layout == "repeated":
        X = X[random.integers(random.choice([4, 12, 50]), size=n) % n]
    elif layout == "rare column":
        X = np.column_stack([X[:, :-1], np.isin(np.arange(n), random.choice(n, 1 + n // 50))])
    if layout == "mixed units":
        return X, X * 10 ** -random.permutation(np.append(0, random.uniform(1, 6, d - 1)))
    return X, X + (layout == "offset") * 10 ** random.uniform(2, 6, d)


def gram(kernel, gamma, X, Z):
    """From differences, since inner products would lose the digits of offset rows."""
    if kernel in ("rbf", "laplacian"):
        return np.exp(-gamma * cdist(X, Z, "sqeuclidean" if kernel == "rbf" else "cityblock"))
    return X @ Z.T if kernel == "linear" else (gamma * X @ Z.T + 1) ** 3


class Problem:
    """An estimator and its data. `traits` is a second generator, so the telling seeds keep their rows."""

    def __init__(self, seed):
        self.random, self.traits = np.random.default_rng(seed), np.random.default_rng([seed, 1])
        self.seed, self.kind = seed, KINDS[seed % 8]
        self.has_loss, self.has_classes = seed % 8 >= 6, self.kind in ("SVC", "NuSVC", "KernelClassifier")
        self.is_plain, self.is_telling = seed < N_PLAIN, seed in TELLING_SEEDS
        self.is_large = not self.is_plain and seed % 101 in (0, 50)
        self.layout = (
            "continuous" if self.is_telling else LAYOUTS[seed // 8 % 6 if seed >= N_PLAIN else seed % 7 % 6]
        )
        if self.is_large and self.layout in ("discrete", "repeated"):  # merging would leave few rows
            self.layout = "continuous"
        self._draw_rows(*self._draw_shape())
        self._draw_model()

    def _draw_shape(self):
        random, is_fixed = self.random, self.is_plain or self.has_loss
        n = random.integers(*(1800, 2300) if self.is_large else (80, 140) if is_fixed else (12, 280))
        d = 3 if is_fixed or self.is_large else random.choice([1, 3, 12])
        if self.is_telling or self.is_plain:
            return n, d
        if self.is_large:
            n = self.traits.choice(
                THRESHOLDS.get(self.kind, [CPU.float64_rows, CPU.whole_problem])
            ) + self.traits.integers(2)
        d = self.traits.choice([1, 2, 3]) if d < 12 else d
        return n, max(d, 2 if self.is_large and self.layout == "rare column" else 1)

    def _draw_rows(self, n, d):
        random = self.random
        scale, self.unit = 10 ** random.uniform(-3, 3), 10 ** random.uniform(-1, 1)
        X = random.normal(size=(n, d))
        is_kept = random.random((n, d)) < 0.9
        X, seen = lay_out(
            X * is_kept if self.is_telling or not self.is_large else X, self.layout, self.traits
        )
        signal = np.sin(2 * X[:, 0]) + X[:, -1] / 2 + random.uniform(0.1, 1) * random.normal(size=n)
        n_classes = 3 if self.kind in ("SVC", "NuSVC") and not self.is_plain and random.random() < 0.3 else 2
        if self.has_classes:
            self.y = np.argsort(np.argsort(signal)) * n_classes // n
        else:
            self.y = self.unit * (signal + 1000 * (self.layout == "offset"))
        self.weights = random.integers(1, 4, n).astype(float) if random.random() < 0.5 else np.ones(n)
        self.kernel = "rbf"
        if not (self.is_plain or self.is_large):
            self.kernel = str(random.choice(["rbf", "rbf", "laplacian", "poly", "linear"]))
        if self.layout == "offset" and self.kernel in ("poly", "linear"):  # LIBSVM could not judge these
            self.kernel = "rbf"
        self.gamma = 10 ** random.uniform(-1.5, 0.5) / d / scale ** (2 - (self.kernel == "laplacian"))
        self.X = seen if self.kernel == "linear" else scale * seen

    def _draw_model(self):
        self.C = 10 ** self.random.uniform(-2, 2)
        self.nu = self.random.uniform(*(0.3, 0.5) if self.kind == "NuSVC" else (0.05, 0.95))
        self.model = getattr(kernax, self.kind)(kernel=self.kernel, gamma=self.gamma, coef0=1)
        wanted = {
            "C": self.C,
            "alpha": 1 / self.C,
            "nu": self.nu,
            "epsilon": 0.1,
            "decision_function_shape": "ovo",
        }
        self.options = {name: value for name, value in wanted.items() if name in self.model.get_params()}
        self.model.set_params(**self.options)
        self.route = list(ROUTES)[self.seed // 8 % 3 if self.is_plain else self.traits.integers(4)]
        if self.route == "centres" and self.kernel != "rbf":
            self.route = "steps"
        if self.has_loss:
            self.model.set_params(random_state=0, **ROUTES[self.route])
        if self.has_loss and self.is_large and self.route == "centres":  # so many that they crowd each other
            self.model.set_params(n_centers=512)

    @functools.cached_property
    def K(self):
        return gram(self.kernel, self.gamma, self.X, self.X)

    @property
    def shape(self):
        """Problems of one shape share their compiled programs, so they are run together."""
        return self.is_large, self.kernel, self.kind, self.route * self.has_loss, self.X.shape[1], len(self.y)
