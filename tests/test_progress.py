import io
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from problems import classification, regression
from sklearn.callback import FitCallback, ScoringMonitor
from sklearn.model_selection import GridSearchCV

from kernax import SVC, GradientSearchCV, KernelClassifier, KernelRegressor, KernelRidge
from kernax._runtime import display
from kernax._runtime.display import Reading, estimate_end


def closed_file():
    file = io.StringIO()
    file.close()
    return file


@pytest.mark.parametrize("verbose", [None, True])
@pytest.mark.parametrize("stream", [None, closed_file(), SimpleNamespace(write=len)])
def test_any_stderr_will_do(monkeypatch, stream, verbose):
    monkeypatch.setattr(sys, "stderr", stream)
    assert SVC(verbose=verbose).fit(*classification(120)).converged_


@pytest.mark.parametrize(
    ("verbose", "is_watched", "shows"),
    [(None, False, False), (None, True, True), (True, False, True), (False, True, False)],
)
def test_progress_shows_only_when_asked_or_watched(verbose, is_watched, shows, capsys, monkeypatch):
    monkeypatch.setattr(display, "SECONDS_BEFORE_SHOWING", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_watched)
    model = KernelClassifier(verbose=verbose).fit(*classification())
    shown = capsys.readouterr().err
    assert bool(re.search(r"kernax: SMO on 120 rows; iteration \d+, gap \S+ \(goal 0.001\)", shown)) == shows
    assert (str(model.plan_) in shown.partition("iteration ")[0]) == bool(verbose)


def test_the_end_is_estimated_from_the_falling_gap_or_the_share_done():
    falling = [Reading(time, time, 10.0**-time, None) for time in range(3)]
    assert estimate_end(0, falling, goal=1e-5) == pytest.approx(5)
    assert estimate_end(0, [Reading(1, 1, np.inf, None), *falling[:1]], goal=1e-5) == np.inf
    assert estimate_end(10, [Reading(12, 1, 1.0, 0.25)], goal=1e-5) == 18


class Recorder(FitCallback):
    def __init__(self, stops_at=None):
        self.stops_at, self.ended = stops_at, []

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.ended.append((context.task_name, fitted_estimator))
        return context.task_name == self.stops_at


@pytest.fixture
def growing(resize):
    resize(first_centers=16, exact_rows=0, few_rows=0)
    return KernelRegressor(solver="sgd", gamma=0.5, max_centers=64, random_state=0)


def test_callbacks_can_score_each_stage_of_a_growing_model(growing):
    X, y = regression(1000)
    monitor = ScoringMonitor(scoring_train="r2")
    growing.set_callbacks(monitor, recorder := Recorder()).fit(X, y)
    stages = [(name, model) for name, model in recorder.ended if name != "iterations"]
    assert [name for name, _ in stages] == [
        *(f"stochastic steps on {n} centres" for n in (16, 64, 64)),
        "fit",
    ]
    scores = [model.score(X, y) for _, model in stages]
    assert scores[0] < scores[1] and scores[-1] == growing.score(X, y)
    assert {row["r2"] for row in monitor.get_logs().train_scores if row["r2"]} == set(scores)


def test_a_callback_stops_a_fit_without_a_warning(growing):
    growing.set_callbacks(Recorder(stops_at="stochastic steps on 16 centres")).fit(*regression(1000))
    assert len(growing.centers_) == 16 and growing.centers_limit_ == "callback"


def test_callbacks_follow_an_estimator_into_a_search():
    recorder = Recorder()
    GridSearchCV(SVC().set_callbacks(recorder), {"C": [1, 2]}, cv=2).fit(*classification())
    assert [name for name, _ in recorder.ended].count("fit") == 5


def test_a_callback_ends_a_gradient_search_early():
    search = GradientSearchCV(KernelRidge(kernel="rbf")).set_callbacks(recorder := Recorder("iterations"))
    search.fit(*(rows := regression()))
    assert len(search.history_) == 1 and recorder.ended[-1][1].score(*rows) == search.score(*rows)


def test_callbacks_score_each_call_of_partial_fit():
    monitor = ScoringMonitor(scoring_train="r2")
    model = KernelRegressor().set_callbacks(monitor).partial_fit(*(rows := regression()))
    assert [row["r2"] for row in monitor.get_logs().train_scores if row["r2"]] == [model.score(*rows)]
