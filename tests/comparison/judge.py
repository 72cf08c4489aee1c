"""Saying where the run with the package was worse than the run in Tune alone.

The package may write and keep fewer checkpoints. So each run is held to the checkpoints that its
own script saved, and the package's run may have no shortcoming that Tune's lacks. The other two
differences that the docs allow, a lost node and a snapshot in memory, are never drawn.
"""

import signal

from comparison.scenario import SCORES

# A failure may show later by the writes that it waits for, and by the start of a process.
_SLACK_S = 20


def worse(scenario, alone, package):
    """Each way in which the package did worse, in words."""
    for run in (alone, package):
        assert _of(run, "fault"), "the fault never happened"
    found = _shortcomings(scenario, package) - _shortcomings(scenario, alone)
    # Ray exits with the signal's number, or with 1 if the signal finds it in a wait of its own. It
    # aborts Tune alone too if the exit takes three seconds.
    expected = [(signal.SIGTERM.value, 1) if scenario.fault == "SIGTERM" else (0,), (0,)]
    for ours, tunes, right in zip(
        package.exit_statuses, alone.exit_statuses, expected, strict=False
    ):
        if ours not in right and (ours != tunes or ours < 0):
            found.add(f"the exit status is {ours}, and not {right[0]}")
    # Tune alone drops a winner's save at the stop, and so may never see that storage refused it.
    refused = {scenario.trial} if scenario.fault == "lasting refusal" else set()
    if more := _failed(package) - _failed(alone) - refused:
        found.add(f"trial {min(more)} fails")
    ours, tunes = _seconds_to_fail(package), _seconds_to_fail(alone)
    waits_s = 10 * scenario.wait_seconds if scenario.fault == "lasting refusal" else 0
    if ours is not None and ours > (tunes or 0) + waits_s + _SLACK_S:
        found.add("the failure shows late")
    if scenario.fault != "short outage" and tunes is not None and ours is None:
        found.add("the failure never shows")
    return sorted(found)


def _of(run, *kinds):
    return [event for event in run.events if event["event"] in kinds]


def _failed(run):
    return {event["trial"] for event in _of(run, "outcome") if event["failed"]}


def _seconds_to_fail(run):
    failures = _of(run, "error", "retry")
    return failures[0]["at"] - _of(run, "fault")[0]["at"] if failures else None


def _shortcomings(scenario, run):
    found = set()
    for trial in {event["trial"] for event in run.events}:
        # Which checkpoints another trial has depends on when PBT replaces it, or a signal comes.
        is_certain = trial == scenario.trial or not (
            scenario.is_signal or scenario.scheduler == "pbt"
        )
        events = [event for event in run.events if event["trial"] == trial]
        found.update(f"trial {trial}: {one}" for one in _misleading(events))
        if is_certain:
            found.update(f"trial {trial}: {one}" for one in _missing(scenario, run, trial, events))
    return found


def _misleading(events):
    """What a callback that uploads or exports checkpoints would get wrong."""
    newest, has_ended = 0, False
    for event in events:
        if event["event"] == "checkpoint":
            if event["holds"] != [event["trial"], event["step"]]:
                yield "on_checkpoint gets another result than the checkpoint's"
            if event["step"] < newest:
                yield "on_checkpoint gets an older checkpoint after a newer one"
            if has_ended:
                yield "on_checkpoint comes after the trial's end"
            newest = event["step"]
        elif event["event"] == "start":
            newest, has_ended = 0, False
        has_ended |= event["event"] in ("complete", "error")


def _missing(scenario, run, trial, events):
    """Where the trial's newest or best checkpoint is not, although it had been saved."""
    saved, reported = set(), set()
    is_refused = scenario.fault == "lasting refusal" and trial == scenario.trial

    def is_owed(step):
        """A refused checkpoint may have displaced any that was still waiting, as the docs say."""
        never_waits = step == 1 and scenario.hold_seconds == 0
        is_scripts = bool(scenario.frequency) and step % scenario.frequency == 0
        return not is_refused or (step < scenario.step and (never_waits or is_scripts))

    def owed():
        return set(filter(is_owed, saved & reported))

    def lags(step):
        return step < max(owed(), default=0)

    def check_storage():
        best = max(owed(), key=lambda step: SCORES[step - 1], default=None)
        # A trial that went on past a refused checkpoint has rightly dropped those that it beat.
        for step in () if best is None or is_refused else (best, max(owed())):
            if [trial, step] not in run.stored:
                yield "its best or its newest checkpoint is not on storage"

    has_checked = False
    for event in events:
        kind = event["event"]
        if kind in ("saved", "result"):
            (saved if kind == "saved" else reported).add(event["step"])
        elif kind == "start" and lags(event["step"]):
            yield "it resumes from an older checkpoint than its newest"
        elif kind in ("complete", "error", "outcome") and lags((event["holds"] or [0, 0])[1]):
            yield f"at its {kind}, Tune names an older checkpoint than its newest"
        elif kind == "restore":
            has_checked = True
            yield from check_storage()
    if not has_checked:
        yield from check_storage()
