"""What every record has: strict JSON, a format number, a checksum and a limit on its size."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tune_policies.core.records.plain import from_json, to_json
from tune_policies.errors import NewerFormatError, RecordError, StorageError
from tune_policies.storage.store import Store
from tune_policies.text import cause, log, size

FORMAT = 2  # Every record is written in this format, which only adds to format 1.
MAX_BYTES = 64_000_000
_MOST_INDENTED = 100_000  # Indenting is several times slower, and nobody reads a longer one by eye.

_T = TypeVar("_T")


def checksum(document: Mapping[str, Any]) -> str:
    """A hash of the content and not of the text, so a record whose spacing or line ends were
    changed still reads.
    """
    content = {key: value for key, value in document.items() if key != "checksum"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()


def encode(content: Mapping[str, Any]) -> bytes:
    document = to_json({"format": FORMAT, **content})
    document["checksum"] = checksum(document)
    text = json.dumps(document, allow_nan=False)
    if len(text) <= _MOST_INDENTED:
        text = json.dumps(document, indent=1)
    data = text.encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise StorageError(
            f"a record would have {size(len(data))}, and the limit is {size(MAX_BYTES)}: pack "
            "each checkpoint's files into an archive, or report fewer values"
        )
    return data


def write(store: Store, path: str, content: Mapping[str, Any]) -> None:
    store.write(path, encode(content))


def read(store: Store, path: str, parse: Callable[[dict[str, Any]], _T]) -> _T | None:
    """The record, or None if there is no such file."""
    try:
        data = store.read(path, MAX_BYTES + 1)
    except FileNotFoundError:
        return None
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit for a record, {size(MAX_BYTES)}")
        document = json.loads(data)
        if (version := typed(document["format"], int)) > FORMAT:
            raise NewerFormatError(
                f"{store.url(path)} is in format {version}, which is newer than this release "
                f"reads ({FORMAT}). Upgrade tune-policies."
            )
        if document["checksum"] != checksum(document):
            raise ValueError("its checksum does not match")
        return parse(from_json(document))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise RecordError(
            f"{store.url(path)} is cut off or was edited ({cause(error)}). Put the original back, "
            "or restore the run to have its records written again."
        ) from None


def unless_damaged(read: Callable[..., _T | None], *arguments: Any) -> _T | None:
    """Read a record. A damaged one gets a warning, and counts as missing."""
    try:
        return read(*arguments)
    except RecordError as error:
        log.warning("%s", str(error))
        return None


def typed(value: Any, *types: type) -> Any:
    if not isinstance(value, types):
        raise TypeError(f"expected {types[0].__name__}, found {type(value).__name__}")
    return value
