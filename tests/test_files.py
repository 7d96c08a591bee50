"""Data files, LIBSVM's model files and kernax's own."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from problems import classification, regression, scores, slow
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.model_selection import RepeatedKFold

import kernax
from kernax import kernels
from kernax.io import read_data, read_libsvm_model, write_libsvm_model
from kernax.io.data import FormatError, format_rows
from kernax.io.migrations import migrate

CLEAN = "1 1:0.5 3:-2\n-1\n2 2:1e-3 3:4\n"
SAVED = Path(__file__).with_name("saved")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom", "\ufeff" + CLEAN),
        ("crlf", CLEAN.replace("\n", "\r\n")),
        ("cr", CLEAN.replace("\n", "\r")),
        ("tabs", CLEAN.replace(" ", "\t ")),
        ("blank", "\n" + CLEAN.replace("\n", " \n\n").rstrip()),
        ("unsorted", "+1 3:-2 1:.5\n-1.0\n2 3:4 2:0.001\n"),
        ("comments", b"# caf\xe9 my_data\n" + CLEAN.replace("\n", " # 9:9\n").encode()),
        ("queries", "1 qid:3 1:0.5 3:-2\n-1 qid:3\n2 qid:4 2:1e-3 3:4\n"),
        ("a.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.bz2", bz2.compress(CLEAN.encode())),
        ("a.xz", lzma.compress(CLEAN.encode())),
        ("plain.gz", CLEAN),
        ("unnamed", gzip.compress(CLEAN.encode(), mtime=0)),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_files_as_people_save_them(name, content, tmp_path):
    data = read_data(written(tmp_path / name, content))
    assert data.columns().toarray().tolist() == [[0.5, 0, -2], [0, 0, 0], [0, 1e-3, 4]]
    assert data.y.tolist() == [1, -1, 2] and data.weights is None


def test_costs_index_zero_and_very_wide_files(tmp_path):
    data = read_data(written(tmp_path / "a", "1 cost:2.5 0:7 2:1\n2 2000000000:3\n"))
    assert data.weights.tolist() == [2.5, 1] and data.own_indices.tolist() == [0, 2, 2000000000]
    assert data.columns([2, 1]).toarray().tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1,0.5,2", "CSV"),
        ("1 0.5 2", "not index:value"),
        ("1 2:1 2:3", "index 2 appears twice"),
        ("1 2:nan", "feature 2 is 'nan'.*imputed"),
        ("1 2:1e999", "not a finite number"),
        ("1 2:1_0", "not a finite number"),
        ("1 2147483647:1", "from 0 to 2,147,483,646"),
        ("1 -3:1", "index is '-3'"),
        ("1:2 3:4", "starts with its label"),
        ("1 cost:-1", "at least 0"),
        ("\x001\x00 \x00", "not UTF-8"),
    ],
)
def test_bad_lines_are_named(line, cause, tmp_path):
    with pytest.raises(FormatError, match=f"bad.txt, line 5: .*{cause}"):
        read_data(written(tmp_path / "bad.txt", f"{CLEAN}\n{line}\n"))


@given(
    st.lists(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=4, max_size=4), min_size=1)
)
def test_rows_round_trip(folder, table):
    table, indices = np.array(table), np.array([0, 5, 70])
    data = read_data(
        written(folder / "rows", "".join(format_rows(map(repr, table[:, 0].tolist()), table[:, 1:], indices)))
    )
    assert_array_equal(np.column_stack([data.y, data.columns(indices).toarray()]), table)


@pytest.mark.parametrize("kernel", ["rbf", *slow(["linear", "poly", "precomputed"])])
@pytest.mark.parametrize(
    ("name", "n_classes"),
    [("SVC", 2), ("SVC", 4), ("NuSVC", 3), ("SVR", 2), ("NuSVR", 2), ("OneClassSVM", 2)],
)
def test_models_round_trip_in_both_formats(folder, name, kernel, n_classes):
    # A smaller ν would leave these overlapping classes no linear margin.
    model = getattr(kernax, name)(kernel=kernel, **{"nu": 0.9} if name == "NuSVC" else {})
    X, y = classification(n_classes=n_classes)
    X = X @ X.T if kernel == "precomputed" else X
    model.set_params(**{"probability": True} if is_classifier(model) else {}).fit(X, y)
    model.label_order_ = np.roll(np.arange(n_classes)[::-1], n_classes // 3)
    write_libsvm_model(model, folder / "model")
    kernax.save(model, folder / "model.npz")
    for loaded in read_libsvm_model(folder / "model", X.shape[1]), kernax.load(folder / "model.npz"):
        assert_allclose(scores(loaded, X), scores(model, X), atol=1e-9)
        if is_classifier(model):
            assert_allclose(loaded.predict_proba(X), model.predict_proba(X), atol=1e-9)
            assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.fixture(scope="module")
def originals(folder):
    model = kernax.SVC(probability=True, random_state=0).fit(*classification(12, n_classes=3))
    write_libsvm_model(model, folder / "original")
    kernax.save(model, folder / "original.npz")
    contents = [(folder / name).read_bytes() for name in ("original", "original.npz")]
    return model, {read_data: CLEAN.encode(), read_libsvm_model: contents[0], kernax.load: contents[1]}


@settings(max_examples=600)
@given(
    st.sampled_from([read_data, read_libsvm_model, kernax.load]),
    st.integers(0, 10**6),
    st.sampled_from([0, 1, 5, 10**6]),
    st.sampled_from([b"", b"\n", b"-", b"9e9", b":", b" ", b"\0", b"\xff", b"0"]),
)
def test_mutated_files_load_or_give_a_clear_error(folder, originals, read, place, n_lost, insertion):
    model, content = originals[0], originals[1][read]
    place %= len(content)
    try:
        loaded = read(written(folder / "mutated", content[:place] + insertion + content[place + n_lost :]))
    except ValueError as error:
        assert "mutated" in str(error)
    else:
        if read is kernax.load:  # its checksums leave no damage unseen
            assert_array_equal(
                loaded.predict_proba(model.support_vectors_), model.predict_proba(model.support_vectors_)
            )


@pytest.mark.parametrize(
    "model",
    [
        kernax.KernelClassifier(
            "logistic", class_weight={"a": 2}, random_state=np.random.RandomState(0), warm_start=True
        ),
        kernax.KernelRidgeCV(cv=RepeatedKFold(n_splits=2, n_repeats=2, random_state=0)),
        kernax.GradientSearchCV(kernax.KernelRidge(kernel="rbf"), max_iter=4),
        *slow(
            [
                kernax.KernelRegressor(kernax.losses.Huber(0.5), kernel="linear", random_state=0),
                kernax.KernelRidge(
                    kernel=2 * kernels.RBF([1, 2]).on([0, 1]) + kernels.Matern() * kernels.BSpline()
                ),
                kernax.SVC(C=np.inf, gamma=10),
            ]
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_saved_estimators_are_whole(model, tmp_path):
    X, y = classification() if is_classifier(model) else regression()
    X = pd.DataFrame(X, columns=["é", "=1+1", "c"])
    y = pd.Series(np.where(y > 0, "a", "007") if is_classifier(model) else y)
    kernax.save(model := clone(model).fit(X, y), tmp_path / "model")
    loaded = kernax.load(tmp_path / "model")
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert (
        vars(loaded).keys() == vars(model).keys()
        and repr(loaded).split("0x")[0] == repr(model).split("0x")[0]
    )
    assert_array_equal(loaded.fit(X, y).predict(X), model.fit(X, y).predict(X))


def test_labels_of_numpys_string_dtype(tmp_path):
    X, y = classification()
    y = np.where(y > 0, "é" * 20, "b").astype(np.dtypes.StringDType())
    kernax.save(model := kernax.SVC(class_weight="balanced").fit(X, y), tmp_path / "model")
    predictions = kernax.load(tmp_path / "model").predict(X)
    assert predictions.dtype == y.dtype and predictions.tolist() == model.predict(X).tolist()


@pytest.mark.parametrize(
    "name", [name for name in kernax.__all__ if name[0].isupper() and "Search" not in name]
)
@pytest.mark.parametrize("member", ["centers.npy", "coef.npy"])
def test_a_file_whose_arrays_disagree_is_refused(name, member, tmp_path):
    with zipfile.ZipFile(SAVED / f"{name}.npz") as old, zipfile.ZipFile(tmp_path / "model", "w") as new:
        for entry in old.namelist():
            with new.open(entry, "w") as file:
                if entry == member:
                    np.save(file, np.load(io.BytesIO(old.read(entry)))[:-1])
                else:
                    file.write(old.read(entry))
    with pytest.raises(ValueError, match=r"damaged.*it has \d+ centers but \d+ coefficients"):
        kernax.load(tmp_path / "model")


def test_a_libsvm_model_may_lack_its_last_newline_but_not_more(folder, originals):
    model, content = originals[0], originals[1][read_libsvm_model]
    whole, X = read_libsvm_model(written(folder / "unended", content[:-1])), model.support_vectors_
    assert_allclose(scores(whole, X), scores(model, X), atol=1e-9)
    with pytest.raises(FormatError, match="within a line"):
        read_libsvm_model(written(folder / "cut", content[:-9]))


KILLED_WRITE = """
import os, signal, sys
from kernax._runtime.files import replacing
with replacing(sys.argv[1]) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without names")
def test_a_killed_write_leaves_nothing_behind(tmp_path):
    path = written(tmp_path / "model", "old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITE, path], check=False).returncode == -9
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def log_density(X):
    return -(X**2)


@pytest.mark.slow
def test_own_functions_must_be_handed_over(tmp_path):
    X, y = regression(60)
    model = kernax.fit(
        kernels.ConditionalExpectation(log_density, np.ones(3)), kernax.losses.Squared(), X, y, solver="exact"
    )
    kernax.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match=r"custom=\[log_density\]"):
        kernax.load(tmp_path / "model")
    assert_array_equal(kernax.load(tmp_path / "model", custom=[log_density])(X), model(X))


