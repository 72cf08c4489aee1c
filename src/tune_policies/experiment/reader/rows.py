"""Kept checkpoints as the rows of a table."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry
from tune_policies.core.rules.groups import deviation
from tune_policies.experiment.reader.listing import Listing


def row_of(listing: Listing, entry: Entry) -> dict[str, Any]:
    return {
        "score": entry.score(listing.objective),
        "metric": listing.objective.metric,
        "trial_id": entry.trial_id,
        "iteration": entry.iteration or None,
        "size": entry.size,
        "reasons": list(map(str, entry.reasons)),
        "path": listing.store.url(entry.path),
        "run": listing.run.id if listing.run else None,
        "experiment": listing.experiment,
    }


def rows_of(listing: Listing, entries: Iterable[Entry]) -> list[dict[str, Any]]:
    """A row for each entry, with a column for each setting and metric, named as Tune names them."""
    states = {one.folder: one.state for one in listing.manifests if listing.kind != "mirror"}
    return [
        {
            **row_of(listing, entry),
            "reasons": entry.reasons_text,
            **dict(flattened(entry.config, "config/")),
            "trial_state": states.get(layout.folder_of(entry.path)),
            **_means(listing, entry),
            **dict(flattened(entry.metrics, "metrics/")),
        }
        for entry in entries
    ]


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _means(listing: Listing, entry: Entry) -> dict[str, Any]:
    if entry.path in listing.group_of:
        rank, group = listing.group_of[entry.path]
        return {"group": rank, "mean": group.mean, "std": deviation(group.scores)}
    goal = listing.objective
    return {"mean": entry.standing(goal)[0]} if goal.smooth > 1 and not goal.over else {}
