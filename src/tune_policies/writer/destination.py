"""A mirror's settings, and the checks that it gets before anything is sent there."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tune_policies.errors import NewerFormatError, StorageError
from tune_policies.records import codec, layout
from tune_policies.records.envelope import unless_damaged
from tune_policies.rules.promote import Promote
from tune_policies.rules.scores import Objective
from tune_policies.stores.store import Store
from tune_policies.text import cause, log
from tune_policies.writer.promotion import is_comparable


@dataclass(frozen=True)
class Destination:
    url: str  # Free of secrets.
    open: Callable[[], Store]  # Some schemes connect when they are opened.
    promote: Promote = "live"
    k: int = 1
    keep_runs: int | None = None

    def flags(self) -> list[str]:
        """The same settings, for `tune-policies mirror`."""
        given = {"--promote": self.promote, "--k": self.k, "--keep-runs": self.keep_runs}
        return [str(w) for pair in given.items() if pair[1] not in ("live", None) for w in pair]


def check_apart(mirror: Store, experiment: Store) -> None:
    """Refuse a mirror whose files and the experiment's would replace each other."""
    one, other = (
        Path(os.path.realpath(store.local)).as_posix()
        if store.local
        else store.url().partition("?")[0]
        for store in (mirror, experiment)
    )
    if one == other:
        raise ValueError(
            f"The mirror {mirror.url()} is the experiment's own folder. Choose another place."
        )
    for inner, outer in ((one, other), (other, one)):
        parts = inner.removeprefix(f"{outer}/").split("/") if inner.startswith(f"{outer}/") else []
        for part in parts[:2]:
            if part in (layout.BEST_DIR, layout.RECORDS) or layout.CHECKPOINT.fullmatch(part):
                raise ValueError(
                    f"{inner} is inside a {part}/ folder of {outer}, which tune-policies replaces "
                    "and deletes. Choose another place for the mirror."
                )


def check_usable(
    store: Store, promote: Promote, run: str, objective: Objective, record: str
) -> None:
    """Write, read and delete there, and see whether this run may go where another is."""
    probe = f"{layout.RUNS}/{run}/probe-{layout.tag(objective.metric)}"
    try:
        store.write(f"{probe}/probe", b"probe")
        if store.read(f"{probe}/probe") != b"probe" or not store.walk(probe):
            raise StorageError("a file that was just written there did not come back")
        is_exclusive = promote != "better" or store.excludes_writers(f"{probe}/probe")
        store.remove_folder(probe)
        if promote == "better":
            current = codec.read_best(store, record)
        else:
            current = unless_damaged(codec.read_best, store, record)
    except NewerFormatError:
        raise
    except Exception as error:
        raise StorageError(f"Cannot mirror to {store.url()}: {cause(error)}.") from None
    if not is_exclusive:
        log.warning(
            "%s has neither locks nor conditional writes. If two sweeps promote there at the same "
            "moment, the worse may win: run one at a time.",
            store.url(),
        )
    if current is None:
        return
    if current.kind != "mirror":
        raise StorageError(
            f"Cannot mirror to {store.url()}: it is the folder of a Tune {current.kind}. "
            "Choose a folder of its own."
        )
    if promote == "better" and not is_comparable(current.objective, objective):
        there, here = (
            f"{goal}{' over groups' * bool(goal.over)}{goal.qualifiers}"
            for goal in (current.objective, objective)
        )
        raise ValueError(
            f"{store.url()} holds a best by {there}, which promote='better' cannot compare with "
            f"{here}. Use another mirror, or promote='final' to replace it."
        )
    if promote == "live" and current.run != run:
        log.warning(
            "%s holds the best of an earlier run (%s). This run takes over its best.json; the "
            "earlier files and records stay. To replace it only with a better model, use "
            "Mirror(..., promote='better').",
            store.url(),
            current.run,
        )
