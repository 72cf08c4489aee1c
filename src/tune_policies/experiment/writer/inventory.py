"""Taking stock of an experiment's folder after a restart."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tune_policies.core.records import layout
from tune_policies.core.records.types import Best, Entry, Manifest, Top
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.rules.reasons import Why
from tune_policies.core.rules.scores import Objective
from tune_policies.errors import RecordError
from tune_policies.experiment import codec
from tune_policies.experiment.checksums import mismatches
from tune_policies.experiment.envelope import unless_damaged
from tune_policies.experiment.writer.writer import Writer
from tune_policies.storage.store import TEMPORARY, Store, each
from tune_policies.text import log


@dataclass(frozen=True)
class Found:
    """What a restore found in one trial's folder.

    `manifest` names only the checkpoints that are whole.
    """

    manifest: Manifest
    present: frozenset[str]  # Every checkpoint folder that is there, whole or not.
    stored: Manifest | None  # The manifest as it is on storage.

    @property
    def half_deleted(self) -> list[str]:
        """The checkpoints that the run had dropped and not yet deleted.

        Any other unrecorded folder may be the user's, and stays.
        """
        names = (self.stored.discarded if self.stored else frozenset()) & self.present
        names -= {layout.name_of(entry.path) for entry in self.manifest.entries}
        return [layout.join(self.manifest.folder, name) for name in sorted(names)]


def take_stock(writer: Writer, index: CheckpointIndex) -> dict[str, Found]:
    """Fill the index with what the run left. Only temporary files are deleted here."""
    store, run = writer.store, index.run
    _clear_temporaries(store, layout.RECORDS)
    _clear_temporaries(store, f"{layout.RUNS}/{run}")
    # A best is recorded before its manifest, so after a crash its own record may be the only one.
    records = _best_records(store, run)
    bests = [best.entry for best in records if writer.losses.ensure_whole(best.entry)]
    if len(bests) < len(records):
        bests += filter(writer.losses.ensure_whole, writer.losses.earlier_bests())
    for best in records:
        writer.deliveries.announced(Top(best.objective, [[best.entry]]))

    scanned = each(store, lambda f: _scan(writer, index, f, bests), layout.trial_folders(store))
    found = {there.manifest.folder: there for there in scanned if there}
    earlier = {goal.bare for there in found.values() for goal in _unwatched(there, index)}
    for goal in sorted(earlier, key=str):
        log.warning(
            "This run was ranked by %s, and is now ranked by %s. What it had kept stays: thin it "
            "out with `tune-policies prune`, or restore with the earlier metric.",
            str(goal),
            ", ".join(map(str, index.objectives)) or "nothing",
        )
    for there in found.values():
        if there.stored is not None:
            writer.recorder.learn(there.stored)
        for entry in there.manifest.entries:
            writer.files.learn(entry)
        if there.stored or there.manifest.entries:
            index.put(_as_now_ranked(there, index))
    return found


def _scan(
    writer: Writer, index: CheckpointIndex, folder: str, bests: Sequence[Entry]
) -> Found | None:
    store, stored = writer.store, _manifest(writer.store, folder, index.run)
    here = [entry for entry in bests if layout.folder_of(entry.path) == folder]
    entries = {entry.path: entry for entry in (*here, *(stored.all_entries if stored else ()))}
    whole, altered = [], set()
    for entry in entries.values():
        found = mismatches(store, entry.path, entry.files)
        if found and not writer.losses.put_back(entry):
            log.warning("The checkpoint %s no longer counts: %s.", store.url(entry.path), found[0])
            altered.add(layout.name_of(entry.path))
        else:
            whole.append(entry)
    present = frozenset(layout.checkpoints_in(store, folder))
    if stored is None and not present:
        return None
    if stored is not None:
        _clear_temporaries(store, layout.join(folder, layout.RECORDS))
    # With no manifest to say which checkpoints this run made, none is its to delete.
    manifest = stored or Manifest(
        run=index.run,
        folder=folder,
        trial_id=here[0].trial_id if here else "",
        objectives=index.objectives,
        foreign=present,
    )
    if index.objectives and not manifest.objectives:  # The run had a stopper and no policy.
        manifest = replace(manifest, foreign=present)
    # The extra number is for a worker that has outlived its driver and is still saving.
    after = layout.number_after(present) + bool(present)
    manifest = replace(
        manifest,
        entries=tuple(whole),
        pages=(),
        foreign=(manifest.foreign | altered) & present,
        discarded=frozenset(),
        next_number=max(manifest.next_number, after),
    )
    return Found(manifest, present, stored)


def _unwatched(there: Found, index: CheckpointIndex) -> list[Objective]:
    """The objectives for which an earlier start kept this trial's checkpoints, and which this start
    lacks.
    """
    watched = {goal.bare for goal in index.objectives}
    return [
        goal
        for goal in there.manifest.objectives
        if goal.bare not in watched
        and any(e.score(goal) is not None for e in there.manifest.entries)
    ]


def _as_now_ranked(there: Found, index: CheckpointIndex) -> Manifest:
    """The manifest with scores for today's objectives.

    What was kept for another objective gets a reason to stay, since a restore deletes nothing that
    it cannot rank.
    """
    added = [Why.EARLIER_METRIC(goal) for goal in _unwatched(there, index)]
    lapsed = set(map(Why.EARLIER_METRIC, index.objectives))
    entries = [
        replace(
            entry,
            reasons=(*(why for why in entry.reasons if why not in lapsed), *added),
            scores={
                **entry.scores,
                **{goal.metric: entry.score(goal) for goal in index.objectives},
            },
        )
        for entry in there.manifest.entries
    ]
    return replace(there.manifest, entries=tuple(entries))


def _best_records(store: Store, run: str) -> list[Best]:
    names = layout.best_records(store, layout.RECORDS)
    found = (unless_damaged(codec.read_best, store, f"{layout.RECORDS}/{name}") for name in names)
    return [
        best
        for best in found
        if best and best.run == run and layout.CHECKPOINT.fullmatch(layout.name_of(best.entry.path))
    ]


def _manifest(store: Store, folder: str, run: str) -> Manifest | None:
    try:
        return codec.read_manifest(store, folder, run)
    except RecordError as error:
        log.warning("%s No checkpoint that is now in that trial will be deleted.", str(error))
        return None


def _clear_temporaries(store: Store, folder: str) -> None:
    for item in store.children(folder):
        if item.name.endswith(TEMPORARY) and not item.is_folder:
            with suppress(OSError):
                store.remove(f"{folder}/{item.name}")
