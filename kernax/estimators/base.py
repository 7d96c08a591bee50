"""What all the estimators share: reading X, choosing the kernel, predicting, and warning."""

from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, _safe_indexing, check_array
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _check_sample_weight, _num_samples, check_is_fitted, validate_data

from kernax._runtime.arrays import Array, bucket, chunks, is_resident, on_host, take
from kernax._runtime.checks import require_rows, warn
from kernax._runtime.hardware import Hardware, using
from kernax._runtime.machine import budget_in_bytes, is_large_file
from kernax.estimators.frames import feature_labels, in_feature_order
from kernax.estimators.named_kernels import KERNELS, named_kernel
from kernax.estimators.protocol import NON_NEGATIVE, Estimator
from kernax.estimators.repeats import Distinct, keep_repeats, merge_repeats
from kernax.kernels import Kernel
from kernax.matrices.buffers import movable
from kernax.matrices.host import HostKernel
from kernax.matrices.predictor import Expansion
from kernax.matrices.source import Source, TableSource
from kernax.matrices.sparse import canonical, dense
from kernax.solvers.driver import Solution

# A fit that fails to converge on kernel values above this has lost every digit to rounding.
LARGEST_ENTRY = 1e18
# float32 predictions may be off by this share of the target's spread, or of the margin.
PREDICTION_ERROR = 1e-3
# A checkpoint knows a kernel function by its values between every row and this many of them.
PROBED_ROWS = 32


