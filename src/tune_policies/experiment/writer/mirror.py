"""One run's part of a mirror: upload, record, promote, and then delete what no record names."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial

from tune_policies import runtime
from tune_policies.core.records import layout
from tune_policies.core.records.types import Best, Entry, Run, Top
from tune_policies.core.rules.promote import why_not_due
from tune_policies.core.rules.scores import Objective, merit
from tune_policies.experiment import codec
from tune_policies.experiment.checksums import is_copy
from tune_policies.experiment.envelope import unless_damaged
from tune_policies.experiment.writer import promotion
from tune_policies.experiment.writer.destination import Destination, check_usable
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.upload import Uploader
from tune_policies.storage.store import Progress, Store


class MirrorWriter:
    """For one metric, at one destination. After a failure, call the same method again."""

    def __init__(
        self,
        destination: Destination,
        run: str,
        objective: Objective,
        *,
        experiment: str | None = None,
        first: bool = True,
        plain_folder: bool = True,
    ) -> None:
        self.destination, self.objective, self.url = destination, objective, destination.url
        self.arrived: list[Entry] = []  # The sources of what the run's record names.
        self.refusal: str | None = None  # Why what has arrived is not promoted.
        self._run, self._experiment = run, experiment
        self._name = layout.best_record(None if first else objective.metric)
        self._plain_folder = first and plain_folder
        self._preparing = runtime.lock()
        self._prepared = False
        self._inherited: Best | None = None  # What this run left here before a restart.
        self._recorded: Best | None = None
        self._offered: Best | None = None  # The last record that was considered for promotion.

    @cached_property
    def store(self) -> Store:
        return self.destination.open()

    @cached_property
    def _uploader(self) -> Uploader:
        return Uploader(
            self.store, f"{layout.RUNS}/{self._run}/{layout.tag(self.objective.metric)}-"
        )

    def prepare(self) -> None:
        """Prove that the destination works, and see what is there."""
        with self._preparing:
            if self._prepared:
                return
            store = self.store
            check_usable(store, self.destination.promote, self._run, self.objective, self._name)
            own = unless_damaged(codec.read_best, store, layout.of_run(self._run, self._name))
            if own is not None and own.objective.bare != self.objective.bare:
                # It stays under another name, since this ranking cannot judge it.
                aside = layout.best_record(str(own.objective))
                codec.write_best(store, layout.of_run(self._run, aside), own)
            elif own is not None and all(map(self._is_whole, own.entries)):
                self._inherited = self._recorded = own
            self._prepared = True

    @property
    def inherited(self) -> tuple[Entry, ...]:
        """What the mirror had of this run at the start."""
        self.prepare()
        return self._inherited.entries if self._inherited else ()

    def publish(
        self, source: FileCache, top: Top, run: Run, progress: Progress, *, alone: bool = True
    ) -> None:
        """Make the run's record name a whole copy of `top`, promote it if that is due, and tidy.

        Unless `alone`, the run may be publishing from another process.
        """
        self.prepare()
        running = run.state == "running"
        better = self._inherited if self._has_better(top) else None
        tags = {**(self._recorded.tags if self._recorded else {}), **self.destination.tags}
        best = replace(better or self._upload(source, top, progress), running=running, tags=tags)
        if best != self._recorded:
            # A promotion by hand writes this record too, where it finds none.
            with nullcontext() if self._recorded else self.store.lock(layout.LOCK):
                codec.write_best(self.store, layout.of_run(self._run, self._name), best)
            self._recorded = best
        self.arrived = [] if better else list(map(source.listed, top.entries))
        with self.store.lock(layout.LOCK):
            self._promote(replace(best, running=False), run)
        self._publish_run(run)
        self._tidy(progress, alone=alone, last=not running)

    def _publish_run(self, run: Run) -> None:
        """Say why the run stopped. The winner is named only if the mirror has a copy of it."""
        if run.stop_reason is None and self._inherited is None:  # Else a suspension may be over.
            return
        copy = run.winner and self._copy(run.winner[1])
        winner = (
            (run.winner[0], replace(run.winner[1], path=copy.path, files=copy.files))
            if run.winner and copy
            else None
        )
        codec.write_run(
            self.store, layout.of_run(self._run, layout.RUN), replace(run, winner=winner)
        )

    def _tidy(self, progress: Progress, *, alone: bool, last: bool) -> None:
        """Refresh `best/`, and delete this run's generations that no record names."""
        store, prefix, home = self.store, self._uploader.prefix, f"{layout.RUNS}/{self._run}"
        if promotion.has_claim(items := store.children(home)):
            paths = []
        elif alone:
            paths = [f"{home}/{item.name}" for item in items if item.is_folder]
        else:
            paths = [entry.path for entry in self._inherited.entries] if self._inherited else []
        with store.lock(layout.LOCK):
            if self._name == layout.BEST:
                promotion.refresh_best_dir(store, progress, create=self._plain_folder, check=last)
            records = [
                *promotion.records_in(store, layout.RECORDS),
                *promotion.records_in(store, home),
            ]
            named = {entry.path for best in records for entry in best.entries}
            for path in paths:
                if path.startswith(prefix) and path not in named:
                    store.remove_folder(path)
            if last and self.destination.keep_runs is not None:
                promotion.remove_old_runs(store, self._run, self.destination.keep_runs)
        if alone and self._uploader.may_have_parts:
            store.abort_uploads(prefix)
            self._uploader.may_have_parts = False

    def whole_copy(self, entry: Entry) -> Store | None:
        self.prepare()
        copy = self._copy(entry)
        is_whole = copy is not None and is_copy(self.store, copy.path, copy.files)
        return self.store.at(copy.path) if copy and is_whole else None

    def _copy(self, entry: Entry) -> Entry | None:
        return next(
            filter(entry.same_result, self._recorded.entries if self._recorded else ()), None
        )

    def _upload(self, source: FileCache, top: Top, progress: Progress) -> Best:
        before = self._recorded
        first, *others = self._uploader.upload(
            source, top.entries, before.entries if before else (), progress
        )
        same = before is not None and before.entry.path == first.path
        return Best(
            self._run,
            "mirror",
            self.objective,
            first,
            mean=top.mean,
            others=tuple(others),
            experiment=self._experiment,
            time=before.time if before and same and before.time else runtime.unix_time(),
        )

    def _promote(self, best: Best, run: Run) -> None:
        """Each record is offered once, so a rollback by hand holds until the run's next best."""
        store, promote = self.store, self.destination.promote
        if reason := why_not_due(promote, succeeded=run.succeeded):
            self.refusal = reason
        elif best != self._offered:
            veto = partial(promotion.sweeps_veto, store, promote, best)
            self.refusal, self._offered = promotion.move(store, self._name, best, veto), best
        elif run.state != "running" and self.refusal is None:
            current = unless_damaged(codec.read_best, store, self._name)
            if current is not None and current.entry.path != best.entry.path:
                self.refusal = f"a checkpoint of run {current.run} has taken its place"

    def _has_better(self, top: Top) -> bool:
        """A restart that has lost its best does not replace the mirror's copy with a worse one."""
        here = Best(self._run, "mirror", self.objective, top.best, top.mean).standing
        there = self._inherited.standing if self._inherited else None
        mode = self.objective.mode
        return there is not None and merit(there, mode) > (
            -math.inf if here is None else merit(here, mode)
        )

    def _is_whole(self, entry: Entry) -> bool:
        is_ours = layout.folder_of(entry.path) == f"{layout.RUNS}/{self._run}"
        return is_ours and is_copy(self.store, entry.path, entry.files)
