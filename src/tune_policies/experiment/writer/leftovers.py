"""Deleting a mirror's old folders. One that cannot be deleted is noted for a later run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tune_policies.core.records import layout
from tune_policies.storage.store import Store
from tune_policies.text import Once, cause

_once = Once()


@contextmanager
def cleaning_up(url: str) -> Iterator[None]:
    """Clean-up that fails is only a warning, since the best does not depend on it."""
    try:
        yield
    except OSError as error:
        message = (
            "Could not clean up %s: %s. The best is not affected, and a later run tries again."
        )
        _once.warn(url, message, url, cause(error))


def discard(store: Store, path: str) -> None:
    """Delete a copy in a run's folder, which no record names and none ever will again."""
    with cleaning_up(store.url(path)):
        try:
            store.remove_folder(path)
        except OSError:
            with suppress(OSError):
                name = path.removeprefix(f"{layout.RUNS}/").replace("/", ".")
                store.write(f"{layout.LEFTOVERS}/{name}", b"")
            raise


def finish(store: Store) -> None:
    """Delete the copies that earlier runs could not."""
    for item in store.children(layout.LEFTOVERS):
        run, _, copy = item.name.partition(".")
        if layout.RUN_ID.fullmatch(run) and layout.RUN_ID.fullmatch(copy):
            with cleaning_up(store.url(path := f"{layout.RUNS}/{run}/{copy}")):
                store.remove_folder(path)
                store.remove(f"{layout.LEFTOVERS}/{item.name}")
