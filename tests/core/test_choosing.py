"""Smoothing, conditions, fronts and patience, each against a brute-force answer."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_policies import OnImprovement
from tune_policies.api.replay.events import Event
from tune_policies.api.replay.player import Player
from tune_policies.api.settings import KeepBestSettings
from tune_policies.core.rules import conditions
from tune_policies.core.rules.scores import Objective, beats
from tune_policies.core.rules.script import Script
from tune_policies.core.rules.stop import Patience, Plateau

from support.indexes import kept

values = st.integers(0, 5) | st.just(math.nan)
steps = st.lists(st.tuples(st.sampled_from("abc"), values, values), max_size=20)
ways = st.tuples(st.booleans(), st.sampled_from([0, 100]))


def play(history, way, *goal, **settings):
    """Returns the steps that were written, and those that are kept."""
    is_function, hold = way
    plan = (
        KeepBestSettings(*goal, scope="experiment", hold_seconds=hold, **settings)
        ._resolve(Script())
        .plan
    )
    written = []
    player = Player(plan, None, 1, lambda entry: written.append(entry.iteration - 1))
    for n, (trial, score, cost) in enumerate(history):
        result = {"score": score, "cost": cost, "training_iteration": n + 1}
        player.take(
            Event(
                n, 0, trial, result | ({"checkpoint_dir_name": None} if is_function else {}), False
            )
        )
    player.finish()
    ranked = [
        entry
        for entry in kept(player.core.index)
        if any("of the experiment" in str(r) for r in entry.reasons)
    ]
    return sorted(written), {entry.iteration - 1 for entry in ranked}


def assert_wrote(written, entered, way):
    is_function, hold = way
    if hold:
        assert set(written) <= set(entered)
    else:  # A function judges a result by the ranking as it was when its step began.
        assert set(written) >= set(entered) if is_function else written == entered


@given(steps, ways, st.integers(1, 4), st.integers(1, 3))
def test_smoothing_with_a_condition(history, way, smooth, k):
    counted = [
        n for n, (_, score, cost) in enumerate(history) if not math.isnan(score) and cost <= 3
    ]

    def rank(n):
        window = [history[m][1] for m in counted if m <= n and history[m][0] == history[n][0]][
            -smooth:
        ]
        return len(window) < smooth, -sum(window) / len(window), n

    def top(upto):
        return sorted((n for n in counted if n <= upto), key=rank)[:k]

    written, stay = play(history, way, "score", "max", k=k, smooth=smooth, where="cost<=3")
    entered = [n for n in counted if n in top(n)]
    assert stay == set(top(len(history)))
    assert_wrote(written, entered, way)


@given(steps, ways)
def test_a_front(history, way):
    points = {n: (a, -b) for n, (_, a, b) in enumerate(history) if not math.isnan(a + b)}

    def front(upto):
        seen = {n: point for n, point in points.items() if n <= upto}
        return {
            n
            for n, p in seen.items()
            if not any(q[0] >= p[0] and q[1] >= p[1] and (q != p or m < n) for m, q in seen.items())
        }

    written, stay = play(history, way, ["score", "cost"], ["max", "min"])
    entered = [n for n in points if n in front(n)]
    assert stay == front(len(history))
    assert_wrote(written, entered, way)


def test_a_budget_bounds_a_front_and_spares_the_first_metrics_best():
    history = [("a", n, n) for n in (3, 5, 1, 4, 0)]
    assert play(history, (False, 0), ["score", "cost"], ["max", "min"], max_bytes=2)[1] == {1, 3}


@given(steps, st.integers(1, 4))
def test_a_trial_is_out_of_patience_by_its_own_scores(history, patience):
    rule = Patience(Objective("score", "max"), patience, 0.0)
    for n, (trial, score, _) in enumerate(history):
        own = [s for t, s, _ in history[: n + 1] if t == trial and not math.isnan(s)]
        expected = not math.isnan(score) and len(own) - 1 - own.index(max(own)) >= patience
        for _ in range(2):  # A repeated step counts once.
            assert rule.is_out(trial, n, {"score": score}) == expected


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), max_size=12), st.integers(1, 3)
)
def test_a_plateau_of_trials(curves, patience):
    rule = Plateau(Objective("score", "max"), patience, 0.0, by_trials=True)
    for n, curve in enumerate(curves):
        for score in curve:
            rule.observe(str(n), 1, score)
        rule.trial_ended(str(n))
        peaks = list(map(max, curves[: n + 1]))
        assert bool(rule.reason) == (n - peaks.index(max(peaks)) >= patience)


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("latency <= 25", ("latency", "<=", 25)),
        ("latency<2.5e1", ("latency", "<", 25)),
        ("  val/top-5 acc>=.9 ", ("val/top-5 acc", ">=", 0.9)),
        ("'latency (ms)' \u2264 25", ("latency (ms)", "<=", 25)),
        ("config/width\t>\t-1", ("config/width", ">", -1)),
    ],
)
def test_conditions_as_people_type_them(typed, read):
    [condition] = conditions.parse("KeepBest", typed)
    assert condition == read
    assert conditions.parse("KeepBest", [str(condition)]) == (condition,)


@pytest.mark.parametrize(
    "typed",
    [
        "latency =< 25",
        "latency <=",
        "a <= 2 * b",
        "a * 2 <= 5",
        "a < 1 and b < 2",
        "a == 1",
        "1 < a",
        "a < 1,5",
        "a < 25ms",
        "a < nan",
        "a < 1e999",
        5,
    ],
)
def test_what_is_no_condition_is_refused_with_an_example(typed):
    with pytest.raises(ValueError, match="as in 'latency <= 25'"):
        KeepBestSettings("score", "max", where=typed)


@pytest.mark.parametrize(
    "given",
    [
        {"k": 2},
        {"over": "a", "repeats": 2},
        {"per_trial": 1},
        {"smooth": 3},
        {"tie_break": "latest"},
    ],
)
def test_what_does_not_go_with_a_front(given):
    with pytest.raises(ValueError, match=f"so {next(iter(given))} does not apply"):
        KeepBestSettings(["a", "b"], ["max", "min"], scope="experiment", **given)


def test_a_share_is_of_the_score_to_beat():
    delta = OnImprovement(" 1.0 %").min_delta
    assert [beats(score, -200, "min", delta) for score in (-201, -203)] == [False, True]
    with pytest.raises(ValueError, match="such as '1%'"):
        OnImprovement("-1%")
