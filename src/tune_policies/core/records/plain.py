"""Users' metrics and configs as plain data that strict JSON can hold."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from os import PathLike, fspath
from typing import Any

from tune_policies.core.rules.scores import as_number
from tune_policies.text import redact

_MAX_ELEMENTS = 1000
_MAX_DEPTH = 20
_MAX_REPR = 200
_FLOAT = "$float"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def plain(value: Any, _above: tuple[int, ...] = ()) -> Any:
    """Copy a value into JSON's types.

    A value that has no such type, or is huge, becomes a short description.
    """
    if (
        type(value) is int and as_number(value) is None
    ):  # pandas and other readers of JSON refuse an integer this large.
        return f"<int of {value.bit_length()} bits>"
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str) and not isinstance(value, Enum):
        return str(value)
    if id(value) in _above or len(_above) > _MAX_DEPTH:
        return "..."
    above = (*_above, id(value))
    try:
        return _convert(value, above)
    except Exception:  # A user's object can fail in any way, even in its repr.
        return f"<{type(value).__name__}>"


def _convert(value: Any, above: tuple[int, ...]) -> Any:
    if isinstance(value, Mapping):
        return {str(key): plain(inner, above) for key, inner in value.items()}
    if isinstance(value, Enum):
        return plain(value.value, above)
    if isinstance(value, PathLike):
        return str(fspath(value))
    if isinstance(value, type) or hasattr(value, "__qualname__"):
        return f"<{value.__module__}.{value.__qualname__}>"
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        count = math.prod(value.shape)
        if count > _MAX_ELEMENTS:
            return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
        item = value.item() if count == 1 else value.tolist()
        return as_number(item) if type(item) is type(value) else plain(item, above)
    if isinstance(value, Sequence | set | frozenset) and not isinstance(value, bytes | bytearray):
        if len(value) > _MAX_ELEMENTS:
            return f"<{type(value).__name__} of {len(value)} items>"
        return [plain(inner, above) for inner in value]
    if (number := as_number(value)) is not None:
        return number
    return repr(value)[:_MAX_REPR]


def comparable(value: object) -> str:
    """Plain data as text to compare.

    Addresses are cut out of descriptions, since each process has its own.
    """
    return _ADDRESS.sub("", json.dumps(value, sort_keys=True, default=str))


def describes(stored: object, live: object) -> bool:
    """Whether a recorded value is this one. Releases before 0.4 cut credentials out of its URIs."""
    return comparable(stored) in (text := comparable(plain(live)), redact(text))


def with_live_values(stored: Any, live: Any) -> Any:
    """A recorded config with the real value wherever `live` has the one that was recorded."""
    if describes(stored, live):
        return live
    if isinstance(stored, Mapping) and isinstance(live, Mapping):
        keys = {str(key): key for key in live}
        return {
            keys.get(name, name): with_live_values(value, live[keys[name]])
            if name in keys
            else value
            for name, value in stored.items()
        }
    return stored


def to_json(value: Any) -> Any:
    """Plain data with NaN and the infinities, which JSON lacks, as `{"$float": "nan"}`."""
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: str(value)}
    if isinstance(value, dict):
        return {key: to_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(inner) for inner in value]
    return value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        if len(value) == 1 and value.get(_FLOAT) in ("nan", "inf", "-inf"):
            return float(value[_FLOAT])
        return {key: from_json(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [from_json(inner) for inner in value]
    return value
