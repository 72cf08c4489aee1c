"""Answering questions from the records, while the run goes on or long after."""

from collections.abc import Sequence
from dataclasses import dataclass

from tune_policies.errors import NoCheckpointError, StorageError
from tune_policies.ray_compat import snapshot
from tune_policies.reader.saved import Origin
from tune_policies.records import codec, layout
from tune_policies.records.checksums import mismatches
from tune_policies.records.types import Best, Entry, Manifest, Run, ranked
from tune_policies.rules.scores import Objective
from tune_policies.stores.store import Store, each

_ATTEMPTS = 50


@dataclass(frozen=True)
class Reader:
    """Reads an experiment's folder, a trial's or a mirror: for one run, or the one in charge."""

    store: Store
    run: str | None = None

    def record(self, name: str = layout.BEST) -> Best | None:
        best = codec.read_best(self.store, name)
        if self.run is not None and (best is None or best.run != self.run):
            return codec.read_best(self.store, layout.of_run(self.run, name))
        return best

    def best(self, metric: str | None = None) -> Origin:
        """The best checkpoint, seen to be there."""
        best = self._best(metric)
        for _ in range(_ATTEMPTS):
            found = mismatches(self.store, best.entry.path, best.entry.files)
            if not found:
                return Origin(
                    self.store, best.objective, best.entry, lambda: self._best(metric).entry
                )
            # A running experiment may have replaced it between the two reads.
            previous, best = best, self._best(metric)
            if best.entry.path == previous.entry.path:
                break
        raise StorageError(
            f"The best checkpoint, {self.store.url(best.entry.path)}, is not as it was recorded: "
            f"{found[0]}. `tune-policies ls` shows what else is kept."
        )

    def ranking(self, metric: str | None = None) -> list[Origin]:
        best = self._best(metric)
        entries = {best.entry.path: best.entry}
        entries.update((e.path, e) for manifest in self.manifests(best) for e in manifest.entries)
        return [
            Origin(self.store, best.objective, entry)
            for entry in ranked(entries.values(), best.objective)
        ]

    def manifests(self, best: Best) -> list[Manifest]:
        if best.kind == "mirror":
            return []
        folders = [""] if best.kind == "trial" else layout.trial_folders(self.store)
        return read_manifests(self.store, best.run, folders)

    def run_record(self) -> Run | None:
        """The record of the run: a trial's is in the folder above."""
        if self.run is None and (run := codec.read_run(self.store, layout.RUN)):
            return run
        run_id = self.run or ((best := self.record()) and best.run) or self._trials_run()
        if not run_id:
            return None
        name = layout.of_run(run_id, layout.RUN)
        return codec.read_run(self.store, name) or (
            codec.read_run(self.store.split()[0], name) if self._trials_run() else None
        )

    def _trials_run(self) -> str | None:
        names = [item.name for item in self.store.children(layout.RECORDS)]
        return max(filter(None, map(layout.run_of_manifest, names)), default=None)

    def _best(self, metric: str | None) -> Best:
        first = self.record()
        if first is not None and metric in (None, first.objective.metric):
            return first
        if metric is not None and (other := self.record(layout.best_record(metric))):
            return other
        if metric is not None and (run := self._trials_run()):
            for manifest in read_manifests(self.store, first.run if first else run, [""]):
                for objective in (goal for goal in manifest.objectives if goal.metric == metric):
                    for entry in ranked(manifest.entries, objective):
                        return Best(manifest.run, "trial", objective, entry)
        run_record = self.run_record()
        if first is None and run_record is None:
            raise NoCheckpointError(explain_no_records(self.store))
        watched = run_record.objectives if run_record else (first.objective,) if first else ()
        raise NoCheckpointError(_explain_no_best(self.store, metric, watched))


def read_manifests(store: Store, run: str, folders: Sequence[str]) -> list[Manifest]:
    found = each(store, lambda folder: codec.read_manifest(store, folder, run), folders)
    return [manifest for manifest in found if manifest is not None]


def entries_of(manifests: Sequence[Manifest]) -> list[Entry]:
    return [entry for manifest in manifests for entry in manifest.entries]


def is_tunes(store: Store, folder: str = "") -> bool:
    """Whether Tune made this folder, for an experiment or a trial."""
    return any(
        item.name in ("tuner.pkl", "result.json", "params.json", ".validate_storage_marker")
        or snapshot.is_snapshot(item.name)
        or layout.checkpoint_number(item.name) is not None
        for item in store.children(folder)
    )


def _explain_no_best(store: Store, metric: str | None, watched: Sequence[Objective]) -> str:
    names = [objective.metric for objective in watched]
    if not names:
        return (
            f"The run in {store.url()} had no checkpoint policy, so nothing is ranked. Add "
            "callbacks=[KeepBest(...)], or use `tune-policies best` with --metric and --mode."
        )
    if metric is not None and metric not in names:
        return f"{store.url()} is ranked by {', '.join(map(repr, names))}, not by {metric!r}."
    return f"{store.url()} holds no checkpoint with a score for {metric or names[0]!r}."


def explain_no_records(store: Store) -> str:
    place, items = store.url(), store.children()
    if not items:
        return f"There is nothing at {place}: no such folder, or an empty one. Check the path."
    if is_tunes(store):
        if codec.read_run(store.split()[0], layout.RUN):
            return f"The trial in {place} has no kept checkpoint. Ask the experiment's folder."
        return (
            f"{place} has no records of tune-policies. For an experiment made by Tune alone, "
            "use the tune-policies command with --metric and --mode."
        )
    folders = sorted(item.name for item in items if item.is_folder)
    if layout.RECORDS in folders:
        return f"{place} holds no best checkpoint yet."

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
