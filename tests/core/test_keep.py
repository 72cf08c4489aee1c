import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_policies import Candidate, Every, Latest, OnImprovement, TopK
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.rules.plan import Plan
from tune_policies.core.rules.scores import Objective
from tune_policies.core.rules.script import Script

from support.indexes import admit, end_all

HISTORY = [("a", 3), ("b", 5), ("a", 5), ("a", None), ("b", 1), ("a", 4)]


def candidates(history, mode="max"):
    return [
        Candidate(
            id=str(n),
            trial_id=trial,
            iteration=n + 1,
            sequence=n,
            metric="score",
            mode=mode,
            score=score,
            metrics={"score": score},
            config={},
        )
        for n, (trial, score) in enumerate(history)
    ]


@pytest.mark.parametrize(
    ("rule", "mode", "kept"),
    [
        (TopK(1), "max", "12"),
        (TopK(1), "min", "04"),
        (TopK(1, "experiment"), "max", "1"),
        (TopK(3, "experiment"), "max", "125"),
        (TopK(9, "experiment"), "max", "01245"),
        (Latest(), "max", "45"),
        (Latest(2), "max", "1345"),
        (Script(), "max", ""),
        (Script(frequency=2), "max", "135"),
        (Script(num_to_keep=2, frequency=2), "max", "45"),
        (Script(num_to_keep=1, keeps_by=Objective("score", "max")), "max", "25"),
    ],
)
def test_what_each_rule_keeps_of_one_history(rule, mode, kept):
    assert "".join(sorted(rule.keep(candidates(HISTORY, mode)))) == kept


def test_rules_of_two_kinds_do_not_join():
    with pytest.raises(ValueError, match=r"a rule with a keep\(\) method"):
        TopK(1) | Latest() | OnImprovement()


@pytest.mark.parametrize(
    "make", [lambda: TopK(True), lambda: Latest(0), Every, lambda: Every(seconds=-1)]
)
def test_a_rule_checks_its_arguments(make):
    with pytest.raises(ValueError, match=r"must be|give iterations or seconds"):
        make()


@pytest.mark.parametrize(
    ("script", "metric", "expected", "k"),
    [
        (Script(3, 0, Objective("a", "min"), Objective("b", "max")), None, ("a", "min"), 3),
        (Script(3, 0, Objective("a", "min"), Objective("b", "max")), "b", ("b", "max"), 1),
        (Script(3, 0, None, Objective("b", "max")), None, ("b", "max"), 1),
    ],
)
def test_defaults_from_the_script(script, metric, expected, k):
    objective = script.objective("KeepBest", metric, None, 0)
    assert (objective, script.default_k(objective)) == (Objective(*expected), k)


histories = st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.integers(-4, 4)), max_size=30)
tops = st.builds(TopK, st.integers(1, 4), st.sampled_from(["trial", "experiment"]))
modes = st.sampled_from(["max", "min"])


def brute_force(history, top, mode):
    """A result is in the top k if fewer than k of its rivals come before it."""
    sign = 1 if mode == "max" else -1
    return {
        n
        for n, (trial, score) in enumerate(history)
        if score is not None
        and top.k
        > sum(
            (sign * theirs, -m) > (sign * score, -n)
            for m, (rival, theirs) in enumerate(history)
            if theirs is not None and (top.scope == "experiment" or rival == trial)
        )
    }


def replay(history, mode, save, keep):
    """Save what the rules want and drop what they do not. Returns what was written and kept."""
    plan = Plan(Objective("score", mode), save, keep)
    index, written = CheckpointIndex("run", [plan], Script()), set()
    for n, (trial, score) in enumerate(history):
        result = {"score": score, "training_iteration": n}
        if plan.save_within(trial, n, result, index.bars(trial)[0], 0) is not None:
            written.add(n)
            admit(index, trial, n, result)
            index.review()
    end_all(index)
    return written, {e.iteration for manifest in index.manifests.values() for e in manifest.entries}


@given(histories, st.lists(tops, min_size=1, max_size=2), modes)
def test_exactly_the_results_that_enter_a_top_k_are_written_and_its_last_members_stay(
    history, rules, mode
):
    written, kept = replay(history, mode, (OnImprovement(),), tuple(rules))

    def members(upto):
        return set().union(*(brute_force(history[:upto], top, mode) for top in rules))

    assert written == {n for n in range(len(history)) if n in members(n + 1)}
    assert kept == members(len(history))


@given(histories, tops, st.integers(1, 3), modes)
def test_checkpoints_that_are_written_anyway_are_ranked_too(history, top, n, mode):
    _, kept = replay(history, mode, (Every(iterations=1),), (top, Latest(n)))
    last = [[m for m, (t, _) in enumerate(history) if t == trial][-n:] for trial in "abc"]
    assert kept == brute_force(history, top, mode).union(*last)


@given(histories, st.integers(0, 3), modes)
def test_the_kept_best_is_within_min_delta_of_the_true_best(history, min_delta, mode):
    _, kept = replay(history, mode, (OnImprovement(min_delta),), (TopK(1, "experiment"),))
    true = brute_force(history, TopK(1, "experiment"), mode)
    assert len(kept) == len(true)
    for ours, theirs in zip(kept, true, strict=True):
        assert abs(history[ours][1] - history[theirs][1]) <= min_delta


def test_when_a_member_is_deleted_from_outside_the_next_takes_its_place():
    plan = Plan(Objective("score", "max"), (), (TopK(1, "experiment"), Latest()))
    index = CheckpointIndex("run", [plan], Script())
    for trial, score in [("a", 1), ("b", 2)]:
        admit(index, trial, 0, {"score": score})
    index.forget(["b/checkpoint_000000"])
    assert (index.best(plan.objective).trial_id, index.bars("a")[0].score) == ("a", 1)


def test_a_step_that_is_done_again_with_another_score_is_ranked():
    index = CheckpointIndex("run", [Plan(Objective("score", "max"), (), (TopK(1),))], Script())
    for number, score in enumerate([1, 5]):
        result = {"score": score, "training_iteration": 1, "time_total_s": 1}
        admit(index, "a", number, result)
    assert [entry.path for entry in end_all(index).dropped] == ["a/checkpoint_000000"]


def test_two_saves_of_one_result_take_one_place():
    index = CheckpointIndex("run", [Plan(Objective("score", "max"), (), (TopK(2),))], Script())
    for number, (iteration, score) in enumerate([(1, 1), (2, 5), (2, 5)]):
        result = {"score": score, "training_iteration": iteration, "time_total_s": iteration}
        admit(index, "a", number, result)
    assert [entry.path for entry in end_all(index).dropped] == ["a/checkpoint_000002"]
