"""From a path or URI to its store."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from tune_policies.errors import StorageError
from tune_policies.stores import fsspec_store, s3_settings
from tune_policies.stores.local import LocalStore
from tune_policies.stores.store import Store
from tune_policies.text import cause, is_secret, redact

Options = Mapping[str, Any]

_SCHEME = re.compile(r"([a-zA-Z][\w+.-]+)(?:://|::)")
_MISTYPED = re.compile(r"(s3a?|gs|gcs|az|abfs):(?!//)", re.IGNORECASE)


def scheme_of(location: str) -> str | None:
    if match := _SCHEME.match(location):
        return match[1].lower()
    if match := _MISTYPED.match(location):
        raise ValueError(
            f"A location that starts with {match[0]!r} needs two slashes, as in "
            f"{match[1]}://bucket/prefix. Pass a URI as a string: pathlib.Path drops one of them."
        )
    return None


def open_store(location: str | os.PathLike[str], options: Options | None = None) -> Store:
    """The store at a path or URI. `options` may hold a mapping for each scheme, by its name."""
    location = os.fspath(location)
    scheme = scheme_of(location)
    if scheme is None:
        return LocalStore(location)
    if scheme in ("file", "local"):
        return LocalStore(unquote(location.partition("://")[2]))
    options = _for_scheme(scheme, options or {})
    if scheme in ("s3", "s3a"):
        from tune_policies.stores.s3 import S3Store

        return S3Store(s3_settings.parse(location, options))
    try:
        return fsspec_store.from_uri(location, options)
    except Exception as error:
        raise StorageError(f"Cannot open {redact(location)}: {cause(error)}.") from None


def _for_scheme(scheme: str, options: Options) -> Options:
    by_scheme = all(
        isinstance(value, Mapping) and name.isalnum() and name != "headers"
        for name, value in options.items()
    )
    return options.get(scheme, {}) if by_scheme else options


def without_secrets(options: Options) -> dict[str, Any]:
    """The options that are safe to store: plain values whose names suggest no credential."""
    safe: dict[str, Any] = {}
    for name, value in options.items():
        if is_secret(name):
            continue
        if isinstance(value, Mapping):
            safe[name] = without_secrets(value)
        elif isinstance(value, str):
            safe[name] = redact(value)
        elif isinstance(value, int | float | None):
            safe[name] = value
    return safe
