"""Saying why a source has no checkpoint to give."""

from collections.abc import Sequence

from tune_policies.core.records import layout
from tune_policies.core.records.types import Best, Entry, Run
from tune_policies.core.rules.scores import keys, suggest
from tune_policies.experiment import codec
from tune_policies.ray_compat.snapshot import is_trial, is_tunes
from tune_policies.storage.store import Store, each


def no_best(store: Store, metric: str | None, run: Run | None, first: Best | None) -> str:
    names = [
        goal.metric for goal in (run.objectives if run else [first.objective] if first else ())
    ]
    if not names:
        return (
            f"The run in {store.url()} had no checkpoint policy, so nothing is ranked. Add "
            "callbacks=[KeepBest(...)], or use `tune-policies best` with --metric and --mode."
        )
    if metric is not None and metric not in names:
        return f"{store.url()} is ranked by {', '.join(map(repr, names))}, not by {metric!r}."
    metric = metric or names[0]
    hint = run.hints.get(metric, "") if run else ""
    beat = codec.read_heartbeat(store, run.id) if run and run.state == "running" else None
    if beat is not None and beat.held is not None and beat.held.metric == metric:
        hint = (
            f"At its last heartbeat the run held one on a node: {beat.held}. It is not yet on "
            "storage. `tune-policies status` shows whether the run is alive."
        )
    words = f"{store.url()} holds no checkpoint with a score for {metric!r}."
    return " ".join(filter(None, [words, failures(store), hint]))


def failures(store: Store) -> str:
    """A sentence that says where to look if trials have failed, and otherwise nothing."""
    folders = [folder for folder in ("", *layout.trial_folders(store)) if is_trial(store, folder)]
    found = each(store, lambda f: any(i.name == "error.txt" for i in store.children(f)), folders)
    if not any(found):
        return ""
    first = store.url(layout.join(folders[found.index(True)], "error.txt"))
    return f"{'Every trial' if all(found) else f'{sum(found)} of its trials'} failed: see {first}."


def no_scores(store: Store, metric: str, entries: Sequence[Entry]) -> str:
    seen = {key for entry in entries for key in keys(entry.metrics)}
    if not entries:
        return f"{store.url()} holds no checkpoint. {failures(store)}".rstrip()
    if not seen:
        return f"Tune's files in {store.url()} do not say which results its checkpoints belong to."
    why = "Its values are NaN, or not plain numbers. " if metric in seen else ""
    return (
        f"No checkpoint in {store.url()} has a score for {metric!r}. {why}{suggest(metric, seen)}"
    )


def no_records(store: Store, *, can_rank: bool = True) -> str:
    """Explain a source that has no records.

    `can_rank` says whether the caller could still rank a run of Tune alone, given a metric and a
    mode.
    """
    place, items = store.url(), store.children()
    if not items:
        return f"There is nothing at {place}: no such folder, or an empty one. Check the path."
    if is_tunes(store):
        if is_trial(store) and codec.read_run(store.split()[0], layout.RUN):
            return f"The trial in {place} has no kept checkpoint. Ask the experiment's folder."
        if not can_rank:
            return f"{place} has no records of tune-policies."
        return (
            f"{place} has no records of tune-policies. For an experiment made by Tune or Train "
            "alone, give metric= and mode=, or use the tune-policies command with --metric and "
            f"--mode. {failures(store)}"
        ).rstrip()
    folders = sorted(item.name for item in items if item.is_folder)
    if layout.RECORDS in folders:
        hint = " No run there has been promoted: see `tune-policies history`."
        return f"{place} holds no best checkpoint yet.{hint * bool(store.children(layout.RUNS))}"

    def is_source(name: str) -> bool:
        try:
            return is_tunes(store, name) or bool(store.children(f"{name}/{layout.RECORDS}"))
        except PermissionError:
            return False

    if inside := [name for name in folders[:50] if is_source(name)]:
        return (
            f"{place} is not an experiment, but holds {len(inside)}: {', '.join(inside[:10])}"
            f"{', ...' if len(inside) > 10 else ''}. Name one of them."
        )
    return f"{place} is not the folder of an experiment, a trial or a mirror. Check the path."
