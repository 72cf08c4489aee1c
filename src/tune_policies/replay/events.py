"""The results of all of an experiment's trials, in the order in which they came."""

import heapq
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from tune_policies.ray_compat import snapshot
from tune_policies.reader.result_log import read_rows
from tune_policies.records import layout
from tune_policies.rules.scores import Objective, as_number, find
from tune_policies.stores.store import Store, each

_TENSOR = re.compile(r"tensor\(\[*\s*(-?(?:\d+\.?\d*(?:e[-+]\d+)?|inf|nan))\]*(?:\)|,\s+[a-z_]+=)")


class Event(NamedTuple):
    time: float  # Tune logs whole seconds. Within one, the trial that started first comes first.
    place: int
    folder: str
    result: dict[str, Any]
    is_last: bool


def read_events(store: Store) -> Iterator[Event]:
    """Only the logs of the trials that were running at one time are open at once."""
    known = snapshot.read_all(store)

    def start(folder: str) -> tuple[float, float, str] | None:
        with closing(read_rows(store, folder, strict=True)) as rows:
            first = next(rows, None)
        started = known[folder].started if folder in known else None
        return None if first is None else (_time(first, 0), started or 0, folder)

    waiting = sorted(filter(None, each(store, start, layout.trial_folders(store))))
    running: list[tuple[Event, Iterator[Event]]] = []
    place = 0
    while running or place < len(waiting):
        if place < len(waiting) and (not running or waiting[place][0] < running[0][0].time):
            events = _of_trial(store, waiting[place][2], place)
            place += 1
        else:
            event, events = heapq.heappop(running)
            yield event
        if (following := next(events, None)) is not None:
            heapq.heappush(running, (following, events))


def read_tensors(result: dict[str, Any], goal: Objective) -> None:
    """Tune logs a tensor as its rounded text, where a live run is given the number."""
    for metric in (goal.metric, *(() if isinstance(goal.tie_break, str) else goal.tie_break[:1])):
        if isinstance(value := find(result, metric), str) and (found := _TENSOR.match(value)):
            result[metric] = float(found[1])


def _of_trial(store: Store, folder: str, place: int) -> Iterator[Event]:
    rows, time = read_rows(store, folder, strict=True), 0.0
    row = next(rows, None)
    while row is not None:
        following, time = next(rows, None), max(_time(row, time), time)
        yield Event(time, place, folder, row, following is None)
        row = following


def _time(row: dict[str, Any], otherwise: float) -> float:
    return as_number(row.get("timestamp")) or otherwise
