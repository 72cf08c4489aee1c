"""The runs that a mirror holds, and its log of promotions."""

from dataclasses import replace

from tune_policies.core.records import layout
from tune_policies.core.records.types import Best, Promotion
from tune_policies.core.rules.scores import timestamp_of
from tune_policies.errors import NoCheckpointError
from tune_policies.experiment import codec, envelope
from tune_policies.experiment.envelope import unless_damaged
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.reader.origin import Origin
from tune_policies.storage.store import Store, each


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
    """A reader for the run that `--run` names, or else for the source's current run."""
    return Reader(store, None if typed is None else resolve_run(store, typed))


def resolve_run(store: Store, typed: str) -> str:
    """The run that a whole id, an experiment's name, or the start or end of an id names."""
    runs = layout.runs_in(store)
    matches = (
        [run for run in runs if run == typed]
        or [best.run for best in read_history(store) if best.experiment == typed]
        or [run for run in runs if typed and (run.startswith(typed) or run.endswith(typed))]
    )
    if len(matches) != 1:
        problem = "more than one run" if matches else "no run"
        known = ", ".join((matches or runs)[-10:]) or "none"
        raise NoCheckpointError(
            f"{store.url()} has {problem} {typed!r}. Its runs include: {known}."
        )
    return matches[0]


def origin_in_history(store: Store, best: Best, current: Best | None) -> Origin:
    if current is not None and current.run == best.run and current.entry.same_result(best.entry):
        return Origin.of(store, current, promoted=True)
    return Origin.of(store, best, promoted=False)


def read_promotions(store: Store) -> list[Promotion]:
    """Those that took effect, oldest first.

    Each is logged before it is tried, and marked afterwards. Where a kill came before the mark,
    it took effect if a record names it, or a later promotion found it there.
    """
    records = [f"{layout.RECORDS}/{name}" for name in layout.best_records(store, layout.RECORDS)]
    bests = [unless_damaged(codec.read_best, store, record) for record in records]
    names = {item.name for item in store.children(layout.PROMOTIONS)}
    found = each(
        store,
        lambda name: read_promotion(store, name),
        sorted(name for name in names if name.endswith(".json")),
    )
    logged = list(filter(None, found))
    seen = {one.previous for one in logged} | {b.promotion.id for b in bests if b and b.promotion}
    return [one for one in logged if one.id in seen or f"{one.id}.done" in names]


def read_promotion(store: Store, name: str) -> Promotion | None:
    path = f"{layout.PROMOTIONS}/{name}"
    return unless_damaged(envelope.read, store, path, codec.parse_promotion)
