"""When the core gives up a write that keeps failing, on a clock that the test sets."""

import pytest

from tune_policies.core import commands
from tune_policies.core.core import Core
from tune_policies.core.messages import HoldOutcome, Notes
from tune_policies.core.outside import Driver
from tune_policies.core.records.types import Run
from tune_policies.core.rules.plan import Plan
from tune_policies.core.rules.script import Script
from tune_policies.core.trial import TrialRecord

from support.bare_run import OBJECTIVE, PER_TRIAL, BareRun

FAILS, FAILS_AT_ITS_END, IS_WRITTEN = "fails", "fails at its end", "is written"


@pytest.mark.parametrize(
    ("events", "given_up"),
    [
        ([(0, "a", FAILS), (599, "a", FAILS)], []),
        ([(0, "a", FAILS), (601, "a", FAILS)], ["a"]),
        ([(0, "a", FAILS_AT_ITS_END), (59, "a", FAILS_AT_ITS_END)], []),
        ([(0, "a", FAILS), (61, "a", FAILS_AT_ITS_END)], ["a"]),
        # The waits do not add up, and a trial that is not ending still rides the outage out.
        ([(0, "a", FAILS), (61, "b", FAILS_AT_ITS_END), (62, "a", FAILS)], ["b"]),
        # Another trial's write ends the outage of all, but not a trial's own.
        ([(0, "a", FAILS), (30, "c", IS_WRITTEN), (61, "b", FAILS_AT_ITS_END)], []),
        ([(0, "a", FAILS), (30, "c", IS_WRITTEN), (61, "a", FAILS_AT_ITS_END)], ["a"]),
    ],
)
def test_a_write_is_given_up_after_the_wait_at_a_trials_end_or_ten_times_that_before(
    tmp_path, events, given_up
):
    clock, run, plan = [0], BareRun(tmp_path), Plan(OBJECTIVE, (), PER_TRIAL)
    core = Core(Run(id="run"), [plan], Script(), run.writer, now=lambda: clock[0], give_up_s=60)
    given = []
    core.connect(driver := Driver())
    driver.carry_out = given.append
    for trial in "abc":
        core.started(TrialRecord(trial, trial, {}, is_function=True))
        held = Notes(hold_id=trial, path=f"{trial}/checkpoint_000000")
        core.result(trial, {"score": 1, "training_iteration": 1}, held)
    for clock[0], trial, what in events:
        state = "written" if what == IS_WRITTEN else "failing"
        core.holds_changed(
            [HoldOutcome(trial, trial, state, None, "down", what == FAILS_AT_ITS_END)]
        )
    updates = [one for one in given if isinstance(one, commands.UpdateHolds)]
    assert [one.trial_id for one in updates if one.updates.give_up] == given_up
    run.close(succeeded=False)
