"""How a run stands, from its record and its heartbeat."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from tune_policies import runtime
from tune_policies.core.records import layout
from tune_policies.core.records.types import Heartbeat, Named, Run
from tune_policies.core.rules.scores import beats
from tune_policies.errors import NoCheckpointError
from tune_policies.experiment import codec
from tune_policies.experiment.reader import messages
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.reader.origin import Origin
from tune_policies.experiment.reader.saved import SavedCheckpoint
from tune_policies.storage.store import Store
from tune_policies.text import moment

State = Literal["running", "silent", "suspended", "interrupted", "stopped", "finished"]

HEARTBEAT_S = 30.0
_SILENT_AFTER_S = 3 * HEARTBEAT_S + 10


@dataclass(frozen=True)
class Status:
    """How a run stands. While it goes, all but `state` and `best` can be 30 seconds old.

    Attributes:
        trials: How many there are in each of Tune's states.
        held: A better checkpoint than `best`, which a trial holds and has not yet written.
        thresholds: By metric, how far its best score is from a `GlobalThreshold`.
        mirror_lag: By mirror, for how many seconds it has been behind.
    """

    state: State
    stop_reason: str | None
    run: str
    trials: Mapping[str, int]
    best: SavedCheckpoint | None
    held: Named | None
    last_seen: datetime | None
    last_result: datetime | None
    last_best: datetime | None
    deadline: datetime | None
    thresholds: Mapping[str, float]
    mirror_lag: Mapping[str, float]
    written: int
    skipped: int

    def __repr__(self) -> str:
        best = self.best and f"{self.best.score:.6g}"
        return f"Status(state={self.state!r}, trials={dict(self.trials)}, best={best})"


def state_of(run: Run, silence_s: float) -> State:
    if run.state == "running":
        return "silent" if silence_s > _SILENT_AFTER_S else "running"
    if run.stop_reason is not None or run.failed:
        return "suspended" if run.resumable and run.state == "interrupted" else "stopped"
    return run.state


def read_state(store: Store, run: Run) -> State:
    """Only the newest run in a folder can still be running."""
    newest = codec.read_run(store, layout.RUN) if run.state == "running" else None
    if newest is None or newest.id != run.id:
        return state_of(run, math.inf)
    return state_of(
        run, runtime.unix_time() - _last_seen(store, codec.read_heartbeat(store, run.id))
    )


def read_status(reader: Reader) -> Status:
    store = reader.store
    if (run := codec.read_run(store, layout.RUN)) is None:
        raise NoCheckpointError(
            f"{store.url()} is a trial's folder or a mirror. Name the experiment's folder."
            if reader.record() or reader.run_record()
            else messages.no_records(store, can_rank=False)
        )
    run = run if reader.run in (None, run.id) else reader.run_record() or run
    beat = codec.read_heartbeat(store, run.id) or Heartbeat(
        run=run.id, time=0, counts={}, trials={}
    )
    seen = _last_seen(store, beat)
    state, ours = state_of(run, runtime.unix_time() - seen), Reader(store, run.id)
    best = ours.best() if ours.record() else None
    counts = max(run.counts, beat.counts, key=lambda some: some.get("results", 0))
    return Status(
        state,
        run.stop_reason or ("a trial failed, and fail_fast is set" if run.failed else None),
        run.id,
        beat.trials,
        best and SavedCheckpoint(best),
        _better(beat.held, best) if state == "running" else None,
        last_seen=moment(seen),
        last_result=moment(beat.last_result),
        last_best=moment(beat.last_best),
        deadline=moment(beat.deadline),
        thresholds=beat.thresholds,
        mirror_lag=beat.mirror_lag,
        written=counts.get("written", 0),
        skipped=counts.get("skipped", 0),
    )


def read_undelivered(store: Store, run: Run | None) -> list[str]:
    """The mirrors that lacked the best when this run ended."""
    beat = codec.read_heartbeat(store, run.id) if run and run.state != "running" else None
    return [url for url, lag in beat.mirror_lag.items() if lag] if beat else []


def read_held(store: Store, run: Run | None, best: Origin | None) -> Named | None:
    """The checkpoint that a running run holds on a node, if that beats `best`."""
    beat = codec.read_heartbeat(store, run.id) if run and run.state == "running" else None
    if run is None or beat is None or state_of(run, runtime.unix_time() - beat.time) != "running":
        return None
    return _better(beat.held, best)


def _better(held: Named | None, best: Origin | None) -> Named | None:
    """The held checkpoint, unless it has been written or beaten since the heartbeat."""
    if held is None or best is None:
        return held
    goal, entry = best.objective, best.entry
    if held.metric != goal.metric or held[3:] == (entry.trial_id, entry.iteration):
        return None
    return held if goal.smooth > 1 or beats(held.score, entry.score(goal), goal.mode) else None


def _last_seen(store: Store, beat: Heartbeat | None) -> float:
    """When the run last wrote anything.

    A start or a restore writes the run's record before its first heartbeat.
    """
    times = (i.modified or 0 for i in store.children(layout.RECORDS) if i.name == "run.json")
    return max(beat.time if beat else 0, next(times, 0))
