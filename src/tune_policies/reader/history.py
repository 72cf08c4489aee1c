"""The runs that a mirror holds."""

from dataclasses import replace

from tune_policies.errors import NoCheckpointError
from tune_policies.reader.lookup import Reader
from tune_policies.records import codec, layout
from tune_policies.records.envelope import unless_damaged
from tune_policies.records.types import Best
from tune_policies.rules.scores import timestamp_of
from tune_policies.stores.store import Store, each


def read_history(store: Store) -> list[Best]:
    """Each run's best, newest first."""

    def read(run: str) -> Best | None:
        best = unless_damaged(codec.read_best, store, layout.of_run(run, layout.BEST))
        if best is None or best.time is not None:
            return best
        # The first release recorded no time.
        items = store.children(f"{layout.RUNS}/{run}")
        modified = next((item.modified for item in items if item.name == "best.json"), None)
        return replace(best, time=modified or timestamp_of(best.entry.metrics))

    found = filter(None, each(store, read, layout.runs_in(store)))
    return sorted(found, key=lambda best: (best.time or 0, best.run), reverse=True)


def reader_of(store: Store, typed: str | None) -> Reader:
    """For the run that `--run` names, else for the one in charge."""
    return Reader(store, None if typed is None else resolve_run(store, typed))


def resolve_run(store: Store, typed: str) -> str:
    """The run that a whole id, or an unambiguous start or end of one, names."""
    runs = layout.runs_in(store)
    matches = [run for run in runs if run == typed] or [
        run for run in runs if typed and (run.startswith(typed) or run.endswith(typed))
    ]
    if len(matches) != 1:
        problem = "more than one run" if matches else "no run"
        known = ", ".join((matches or runs)[-10:]) or "none"
        raise NoCheckpointError(
            f"{store.url()} has {problem} {typed!r}. Its runs include: {known}."
        )
    return matches[0]
