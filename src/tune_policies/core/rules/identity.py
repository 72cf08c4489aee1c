"""Whether two trials have the same config. The answer is the same in every process."""

import copyreg
import hashlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tune_policies.core.rules.scores import MISSING, Result, find

_ATOMS = (type(None), bool, int, float, complex, str)
_CONTAINERS = (Mapping, list, tuple)


class Fold(NamedTuple):
    """A config split at the key that `over` names."""

    group: str  # A hash of the rest of the config.
    value: str | None  # A hash of the key's value, or None if the config lacks the key.


@dataclass(frozen=True)
class Identity:
    """The hashes by which a trial's config is recognised."""

    config: str
    # For each key that a policy's `over` names, the config split at that key.
    folds: Mapping[str, Fold] = field(default_factory=dict)


def without(config: Result, key: str) -> dict[str, Any]:
    """The config less one key, which may be nested with `/`."""
    return {
        name: without(value, key[len(name) + 1 :])
        if isinstance(value, Mapping) and isinstance(name, str) and key.startswith(f"{name}/")
        else value
        for name, value in config.items()
        if name != key
    }


class Identities:
    """Hashes what a pickle of the config would hold, without the pickle's accidents of order.

    An object that several configs share is read once, so a later change to it splits no group.
    """

    def __init__(self) -> None:
        self._shared: dict[int, tuple[object, str]] = {}

    def of(self, config: Result, overs: Iterable[str] = ()) -> Identity:
        def fold(over: str) -> Fold:
            value = find(config, over)
            rest = self._digest(without(config, over))
            return Fold(rest, None if value is MISSING else self._digest(value))

        return Identity(self._digest(config), {over: fold(over) for over in overs})

    def _digest(self, value: object) -> str:
        return _hash(_Walk(self._shared).text(value, in_config=True))


class _Walk:
    """Turns one value into text that is equal for equal contents."""

    def __init__(self, shared: dict[int, tuple[object, str]]) -> None:
        self._shared = shared
        # This keeps each object alive, so that Python does not reuse its id.
        self._seen: dict[int, tuple[object, str]] = {}

    def text(self, value: Any, *, in_config: bool = False) -> str:
        if type(value) in _ATOMS:
            return hex(value) if type(value) is int else repr(value)
        is_shared = in_config and not isinstance(value, _CONTAINERS)
        memory = self._shared if is_shared else self._seen
        if known := memory.get(id(value)) or (not is_shared and self._seen.get(id(value))):
            return known[1]
        self._seen[id(value)] = value, "cycle"
        try:
            text = self._content(value, in_config and not is_shared)
        except Exception:  # It cannot be pickled, or is nested too deeply. It equals only itself.
            text = f"{type(value).__qualname__} {id(value)}"
        memory[id(value)] = self._seen[id(value)] = value, text
        return text

    def _content(self, value: Any, in_config: bool) -> str:
        def text(inner: object) -> str:
            return self.text(inner, in_config=in_config)

        if isinstance(value, Mapping):
            return _hash("map", *sorted(f"{text(k)}:{text(v)}" for k, v in value.items()))
        if isinstance(value, set | frozenset):
            return _hash("set", *sorted(map(text, value)))
        if isinstance(value, list | tuple):
            return _hash("list", *map(text, value))
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type | FunctionType) and _is_imported(value):
            return f"{value.__module__}.{value.__qualname__}"
        if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            item = value.item()
            return text(item) if type(item) in _ATOMS else repr(value)
        return _hash("object", *map(text, _parts(value)))


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, value.__kwdefaults__
        return value.__module__, value.__name__, value.__code__, defaults, cells, vars(value)
    # Leave out the file and the line numbers, which an edit elsewhere would change.
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, type):
        members = {
            name: getattr(member, "__func__", getattr(member, "fget", member))
            for name, member in vars(value).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return value.__module__, value.__name__, value.__bases__, members
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().resolve_conj().reshape(-1).contiguous()
        return str(value.dtype), value.shape, flat.view(torch.uint8).numpy()
    reduce = copyreg.dispatch_table.get(type(value))
    parts = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return [parts]
    return [*parts[:3], *(list(items or ()) for items in parts[3:5])]


def _is_imported(value: Any) -> bool:
    """Whether a class or function is known by its name.

    One that the script defines is pickled by value, and so is compared by its contents.
    """
    found: Any = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or value.__module__ == "builtins"


def _hash(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()[:24]
