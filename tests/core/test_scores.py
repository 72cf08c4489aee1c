import math
from decimal import Decimal

import numpy as np
import pytest

from tune_policies.core.rules.scores import Objective, beats, keys, suggest


@pytest.mark.parametrize(
    ("result", "mode", "score"),
    [
        ({"a/b": 0}, "max", 0.0),
        ({"a/b": -2}, "max", -2.0),
        ({"a": {"b": 1}}, "max", 1.0),
        ({"a/b": 1, "a": {"b": 2}}, "max", 1.0),
        ({"a/b": np.float16(0.5)}, "max", 0.5),
        ({"a/b": np.array([[3]])}, "max", 3.0),
        ({"a/b": Decimal("0.25")}, "max", 0.25),
        ({"a/b": math.inf}, "max", math.inf),
        ({"a/b": -math.inf}, "min", -math.inf),
        ({"a/b": math.inf}, "min", None),
        ({"a/b": -math.inf}, "max", None),
        ({"a/b": math.nan}, "max", None),
        ({"a/b": None}, "max", None),
        ({"a": 1}, "max", None),
        ({"a/b": "0.5"}, "max", None),
        ({"a/b": np.str_("0.5")}, "max", None),
        ({"a/b": [1]}, "max", None),
        ({"a/b": np.array([1, 2])}, "max", None),
        ({"a/b": 1j}, "max", None),
    ],
)
def test_what_counts_as_a_score(result, mode, score):
    assert Objective("a/b", mode).score(result, 1) == score


def test_a_nested_key_may_hold_slashes_at_any_level():
    assert Objective("x/a/b/c", "max").score({"x": {"a": 0, "a/b": {"c": 7}}}, 1) == 7


def test_the_warmup_includes_its_last_iteration():
    objective = Objective("a", "max", warmup=2)
    assert [objective.score({"a": 1}, iteration) for iteration in (1, 2, 3)] == [None, None, 1]


@pytest.mark.parametrize(
    ("score", "bar", "mode", "min_delta", "expected"),
    [
        (0, None, "max", 9, True),
        (1, 1, "max", 0, False),
        (1.5, 1, "max", 0.5, False),
        (1.75, 1, "max", 0.5, True),
        (0.25, 1, "min", 0.5, True),
        (math.inf, math.inf, "max", 0, False),
    ],
)
def test_beating_a_bar(score, bar, mode, min_delta, expected):
    assert beats(score, bar, mode, min_delta) is expected


def test_a_suggestion_lists_the_users_keys_and_not_tunes():
    seen = keys({"val": {"acc": 1}, "loss": 1, "pid": 7, "config": {"lr": 1}})
    assert suggest("val_acc", seen) == "Did you mean 'val/acc'? Results have: loss, val/acc."
