"""LIBSVM's model files."""

import os
import reprlib
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from kernax._runtime.files import replacing
from kernax.estimators.one_class import OneClassSVM
from kernax.estimators.pairs import sign_for
from kernax.estimators.svc import SVC, NuSVC
from kernax.estimators.svr import SVR, NuSVR
from kernax.io.data import MAX_CONTIGUOUS, Data, FormatError, format_rows, parse_number, parse_rows, read_text
from kernax.kernels import RBF, Kernel, Linear, Polynomial, Sigmoid
from kernax.matrices.stored import Columns
from kernax.model import Model, pair_of

# Both are in the order of svm-train's numbers.
TYPES: dict[str, Any] = {
    "c_svc": SVC,
    "nu_svc": NuSVC,
    "one_class": OneClassSVM,
    "epsilon_svr": SVR,
    "nu_svr": NuSVR,
}
KERNELS: dict[str, Any] = {
    "linear": Linear,
    "polynomial": Polynomial,
    "rbf": RBF,
    "sigmoid": Sigmoid,
    "precomputed": str,
}
_KERNEL_NUMBERS = {
    "polynomial": ("degree", "gamma", "coef0"),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
}
_KEYS = (
    "svm_type kernel_type degree gamma coef0 nr_class total_sv rho label probA probB prob_density_marks nr_sv"
)


class _Pairs(NamedTuple):
    """A one-against-one model in LIBSVM's layout, where each pair's value is positive for its first class."""

    counts: np.ndarray
    coef: np.ndarray
    rho: np.ndarray
    probA: np.ndarray
    probB: np.ndarray

    def reordered(self, order: np.ndarray) -> tuple["_Pairs", np.ndarray]:
        """The same model with class `order[i]` in place i, and the old place of each support vector."""
        n_classes, ends = len(order), np.cumsum(self.counts)
        rows = np.concatenate([np.arange(ends[old] - self.counts[old], ends[old]) for old in order])
        own = np.repeat(np.arange(n_classes), self.counts[order])[:, None]
        other = np.arange(n_classes - 1) + (np.arange(n_classes - 1) >= own)
        columns = order[other] - (order[other] > order[own])
        coef = self.coef[rows[:, None], columns] * np.where(
            (own < other) == (order[own] < order[other]), 1, -1
        )
        first, second = order[np.stack(np.triu_indices(n_classes, 1))]
        old, is_first = pair_of(first, second - (second > first), n_classes)
        signs = np.where(is_first, 1, -1)
        sigmoids = (self.probA[old], signs * self.probB[old]) if len(self.probA) else (self.probA, self.probB)
        return _Pairs(self.counts[order], coef, signs * self.rho[old], *sigmoids), rows


def libsvm_objection(estimator: Any) -> str | None:
    """Why LIBSVM's format cannot hold this fitted estimator, if it cannot."""
    if type(estimator) not in TYPES.values():
        return f"LIBSVM has no {type(estimator).__name__}"
    kernel = estimator.kernel_
    if (
        type(kernel) not in KERNELS.values()
        or np.ndim(getattr(kernel, "gamma", 0))
        or getattr(kernel, "degree", 0) % 1
    ):
        return f"LIBSVM has no such kernel as {reprlib.repr(kernel)}, and only one gamma"
    labels = getattr(estimator, "classes_", np.zeros(0))
    if labels.dtype.kind not in "biuf" or np.any(labels % 1) or np.any(np.abs(labels * 1.0) >= 2**31):
        return f"LIBSVM's labels are whole numbers of 32 bits, but these are {reprlib.repr(labels.tolist())}"
    return None