def test_sparse_models_and_streams_go_on_after_loading(tmp_path):
    X, y = regression(60)
    kernax.save(model := kernax.SVR().fit(sparse.csr_array(X), y), tmp_path / "model")
    assert_array_equal(kernax.load(tmp_path / "model").predict(X), model.predict(X))
    kernax.save(model := kernax.KernelRegressor().partial_fit(X[:30], y[:30]), tmp_path / "model")
    assert_allclose(
        *(each.partial_fit(X[30:], y[30:]).predict(X) for each in (model, kernax.load(tmp_path / "model"))),
        atol=1e-2,
    )


def test_a_newer_file_is_refused_and_a_failed_write_loses_nothing(tmp_path, monkeypatch):
    path = tmp_path / "model"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.json", json.dumps({"version": 99, "written_by": "9.0"}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        kernax.load(path)

    def fail(*arguments, **options):
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(OSError, match="no space"):
        kernax.save(kernels.RBF([1, 2]), path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", [name for name in kernax.__all__ if name[0].isupper()])
def test_files_of_version_one_still_open(name):
    """The files were written once and must never be written again."""
    model, expected = kernax.load(SAVED / f"{name}.npz"), json.loads((SAVED / "values.json").read_text())
    assert type(model).__name__ == name
    assert_allclose(
        model(expected["X"]) if name == "Model" else scores(model, expected["X"]), expected[name], atol=1e-5
    )


def test_version_one_is_migrated_to_what_its_parameters_meant():
    assert kernax.load(SAVED / "KernelClassifier.npz").solver == "auto"
    assert kernax.load(SAVED / "SVC.npz").label_order_.tolist() == [0, 1, 2]
    parts = {"attributes": {}, "state": {"center_index": "index"}, "expansion": {"centers": "none"}}
    limited = migrate(parts | {"parameters": {"solver": "sgd", "max_iter": 9, "kernel": "precomputed"}}, 1)
    assert limited["parameters"]["solver"] == "sgd" and limited["expansion"]["centers"] == "index"


def test_the_recipe_in_the_message_for_a_csv_file_converts_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text("size,label,age\n0.5,1,2\n0,-1,3\n")
    with pytest.raises(ValueError, match="CSV") as refusal:
        kernax.io.read_data("data.csv")
    exec("\n".join(line.strip() for line in str(refusal.value).splitlines()[1:]))
    data = kernax.io.read_data("data.svm")
    assert data.y.tolist() == [1, -1] and data.columns().toarray().tolist() == [[0.5, 2], [0, 3]]
