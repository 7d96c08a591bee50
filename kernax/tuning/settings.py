"""An estimator's hyperparameters as a point to descend from: their logarithms, and the way back."""

import contextlib
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import is_classifier

from kernax._runtime.arrays import Array, is_float, on_host
from kernax.estimators.classifier import KernelClassifier
from kernax.estimators.kernel_ridge import KernelRidge
from kernax.estimators.named_kernels import named_kernel
from kernax.estimators.regressor import KernelRegressor
from kernax.estimators.svc import SVC
from kernax.estimators.svr import SVR
from kernax.estimators.targets import for_each_quantile, spread
from kernax.kernels import Kernel, Mahalanobis
from kernax.kernels.base import VectorKernel
from kernax.losses import Absolute, EpsilonInsensitive, Hinge, JointLoss, Loss, Quantile, Squared
from kernax.training.task import class_targets

# Held-out losses are far noisier than a fit that stops here.
TRIAL_TOL = 1e-2
MOST_C, MOST_RIDGE_C = 300.0, 1e6
# ε as a share of a small batch's error, which is well above that of the final fit.
THIN_TUBE = 0.1
WIDTHS = (".gamma", ".metric")
BUILT_IN_FIELDS, MOST_OWN_FIELDS = (*WIDTHS, ".scale", ".power"), 4
# A step changes a signed number by this share of what it does a logarithm. There may be a network's worth.
SIGNED_PACE = 0.3

Point = dict[str, Any]
"""log C and log ε, and the kernel's numbers by their paths.

A positive one has a "shared" logarithm and, if it may be a γ for each feature, "offsets" from that. Any
other is "signed", and is measured in units of its starting size.
"""