def write_libsvm_model(estimator: Any, path: str | os.PathLike) -> None:
    """Write a fitted SVM for svm-predict. Column j of X is feature j + 1, unless X came from a file."""
    check_is_fitted(estimator)
    if objection := libsvm_objection(estimator):
        raise ValueError(f"{objection}. Use kernax.save for this model.")
    kernel_name = next(name for name, kind in KERNELS.items() if type(estimator.kernel_) is kind)
    header: dict[str, Any] = {
        "svm_type": next(name for name, kind in TYPES.items() if type(estimator) is kind),
        "kernel_type": kernel_name,
        **{name: getattr(estimator.kernel_, name) for name in _KERNEL_NUMBERS.get(kernel_name, ())},
        "nr_class": 2,
        "total_sv": len(estimator.support_),
        "rho": -estimator.intercept_,
    }
    coef, rows = estimator._support_coef, np.arange(len(estimator.support_))
    if is_classifier(estimator):
        flip, order = sign_for(len(estimator.classes_)), estimator.label_order_
        own = _Pairs(
            estimator.n_support_, flip * coef, flip * header["rho"], estimator.probA_, estimator.probB_
        )
        (counts, coef, rho, probA, probB), rows = own.reordered(order)
        labels = estimator.classes_[order].astype(int)
        header |= {
            "nr_class": len(order),
            "rho": rho,
            "label": labels,
            "probA": probA,
            "probB": probB,
            "nr_sv": counts,
        }
    else:
        header |= {
            "probA": getattr(estimator, "noise_scale_", []),
            "prob_density_marks": getattr(estimator, "density_marks_", []),
        }
    if "degree" in header:
        header["degree"] = int(header["degree"])
    # A model of one class has no pairs, but it still has the lines that would list their numbers.
    always = ("probA", "probB") if hasattr(estimator, "predict_proba") and not len(header["rho"]) else ()
    indices = getattr(estimator, "feature_indices_", np.arange(1, estimator.n_features_in_ + 1))
    vectors, style = estimator.support_vectors_, "r"
    if kernel_name == "precomputed":
        vectors, indices, style = indices[estimator.support_, None], np.zeros(1, int), "d"
    with replacing(path, "w", encoding="ascii", newline="\n") as file:
        for key, values in header.items():
            if np.size(values) or key in ("rho", *always):
                print(key, *np.ravel(values).tolist(), file=file)
        print("SV", file=file)
        file.writelines(
            format_rows((" ".join(map(repr, row)) for row in coef.tolist()), vectors[rows], indices, style)
        )


def read_libsvm_model(path: str | os.PathLike, n_features: int | None = None) -> Any:
    """The estimator in a file from svm-train.

    The file does not record features that are zero in every support vector, so give `n_features` if X
    is wider. `feature_indices_` is the index of each column.
    """
    header, coef, vectors = _parse(path)
    kind, kernel_name = TYPES[header["svm_type"]], header["kernel_type"]
    parameters = {name: header[name][0] for name in _KERNEL_NUMBERS.get(kernel_name, ())}
    if "degree" in parameters:
        parameters["degree"] = int(parameters["degree"])
    kernel, centers, indices = _read_centers(path, vectors, kernel_name, parameters, n_features)
    parameters |= {
        "kernel": "poly" if kernel_name == "polynomial" else kernel_name,
        "n_features": len(indices),
    }
    probA, probB, rho = (header.get(key, np.zeros(0)) for key in ("probA", "probB", "rho"))

    if kind in (SVC, NuSVC):
        order = np.argsort(header["label"])
        pairs, rows = _Pairs(header["nr_sv"].astype(int), coef, rho, probA, probB).reordered(order)
        sign, class_sizes = sign_for(len(order)), tuple(pairs.counts.tolist())
        model = Model(kernel, centers[rows], sign * pairs.coef, -sign * pairs.rho, class_sizes=class_sizes)
        sigmoids = (pairs.probA, pairs.probB) if "probA" in header else None
        estimator = kind.from_model(
            model, header["label"][order].astype(int), sigmoids=sigmoids, **parameters
        )
        estimator.label_order_ = np.argsort(order)
    else:
        estimator = kind.from_model(Model(kernel, centers, coef, -rho), **parameters)
        if len(probA):
            estimator.noise_scale_ = probA[0]
    if "prob_density_marks" in header:
        estimator.density_marks_ = header["prob_density_marks"]
    estimator.feature_indices_ = indices
    return estimator


def _read_centers(
    path: str | os.PathLike,
    vectors: Data,
    kernel_name: str,
    parameters: dict[str, Any],
    n_features: int | None,
) -> tuple[Kernel, Any, np.ndarray]:
    """The kernel, the support vectors as it takes them, and the index of each column of X."""
    indices = vectors.own_indices
    if kernel_name == "precomputed":
        serials = vectors.columns(np.zeros(1, int)).toarray()[:, 0]
        if np.any((serials < 1) | (serials % 1 > 0) | (serials > 16 * MAX_CONTIGUOUS)):
            raise FormatError(
                path, None, "each precomputed support vector needs its row's number, as in '0:7'."
            )
        indices = np.arange(1, int(serials.max(initial=1)) + 1)
    if n_features is not None:
        if n_features < indices[-1]:
            raise ValueError(f"n_features is {n_features}, but {path} uses feature {indices[-1]}.")
        indices = np.arange(min(int(indices[0]), 1), n_features + 1)
    if kernel_name == "precomputed":
        return Columns(), serials.astype(np.int32) - 1, indices
    return KERNELS[kernel_name](**parameters), sparse.csr_array(vectors.columns(indices)), indices


