"""Saving, resuming and loading PyTorch objects, for classes and functions alike."""

import os
import random
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune_policies.errors import needs_extra
from tune_policies.reader.saved import SavedCheckpoint
from tune_policies.results import Source, best

with needs_extra("torch", "tune_policies.integrations.torch"):
    import numpy
    import torch

__all__ = ["State", "load_best"]

_RANDOM = "random"


class State:
    """Named objects with a `state_dict()`, and the random generators, as one checkpoint.

    Each goes to `<name>.pt`, and all of it loads with `weights_only=True`.

    Example:
        state = State(model=model, optimizer=optimizer)
        for epoch in range(state.resume(), epochs):
            ...
            report({"accuracy": accuracy}, save=state.save)

    In a class Trainable, call `save` from `save_checkpoint` and `load` from `load_checkpoint`.
    """

    def __init__(self, **objects: Any) -> None:
        for name, value in objects.items():
            if name == _RANDOM or not name.isidentifier():
                raise ValueError(f"State: {name!r} cannot be used as a name. Choose another.")
            if not (hasattr(value, "state_dict") or isinstance(value, torch.Generator)):
                raise TypeError(
                    f"State: {name} is a {type(value).__name__}, which has no state_dict(). "
                    "Pass a model, optimizer, scheduler, scaler or torch.Generator."
                )
        self._objects = objects

    def save(self, folder: str | os.PathLike[str]) -> None:
        for name, value in self._objects.items():
            is_generator = isinstance(value, torch.Generator)
            state = value.get_state() if is_generator else _inner(value).state_dict()
            torch.save(_without_numpy(state), Path(folder, f"{name}.pt"))
        torch.save(_random_state(), Path(folder, f"{_RANDOM}.pt"))

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Restore every object. An optimizer gets its saved learning rate back too."""
        for name, value in self._objects.items():
            state = _read(Path(folder), name)
            if isinstance(value, torch.Generator):
                value.set_state(state)
            else:
                _inner(value).load_state_dict(state)
        _set_random_state(_read(Path(folder), _RANDOM))

    def resume(self) -> int:
        """In a function: load Tune's checkpoint, if any. Returns how many reports lie behind it."""
        from ray import tune

        from tune_policies.ray_compat import ray_private

        checkpoint = tune.get_checkpoint() if ray_private.in_function_trainable() else None
        if checkpoint is None:
            return 0
        with checkpoint.as_directory() as folder:
            self.load(folder)
        return ray_private.trial_progress()[0]


def load_best(
    source: Source,
    model: torch.nn.Module,
    *,
    name: str = "model",
    metric: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> SavedCheckpoint:
    """Load the best checkpoint's `<name>.pt` into `model`, on whichever device the model is.

    The files are checked first. Returns the checkpoint that was loaded.
    """
    saved = best(source, metric=metric, storage_options=storage_options)
    with tempfile.TemporaryDirectory(prefix="tune-policies-") as folder:
        _inner(model).load_state_dict(_read(saved.download(folder), name))
    return saved


def _inner(value: Any) -> Any:
    """The model inside torch.compile or DataParallel, so that the file fits a plain one."""
    while True:
        if isinstance(value, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            value = value.module
        elif hasattr(value, "_orig_mod"):
            value = value._orig_mod
        else:
            return value


def _read(folder: Path, name: str) -> Any:
    file = folder / f"{name}.pt"
    if not file.is_file():
        there = ", ".join(sorted(path.name for path in folder.iterdir())) or "nothing"
        raise FileNotFoundError(f"The checkpoint has no {file.name}. It has: {there}.")
    return torch.load(file, map_location="cpu", weights_only=True)


def _without_numpy(state: Any) -> Any:
    """A searcher's learning rate is often a NumPy number, which weights_only=True refuses."""
    if isinstance(state, numpy.generic):
        return state.item()
    if type(state) is dict:
        return {key: _without_numpy(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_without_numpy, state))
    return state


def _random_state() -> dict[str, Any]:
    kind, keys, *rest = numpy.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, numpy.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def _set_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, device_state in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(device_state, device)
