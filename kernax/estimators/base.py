"""What all the estimators share: the work around a fit, reading X, and predicting from `model_`."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.callback import CallbackSupportMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from kernax._runtime.arrays import FLOAT64, Array, chunks, is_resident, on_host, take
from kernax._runtime.checkpoint import Checkpoint
from kernax._runtime.checks import require_rows
from kernax._runtime.fingerprint import fingerprint
from kernax._runtime.hardware import DeviceChoice, Hardware, choose_hardware, using
from kernax._runtime.machine import budget_in_bytes, is_large_file
from kernax._runtime.progress import Progress
from kernax.estimators._sklearn import StrOptions, check_sample_weight, num_samples, safe_indexing
from kernax.estimators.callbacks import calling_back
from kernax.estimators.frames import feature_labels, in_feature_order
from kernax.estimators.functions import checked_block, function_source, table_source
from kernax.estimators.named_kernels import KERNELS, named_kernel
from kernax.estimators.parameters import (
    NON_NEGATIVE,
    POSITIVE,
    REAL,
    nested_parameters,
    parameter,
    with_nested,
    with_parameters,
)
from kernax.kernels import Kernel, Linear
from kernax.matrices.buffers import movable
from kernax.matrices.host import PythonKernel
from kernax.matrices.source import Source
from kernax.matrices.sparse import canonical, dense
from kernax.matrices.stored import Columns
from kernax.model import Model
from kernax.training.repeats import Distinct, keep_repeats, merge_repeats
from kernax.training.result import Expansion

# float32 predictions may be off by this share of the target's spread, or of the margin.
PREDICTION_ERROR = 1e-3
# A checkpoint knows a kernel function by its values between every row and this many of them.
PROBED_ROWS = 32
# A model file adds these attributes, which a new fit outdates.
FROM_FILES = ("feature_indices_", "noise_scale_", "density_marks_", "label_order_")


@with_parameters
class Stoppable:
    """The parameters of a fit that can be stopped and resumed."""

    max_time: float | None = parameter(POSITIVE, None, default=None)
    checkpoint: str | os.PathLike | None = parameter(str, os.PathLike, None, default=None)


@with_parameters
class KernelEstimator(CallbackSupportMixin, BaseEstimator):
    """The base of every estimator. After `fit`, `kernel_` is the kernel with its γ worked out."""

    kernel: Any = parameter(StrOptions({*KERNELS, "precomputed"}), callable, default="rbf")
    gamma: Any = parameter(StrOptions({"scale", "auto"}), NON_NEGATIVE, "array-like", default="scale")
    degree: float = parameter(default=3)
    coef0: float = parameter(REAL, default=0.0)
    memory_budget: float | str | None = parameter(POSITIVE, str, None, default=None)
    verbose: bool | None = parameter("verbose", None, default=None)
    device: DeviceChoice = parameter(str, jax.Device, Mesh, None, default=None)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_precomputed
        tags.input_tags.sparse = not self._is_precomputed
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With `deep`, also the fields of a kernel or loss object, such as `kernel__gamma`."""
        found = super().get_params(deep)
        for name in ("kernel", "loss") if deep else ():
            found |= nested_parameters(name, found.get(name))
        return found

    def set_params(self, **params: Any) -> Self:
        """Kernels and losses are immutable, so setting one of their fields replaces them with a copy."""
        own, nested = self.get_params(deep=False) | params, {}
        for key in sorted(params):
            name, _, path = key.partition("__")
            if path and name in ("kernel", "loss") and name in own and not hasattr(own[name], "set_params"):
                own[name] = nested[name] = with_nested(name, own[name], path, params.pop(key))
        return super().set_params(**params | nested)

    def __getstate__(self) -> dict[str, Any]:
        """Devices cannot be pickled, so their name stands in."""
        state = dict(super().__getstate__())
        if isinstance(self.device, jax.Device | Mesh):
            state["device"] = Hardware.of(self.device).name
        return state

    def __sklearn_clone__(self) -> Self:
        # The copy has the device's name, which, unlike the device, can be copied deeply.
        return BaseEstimator.__sklearn_clone__(copy.copy(self)).set_params(device=self.device)

    @property
    def _is_precomputed(self) -> bool:
        return self.kernel == "precomputed"

    @property
    def _is_plain_callable(self) -> bool:
        return callable(self.kernel) and not isinstance(self.kernel, Kernel)

    @property
    def _has_feature_rows(self) -> bool:
        return not (self._is_precomputed or self._is_plain_callable)

    @property
    def _block_function(self) -> Callable[[Any, Any], np.ndarray]:
        """A plain callable maps two batches of rows to their block, as in scikit-learn's SVC."""
        return functools.partial(checked_block, self.kernel)

    @property
    def _score_shape(self) -> tuple[int, ...]:
        """Of a fitted model's values for one row."""
        return self.dual_coef_.shape[1:]

    @property
    def _ranks(self) -> tuple[int, ...] | None:
        """The order that a row's values must be in, if there is one."""
        return None

    @contextlib.contextmanager
    def _fitting(
        self, X: Any, y: Any, sample_weight: Any, params: dict[str, Any], method: str = "fit"
    ) -> Iterator[Progress]:
        """Check the parameters, and allow float64. A fit that fails leaves the estimator as it was."""
        self._validate_params()
        before = dict(vars(self))
        try:
            with calling_back(self, method, X, y, sample_weight, params) as callbacks:
                for name in FROM_FILES if method == "fit" else ():
                    self.__dict__.pop(name, None)
                hardware = choose_hardware(self.device, _if_array(X))
                self.device_ = hardware.name
                with jax.enable_x64(True), using(hardware):
                    checkpoint = self._open_checkpoint(X, y, sample_weight) if method == "fit" else None
                    max_time = self.max_time if isinstance(self, Stoppable) else None
                    with Progress(self.verbose, max_time, checkpoint, callbacks) as progress:
                        yield progress
        except BaseException:
            self.__dict__ = before
            raise

    def _open_checkpoint(self, X: Any, y: Any, sample_weight: Any) -> Checkpoint | None:
        settings = self.get_params(deep=False) if isinstance(self, Stoppable) and self.checkpoint else None
        if settings is None:
            return None
        # These may change from one try to the next.
        folder, *_ = (settings.pop(name) for name in ("checkpoint", "max_time", "verbose", "device"))
        if isinstance(settings.get("random_state"), np.random.RandomState):
            settings["random_state"] = settings["random_state"].get_state()
        settings["labels"] = [feature_labels(settings.get(name)) for name in ("gamma", "centers")]
        if self._is_plain_callable:  # it may read any state at all, so only its values can be trusted
            rows = self._read(X, reset=True)
            some = np.unique(np.linspace(0, num_samples(rows) - 1, PROBED_ROWS).astype(int))
            settings["kernel"] = self._block_function(rows, safe_indexing(rows, some)).astype(np.float32)
        start = self.model_.coef if settings.get("warm_start") and hasattr(self, "model_") else None
        return Checkpoint(folder, fingerprint(type(self).__name__, settings, X, y, sample_weight, start))

    def _draw_seed(self, progress: Progress) -> int:
        """Without a `random_state`, a fit that may be resumed takes its seed from its data."""
        if self.random_state is None and progress.checkpoint:
            return int(progress.checkpoint.identity[:7], 16)
        return int(check_random_state(self.random_state).randint(2**31))

    def _read(self, X: Any, reset: bool) -> Any:
        """X as a float array or a canonical sparse one. A plain callable may take anything at all."""
        if not reset and self._is_one_clean_row(X):
            return X
        if self._is_plain_callable:
            X = validate_data(self, X, reset=reset, skip_check_array=True)
            return X.tocsr() if sparse.issparse(X) else X  # other formats cannot give their rows
        if self._is_precomputed and sparse.issparse(X):
            raise TypeError("Sparse precomputed kernels are not supported. Pass X.toarray().")
        if is_resident(X) and not self._is_precomputed and X.ndim == 2:
            require_rows("X", validate_data(self, X, reset=reset, skip_check_array=True))
            return movable(
                X if X.dtype in (np.float32, np.float64) else X.astype(np.float32), Hardware.current()
            )
        # Converting a file of integers would copy it whole, so that is left to each chunk.
        dtype = "numeric" if is_large_file(X) else [np.float64, np.float32]
        X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=dtype)
        return canonical(X) if sparse.issparse(X) else X

    def _is_one_clean_row(self, X: Any) -> bool:
        """scikit-learn's checks would take a fifth of the time that predicting it does."""
        is_row = type(X) is np.ndarray and X.shape == (1, getattr(self, "n_features_in_", 0))
        is_named = hasattr(self, "feature_names_in_")
        return is_row and not is_named and X.dtype in (np.float32, np.float64) and np.isfinite(X).all()

    def _read_weights(self, sample_weight: Any, X: Any, y: np.ndarray) -> np.ndarray:
        if num_samples(X) != len(y):
            raise ValueError(
                f"X has {num_samples(X)} rows but y has {len(y)}: inconsistent numbers of samples."
            )
        if sample_weight is None:
            return np.ones(len(y))
        return check_sample_weight(sample_weight, y, dtype=np.float64, ensure_non_negative=True)

    def _in_feature_order(self, name: str, value: Any) -> Any:
        return in_feature_order(name, value, getattr(self, "feature_names_in_", None))

    def _read_centers(self, centers: Any, X: Any) -> Any:
        if centers is None:
            return None
        if not self._has_feature_rows:
            raise ValueError("centers needs a named kernel or a Kernel object. With this one, set n_centers.")
        centers = self._in_feature_order("centers", centers)
        centers = check_array(centers, accept_sparse="csr", dtype=np.float64, input_name="centers")
        if centers.shape[1] != X.shape[1]:
            raise ValueError(f"centers has {centers.shape[1]} features, but X has {X.shape[1]}.")
        return canonical(centers) if sparse.issparse(X) else dense(centers)

    def _prepare(
        self,
        X: Any,
        y: np.ndarray,
        sample_weight: np.ndarray,
        *,
        class_factors: Array = 1.0,
        seed: int = 0,
        centers: Any = None,
        is_streamed: bool = False,
    ) -> tuple[Source, Distinct]:
        """Set `kernel_`, and return the kernel matrix of the distinct rows."""
        weights, y = sample_weight * class_factors, y.reshape(len(y), -1)
        budget, self.kernel_ = budget_in_bytes(self.memory_budget), self.kernel
        if self._is_precomputed:
            return table_source(X, y, weights, seed, budget)
        if self._is_plain_callable:
            return function_source(self._block_function, X, y, weights, seed, budget)
        if isinstance(self.kernel, str):
            gamma, counted = self._in_feature_order("gamma", self.gamma), sample_weight * (weights > 0)
            self.kernel_ = named_kernel(self.kernel, gamma, self.degree, self.coef0, X, counted)
        self.kernel_ = on_host(self.kernel_)
        distinct = keep_repeats(weights, seed) if is_streamed else merge_repeats(X, y, weights, seed)
        source = Source.of(self.kernel_, X, distinct.index, budget, centers)
        source.kernel.validate(source.rows)
        return source, distinct

    def _keep_expansion(
        self, expansion: Expansion, pool: Any, source: Source, allowed_error: Array, class_sizes: Any = None
    ) -> None:
        """Set `model_`, in the cheapest precision that is within `allowed_error`."""
        rows = expansion.center_rows
        self._center_index = np.zeros(0, int) if rows is None else rows
        centers = rows if self._is_precomputed else expansion.centers(pool, select_rows)
        dtype = FLOAT64 if rows is None else source.dtype_for(expansion.coef, allowed_error)
        self._set_model(centers, expansion.coef, dtype.name, class_sizes)

    def _set_model(
        self, centers: Any, coef: np.ndarray, precision: str = "float64", class_sizes: Any = None
    ) -> None:
        """`coef` has two axes. The other fitted attributes must be set already."""
        if self._has_feature_rows:
            kernel = self.kernel_
        else:
            kernel = Columns() if self._is_precomputed else PythonKernel(self._block_function)
        has_pairs, is_single = class_sizes is not None and len(class_sizes) > 1, not self._score_shape
        self.model_: Model = Model(
            kernel,
            centers,
            coef[:, 0] if is_single else coef,
            np.reshape(self.intercept_, () if is_single else -1).copy(),
            getattr(self, "objective_", np.nan),
            getattr(self, "converged_", True),
            getattr(self, "gap_", np.nan),
            np.max(getattr(self, "n_iter_", 0), initial=0),
            class_sizes=tuple(map(int, class_sizes)) if has_pairs else None,
            precision=precision,
            ranks=self._ranks,
        )

    def _linear_coef(self) -> np.ndarray:
        check_is_fitted(self)
        if type(self.kernel_) is not Linear:
            raise AttributeError("coef_ is only available when using a linear kernel")
        return self.model_.weight_vectors.T.copy()

    def _predicting_hardware(self, X: Any) -> Hardware:
        try:
            return choose_hardware(self.device, _if_array(X)).local
        except ValueError:  # the model was fitted on a device that this machine lacks
            return Hardware.current().local

    def _evaluate(self, X: Any, finish: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        """`finish` of the model's values, on a bounded run of rows at a time."""
        check_is_fitted(self)
        with using(self._predicting_hardware(X)):
            X, model, results = self._read(X, reset=False), self.model_, None
            n_rows, budget = num_samples(X), budget_in_bytes(self.memory_budget)
            for rows, part in self._runs(X):
                sums = model.kernel_sums(part, budget)
                if not np.isfinite(sums).all():
                    raise ValueError(
                        f"The kernel overflowed on X, which reaches {abs(X).max():.3g}. Scale X as in fit."
                    )
                finished = finish(model.from_sums(sums))
                results = (
                    np.empty((n_rows, *finished.shape[1:]), finished.dtype) if results is None else results
                )
                results[rows] = finished
        if results is None:
            raise ValueError("X has no rows, but at least one is needed.")
        return results

    def _runs(self, X: Any) -> Iterator[tuple[slice, Any]]:
        model, n_rows = self.model_, num_samples(X)
        width = len(model.class_sizes or [0]) * model.columns.shape[1]
        if not self._has_feature_rows:
            width += len(model.coef)
        elif not sparse.issparse(X):
            self.kernel_.validate(X)
        for rows in chunks(n_rows, width + (X.shape[1] if is_large_file(X) else 0), 2**22):
            part = X if rows == slice(0, n_rows) else X[rows] if is_resident(X) else safe_indexing(X, rows)
            yield rows, _as_floats(part) if is_large_file(X) else part


def select_rows(X: Any, index: np.ndarray) -> Any:
    """Rows for a model to keep, which it does on the host."""
    if is_large_file(X):
        return _as_floats(X[index])
    if type(X) is np.ndarray:
        return X[index]
    return on_host(take(X, index)) if is_resident(X) else safe_indexing(X, index)


def _as_floats(X: np.ndarray) -> np.ndarray:
    return X.astype(np.result_type(X.dtype, np.float32), copy=False)


def _if_array(X: Any) -> Any:
    return X if isinstance(X, jax.Array) else None
