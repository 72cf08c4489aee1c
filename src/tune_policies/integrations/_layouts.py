"""Finding a model's weights in a checkpoint, however its script laid them out."""

import pickle
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tune_policies.errors import needs_extra
from tune_policies.integrations import _sharded, _torch_files

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", _sharded.SUFFIX)
_MOST_NESTED = 3

Choice = tuple[str, str | None, dict[str, Any]]  # The file, the key in it, and the weights.


def find_weights(
    folder: Path, name: str, file: str | None, key: str | int | None, wanted: Collection[str] | None
) -> dict[str, Any]:
    """The one entry that has the `wanted` keys or, if none are given, that could be a model's."""
    files = sorted(
        path.relative_to(folder).as_posix()
        for path in folder.rglob("*")
        if (path.suffix in _SUFFIXES or (path.name == "checkpoint" and path.is_file()))
        and path.parent.suffix != _sharded.SUFFIX
    )
    if file is not None and not (folder / file).exists():
        raise FileNotFoundError(
            f"The checkpoint has no {file}. It has: {', '.join(files) or 'no weights'}."
        )
    named = [one for one in files if one in (f"{name}.pt", f"{name}{_sharded.SUFFIX}")]
    if name != "model" and file is None and not named:
        raise FileNotFoundError(
            f"The checkpoint has no {name}.pt. It has: {', '.join(files) or 'nothing'}."
        )
    choices, refused = list[Choice](), []
    for one in [file] if file is not None else named or files:
        try:
            choices += [(one, at, found) for at, found in _entries(_read(folder / one))]
        except pickle.UnpicklingError as error:
            if file is not None or named or len(files) == 1:
                raise
            refused.append(f"{one} does not load with weights_only=True ({type(error).__name__})")
    allowed = [choice for choice in choices if key is None or choice[1] == str(key)]
    fitting = [choice for choice in allowed if wanted is None or set(choice[2]) == set(wanted)]
    if named and file is None and key is None and choices and choices[0][1] is None:
        return choices[0][2]  # As `State` writes it.
    if len(fitting) == 1 or len(allowed) == 1:  # If it does not fit, PyTorch says how it differs.
        return (fitting or allowed)[0][2]
    listed = [f"file={f!r}" + f", key={k!r}" * (k is not None) for f, k, _ in fitting or choices]
    problem = "More than one entry fits" if fitting else "No entry fits"
    raise ValueError(
        f"{problem} the model. The checkpoint has: {'; '.join(listed + refused) or 'no weights'}."
    )


def _read(path: Path) -> Any:
    if path.suffix == _sharded.SUFFIX:
        return _sharded.read(path)
    if path.suffix == ".safetensors":
        with needs_extra("torch", "A .safetensors file"):
            from safetensors.torch import load_file
        return load_file(path)
    if path.with_suffix(".arrays").exists():
        return _torch_files.read(path.parent, path.stem, mmap=True)
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _entries(
    state: Any, place: tuple[str, ...] = ()
) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Each dict of tensors under names that may be a module's, with its keys joined by `/`."""
    if isinstance(state, dict) and _is_weights(state, is_top=not place):
        yield "/".join(place) or None, _torch_files.renamed(state)
    if isinstance(state, Mapping | list | tuple) and len(place) < _MOST_NESTED:
        for key, inner in state.items() if isinstance(state, Mapping) else enumerate(state):
            is_optimizer = isinstance(inner, Mapping) and "param_groups" in inner
            if not is_optimizer and key not in ("callbacks", "loops"):
                yield from _entries(inner, (*place, str(key)))


def _is_weights(state: dict[Any, Any], *, is_top: bool) -> bool:
    """A module may have extra state that is no tensor, but a bundle has dicts beside a tensor."""
    is_bundle = any(
        isinstance(v, Mapping) and not str(k).endswith("_extra_state") for k, v in state.items()
    )
    has_tensors = any(map(torch.is_tensor, state.values())) or (is_top and not is_bundle)
    return (
        has_tensors
        and not is_bundle
        and "param_groups" not in state
        and all(isinstance(k, str) for k in state)
    )