class Space(NamedTuple):
    """`kernel` and `loss` hold the starting values."""

    estimator: Any
    kernel: Kernel
    scaled_kernel: Kernel
    """With `gamma="scale"`, if the kernel was given by name."""
    loss: Loss
    n_features: int
    n_classes: int
    spread: float
    """y's, or the margin."""
    options: dict[str, Any]
    """For `kernax.fit`."""
    confusion: dict[Any, float]
    """The latest loss for each pair of classes, which all the folds share."""
    seed: int

    @staticmethod
    def check(estimator: Any) -> None:
        if type(estimator) not in (SVC, SVR, KernelRidge, KernelClassifier, KernelRegressor):
            raise TypeError(
                "GradientSearchCV tunes kernax's SVC, SVR, KernelRidge, KernelClassifier and "
                f"KernelRegressor, alone or at the end of a Pipeline, but was given {estimator!r}."
            )
        estimator._validate_params()
        if not estimator._has_feature_rows:
            raise ValueError(f"kernel={estimator.kernel!r} has no gradient. Give a name or a Kernel object.")

    @classmethod
    def of(cls, estimator: Any, X: np.ndarray, y: np.ndarray, weights: np.ndarray, seed: int) -> "Space":
        kernels = [
            named_kernel(estimator.kernel, gamma, estimator.degree, estimator.coef0, X, weights)
            if isinstance(estimator.kernel, str)
            else on_host(estimator.kernel)
            for gamma in (estimator.gamma, "scale")
        ]
        n_classes = y.max() + 1 if is_classifier(estimator) else 0
        if isinstance(estimator, KernelClassifier | KernelRegressor):
            loss = estimator._choose_loss(n_classes)
        elif type(estimator) is SVR:
            loss = EpsilonInsensitive(estimator.epsilon)
        else:
            loss = Hinge() if n_classes else Squared()
        n_centers, centers = getattr(estimator, "n_centers", "all"), getattr(estimator, "centers", None)
        is_whole = centers is None and n_centers in ("all", "auto")
        options = {
            "solver": "exact" if is_whole else getattr(estimator, "solver", "exact"),
            "n_centers": "all" if is_whole else n_centers,
            "centers": centers,
            "fit_intercept": getattr(estimator, "fit_intercept", True),
            "memory_budget": estimator.memory_budget,
            "verbose": False,
            "tol": None if type(loss) is Squared else TRIAL_TOL,
        }
        unit = 1.0 if n_classes else float(np.mean(spread(y, weights))) or 1.0
        return cls(estimator, kernels[0], kernels[1], loss, X.shape[1], n_classes, unit, options, {}, seed)

    @property
    def quiet(self) -> dict[str, Any]:
        """The parameters that make the estimator fit for a trial."""
        own = self.estimator.get_params(deep=False)
        wanted = self.options | {"probability": False, "checkpoint": None, "warm_start": False}
        wanted["random_state"] = self.seed if own.get("random_state") is None else own["random_state"]
        return {name: value for name, value in wanted.items() if name in own}

    def targets(self, y: np.ndarray) -> np.ndarray:
        """What `kernax.fit` takes for these values or class numbers."""
        if not self.n_classes:
            return for_each_quantile(self.loss, y)
        is_joint = isinstance(self.loss, JointLoss)
        return np.asarray(class_targets(y, self.n_classes, is_joint))

    @property
    def _unit_of_C(self) -> float:
        """Where the loss grows as |y − f|, C has y's units."""
        return self.spread if isinstance(self.loss, EpsilonInsensitive | Absolute | Quantile) else 1.0

    def candidates(self) -> list[Point]:
        """Places to start from: the estimator's own, and a few that suit the data's scale."""
        usual: Point = self._replace(kernel=self.scaled_kernel).start() | {"C": np.log(5 * self._unit_of_C)}
        widths = [
            {name: log + shift * name.endswith(WIDTHS) for name, log in usual["shared"].items()}
            for shift in ((-1.5, 0, 1.5) if any(name.endswith(WIDTHS) for name in usual["shared"]) else (0,))
        ]
        # The scale that suits a field of the user's own is unknown, so each is tried farther afield.
        own = [n for n, log in usual["shared"].items() if not (np.ndim(log) or n.endswith(BUILT_IN_FIELDS))]
        for name, shift in itertools.product(own[:MOST_OWN_FIELDS], (-3, -1.5, 1.5, 3)):
            widths.append(usual["shared"] | {name: usual["shared"][name] + shift})
        return [self.start(), *(usual | {"shared": shared} for shared in widths)]

    def bounded(self, point: Point, loss: float = 0.0) -> Point:
        """Past these limits fits grow slow, and held-out losses hardly change."""
        most = np.log(self._unit_of_C * (MOST_RIDGE_C if type(self.loss) is Squared else MOST_C))
        if (
            "epsilon" in point and loss > 0
        ):  # a tube far thinner than the errors makes every row a support vector
            point = point | {"epsilon": np.maximum(point["epsilon"], np.log(0.3 * np.sqrt(2 * loss)))}
        return point | {"C": np.minimum(point["C"], most)}

    def _tuned_leaves(self) -> dict[str, Array]:
        """A `coef0` can make a kernel indefinite, and a warp's points must stay in order."""
        return {
            name: leaf
            for name, leaf in _named_leaves(self.kernel).items()
            if (is_float(leaf) or type(leaf) is int)
            and not name.endswith((".coef0", ".warp.knots", ".warp.values"))
        }

    def valid_part(self, point: Point, last: Point, X: np.ndarray) -> Point:
        """`point`, except for the numbers that the kernel refuses, which stay as they were in `last`."""
        kept = point | {"shared": last["shared"], "signed": last["signed"]}
        for kind in "shared", "signed":
            for name, value in point[kind].items():
                tried = kept | {kind: kept[kind] | {name: value}}
                with contextlib.suppress(ValueError):
                    self.at(tried, np)[0].validate(X)
                    kept = tried
        return kept

    def from_ridge(self, kernel: Kernel, alpha: float, error: float) -> tuple["Space", Point]:
        """`kernel`, with the settings that act most like ridge with this penalty and mean squared error."""
        miss = error**0.5
        # Ridge's coefficients are its misses over alpha, and where a loss has a kink, C bounds them.
        pull = miss if isinstance(self.loss, EpsilonInsensitive | Absolute | Quantile) else 1
        space = self._replace(kernel=kernel)
        point = space.start() | {"C": np.log(pull / alpha)}
        point |= {"epsilon": np.log(THIN_TUBE * miss + 1e-30)} if "epsilon" in point else {}
        return space, space.bounded(point)

    def start(self) -> Point:
        C = getattr(self.estimator, "C", None) or 1 / (np.mean(self.estimator.alpha) or 1 / MOST_RIDGE_C)
        point: Point = {"C": np.log(C), "shared": {}, "offsets": {}, "signed": {}}
        counts = _feature_counts(self.kernel, self.n_features)
        for name, leaf in self._tuned_leaves().items():
            if name in counts or (name.endswith(".scale") and np.ndim(leaf) == 0 and leaf >= 0):
                logs = np.log(np.maximum(leaf, 1e-3 * np.max(leaf) + 1e-30))
                point["shared"][name] = np.mean(logs)
                if counts.get(name, 0) > 1:
                    point["offsets"][name] = logs - np.mean(logs) + np.zeros(counts[name])
            elif np.all(np.asarray(leaf) > 0):
                point["shared"][name] = np.log(leaf)
            else:
                point["signed"][name] = np.zeros(np.shape(leaf))
        if type(self.loss) is EpsilonInsensitive:
            point["epsilon"] = np.log(np.clip(self.loss.epsilon, 0.01 * self.spread, 0.5 * self.spread))
        return self.bounded(point)

    def at(self, point: Point, xp: Any = jnp) -> tuple[Kernel, Loss, Array]:
        leaves = _named_leaves(self.kernel)
        for name, shared in point["shared"].items():
            leaves[name] = xp.exp(shared + point["offsets"].get(name, 0))
        for name, signed in point["signed"].items():
            leaves[name] = leaves[name] + signed * SIGNED_PACE * (
                np.sqrt(np.mean(np.square(leaves[name]))) or 1
            )
        loss = EpsilonInsensitive(xp.exp(point["epsilon"])) if "epsilon" in point else self.loss
        return jax.tree.unflatten(jax.tree.structure(self.kernel), leaves.values()), loss, xp.exp(point["C"])

    def parameters(self, point: Point, is_tidy: bool = True) -> dict[str, Any]:
        """The point as arguments to `set_params`. If it `is_tidy`, equal γ become one number."""
        point = jax.tree.map(lambda leaf: np.asarray(leaf, float), point)
        point["offsets"] = {
            name: offsets for name, offsets in point["offsets"].items() if offsets.any() or not is_tidy
        }
        kernel, loss, C = jax.tree.map(
            lambda leaf: leaf if np.ndim(leaf) else float(leaf), on_host(self.at(point, np))
        )
        found: dict[str, Any] = {"alpha": 1 / C} if isinstance(self.estimator, KernelRidge) else {"C": C}
        if "epsilon" in point:
            is_named = isinstance(getattr(self.estimator, "loss", ""), str)
            found |= {"epsilon": loss.epsilon} if is_named else {"loss": loss}
        if not isinstance(self.estimator.kernel, str) or isinstance(kernel, Mahalanobis):
            return found | {"kernel": kernel}
        return found | ({"gamma": kernel.gamma} if point["shared"] else {})


def _named_leaves(kernel: Kernel) -> dict[str, Array]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(kernel)}


def _feature_counts(kernel: Kernel, n_features: int, path: str = "") -> dict[str, int]:
    """For each γ that may be a vector, its length."""
    n_features = len(getattr(kernel, "columns", range(n_features)))
    counts = (
        {f"{path}.gamma": n_features} if isinstance(kernel, VectorKernel) and hasattr(kernel, "gamma") else {}
    )
    for name, part in vars(kernel).items():
        if isinstance(part, Kernel):
            counts |= _feature_counts(part, n_features, f"{path}.{name}")
    return counts
