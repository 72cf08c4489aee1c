"""Groups, ties, shares, budgets and holds, each against a brute-force answer."""

from collections import defaultdict
from statistics import mean

from hypothesis import given
from hypothesis import strategies as st

from tune_policies import OnImprovement, TopK
from tune_policies.api.replay.events import Event
from tune_policies.api.replay.player import Player
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.rules.plan import Plan
from tune_policies.core.rules.promote import surplus_runs
from tune_policies.core.rules.scores import Objective
from tune_policies.core.rules.script import Script

from support.indexes import admit, end_all, kept

scores = st.integers(0, 5)
steps = st.lists(st.tuples(st.sampled_from("abcd"), scores, st.integers(0, 2)), max_size=30)
SAVE = (OnImprovement(),)


def feed(plan, history, sizes=lambda n: 1):
    """Returns the index, and the steps that were written."""
    index, written = CheckpointIndex("run", [plan], Script()), []
    for n, (trial, score, loss) in enumerate(history):
        result = {"score": score, "loss": loss, "training_iteration": n}
        if plan.save_within(trial, n, result, index.bars(trial)[0], 0) is not None:
            written.append(n)
            index.sized({admit(index, trial, n, result): sizes(n)})
            index.review()
    end_all(index)
    return index, written


@given(
    steps,
    st.integers(1, 4),
    st.sampled_from([None, 1, 2]),
    st.sampled_from(["earliest", "latest", ("loss", "min")]),
)
def test_ties_and_shares(history, k, per_trial, tie_break):
    def top(upto):
        second = {"earliest": lambda n: 0, "latest": lambda n: -n}.get(
            tie_break, lambda n: history[n][2]
        )
        chosen = []
        for n in sorted(range(upto), key=lambda n: (-history[n][1], second(n), n)):
            if sum(history[m][0] == history[n][0] for m in chosen) < (per_trial or k):
                chosen.append(n)
        return chosen[:k]

    plan = Plan(
        Objective("score", "max", tie_break=tie_break),
        SAVE,
        (TopK(k, "experiment", per_trial=per_trial),),
    )
    index, written = feed(plan, history)
    assert {entry.iteration for entry in kept(index)} == set(top(len(history)))
    assert written == [n for n in range(len(history)) if n in top(n + 1)]


@given(steps, st.integers(1, 12), st.integers(1, 4))
def test_a_budget_keeps_the_best_that_fit(history, max_bytes, size):
    plan = Plan(Objective("score", "max"), SAVE, (TopK(5, "experiment"),), max_bytes=max_bytes)
    index, _ = feed(plan, history, lambda n: size)
    order = sorted(range(len(history)), key=lambda n: (-history[n][1], n))
    assert {e.iteration for e in kept(index)} == set(order[: min(max(max_bytes // size, 1), 5)])


@given(
    st.lists(st.lists(scores, min_size=1, max_size=3), min_size=12, max_size=12),
    st.integers(1, 3),
    st.randoms(),
    st.sets(st.integers(0, 11), max_size=2),
)
def test_groups_in_any_order(curves, k, chance, failed):
    plan = Plan(Objective("score", "max", over="fold", repeats=3), SAVE, (TopK(k, "experiment"),))
    index, order = (
        CheckpointIndex("run", [plan], Script()),
        [t for t, c in enumerate(curves) for _ in c],
    )
    chance.shuffle(order)
    done = defaultdict(int)
    for trial in order:
        step, folder = done[trial], f"t{trial}"
        done[trial] += 1
        # A small share for each group keeps the means apart.
        score = curves[trial][step] + trial // 3 / 100
        result = {"score": score, "config": {"group": trial // 3, "fold": trial % 3}}
        if plan.save_within(folder, step, result, index.bars(folder)[0], 0) is not None:
            admit(index, folder, step, result)
        if done[trial] == len(curves[trial]) and trial not in failed:
            index.amend(folder, ended=True)
        index.review()

    peaks = {group: [max(c) + group / 100 for c in curves[group * 3 :][:3]] for group in range(4)}
    unfinished = {trial // 3 for trial in failed}
    winners = sorted(peaks.keys() - unfinished, key=lambda group: -mean(peaks[group]))[:k]
    found = sorted((e.config["group"], e.scores["score"]) for e in kept(index))
    assert found == sorted(
        (group, peak) for group in (*winners, *unfinished) for peak in peaks[group]
    )
    assert index.best(plan.objective).scores["score"] == max(peaks[winners[0]])


@given(steps, st.integers(1, 3), st.sampled_from(["trial", "experiment"]), st.integers(1, 8))
def test_holding_keeps_the_same_and_is_never_further_behind_than_its_seconds(
    history, k, scope, seconds
):
    def simulate(hold_seconds):
        stored = []
        run = Player(
            Plan(Objective("score", "max"), SAVE, (TopK(k, scope),), hold_seconds),
            None,
            1,
            stored.append,
        )
        for now, (trial, score, _) in enumerate(history):
            run.take(Event(now, 0, trial, {"score": score, "training_iteration": now + 1}, False))
            owed = [score for _, score, _ in history[: max(now - seconds + 1, 0)]]
            assert max((e.scores["score"] for e in stored), default=-1) >= max(owed, default=-1)
        run.finish()
        return run.core.counts["written"], {entry.iteration for entry in kept(run.core.index)}

    (held_writes, held), (writes, direct) = simulate(seconds), simulate(0)
    assert held == direct
    assert held_writes <= writes


def test_a_subclass_of_top_k_sets_a_score_to_beat():
    class Mine(TopK):
        pass

    history = [("a", 5, 0), ("b", 1, 0), ("b", 6, 0)]
    assert feed(Plan(Objective("score", "max"), SAVE, (Mine(1, "experiment"),)), history)[1] == [
        0,
        2,
    ]


def test_the_runs_that_leave_a_mirror():
    assert surplus_runs("edcba", {"a"}, 3) == ["c", "b"]
    assert surplus_runs("edcba", {"a", "e"}, 1) == ["d", "c", "b"]
