"""`kernax scale`."""

import sys
from argparse import Namespace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from kernax._runtime.checks import warn
from kernax._runtime.files import replacing
from kernax.io.data import MAX_INDEX, Data, FormatError, format_rows, parse_number, read_data, read_text

ROWS_AT_ONCE = 2**20


class Ranges(NamedTuple):
    """Each column's values from `least` to `most` are mapped to those from `lower` to `upper`."""

    lower: float
    upper: float
    least: np.ndarray
    most: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        scaled = self.lower + (self.upper - self.lower) * (values - self.least) / np.where(
            self.most > self.least, self.most - self.least, 1
        )
        return np.where(values == self.least, self.lower, np.where(values == self.most, self.upper, scaled))


class Scaling(NamedTuple):
    indices: np.ndarray
    """The features that vary. The others are dropped."""
    features: Ranges
    target: Ranges | None


def run(options: Namespace) -> None:
    if options.save and options.restore:
        raise ValueError("-s and -r cannot be used together.")
    for lower, upper in filter(None, [(options.lower, options.upper), options.target_limits]):
        if not -np.inf < lower < upper < np.inf:
            raise ValueError(
                f"The lower limit must be below the upper one, but they are {lower:g} and {upper:g}."
            )
    data = read_data(options.data, with_queries=True)
    scaling = _measure(data, options)
    if options.restore:
        restored = _read_ranges(options.restore)
        if len(unseen := np.setdiff1d(scaling.indices, restored.indices)):
            warn(f"{len(unseen)} feature(s), first {unseen[0]}, are not in {options.restore} and are dropped")
        scaling = restored._replace(target=restored.target or scaling.target)
    if options.save:
        _write_ranges(scaling, options.save)
    starts = [f"{label:.17g}" for label in (scaling.target(data.y) if scaling.target else data.y).tolist()]
    if data.queries:
        starts = [f"{start} {query}".strip() for start, query in zip(starts, data.queries, strict=True)]
    if data.weights is not None:
        starts = [f"{start} cost:{cost:.17g}" for start, cost in zip(starts, data.weights, strict=True)]
    X = data.columns(scaling.indices) if len(scaling.indices) else sparse.csr_array((len(starts), 0))
    stays_sparse = not scaling.features(np.zeros(X.shape[1])).any()
    step = len(starts) if stays_sparse else ROWS_AT_ONCE // X.shape[1] + 1
    for first in range(0, len(starts), step):
        part = X[first : first + step]
        if stays_sparse:
            part.data = Ranges(*scaling.features[:2], *(ends[part.indices] for ends in scaling.features[2:]))(
                part.data
            )
            part.eliminate_zeros()
        sys.stdout.writelines(
            format_rows(
                starts[first : first + step],
                part if stays_sparse else scaling.features(part.toarray()),
                scaling.indices,
                "g",
            )
        )


def _measure(data: Data, options: Namespace) -> Scaling:
    indices = np.union1d(data.by_index.indices, [1])
    X = data.columns(indices)
    least, most = X.min(axis=0).toarray().ravel(), X.max(axis=0).toarray().ravel()
    target = options.target_limits and Ranges._make([*options.target_limits, data.y.min(), data.y.max()])
    return Scaling(
        indices[most > least],
        Ranges(options.lower, options.upper, least[most > least], most[most > least]),
        target,
    )


def _write_ranges(scaling: Scaling, path: str) -> None:
    (lower, upper, least, most), target = scaling.features, scaling.target
    lines = [("y",), target[:2], target[2:]] if target else []
    with replacing(path, "w", encoding="ascii", newline="\n") as file:
        for line in [*lines, ("x",), (lower, upper), *zip(scaling.indices, least, most, strict=True)]:
            print(*(cell if isinstance(cell, str) else f"{cell:.17g}" for cell in line), file=file)


def _read_ranges(path: str) -> Scaling:
    sections: dict[str, list[list[float]]] = {}
    name = ""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip() in ("x", "y"):
                sections[name := line.strip()] = []
            elif fields := [parse_number(field, "a limit") for field in line.split()]:
                is_feature = name == "x" and len(sections[name]) > 0
                if (
                    not name
                    or len(fields) != 2 + is_feature
                    or (is_feature and (fields[0] % 1 or not 0 <= fields[0] <= MAX_INDEX))
                ):
                    raise ValueError("this is not a line of a range file. Write one with kernax scale -s.")
                sections[name].append(fields)
        except ValueError as error:
            raise FormatError(path, number, str(error)) from None
    if not sections.get("x") or ("y" in sections and len(sections["y"]) != 2):
        raise FormatError(path, None, "it is not a whole range file. Write one with kernax scale -s.")
    (lower, upper), *rows = sections["x"]
    indices, least, most = np.reshape(sorted(row for row in rows if row[2] > row[1]), (-1, 3)).T
    target = Ranges(*np.ravel(sections["y"])) if "y" in sections else None
    return Scaling(indices.astype(int), Ranges(lower, upper, least, most), target)
