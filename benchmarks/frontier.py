"""Test error against training time on covtype, as a table and as the manual's picture."""

from pathlib import Path

from benchmarks.data import is_available
from benchmarks.race import print_row, run

PICTURE = Path("build/covtype.png")
SETTINGS = {"C": 10, "gamma": 0.25, "random_state": 0}


def on_centres(*counts, **options):
    return {
        f"{count:,} centres": {"parameters": SETTINGS | options | {"n_centers": count}} for count in counts
    }


def on_rows(*counts):
    return {
        f"{count:,} rows": {"estimator": "SVC", "parameters": SETTINGS, "rows": count} for count in counts
    }


# Each line's library, and for each of its points the changes to the case sgd-covtype.
LINES = {
    "kernax, default": ("kernax", {"all rows": {"parameters": SETTINGS}}),
    "kernax, stochastic steps": ("kernax", on_centres(512, 2048, 4096, 8192, solver="sgd")),
    "kernax, SVC": ("kernax", on_rows(30000, 120000, 464809)),
    "Nystroem + SGDClassifier": ("sklearn", on_centres(512, 2048)),
    "intelex, SVC": ("sklearnex", on_rows(30000, 120000)),
}


def frontier(folder):
    if not is_available("covtype", folder):
        return
    print("\n| Method | Size | Fit (s) | Test error |\n|---|---|--:|--:|")
    lines = {name: {} for name in LINES}
    for name, (library, points) in LINES.items():
        for size, changes in points.items():
            found = run("sgd-covtype", library, "float32", folder, is_cold_only=True, **changes)
            lines[name][size] = seconds, error = found["cold"], 100 * (1 - found["test_score"])
            print_row(name, size, f"{seconds:.0f}", f"{error:.2f}%")
    draw(lines)


def draw(lines):
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        is_ours = LINES[name][0] == "kernax"
        axes.plot(*zip(*points.values(), strict=True), "o-" if is_ours else "s--", label=name)
        for size, point in points.items():
            # Two libraries' points can nearly meet, so the lowest lines are labelled from below.
            offset, side = ((-2, -12), "right") if is_ours and "rows" in size else ((5, 4), "left")
            axes.annotate(size, point, offset, textcoords="offset points", fontsize=7, ha=side)
    axes.set(xscale="log", xlabel="Training time (s)", ylabel="Test error (%)")
    axes.margins(x=0.15, y=0.1)
    axes.legend(loc="upper right", fontsize=8)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE)


PROBES = {"frontier": frontier}
