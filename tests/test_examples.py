"""The examples run and show what they claim, and the pictures hold what they should."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from problems import classification, regression

import kernax
from kernax import plot

EXAMPLES = Path(__file__).parent.parent / "examples"
# What must hold of the numbers that each example prints.
CLAIMS = {
    "demo": lambda n: n[0] > 0.97 and n[2] > 0.35 and n[4] > 0.35,
    "handwritten_digits": lambda n: n[1] < 10 and n[3] < 10,
    "kernel_trick": lambda n: n[-1] < 1e-4,
    "margins": lambda n: n[-1] == 1 > n[3],
    "neural_features": lambda n: n[1] > n[0] + 0.1,
    "relevant_features": lambda n: n[1] > 0.9 and n[2:] == [3, 11, 27],
    "robust_regression": lambda n: n[0] > 3 * max(n[1:4]) and 87 <= n[4] <= 93,
    "tube": lambda n: n[1] > n[3] > n[5],
    "your_own": lambda n: n[0] > 0 > n[1] and n[2] > 0.7,
}


@pytest.fixture(autouse=True)
def no_windows(monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path), "small"])
    runpy.run_path(str(path), run_name="__main__")
    output = capsys.readouterr().out
    numbers = re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", output.replace(",", ""), re.ASCII)
    assert CLAIMS[path.stem](list(map(float, numbers))), output


def legend(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_regions_ring_the_support_vectors_and_keep_labels_as_text():
    X, y = classification(d=2, n_classes=3)
    X, y = pd.DataFrame(X, columns=["$a_$", "b"]), np.array(["_x", r"$\oops$", "z"])[y]
    model, ax = kernax.SVC().fit(X, y), plt.gca()
    assert plot.decision_regions(model, X, y, ax) is ax and len(legend(ax)) == 4
    np.testing.assert_allclose(ax.collections[-1].get_offsets(), model.support_vectors_)
    with pytest.raises(ValueError, match="draws 2 feature"):
        plot.decision_regions(model, np.zeros((5, 3)))


def test_curves():
    X, y = regression(d=1)
    model = kernax.SVR(epsilon=0.3).fit(X, y)
    ax = plot.regression_fit(model, X, y)
    grid, curve = ax.lines[0].get_data()
    assert np.allclose(curve, model.predict(grid[:, None])) and "ε = 0.3" in legend(ax)
    margins, values = plot.loss_functions([kernax.losses.Hinge()]).lines[0].get_data()
    assert np.allclose(values, np.maximum(1 - margins, 0), atol=1e-6)
    gaps = plot.convergence(model, X, y).lines[0].get_ydata()
    assert gaps[0] > 0.1 and gaps[-1] <= model.tol
    bars = plot.feature_relevance(kernax.SVR(gamma=[1, 3, 2]).fit(*regression()), "abc")
    assert [label.get_text() for label in bars.get_yticklabels()] == ["a", "c", "b"]
