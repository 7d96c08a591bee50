"""kernax's own model file: a NumPy .npz of plain arrays, and a JSON header that says what they are.

Loading builds only the classes listed here, and those that the caller hands over.
"""

import dataclasses
import json
import os
import zipfile
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn import model_selection
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

import kernax
from kernax._runtime.files import replacing
from kernax._runtime.pytree import PyTree
from kernax.estimators.base import KernelEstimator
from kernax.estimators.frames import Labelled, feature_labels
from kernax.estimators.online import Stream
from kernax.estimators.sample import Sample
from kernax.io.migrations import VERSION, migrate
from kernax.io.sizes import check_expansion, check_model
from kernax.training.plan import Plan

HEADER = "header.json"
# What an estimator needs besides its public attributes. A name here is part of the format.
STATE = (
    "center_index",
    "support_coef",
    "scales",
    "seed",
    "dual",
    "weight_seen",
    "n_rows_seen",
    "stream",
    "evidence",
    "penalties",
)


def save(model: Any, path: str | os.PathLike) -> None:
    """Write a fitted estimator, a `Model` or a kernel. If that fails, any earlier file is left whole.

    >>> import tempfile
    >>> svm = kernax.SVC().fit([[0], [1]], ["no", "yes"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(svm, f"{folder}/svm.npz")
    ...     load(f"{folder}/svm.npz").predict([[0.9]]).tolist()
    ['yes']
    """
    if isinstance(model, BaseEstimator):
        check_is_fitted(model)
    elif not isinstance(model, PyTree):
        raise TypeError(
            f"save takes a fitted estimator, a Model or a kernel, and then a path, but got {model!r}."
        )
    writer = _Writer()
    header = {
        "format": "kernax",
        "version": VERSION,
        "written_by": kernax.__version__,
        "model": writer.encode(model, ""),
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(header, indent=1, allow_nan=False))
        for name, array in writer.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: str | os.PathLike, custom: Iterable[Any] = ()) -> Any:
    """Read what `save` wrote. It runs no code from the file.

    A model that uses your own functions, or your own kernel or loss classes, needs them in `custom`.
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(archive.read(HEADER))
                if header["version"] > VERSION:
                    raise _Refusal(
                        f"{path} has format version {header['version']}, from kernax "
                        f"{header['written_by']}, but this one reads up to version {VERSION}. Upgrade kernax."
                    )
                return _Reader(archive, _classes() | {item.__name__: item for item in custom}).decode(
                    migrate(header["model"], header["version"])
                )
        except _Refusal:
            raise
        except Exception as error:  # zipfile, json and NumPy each meet damage in ways of their own
            raise ValueError(
                f"{path} is cut short, damaged, or not from kernax.save ({type(error).__name__}: {error}). "
                "Copy it again. For a file from svm-train, use kernax.io.read_libsvm_model."
            ) from error


class _Refusal(ValueError):
    pass


def _classes() -> dict[str, type]:
    modules = (kernax, kernax.kernels, kernax.losses)
    own = [getattr(module, name) for module in modules for name in module.__all__ if name[0].isupper()]
    splitters = [kind for kind in vars(model_selection).values() if hasattr(kind, "get_n_splits")]
    return {kind.__name__: kind for kind in [*own, *splitters, Plan]}


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[tuple, str] = {}

    def encode(self, value: Any, name: str) -> Any:
        """JSON for `value`. Its arrays are set aside under `name`."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, float) and not np.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple | range):
            return {
                "tuple" if isinstance(value, tuple) else "list": [
                    self.encode(item, f"{name}/{i}") for i, item in enumerate(value)
                ]
            }
        if isinstance(value, dict):
            return {
                "dict": [self.encode(pair, f"{name}/{i}")["tuple"] for i, pair in enumerate(value.items())]
            }
        if sparse.issparse(value):
            csr = value.tocsr()
            return {
                "sparse": self._fields(
                    {part: getattr(csr, part) for part in ("data", "indices", "indptr", "shape")}, name
                ),
                "is_matrix": sparse.isspmatrix(value),
            }
        if labels := feature_labels(value):
            return {"labelled": self._fields({"labels": labels, "values": np.asarray(value)}, name)}
        if isinstance(value, np.ndarray | jax.Array) or hasattr(value, "to_numpy"):
            return self._array(np.asarray(value), name)
        if isinstance(value, np.random.RandomState):
            return {"random_state": self.encode(value.get_state(), name)}
        if isinstance(value, PyTree | Plan):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}  # type: ignore[arg-type]
            return {"class": type(value).__name__, "fields": self._fields(fields, name)}
        if _classes().get(type(value).__name__) is type(value):
            return (
                self._estimator(value, name)
                if isinstance(value, BaseEstimator)
                else self._splitter(value, name)
            )
        if hasattr(value, "__name__") and callable(value):
            return {"function": value.__name__}
        raise TypeError(
            f"kernax.save cannot hold {name or 'the model'}, which is a {type(value).__name__}. "
            "Use pickle for this model."
        )

    def _fields(self, values: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {key: self.encode(value, f"{prefix}/{key}".lstrip("/")) for key, value in values.items()}

    def _array(self, array: np.ndarray, name: str) -> Any:
        if array.dtype == object:
            return {"objects": self.encode(array.tolist(), name)}
        if isinstance(array.dtype, np.dtypes.StringDType):  # NumPy can write these only with pickle
            return {"strings": self.encode(array.tolist(), name)}
        identity = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if identity not in self._names or name in ("centers", "coef", "group_sizes"):
            self._names[identity], self.arrays[name] = name, array
        return {"array": self._names[identity]}

    def _splitter(self, splitter: Any, name: str) -> Any:
        values = {
            key: value.__name__ if isinstance(value, type) else value for key, value in vars(splitter).items()
        }
        return {"class": type(splitter).__name__, "splitter": self._fields(values, name)}

    def _estimator(self, estimator: Any, name: str) -> Any:
        own = estimator.__getstate__()
        found: dict[str, Any] = {"class": type(estimator).__name__}
        if model := own.pop("model_", None):
            sizes = np.array(model.class_sizes or [len(model.coef)])
            parts = {
                "centers": model.centers,
                "coef": model.columns,
                "group_sizes": sizes,
                "dtype": model.precision,
            }
            found["expansion"] = self._fields(parts, name)
        parameters = {key: own[key] for key in estimator.get_params(deep=False)}
        if parameters.get("optimizer") is not None:
            raise TypeError(
                "kernax.save cannot hold an optimizer. The model does not need it: "
                "set_params(optimizer=None)."
            )
        state = {key: own[f"_{key}"] for key in STATE if f"_{key}" in own}
        if stream := own.get("_stream"):
            state["stream"] = (tuple(stream.sample), stream.n_rows, stream.n_fitted)
        return found | {
            "parameters": self._fields(parameters, f"{name}/parameters"),
            "attributes": self._fields(
                {key: value for key, value in own.items() if key.endswith("_") and key[0] != "_"}, name
            ),
            "state": self._fields(state, f"{name}/state"),
        }


@dataclasses.dataclass
class _Reader:
    archive: zipfile.ZipFile
    known: dict[str, Any]
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def decode(self, node: Any) -> Any:
        match node:
            case {"float": text}:
                return float(text)
            case {"list": items}:
                return list(map(self.decode, items))
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case {"dict": pairs}:
                return {self.decode(key): self.decode(value) for key, value in pairs}
            case {"array": name}:
                return self._array(name)
            case {"objects": items}:
                return np.array(self.decode(items), object)
            case {"labelled": fields}:
                return Labelled(**self._fields(fields))
            case {"strings": items}:
                return np.array(self.decode(items), np.dtypes.StringDType())
            case {"sparse": fields}:
                parts = self._fields(fields)
                matrix = sparse.csr_array((parts["data"], parts["indices"], parts["indptr"]), parts["shape"])
                matrix.check_format(full_check=True)
                return sparse.csr_matrix(matrix) if node.get("is_matrix") else matrix
            case {"random_state": state}:
                generator = np.random.RandomState()
                generator.set_state(self.decode(state))
                return generator
            case {"function": name}:
                return self._find(name)
            case {"class": name, "fields": fields}:
                return check_model(self._find(name)(**self._fields(fields)))
            case {"class": name, "splitter": fields}:
                splitter = object.__new__(self._find(name))
                vars(splitter).update(
                    {k: self._find(v) if k == "cv" else v for k, v in self._fields(fields).items()}
                )
                return splitter
            case {"class": name, "parameters": parameters}:
                return self._estimator(self._find(name)(**self._fields(parameters)), node)
            case dict() | list():
                raise ValueError(f"the header has an entry of no known kind, {list(node)}")
        return node

    def _fields(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {key: self.decode(node) for key, node in nodes.items()}

    def _array(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            with self.archive.open(f"{name}.npy") as member:
                self.arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # the checksum is tested at the end
                    raise ValueError(f"{name} is longer than its shape")
        return self.arrays[name]

    def _find(self, name: str) -> Any:
        if name not in self.known:
            raise _Refusal(
                f"This model uses {name}, which is not part of kernax. "
                f"Pass it: kernax.load(path, custom=[{name}])."
            )
        return self.known[name]

    def _estimator(self, estimator: Any, node: dict[str, Any]) -> Any:
        state = self._fields(node["state"])
        if stream := state.get("stream"):
            state["stream"] = Stream(Sample(*stream[0]), *stream[1:])
        vars(estimator).update(
            self._fields(node["attributes"]) | {f"_{key}": value for key, value in state.items()}
        )
        if "expansion" in node:
            parts = self._fields(node["expansion"])
            check_expansion(estimator, parts["centers"], parts["coef"], parts["group_sizes"])
            estimator._set_model(
                parts["centers"], parts["coef"], np.dtype(parts["dtype"]).name, parts["group_sizes"]
            )
        elif isinstance(estimator, KernelEstimator) and hasattr(estimator, "kernel_"):
            raise ValueError("it has a fitted estimator with no expansion")
        return estimator
