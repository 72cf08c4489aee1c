"""Writing a change to the records, in the order that makes a crash harmless."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from tune_policies.errors import RecordError
from tune_policies.records import codec, layout
from tune_policies.records.types import Best, Entry, Manifest, Run, ranked
from tune_policies.rules.scores import Objective
from tune_policies.stores.local import LocalStore
from tune_policies.stores.store import Progress
from tune_policies.writer import best_dir
from tune_policies.writer.file_cache import FileCache


@contextmanager
def collecting(errors: list[Exception]) -> Iterator[None]:
    """Keep one bad folder from holding up the others."""
    try:
        yield
    except OSError as error:
        errors.append(error)


def trial_best(manifest: Manifest) -> Entry | None:
    """A trial's best by the first policy, with its path in the trial's own folder."""
    for entry in ranked(manifest.entries, manifest.objectives[0]):
        return replace(entry, path=layout.name_of(entry.path))
    return None


class Recorder:
    """Writes only what differs from what it last wrote. One thread uses it at a time."""

    def __init__(self, file_cache: FileCache, run: str, objectives: Sequence[Objective]) -> None:
        self._store, self._file_cache = file_cache.store, file_cache
        self._run, self._objectives = run, objectives
        self.manifests: dict[str, Manifest] = {}  # As they stand on storage.
        self.bests: dict[Objective, Entry] = {}
        self._trial_bests: dict[str, Entry | None] = {}
        self._run_record: Run | None = None

    def learn(self, manifest: Manifest) -> None:
        """Take a manifest that is on storage already."""
        self.manifests[manifest.folder] = manifest
        for entry in manifest.entries:
            self._file_cache.learn(entry)

    def commit(
        self,
        manifests: Sequence[Manifest],
        bests: Sequence[tuple[Objective, Entry]],
        progress: Progress,
    ) -> None:
        """Record all that is new, and only then unrecord what goes.

        Between any two writes, each checkpoint that was worth keeping, or its better, is named.
        """
        errors: list[Exception] = []
        for objective, entry in bests:
            with collecting(errors):
                self._write_best(objective, self._file_cache.listed(entry))
        listed = []
        for manifest in manifests:
            with collecting(errors):
                listed.append(self._add(manifest, last=manifest is manifests[-1] and not errors))
            progress(1)
        if errors:
            raise errors[0]
        for manifest in listed:
            with collecting(errors):
                self._write_trial_best(manifest)
                self._write_manifest(manifest)
            progress(1)
        if errors:
            raise errors[0]

    def write_run(self, run: Run) -> None:
        if run != self._run_record:
            codec.write_run(self._store, layout.of_run(run.id, layout.RUN), run)
            codec.write_run(self._store, layout.RUN, run)
            self._run_record = run

    def retire(self, folder: str) -> None:
        """Remove the manifest of a trial that has ended with nothing."""
        self._store.remove(layout.join(folder, layout.manifest(self._run)))
        self.manifests.pop(folder, None)
        self._trial_bests.pop(folder, None)

    def _add(self, manifest: Manifest, *, last: bool) -> Manifest:
        """Record a manifest's new entries beside its old ones. Returns it with its files."""
        written = self.manifests.get(manifest.folder)
        old = {entry.path: entry for entry in written.entries} if written else {}
        entries = manifest.entries
        if written and written.ended and entries:
            # `tune-policies prune` may have been here since.
            present = layout.checkpoints_in(self._store, manifest.folder)
            entries = tuple(e for e in entries if layout.name_of(e.path) in present)
        manifest = replace(manifest, entries=tuple(map(self._file_cache.listed, entries)))
        new = {entry.path: entry for entry in manifest.entries}
        if new.keys() - old.keys():
            # Once every other addition is recorded, this manifest can lose its old entries too.
            both = replace(manifest, entries=tuple({**old, **new}.values()))
            self._write_manifest(manifest if last else both)
        return manifest

    def _write_manifest(self, manifest: Manifest) -> None:
        if manifest != self.manifests.get(manifest.folder):
            codec.write_manifest(self._store, manifest)
            self.manifests[manifest.folder] = manifest

    def _write_best(self, objective: Objective, entry: Entry) -> None:
        entry = replace(entry, reasons=())
        if entry != self.bests.get(objective):
            first = objective == self._objectives[0]
            record = layout.best_record(None if first else objective.metric)
            best = Best(self._run, "experiment", objective, entry)
            codec.write_best(self._store, record, best)
            codec.write_best(self._store, layout.of_run(self._run, record), best)
            self.bests[objective] = entry

    def _write_trial_best(self, manifest: Manifest) -> None:
        best, trial = trial_best(manifest), self._store.at(manifest.folder)
        best = best and replace(best, reasons=())
        if manifest.folder not in self.manifests and best is None:
            self._trial_bests[manifest.folder] = None
        if self._trial_bests.get(manifest.folder, False) == best:
            return
        if best is not None:
            codec.write_best(
                trial, layout.BEST, Best(self._run, "trial", manifest.objectives[0], best)
            )
        else:
            if isinstance(trial, LocalStore):
                best_dir.remove(trial, self._run)
            with suppress(RecordError):
                record = codec.read_best(trial, layout.BEST)
                if record is not None and record.run == self._run:
                    trial.remove(layout.BEST)
        self._trial_bests[manifest.folder] = best