def _parse(path: str | os.PathLike) -> tuple[dict[str, Any], np.ndarray, Data]:
    text = read_text(path)
    lines, header = text.split("\n"), dict[str, Any]()
    starts = next((number for number, line in enumerate(lines, 1) if line.strip() == "SV"), len(lines))
    coef, rows = [], []
    try:
        for number, line in enumerate(lines, 1):
            if number < starts and line.strip():
                header |= _parse_header_line(*line.split())
            elif number == starts:
                n_columns = _check_header(header, line)
            elif number > starts and (fields := line.split(maxsplit=n_columns)):
                coef.append(
                    [
                        parse_number(field, "a coefficient")
                        for field in (fields + [""] * n_columns)[:n_columns]
                    ]
                )
                rows.append(" ".join(["0", *fields[n_columns:]]))
            elif number > starts:
                rows.append("")
        if len(coef) != header["total_sv"][0]:
            raise ValueError(
                f"it has {len(coef)} support vectors, but total_sv is {header['total_sv'][0]:.0f}. "
                "Copy it again."
            )
        # LIBSVM ends every support vector with a space, which tells a whole last line from a cut one.
        if len(coef) > 1 and lines[-2].endswith(" ") and lines[-1] and not lines[-1][-1].isspace():
            raise ValueError(
                "the file seems to end within a line. Copy it again or, if it is whole, add a newline."
            )
    except ValueError as error:
        raise FormatError(path, number, str(error)) from None
    return header, np.reshape(coef, (len(coef), n_columns)), parse_rows("\n".join(rows), path, starts + 1)


def _parse_header_line(key: str, *values: str) -> dict[str, Any]:
    if key not in _KEYS.split():
        raise ValueError(f"{reprlib.repr(key)} has no place in a model's header. Is this a model file?")
    if key == "rho":
        return {key: np.array([_parse_offset(value) for value in values])}
    if key not in ("svm_type", "kernel_type"):
        return {key: np.array([parse_number(value, key) for value in values])}
    names = TYPES if key == "svm_type" else KERNELS
    if len(values) != 1 or values[0] not in names:
        raise ValueError(f"{key} must be one of {', '.join(names)}.")
    return {key: values[0]}


def _parse_offset(text: str) -> float:
    """A class of weight zero leaves an infinite offset, and two leave NaN, which svm-predict treats as +∞."""
    if text.lower().lstrip("+-") == "nan":
        return np.inf
    return float(text) if text.lower() in ("inf", "+inf", "-inf") else parse_number(text, "rho")


def _check_header(header: dict[str, Any], last_line: str) -> int:
    """The number of coefficients on each line."""
    if last_line.strip() != "SV" or not {"svm_type", "kernel_type"} <= header.keys():
        raise ValueError("a model needs the lines svm_type, kernel_type and SV. Is this a whole model file?")
    has_classes = header["svm_type"].endswith("svc")
    n_classes = len(header.get("label", ())) if has_classes else 2
    n_pairs = n_classes * (n_classes - 1) // 2
    sizes = dict.fromkeys(("nr_class", "total_sv", *_KERNEL_NUMBERS.get(header["kernel_type"], ())), 1) | {
        "rho": n_pairs
    }
    if has_classes:
        sizes |= {"label": max(n_classes, 1), "nr_sv": n_classes} | dict.fromkeys(
            ("probA", "probB") * ("probA" in header), n_pairs
        )
    for key, size in (
        sizes | {"prob_density_marks": 10} if "prob_density_marks" in header else sizes
    ).items():
        values = header.get(key, np.zeros(0))
        if len(values) != size:
            raise ValueError(f"{key} has {len(values)} values, but this model needs {size}.")
        is_count = key in ("nr_class", "total_sv", "nr_sv", "degree")
        if (is_count or key == "label") and np.any((values % 1 > 0) | (np.abs(values) >= 2**31)):
            raise ValueError(f"{key} must hold whole numbers of 32 bits.")
        if (is_count or key == "gamma") and np.any(values < 0):
            raise ValueError(f"{key} must be at least 0.")
    if header["nr_class"][0] != n_classes or (
        has_classes
        and (len(set(header["label"])) < n_classes or header["nr_sv"].sum() != header["total_sv"][0])
    ):
        raise ValueError("nr_class, label, nr_sv and total_sv do not agree with each other.")
    return n_classes - 1
