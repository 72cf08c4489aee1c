"""A state as a `.pt` file that loads with `weights_only=True`.

That refuses NumPy, so its numbers are stored as Python's and its arrays as tensors. Where there
are arrays, a second file says which they were.
"""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

_COMPILED = "_orig_mod"
_ARRAYS = "{}.arrays"

Place = tuple[Any, ...]  # The keys and indexes that lead to a value.


def write(folder: Path, name: str, state: Any) -> None:
    arrays: dict[Place, tuple[str, tuple[int, ...]]] = {}
    file = folder / f"{name}.pt"
    torch.save(_without_numpy(state, (), arrays), file)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise TypeError(
            f"State: the state_dict() of {name} holds {', '.join(sorted(unsafe))}, which "
            "torch.load(weights_only=True) would refuse. Use tensors and plain values there, or "
            "allow it with torch.serialization.add_safe_globals."
        )
    if arrays:
        torch.save(arrays, folder / _ARRAYS.format(name))
    else:
        (folder / _ARRAYS.format(name)).unlink(missing_ok=True)


def read(folder: Path, name: str, *, mmap: bool = False) -> Any:
    file, listed = folder / f"{name}.pt", folder / _ARRAYS.format(name)
    if not file.is_file():
        there = ", ".join(sorted(path.name for path in folder.iterdir())) or "nothing"
        raise FileNotFoundError(f"The checkpoint has no {file.name}. It has: {there}.")
    state = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    for place, kind in torch.load(listed, weights_only=True).items() if listed.exists() else ():
        state = replaced(state, place, partial(_as_array, *kind))
    return state


def storable(state: Any) -> Any:
    """The state with NumPy's numbers as Python's, and its arrays as tensors."""
    return _without_numpy(state, (), {})


def plain_key(key: Any) -> Any:
    """The key as it would be if no module were compiled."""
    if not isinstance(key, str):
        return key
    return ".".join(part for part in key.split(".") if part != _COMPILED)


def renamed(state: Any, names: Mapping[Any, Any] | None = None) -> Any:
    """A module's state under its plain keys, or under the `names` for those."""
    if not isinstance(state, dict):
        return state
    twin = _emptied(state)
    twin.update(((names or {}).get(plain_key(k), plain_key(k)), v) for k, v in state.items())
    if isinstance(versions := getattr(state, "_metadata", None), dict):
        twin._metadata = renamed(versions, names)
    return twin


def _emptied(state: dict[Any, Any]) -> Any:
    """An empty dict of the same kind.

    It is made by a copy, which keeps the attribute that has a module's versions.
    """
    allowed = (OrderedDict, Counter, *torch.serialization.get_safe_globals())
    twin = copy.copy(state) if type(state) in allowed else {}
    twin.clear()
    return twin


def _without_numpy(state: Any, place: Place, arrays: dict[Place, Any]) -> Any:
    if isinstance(state, numpy.generic):
        return state.item()
    if isinstance(state, numpy.ndarray):
        arrays[place] = state.dtype.str, state.shape
        if state.dtype.kind in "biufc":
            return torch.from_numpy(state.astype(state.dtype.newbyteorder("=")))
        return _without_numpy(state.tolist(), place, {})
    if isinstance(state, dict):
        plain = _emptied(state)
        for key, value in state.items():
            key = _without_numpy(key, place, {})
            plain[key] = _without_numpy(value, (*place, key), arrays)
        return plain
    if type(state) in (list, tuple, set):
        return type(state)(_without_numpy(v, (*place, at), arrays) for at, v in enumerate(state))
    return state


def _as_array(dtype: str, shape: tuple[int, ...], value: Any) -> Any:
    return numpy.array(value.numpy() if torch.is_tensor(value) else value, dtype).reshape(shape)


def replaced(state: Any, place: Place, change: Callable[[Any], Any]) -> Any:
    """The state with one value changed. The containers on the way to it are copied."""
    if not place:
        return change(state)
    holder: Any = list(state) if isinstance(state, tuple) else copy.copy(state)
    holder[place[0]] = replaced(holder[place[0]], place[1:], change)
    return tuple(holder) if isinstance(state, tuple) else holder
