"""Reading many experiments at once: a folder of them, such as `~/ray_results`, or a list.

Each run of each experiment is read by itself. One that cannot be read is named in the log and
passed over.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tune_policies.core.records import layout
from tune_policies.core.rules.arguments import Mode
from tune_policies.core.rules.scores import Objective, merit
from tune_policies.errors import NoCheckpointError
from tune_policies.experiment.reader.listing import Listing, find, read_listing
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.reader.origin import Origin
from tune_policies.ray_compat import snapshot
from tune_policies.storage.store import Store, each
from tune_policies.text import cause, log

_T = TypeVar("_T")
_MOST_NAMED = 10


def runs_of(sources: Sequence[Reader], *, is_list: bool) -> list[Reader] | None:
    """A reader for each run in the sources. None for just one experiment, trial or mirror."""
    found = [(source, _experiments_in(source)) for source in sources]
    if not is_list and found[0][1] is None:
        return None
    experiments = [one for source, inside in found for one in inside or [source]]
    runs = [run for _, its_runs in side_by_side(experiments, _runs) for run in its_runs]
    return list({(run.store.url(), run.run): run for run in runs}.values())


def side_by_side(
    readers: Sequence[Reader], read: Callable[[Reader], _T]
) -> list[tuple[Reader, _T]]:
    """What `read` gives for each run, less those for which it fails."""

    def attempt(reader: Reader) -> tuple[Reader, _T] | None:
        try:
            return reader, read(reader)
        except (OSError, NoCheckpointError) as error:
            why = str(error).rstrip(".") if isinstance(error, NoCheckpointError) else cause(error)
            log.warning("Skipping %s: %s.", name_of(reader), why)
            return None

    stores = sorted((reader.store for reader in readers), key=lambda store: store.local is not None)
    return list(filter(None, each(stores[0], attempt, readers))) if readers else []


def name_of(reader: Reader) -> str:
    return reader.store.split()[1]


def common_goal(
    readers: Sequence[Reader], metric: str | None, mode: Mode | None
) -> tuple[list[Reader], str | None, Mode | None]:
    """The runs that can be read, and the metric and mode by which to compare them.

    The mode is None unless the caller has chosen the metric, so that by default a run counts only
    if its own policy ranked it.
    """
    if mode is not None:
        return list(readers), metric, mode
    found = side_by_side(readers, _objectives)
    names: dict[Objective, list[str]] = {}
    for reader, goals in found:
        for goal in goals[:1] if metric is None else (g for g in goals if g.metric == metric):
            names.setdefault(goal.bare, []).append(name_of(reader))
    if len(names) > 1:
        listed = "; ".join(f"{goal} in {_some(some)}" for goal, some in names.items())
        choice = "metric" if len({goal.metric for goal in names}) > 1 else "mode"
        raise ValueError(
            f"These experiments are ranked in different ways, and so are not compared: {listed}. "
            f"Choose with {choice}=, or --{choice}."
        )
    mode = next((goal.mode for goal in names), None) if metric is not None else None
    return [reader for reader, _ in found], metric, mode


def bests(
    readers: Sequence[Reader], metric: str | None, mode: Mode | None
) -> list[tuple[Reader, Origin]]:
    """Each run's best, best first."""
    readers, metric, mode = common_goal(readers, metric, mode)
    found = side_by_side(readers, lambda reader: find(reader, metric, mode)[0])
    return sorted(_required(found, metric), key=lambda one: place_of(one[1]))


def listings(
    readers: Sequence[Reader], metric: str | None, mode: Mode | None
) -> list[tuple[Reader, Listing]]:
    """What each run keeps, if it has a checkpoint that can be compared with the others'."""
    readers, metric, mode = common_goal(readers, metric, mode)

    def read(reader: Reader) -> Listing:
        (listing := read_listing(reader, metric, mode)).require_scores()
        return listing

    return _required(side_by_side(readers, read), metric)


def merged(rankings: Iterable[Iterable[_T]], origin: Callable[[_T], Origin]) -> list[_T]:
    """One ranking from those of several runs. Each run's own order stands."""
    return list(heapq.merge(*rankings, key=lambda item: place_of(origin(item))))


def place_of(origin: Origin) -> float:
    """Sorts checkpoints of different runs best first: by a mean, where their runs rank by one."""
    goal, mean = origin.objective, origin.provenance.mean
    score = origin.entry.standing(goal)[0] if mean is None else mean
    return math.inf if score is None else -merit(score, goal.mode)


def _experiments_in(source: Reader) -> list[Reader] | None:
    store = source.store
    if source.run is not None or store.children(layout.RECORDS) or _is_experiment(store):
        return None
    inside = [Reader(store.at(item.name)) for item in sorted(store.children()) if item.is_folder]
    found = side_by_side(inside, lambda reader: _is_experiment(reader.store))
    experiments = [reader for reader, is_one in found if is_one]
    if experiments and (strays := [name_of(reader) for reader, is_one in found if not is_one]):
        log.warning("These folders are not experiments, and are skipped: %s.", _some(strays))
    return experiments or None


def _is_experiment(store: Store) -> bool:
    if any(item.name == "run.json" for item in store.children(layout.RECORDS)):
        return True
    return any(snapshot.is_top_file(item.name) for item in store.children())


def _runs(reader: Reader) -> list[Reader]:
    """Every run of an experiment's folder. A trial or a mirror stands for its one best."""
    store = reader.store
    runs = layout.runs_in(store) if reader.run is None and store.has(layout.RUN) else []
    return [Reader(store, run) for run in runs] or [reader]


def _objectives(reader: Reader) -> Sequence[Objective]:
    if (run := reader.run_record()) is not None and run.objectives:
        return run.objectives
    return [record.objective] if (record := reader.record()) else []


def _required(found: list[_T], metric: str | None) -> list[_T]:
    if not found:
        what = f"a score for {metric!r}" if metric else "a score"
        raise NoCheckpointError(f"None of these experiments has a checkpoint with {what}.")
    return found


def _some(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f", and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more
