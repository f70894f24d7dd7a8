import re

import pytest

from comp_keras.core import progress as module
from comp_keras.core.progress import Progress, Step


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(module.time, "monotonic", lambda: now[0])
    return now


def test_the_time_left_follows_the_pace_of_each_kind_of_step(clock):
    progress = Progress()
    progress.plan([Step("a", 1000, "x"), Step("skipped", 99, "z"), Step("b", 500, "x")])
    with progress.step("a"):
        assert progress.seconds_left() == 1599
        for number in progress.track(range(10), 10):
            if number == 5:  # Half of "a" has taken 1,500 s, so its kind is three times as slow.
                assert progress.seconds_left() == pytest.approx(1500 + 99 + 1500, rel=0.01)
            clock[0] += 300
    with progress.step("b"):
        clock[0] += 1000
        assert progress.seconds_left() == pytest.approx(500, rel=0.01)
        clock[0] += 1000
        assert progress.seconds_left() == 0
    assert progress.seconds == {"a": 3000, "b": 2000}


def test_one_bar_spans_all_steps_and_never_runs_backwards(clock, capsys):
    with Progress(verbose=True) as progress:
        with progress.step("Unplanned"):
            progress.plan([Step("First", 10, "x"), Step("Second", 10, "y"), Step("Last", 10, "y")])
        for title, seconds in (("First", 10), ("Second", 1000), ("Last", 1)):
            with progress.step(title):
                clock[0] += seconds
    shown = capsys.readouterr().err
    percentages = [int(number) for number in re.findall(r"(\d+)%", shown)]
    assert percentages == sorted(percentages) and percentages[-1] == 100
    assert shown.count("\n") == 1
    assert re.search(r"Unplanned.*time left unknown.*First.*00:30 left.*16:51 in all", shown)


def test_a_failed_job_does_not_end_at_a_hundred_percent(capsys):
    with pytest.raises(KeyError), Progress(verbose=True) as progress, progress.step("Work"):
        raise KeyError
    assert "100%" not in capsys.readouterr().err
