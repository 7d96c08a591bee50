"""The command line, against LIBSVM's own tools where they are installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import classification, regression

import kernax
from kernax.cli.main import main
from kernax.io import read_data
from kernax.io.data import format_rows

needs_libsvm = pytest.mark.skipif(not shutil.which("svm-train"), reason="libsvm-tools is not installed")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = classification(200, n_classes=4)
    gaps = X * (np.abs(X) > 0.3)
    write("many", gaps, np.array([7, -2, 30, 1])[y])
    write("two", gaps, 2 * (y > 1) - 1)
    write("values", *regression(200))
    write("lopsided", X[:9], np.arange(9) // 6)
    write("single", X[:9], np.full(9, 4))
    write("table", np.column_stack([np.arange(1, 201), X @ X.T]), y, first=0)


def write(name, X, y, first=1):
    Path(name).write_text("".join(format_rows(map(str, y), X, first + np.arange(X.shape[1]))))


def libsvm(command):
    return subprocess.run(f"svm-{command}".split(), capture_output=True, text=True, check=True).stdout


@pytest.fixture
def ours(capsys):
    def run(command):
        main(command.split())
        return capsys.readouterr().out

    return run


def numbers(name):
    return np.loadtxt(name, comments="label")


@needs_libsvm
@pytest.mark.parametrize(
    ("flags", "data"),
    [
        ("-c 4 -g 0.5 -w7 3 -w-2 0.5 -b 1", "many"),
        ("-t 1 -d 2 -r 1 -h 0 -m 10 -b 1", "two"),
        ("-s 1 -n 0.95 -t 0", "many"),
        ("-s 2 -n 0.2", "two"),
        ("-s 3 -p 0.2 -b 1", "values"),
        ("-s 4 -t 3 -g 0.01 -r -1e-1", "values"),
        ("-t 4", "table"),
    ],
)
def test_each_reads_the_others_models(flags, data, ours):
    probability = "-b 1" if "-b 1" in flags else ""
    ours(f"train -q -e 1e-6 {flags} {data}")
    libsvm(f"train -q -e 1e-6 {flags} {data} theirs.model")
    for model in f"{data}.model", "theirs.model":
        assert (
            ours(f"predict {probability} {data} {model} a").split()[:3]
            == libsvm(f"predict {probability} {data} {model} b").split()[:3]
        )
        assert_allclose(numbers("a"), numbers("b"), atol=5e-3 if probability else 1e-9)
        assert (
            not probability
            or data == "values"
            or len({Path(name).read_text().split("\n")[0] for name in "ab"}) == 1
        )
    for model, name in (f"{data}.model", "a"), ("theirs.model", "b"):
        libsvm(f"predict {data} {model} {name}")
    # LIBSVM leaves it to rounding whether a row on the one-class boundary is inside.
    assert np.mean(np.abs(numbers("a") - numbers("b")) > 1e-3) <= (0.05 if "-s 2" in flags else 0)
    labels = [
        [line for line in Path(model).read_text().split("\n") if line.startswith("label")]
        for model in (f"{data}.model", "theirs.model")
    ]
    assert labels[0] == labels[1]


@needs_libsvm
@pytest.mark.parametrize(
    ("flags", "data"),
    [
        ("-w30 0", "many"),
        ("-w7 0 -w1 0 -t 0", "many"),
        ("-w1 0", "two"),
        ("-w1 0 -w-1 0", "two"),
        ("", "single"),
        ("-t 0 -b 1", "single"),
        ("-s 3 -p 100", "values"),
    ],
)
def test_degenerate_models_from_svm_train(flags, data, ours):
    probability = "-b 1" if "-b 1" in flags else ""
    libsvm(f"train -q {flags} {data} model.gz")
    kernax.io.write_libsvm_model(kernax.io.read_libsvm_model("model.gz"), "rewritten")
    libsvm(f"predict {probability} {data} model.gz b")
    for model in "model.gz", "rewritten":
        ours(f"predict {probability} {data} {model} a")
        assert_allclose(numbers("a"), numbers("b"), atol=5e-3)


@needs_libsvm
def test_a_class_that_svm_train_weighted_zero_has_hardly_any_probability():
    libsvm("train -q -w-2 0 -b 1 many model")
    probabilities = kernax.io.read_libsvm_model("model").predict_proba(regression()[0])
    assert probabilities[:, 0].max() < 0.02  # coupling leaves it what the other pairs disagree by
    assert_allclose(probabilities.sum(axis=1), 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:NuSVC found no margin")
@pytest.mark.parametrize("flags", ["-w2 10 -w1 2", "-w1 0", "-s 1 -n 0.095", "-b 1"])
def test_cross_validation_with_a_class_that_some_folds_lack(flags, ours):
    y = np.repeat([0, 1, 2], [20, 10, 1])
    write("apart", 3 * np.eye(3)[y] + regression(31)[0] / 9, y)
    n_right = 20 if flags == "-w1 0" else 30
    assert ours(f"train -v 3 {flags} apart") == f"Cross Validation Accuracy = {100 * n_right / 31:g}%\n"


@needs_libsvm
@pytest.mark.parametrize("form", ["libsvm", "kernax"])
def test_test_files_of_other_widths(form, ours):
    X, y = regression(20, d=6, seed=1)
    write("narrow", X[:, :2], y)
    write("wide", X, y, first=0)
    ours(f"train -s 3 -e 1e-7 --format {form} values")
    libsvm("train -s 3 -e 1e-7 values theirs")
    for name in "narrow", "wide":
        ours(f"predict {name} values.model a")
        libsvm(f"predict {name} theirs b")
        assert_allclose(numbers("a"), numbers("b"), atol=1e-4)


@needs_libsvm
@pytest.mark.parametrize("flags", ["", "-l 0 -u 2 -y -1 1"])
def test_scale_writes_what_libsvms_does(flags, ours):
    assert ours(f"scale {flags} -s a many") == libsvm(f"scale {flags} -s b many")
    assert Path("a").read_text() == Path("b").read_text()
    assert ours("scale -r b values") == libsvm("scale -r a values")


def test_scale_keeps_costs_queries_and_sparsity(ours):
    Path("marked").write_text("1 qid:4 cost:2 2000000:4\n2 1:2 2000000:1\n3\n")
    assert ours("scale -l 0 marked") == "1 qid:4 cost:2 2000000:1 \n2 cost:1 1:1 2000000:0.25 \n3 cost:1 \n"


def test_costs_are_weights(ours):
    lines = Path("values").read_text().splitlines(keepends=True)
    Path("twice").write_text("".join(lines + lines[:50]))
    Path("costs").write_text("".join([line.replace(" ", " cost:2 ", 1) for line in lines[:50]] + lines[50:]))
    ours("train -s 3 twice"), ours("train -s 3 costs")
    assert_allclose(
        *(
            kernax.io.read_libsvm_model(f"{name}.model").predict(regression()[0])
            for name in ("twice", "costs")
        )
    )


@pytest.mark.parametrize(
    ("flags", "data", "estimator"),
    [
        pytest.param(
            "--loss logistic --solver exact -c 3 -b 1",
            "many",
            kernax.KernelClassifier("logistic", solver="exact", C=3),
            marks=pytest.mark.slow,
        ),
        ("--ridge 0.1 --kernel matern --device cpu", "values", kernax.KernelRidge(0.1, kernel="matern")),
    ],
)
def test_long_options_reach_the_other_estimators(flags, data, estimator, ours):
    ours(f"train {flags} {data} model"), ours(f"predict {data} model output")
    rows = read_data(data)
    assert_allclose(
        numbers("output"),
        estimator.set_params(gamma=1 / 3).fit(rows.columns(), rows.y).predict(rows.columns()),
        atol=1e-6,
    )
    assert type(estimator).__name__ in ours("info model")


@pytest.mark.slow
def test_cross_validation_tuning_and_info(ours):
    def accuracy(flags):
        return float(
            ours(f"train -v 5 {flags} two").removeprefix("Cross Validation Accuracy = ").rstrip("%\n")
        )

    assert accuracy(ours("tune -q -g 300 two")) > accuracy("-g 300") + 10 and not os.path.exists("two.model")
    assert "Mean squared error" in ours("train -s 3 -v 3 values") and "devices: " in ours("info")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing", "missing: No such file"),
        ("train values", "classes are whole numbers. For regression, use -s 3"),
        ("train -s 1 -n 1 -v 2 lopsided", "Use nu <= 0.666"),
        ("train -c -1 two", "'C' parameter"),
        ("train --delta 2 two", "--delta does not apply to SVC"),
        ("train two two", "would be overwritten"),
        ("train two nowhere/model", "folder does not exist"),
        ("train -t 4 two", "needs 0:N"),
        ("predict two many out", "many, line 1: .* Is this a model file"),
        ("scale -l 2 two", "lower limit"),
        ("scale -r two two", "two, line 1"),
    ],
)
def test_errors_are_one_line(command, message, ours):
    with pytest.raises(SystemExit, match=f"^kernax {command.split()[0]}: .*{message}.*$"):
        ours(command)


def test_help_loads_no_heavy_library():
    script = "import sys, atexit; atexit.register(lambda: print({'jax', 'numpy'} & set(sys.modules)))"
    script += "; import kernax.__main__"
    output = subprocess.run(
        [sys.executable, "-c", script, "train", "--help"], capture_output=True, text=True, check=True
    ).stdout
    assert "shrinking" in output and output.endswith("set()\n")


def test_one_class_probabilities_count_tenths_of_each_side(ours):
    ours("train -q -s 2 -b 1 two")
    ours("predict -b 1 two two.model a")
    labels, inside, outside = numbers("a").T
    assert Path("a").read_text().startswith("label normal outlier\n")
    assert_allclose(inside + outside, 1)
    assert np.all(labels[inside > 0.5] == 1) and np.all(labels[inside < 0.5] == -1)
    assert_allclose([np.mean(inside < 0.25), np.mean(inside > 0.75)], 0.25, atol=0.08)
