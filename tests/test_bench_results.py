"""`make bench` detects a goal that was met and is now missed."""

import json

from bench.results import find_lost_goals, parse_topic


def make_topic(*, errors=(0.5, 0.5), worst="magic", seconds=1.0):
    metrics = [
        {
            "what": f"Error of {error} at worst ({worst})",
            "value": error,
            "at_least": None,
            "at_most": 1,
            "detail": False,
        }
        for error in errors
    ]
    timings = [
        {"work": "fit", "n_rows": 10_000, "who": who, "goal": 2, "seconds": duration}
        for who, duration in (("steelyard", seconds), ("peer", 3.0))
    ]
    return parse_topic("test_fit", json.dumps({"machine": {}, "tests": {"test": {"figure": metrics, "race": timings}}}))


def test_lost_metric_goal_is_detected_despite_changed_description():
    [description] = find_lost_goals(make_topic(), make_topic(errors=(0.7, 1.25), worst="adult"))
    assert "Error of 1.25 at worst (adult)" in description


def test_lost_speed_goal_is_detected():
    [description] = find_lost_goals(make_topic(), make_topic(seconds=2.0))
    assert "1.5x" in description


def test_a_goal_that_was_already_missed_or_is_new_is_not_lost():
    assert not find_lost_goals(make_topic(errors=(0.5, 2), seconds=2.0), make_topic(errors=(0.6, 3, 4), seconds=4.0))
