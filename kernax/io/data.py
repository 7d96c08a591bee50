"""LIBSVM's and SVMlight's text format: a label and then index:value pairs, for each row."""

import bz2
import contextlib
import gzip
import io
import lzma
import math
import os
import re
import reprlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

MAX_INDEX = 2**31 - 2
# Up to this index every feature gets a column. Beyond it, only those that occur do.
MAX_CONTIGUOUS = 2**20
# A file's first bytes tell how it is compressed. Its name cannot: svm-train writes plain text under any.
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
CSV_RECIPE = (
    "To convert a CSV file of numbers with a header and a column called label, run this in Python:\n"
    "    import pandas, sklearn.datasets; table = pandas.read_csv('data.csv'); y = table.pop('label')\n"
    "    sklearn.datasets.dump_svmlight_file(table, y, 'data.svm', zero_based=False)"
)


class FormatError(ValueError):
    def __init__(self, path: str | os.PathLike, line: int | None, cause: str) -> None:
        super().__init__(f"{path}{f', line {line}' if line else ''}: {cause}")


class Data(NamedTuple):
    """The rows of a file. Column j of `by_index` is the feature with index j, so nothing is shifted."""

    by_index: sparse.csr_array
    y: np.ndarray
    weights: np.ndarray | None = None
    """From `cost:`, if any row has one."""
    queries: list[str] | None = None
    """Each row's `qid:` field, if any row has one and they were asked for."""

    def columns(self, indices: np.ndarray | None = None) -> sparse.csr_array:
        """A matrix whose columns are the features with these indices: by default, `own_indices`."""
        indices = self.own_indices if indices is None else np.asarray(indices)
        X, distinct = self.by_index, np.unique(indices)
        places = np.minimum(np.searchsorted(distinct, X.indices), len(distinct) - 1)
        values = np.where(distinct[places] == X.indices, X.data, 0)
        X = sparse.csr_array((values, places, X.indptr.copy()), (X.shape[0], len(distinct)))
        X.eliminate_zeros()
        return X if np.array_equal(distinct, indices) else X[:, np.searchsorted(distinct, indices)]

    @property
    def own_indices(self) -> np.ndarray:
        """1 up to the largest, and 0 too if it occurs. In a very wide file, just those that occur."""
        used = self.by_index.indices
        if used.max(initial=1) > MAX_CONTIGUOUS:
            return np.unique(used).astype(np.int64)
        return np.arange(used.min(initial=1), used.max(initial=1) + 1)


def read_data(path: str | os.PathLike, with_queries: bool = False) -> Data:
    """Read a data file, which may be compressed by gzip, bzip2 or xz.

    `data.columns()` is X, `data.y` the labels, and `data.weights` the rows' costs. To line a test file
    up with a training file, use `test.columns(train.own_indices)`.
    """
    data = parse_rows(read_text(path), path, with_queries=with_queries)
    if not len(data.y):
        raise FormatError(path, None, "it has no rows. Each needs a line such as '1 3:0.5 7:2'.")
    return data


def read_text(path: str | os.PathLike) -> str:
    # Comments may be in any encoding. Elsewhere, what is not UTF-8 is refused with its line.
    with open(path, "rb") as raw:
        decompress = _DECOMPRESSORS.get(raw.peek()[:2], contextlib.nullcontext)
        try:
            with decompress(raw) as file, io.TextIOWrapper(file, "utf-8-sig", errors="replace") as text:
                return text.read()
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise FormatError(path, None, f"it is cut short or damaged ({error}). Fetch it again.") from None


def parse_rows(text: str, path: str | os.PathLike, first_line: int = 1, with_queries: bool = False) -> Data:
    # scikit-learn's parser takes tidy text only, and would read Python's 1_000 as a number.
    if "_" not in text and not (with_queries and "qid:" in text):
        with contextlib.suppress(ValueError, OverflowError):
            data = _parse_tidy(text)
            is_finite = np.isfinite(data.by_index.data).all() and np.isfinite(data.y).all()
            if is_finite and data.by_index.indices.max(initial=0) <= MAX_INDEX:
                return data
    rows = []
    for number, line in enumerate(text.split("\n"), first_line):
        if fields := line.partition("#")[0].split():
            try:
                rows.append(_tidy(fields))
            except ValueError as error:
                raise FormatError(path, number, str(error)) from None
    lines, costs, queries = zip(*rows, strict=True) if rows else ((), (), ())
    has_costs = any(cost is not None for cost in costs)
    return _parse_tidy("\n".join(lines))._replace(
        weights=np.array([1.0 if cost is None else cost for cost in costs]) if has_costs else None,
        queries=list(queries) if with_queries and any(queries) else None,
    )


def _parse_tidy(text: str) -> Data:
    X, y = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    return Data(sparse.csr_array(X), y)


def parse_number(text: str, role: str) -> float:
    if _NUMBER.fullmatch(text) and math.isfinite(value := float(text)):
        return value
    if "\0" in text or "\ufffd" in text:
        raise ValueError(
            "this is not UTF-8 text. Save it as UTF-8, either plain or compressed by gzip, bzip2 or xz."
        )
    hint = (
        "Missing values must be dropped or imputed."
        if text.lower().lstrip("+-") in ("nan", "inf", "na", "?", "")
        else ""
    )
    if "," in text or ";" in text:
        hint = f"A CSV file, a decimal comma or several labels? Rows look like '1 3:0.5 7:2'. {CSV_RECIPE}"
    raise ValueError(f"{role} is {reprlib.repr(text)}, which is not a finite number. {hint}".strip())


def _tidy(fields: list[str]) -> tuple[str, float | None, str]:
    """A row's text with its features in order, its cost, and its query."""
    if ":" in fields[0] and "," not in fields[0]:
        raise ValueError(f"it starts with {reprlib.repr(fields[0])}, but a row starts with its label.")
    parse_number(fields[0], "the label")
    features: dict[int, str] = {}
    cost, query = None, ""
    for field in fields[1:]:
        name, colon, value = field.partition(":")
        if not colon:
            raise ValueError(
                f"{reprlib.repr(field)} is not index:value. Rows look like '1 3:0.5 7:2', not like a table."
            )
        if name == "qid":
            query = field
        elif name == "cost":
            if (cost := parse_number(value, "the cost")) < 0:
                raise ValueError(f"the cost is {value}, but a row's weight must be at least 0.")
        elif not (re.fullmatch(r"\+?\d{1,18}", name, re.ASCII) and int(name) <= MAX_INDEX):
            raise ValueError(
                f"the index is {reprlib.repr(name)}, but must be a whole number from 0 to {MAX_INDEX:,}."
            )
        elif int(name) in features:
            raise ValueError(f"index {int(name)} appears twice. Keep one value, or add them up.")
        else:
            parse_number(value, f"feature {name}")
            features[int(name)] = field
    return " ".join([fields[0], *(features[index] for index in sorted(features))]), cost, query


def format_rows(
    starts: Iterable[str], X: Any, indices: np.ndarray, number_format: str = "r"
) -> Iterator[str]:
    """A line for each row of X: its start, and then its values that are not zero, under these indices."""
    X, field = sparse.csr_array(X), f"%d:%{number_format} "
    X = X if X.has_sorted_indices else X.sorted_indices()
    for start, first, last in zip(starts, X.indptr[:-1], X.indptr[1:], strict=True):
        pairs: list[Any] = [None] * (2 * (last - first))
        pairs[::2], pairs[1::2] = indices[X.indices[first:last]].tolist(), X.data[first:last].tolist()
        yield f"{start} {field * (last - first) % tuple(pairs)}\n"
