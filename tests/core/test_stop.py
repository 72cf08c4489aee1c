import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_policies.core.records.types import Entry
from tune_policies.core.rules.gate import ALWAYS, Gate, Pause
from tune_policies.core.rules.plan import AT_ONCE
from tune_policies.core.rules.scores import Objective
from tune_policies.core.rules.stop import AllMarks, Mark, Patience, Plateau, Threshold, judge
from tune_policies.core.stops import Stops

histories = st.lists(st.tuples(st.sampled_from("ab"), st.integers(-3, 3)), max_size=25)
modes = st.sampled_from([("max", 1), ("min", -1)])


def fires_at(rule, history):
    verdicts = (rule.observe(trial, n, score) for n, (trial, score) in enumerate(history))
    return next((n for n, verdict in enumerate(verdicts) if verdict.reason), None)


@given(histories, modes, st.integers(-2, 2), st.integers(1, 3))
def test_a_threshold_fires_at_the_first_long_enough_streak(history, mode, threshold, confirm):
    def confirmed(n):
        own = [score for trial, score in history[: n + 1] if trial == history[n][0]][-confirm:]
        return len(own) == confirm and all(mode[1] * (score - threshold) >= 0 for score in own)

    rule = Threshold(Objective("score", mode[0]), threshold, confirm)
    assert fires_at(rule, history) == next(filter(confirmed, range(len(history))), None)


@given(histories, modes, st.integers(1, 5))
def test_a_plateau_fires_patience_scores_after_the_best(history, mode, patience):
    def stale(n):
        merits = [mode[1] * score for _, score in history[: n + 1]]
        return n - merits.index(max(merits)) >= patience

    rule = Plateau(Objective("score", mode[0]), patience, 0)
    assert fires_at(rule, history) == next(filter(stale, range(len(history))), None)


@pytest.mark.parametrize(("scores", "at"), [([0, 1, 2, 3, 4, 5, 6], None), ([0, 1, 2, 2, 9], 3)])
def test_small_gains_add_up_on_a_plateau(scores, at):
    rule = Plateau(Objective("score", "max"), patience=3, min_delta=2)
    assert fires_at(rule, [("a", score) for score in scores]) == at


@pytest.mark.parametrize(
    ("pause", "inclusive", "result", "opens"),
    [
        (None, True, {"score": 5}, True),
        (None, False, {"score": 5}, False),
        (None, True, {}, False),
        (ALWAYS, True, {"training_iteration": 1}, True),
        (Pause("training_iteration", 4), True, {"training_iteration": 3}, False),
        (Pause("training_iteration", 4), True, {"training_iteration": 4}, True),
        (Pause("time_total_s", 60), True, {"time_total_s": 59.5}, True),
        (Pause("time_total_s", 60), True, {"time_total_s": 30}, False),
        (Pause("timesteps_total", 60), True, {}, True),
    ],
)
def test_a_gate_opens_for_a_stopper_a_scheduler_or_in_doubt(pause, inclusive, result, opens):
    mark = Mark(Objective("score", "max"), 5, inclusive)
    assert (
        Gate("a", "run", marks=(AllMarks((mark,)),), pause=pause).save_within(result) == AT_ONCE
    ) is opens


@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=12), *[st.integers(1, 3)] * 2)
def test_joined_thresholds_fire_once_each_has_its_streak(history, first, second):
    confirms = {"a": first, "b": second}
    rules = [Threshold(Objective(name, "max"), 1, count) for name, count in confirms.items()]
    for n, (a, b) in enumerate(history):
        expected = all(
            n + 1 >= count and all(pair[at] for pair in history[n + 1 - count : n + 1])
            for at, count in enumerate(confirms.values())
        )
        assert bool(judge(rules, "trial", n, {"a": int(a), "b": int(b)}).reason) == expected


def recorded(*scores):
    """One trial's checkpoints, from pairs of an iteration and a score."""
    results = [{"training_iteration": iteration, "score": score} for iteration, score in scores]
    return [Entry.label(f"a/{n}", "a", result, [], n) for n, result in enumerate(results)]


def test_a_plateau_from_an_old_snapshot_learns_of_the_recorded_best():
    rule, stops = Plateau(Objective("score", "max"), 3, 0), Stops()
    for iteration in (1, 2, 3):
        rule.observe("a", iteration, 1)
    stops.join("stop", [rule], recorded((1, 1), (4, 9), (5, 3)))
    assert stops.winner_of("stop").iteration == 4
    assert rule.observe("a", 6, 5) == (False, None)


@pytest.mark.parametrize(("saved", "fires"), [((3, 9), True), ((3, 0), False), ((4, 9), False)])
def test_a_streak_from_an_old_snapshot_goes_on_only_through_recorded_scores(saved, fires):
    rule = Threshold(Objective("score", "max"), 5, 4)
    for iteration in (1, 2):
        rule.observe("a", iteration, 9)
    Stops().join("stop", [rule], recorded(saved))
    assert rule.observe("a", saved[0] + 1, 9).wins == fires


def test_a_threshold_whose_winner_is_recorded_has_fired():
    stops, entries = Stops(), recorded((2, 9))
    stops.winners["stop"] = entries[0]
    stops.join("stop", [Threshold(Objective("score", "max"), 5, 1)], entries)
    assert stops.reason("stop") == "score reached 9 (>= 5) in trial a at iteration 2"


def test_a_trials_patience_from_an_old_snapshot_learns_of_its_recorded_best():
    rule = Patience(Objective("score", "max"), 2, 0)
    assert not any(rule.is_out("a", iteration, {"score": 1}) for iteration in (1, 2))
    rule.catch_up("a", 3, {"score": 9})
    assert [rule.is_out("a", iteration, {"score": 1}) for iteration in (4, 5)] == [False, True]
