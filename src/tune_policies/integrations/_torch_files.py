"""A state as a `.pt` file that loads with `weights_only=True`."""

import copy
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

import numpy
import torch


def write(folder: Path, name: str, state: Any) -> None:
    file = folder / f"{name}.pt"
    torch.save(state, file)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise TypeError(
            f"State: the state_dict() of {name} holds {', '.join(sorted(unsafe))}, which "
            "torch.load(weights_only=True) would refuse. Use tensors and plain values there, or "
            "allow it with torch.serialization.add_safe_globals."
        )


def read(folder: Path, name: str, *, mmap: bool = False) -> Any:
    file = folder / f"{name}.pt"
    if not file.is_file():
        there = ", ".join(sorted(path.name for path in folder.iterdir())) or "nothing"
        raise FileNotFoundError(f"The checkpoint has no {file.name}. It has: {there}.")
    return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)


def without_numpy(state: Any) -> Any:
    """A searcher's values are often NumPy numbers, which `weights_only=True` refuses."""
    if isinstance(state, numpy.generic):
        return state.item()
    if isinstance(state, numpy.ndarray):
        return (
            torch.from_numpy(state.copy())
            if state.dtype.kind in "biufc"
            else without_numpy(state.tolist())
        )
    if isinstance(state, dict):
        # A module's state has its versions in an attribute, which a copy keeps.
        plain = copy.copy(state) if type(state) in (OrderedDict, Counter) else {}
        plain.clear()
        for key, value in state.items():
            plain[without_numpy(key)] = without_numpy(value)
        return plain
    if type(state) in (list, tuple, set):
        return type(state)(map(without_numpy, state))
    return state