class KernelEstimator(Estimator):
    """The base of every estimator. After `fit`, `kernel_` is the kernel with its γ worked out."""

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **Estimator._parameter_constraints,
        "kernel": [StrOptions({*KERNELS, "precomputed"}), callable],
        "gamma": [StrOptions({"scale", "auto"}), NON_NEGATIVE, "array-like"],
        "degree": [NON_NEGATIVE],
        "coef0": [Interval(Real, None, None, closed="neither")],
    }
    kernel: Any
    gamma: Any
    degree: float
    coef0: float

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_precomputed
        tags.input_tags.sparse = not self._is_precomputed
        return tags

    @property
    def _is_precomputed(self) -> bool:
        return self.kernel == "precomputed"

    @property
    def _is_plain_callable(self) -> bool:
        return callable(self.kernel) and not isinstance(self.kernel, Kernel)

    @property
    def _has_feature_rows(self) -> bool:
        return not (self._is_precomputed or self._is_plain_callable)

    def _settings_for(self, X: Any) -> dict[str, Any]:
        settings = super()._settings_for(X)
        settings["labels"] = [feature_labels(settings.get(name)) for name in ("gamma", "centers")]
        if self._is_plain_callable:  # it may read any state at all, so only its values can be trusted
            X = self._read(X, reset=True)
            some = np.linspace(0, _num_samples(X) - 1, PROBED_ROWS).astype(int)
            settings["kernel"] = self._block(X, _safe_indexing(X, np.unique(some))).astype(np.float32)
        return settings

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

    def _call_kernel(self, X: Any, Z: Any) -> Array:
        """A plain callable maps two batches of rows to their block, as in scikit-learn's SVC."""
        return self.kernel(X, Z)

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
        if _num_samples(X) != len(y):
            raise ValueError(
                f"X has {_num_samples(X)} rows but y has {len(y)}: inconsistent numbers of samples."
            )
        return _check_sample_weight(sample_weight, y, dtype=np.float64, ensure_non_negative=True)

    def _prepare(
        self,
        X: Any,
        y: np.ndarray,
        sample_weight: np.ndarray,
        class_factors: Array = 1.0,
        seed: int = 0,
        centers: Any = None,
        is_streamed: bool = False,
    ) -> tuple[Source, Distinct]:
        """Set `kernel_`, and return the kernel matrix of the distinct rows."""
        weights = sample_weight * class_factors
        budget, n_rows = budget_in_bytes(self.memory_budget), len(y)
        self.kernel_ = self.kernel
        if self._is_plain_callable and 24 * bucket(n_rows) ** 2 > budget:
            return self._prepare_on_demand(X, y, weights, seed, budget)
        if self._is_plain_callable or self._is_precomputed:
            table = _check_symmetric(X if self._is_precomputed else self._block(X, X))
            distinct = merge_repeats(table, y.reshape(n_rows, -1), weights, seed)
            return TableSource(Kernel(), table, distinct.index, budget), distinct
        if isinstance(self.kernel, str):
            gamma = self._in_feature_order("gamma", self.gamma)
            self.kernel_ = named_kernel(
                self.kernel, gamma, self.degree, self.coef0, X, sample_weight * (weights > 0)
            )
        self.kernel_ = on_host(self.kernel_)
        distinct = (
            keep_repeats(weights, seed)
            if is_streamed
            else merge_repeats(X, y.reshape(n_rows, -1), weights, seed)
        )
        source = Source.of(self.kernel_, X, distinct.index, budget, centers)
        source.kernel.validate(source.rows)
        return source, distinct

    def _prepare_on_demand(
        self, X: Any, y: np.ndarray, weights: np.ndarray, seed: int, budget: int
    ) -> tuple[Source, Distinct]:
        def block(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
            return self._block(_safe_indexing(X, rows), _safe_indexing(X, columns))

        positions = np.arange(len(y), dtype=np.int32)
        _check_symmetric(block(positions[:100], positions[:100]))
        distinct = merge_repeats(positions[:, None], y.reshape(len(y), -1), weights, seed)
        return Source(HostKernel.of(block), positions, distinct.index, budget, keep_alive=block), distinct

    def _block(self, X: Any, Z: Any) -> np.ndarray:
        block = self._call_kernel(X, Z)
        block = np.asarray(block.toarray() if sparse.issparse(block) else block, np.float64)
        if block.shape != (expected := (_num_samples(X), _num_samples(Z))):
            raise ValueError(
                f"The kernel function returned shape {block.shape}, but these rows need {expected}."
            )
        if not np.isfinite(block).all():
            raise ValueError(
                "The kernel function returned NaN or infinity. Check it for overflow and for 0/0."
            )
        return block

    def _keep_expansion(
        self,
        source: Source,
        X: Any,
        index: np.ndarray,
        coef: np.ndarray,
        scale: Array = 1.0,
        group_sizes: np.ndarray | None = None,
    ) -> None:
        """Get ready to predict from `coef` on `X[index]`. `scale` is y's spread."""
        centers = np.empty((0, 0)) if self._is_precomputed else select_rows(X, index)
        dtype = source.dtype_for(coef, PREDICTION_ERROR * scale)
        self._expansion = Expansion(self.kernel_, centers, coef, dtype, source.budget, group_sizes)
        self._center_index = index

    def _keep_weight_vectors(self, weights: np.ndarray, budget: int) -> None:
        """Get ready to predict from a linear model. Each of its weight vectors serves as a centre."""
        self._expansion = Expansion(self.kernel_, weights.T, np.eye(weights.shape[1]), weights.dtype, budget)

    def _evaluate(self, X: Any, finish: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`finish` of the expansion's rows × groups × columns values, on a bounded run of rows at a time."""
        check_is_fitted(self)
        with using(self._hardware_to_predict(X)):
            return self._evaluate_in_runs(X, finish)

    def _evaluate_in_runs(self, X: Any, finish: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        X, expansion = self._read(X, reset=False), self._expansion
        n_rows, width = _num_samples(X), len(expansion.groups) * expansion.coef.shape[1]
        if self._is_precomputed or self._is_plain_callable:
            width += len(expansion.coef)
        elif not sparse.issparse(X):
            self.kernel_.validate(X)
        results = None
        for rows in chunks(n_rows, width + getattr(self, "n_features_in_", 0) * is_large_file(X), 2**22):
            part = X if rows == slice(0, n_rows) else X[rows] if is_resident(X) else _safe_indexing(X, rows)
            if is_large_file(X):
                part = part.astype(np.result_type(X.dtype, np.float32), copy=False)
            if self._is_precomputed:
                values = expansion.from_block(part[:, self._center_index])
            elif self._is_plain_callable and len(expansion.coef):
                values = expansion.from_block(self._block(part, expansion.centers))
            else:
                values = expansion(part, rows.stop - rows.start)
            if not np.isfinite(values).all():
                raise ValueError(
                    f"The kernel overflowed on X, which reaches {abs(X).max():.3g}. Scale X as in fit."
                )
            finished = finish(values)
            results = np.empty((n_rows, *finished.shape[1:]), finished.dtype) if results is None else results
            results[rows] = finished
        if results is None:
            raise ValueError("X has no rows, but at least one is needed.")
        return results

    def _report(self, source: Source, solution: Solution, objection: str | None = None) -> None:
        """Record how the fit ended. A broken model is an error, and an unfinished one a warning."""
        if not all(
            np.isfinite(part).all() for part in (solution.coef, solution.intercept, solution.objective)
        ):
            raise ValueError(
                "The dual coefficients or intercepts are not finite: kernel values or the loss overflowed, "
                "or an indefinite kernel left no minimum. Scale X and y (for example with StandardScaler), "
                "or lower C, gamma or degree."
            )
        self.converged_ = bool(np.all(solution.converged)) and not objection
        self.gap_ = float(np.max(solution.gap))
        if not self.converged_ and (largest := source.largest_entry()) > LARGEST_ENTRY:
            raise ValueError(
                f"Kernel values reach {largest:.1g}, so sums of them overflow the digits of float64. "
                "Scale X (for example with StandardScaler), or lower gamma or degree."
            )
        if not self.converged_:
            warn(
                objection
                or f"{type(self).__name__} stopped after {np.max(solution.n_iter):,} iterations with a gap "
                f"of {self.gap_:.2g}, short of its tolerance. Scale the features (for example with "
                "StandardScaler), regularise more, or raise max_iter, max_time or tol.",
                ConvergenceWarning,
            )


def select_rows(X: Any, index: np.ndarray) -> Any:
    """Rows for a model to keep, which it does on the host."""
    if is_large_file(X):
        return X[index].astype(np.result_type(X.dtype, np.float32))
    return on_host(take(X, index)) if is_resident(X) else _safe_indexing(X, index)


def _check_symmetric(table: np.ndarray) -> np.ndarray:
    if table.shape[0] != table.shape[1]:
        raise ValueError(
            f"A precomputed kernel must be a square matrix, but X has shape {table.shape}. "
            "Pass the kernel of the training rows against themselves."
        )
    allowed = 1e-4 * np.abs(table[: 2**20 // len(table) + 1]).max()
    for rows in chunks(len(table), 1, 64):
        differences = np.abs(table[rows, : rows.stop] - table[: rows.stop, rows].T)
        if differences.max() > allowed:
            i, j = np.add(np.unravel_index(differences.argmax(), differences.shape), (rows.start, 0))
            raise ValueError(
                f"The kernel matrix is not symmetric: K[{i}, {j}] is {table[i, j]:.6g} but K[{j}, {i}] is "
                f"{table[j, i]:.6g}. Pass the training rows against themselves, or (K + K.T) / 2."
            )
    return table
