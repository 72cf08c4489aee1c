"""Kept checkpoints as the rows of a table."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tune_policies.reader.listing import Listing
from tune_policies.records.types import Entry


def row_of(listing: Listing, entry: Entry) -> dict[str, Any]:
    return {
        "score": entry.score(listing.objective),
        "metric": listing.objective.metric,
        "trial_id": entry.trial_id,
        "iteration": entry.iteration or None,
        "size": entry.size,
        "reasons": list(entry.reasons),
        "path": listing.store.url(entry.path),
        "run": listing.run.id if listing.run else None,
    }


def rows_of(
    listing: Listing, config: Callable[[Entry], Mapping[str, Any]] = lambda entry: entry.config
) -> list[dict[str, Any]]:
    """Best first, with a column for each setting, named as in Tune's own frames."""
    return [
        {
            **row_of(listing, entry),
            "reasons": ", ".join(entry.reasons),
            **dict(flattened(config(entry), "config/")),
        }
        for entry in listing.with_files(listing.best_first())
    ]


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
