"""Everything that a source keeps, from the package's records or else from Tune's own files."""

from dataclasses import dataclass, replace

from tune_policies.errors import NoCheckpointError
from tune_policies.ray_compat import snapshot
from tune_policies.reader.lookup import (
    Reader,
    entries_of,
    explain_no_records,
    is_tunes,
    read_manifests,
)
from tune_policies.reader.plain_tune import read_stock
from tune_policies.reader.saved import Origin
from tune_policies.records import codec, layout
from tune_policies.records.checksums import list_files
from tune_policies.records.types import Entry, Kind, Manifest, Run, ranked
from tune_policies.rules.arguments import Mode
from tune_policies.rules.scores import Objective, keys, suggest
from tune_policies.stores.store import Store, each


@dataclass(frozen=True)
class Listing:
    store: Store
    kind: Kind
    objective: Objective
    manifests: list[Manifest]
    run: Run | None
    is_stock: bool

    @property
    def entries(self) -> list[Entry]:
        return entries_of(self.manifests)

    def with_files(self, entries: list[Entry]) -> list[Entry]:
        """Tune's own files give no sizes. A checkpoint that has just gone is left out."""

        def listed(entry: Entry) -> Entry | None:
            try:
                return replace(entry, files=list_files(self.store, entry.path))
            except FileNotFoundError:
                return None

        return list(filter(None, each(self.store, listed, entries))) if self.is_stock else entries

    def require_scores(self) -> list[Entry]:
        """The scored entries, best first."""
        if scored := ranked(self.entries, self.objective):
            return scored
        metric, place = self.objective.metric, self.store.url()
        seen = {key for entry in self.entries for key in keys(entry.metrics)}
        if not self.entries:
            raise NoCheckpointError(f"{place} holds no checkpoint.")
        if not seen:
            raise NoCheckpointError(
                f"Tune's files in {place} do not say which results its checkpoints belong to."
            )
        why = "Its values are NaN, or not plain numbers. " if metric in seen else ""
        raise NoCheckpointError(
            f"No checkpoint in {place} has a score for {metric!r}. {why}{suggest(metric, seen)}"
        )


def read_listing(store: Store, metric: str | None, mode: Mode | None) -> Listing:
    reader = Reader(store)
    best, run = reader.record(), reader.run_record()
    if best is not None:
        run = Reader(store, best.run).run_record()
        manifests, kind = reader.manifests(best), best.kind
        if kind == "mirror":
            best = reader.record(layout.best_record(metric)) or best
            entry = replace(best.entry, reasons=(f"best {best.objective.metric}",))
            manifests = [
                Manifest(run=best.run, folder="", trial_id="", objectives=(), entries=(entry,))
            ]
        watched = (*(run.objectives if run and kind != "mirror" else ()), best.objective)
    elif run is not None and run.objectives and codec.read_run(store, layout.RUN):
        manifests, kind = read_manifests(store, run.id, layout.trial_folders(store)), "experiment"
        watched = run.objectives
    elif metric is not None and mode is not None and is_tunes(store):
        return _stock(store, Objective(metric, mode), run)
    else:
        raise NoCheckpointError(explain_no_records(store))

    objective = next(
        (o for o in watched if metric in (None, o.metric) and mode in (None, o.mode)), None
    )
    if objective is None:
        if metric is None or mode is None:
            raise NoCheckpointError(
                f"{store.url()} is ranked by {watched[0].metric!r}. To rank what it keeps by "
                f"{metric!r}, give --mode too."
            )
        objective = Objective(metric, mode)
    return Listing(store, kind, objective, manifests, run, is_stock=False)


def find_best(store: Store, metric: str | None, mode: Mode | None) -> tuple[Origin, str]:
    """The best checkpoint and its run, by a record if there is one for this metric and mode."""
    reader = Reader(store)
    try:
        origin, record = reader.best(metric), reader.record()
        if record is not None and mode in (None, origin.objective.mode):
            return origin, record.run
    except NoCheckpointError:
        if mode is None:
            raise
    listing = read_listing(store, metric, mode)
    for entry in listing.require_scores():
        for listed in listing.with_files([entry]):
            scores = {**listed.scores, listing.objective.metric: listed.score(listing.objective)}
            origin = Origin(listing.store, listing.objective, replace(listed, scores=scores))
            return origin, layout.stand_in_run_id(listing.store)
    raise NoCheckpointError(f"{store.url()} holds no checkpoint.")


def _stock(store: Store, objective: Objective, run: Run | None) -> Listing:
    names = {item.name for item in store.children()}
    is_trial = "result.json" in names or any(map(layout.CHECKPOINT.fullmatch, names))
    if is_trial and not snapshot.snapshots(store):
        experiment, folder = store.split()
        manifests = read_stock(experiment, objective, only=folder)
        return Listing(experiment, "trial", objective, manifests, run, is_stock=True)
    return Listing(store, "experiment", objective, read_stock(store, objective), run, is_stock=True)
