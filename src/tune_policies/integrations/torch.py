"""Saving, resuming and loading PyTorch objects, for classes and functions alike."""

import os
import pickle
import random
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tune_policies.errors import needs_extra
from tune_policies.in_trial.capture import spill
from tune_policies.reader.saved import SavedCheckpoint
from tune_policies.results import Source, best

with needs_extra("torch", "tune_policies.integrations.torch"):
    import numpy
    import torch

    from tune_policies.integrations import _torch_files
    from tune_policies.integrations._averaging import average
    from tune_policies.integrations._buffers import Copy

__all__ = ["State", "average", "load_best"]

_RANDOM = "random"


class State:
    """Named objects with a `state_dict()`, and the random generators, as one checkpoint.

    Each goes to `<name>.pt`, and all of it loads with `weights_only=True`.

    Example:
        state = State(model=model, optimizer=optimizer)
        for epoch in range(state.resume(), epochs):
            ...
            report({"accuracy": accuracy}, snapshot=state.snapshot)

    In a class Trainable, call `save` from `save_checkpoint`, `load` from `load_checkpoint` and
    `snapshot` from `snapshot_checkpoint`.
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
        _write_all({**self._states(), _RANDOM: _random_state()}, folder)

    def snapshot(self) -> Callable[[Any], object]:
        """Copy the state now. Returns a function that writes that copy into a folder.

        The copy is in CPU memory, which is used again once the function is dropped. If it would
        not fit there, it is written to the node's disk at once.
        """
        try:
            copy = Copy(self._states())
        except (MemoryError, AttributeError, pickle.PicklingError):  # As a defaultdict's lambda.
            return spill(self.save)
        chance = _random_state()
        return lambda folder: _write_all({**copy.state, _RANDOM: chance}, folder)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Restore every object. An optimizer gets its saved learning rate back too."""
        for name, value in self._objects.items():
            state = _torch_files.read(Path(folder), name)
            if isinstance(value, torch.Generator):
                value.set_state(state)
            else:
                _load_into(value, state)
        _set_random_state(_torch_files.read(Path(folder), _RANDOM))

    def resume(self) -> int:
        """In a function: load Tune's checkpoint, if any. Returns how many reports lie behind it."""
        from ray import tune

        from tune_policies.ray_compat import worker

        checkpoint = tune.get_checkpoint() if worker.in_function_trainable() else None
        if checkpoint is None:
            return 0
        with checkpoint.as_directory() as folder:
            self.load(folder)
        return worker.trial_progress()[0]

    def _states(self) -> dict[str, Any]:
        return {name: _state_of(value) for name, value in self._objects.items()}


def load_best(
    source: "Source | SavedCheckpoint",
    model: torch.nn.Module,
    *,
    name: str = "model",
    metric: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> SavedCheckpoint:
    """Load the best checkpoint's `<name>.pt` into `model`, on whichever device the model is.

    Given a `SavedCheckpoint`, such as `ranking(source)[1]`, it loads that one. The files are
    checked first. Returns the checkpoint that was loaded.
    """
    if not isinstance(source, SavedCheckpoint):
        source = best(source, metric=metric, storage_options=storage_options)
    with tempfile.TemporaryDirectory(prefix="tune-policies-") as folder:
        _load_into(model, _torch_files.read(source.download(Path(folder, "files")), name))
    return source


def _write_all(states: Mapping[str, Any], folder: str | os.PathLike[str]) -> None:
    for name, state in states.items():
        _torch_files.write(Path(folder), name, state)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    state = _inner(value).state_dict()
    return _torch_files.renamed(state) if isinstance(value, torch.nn.Module) else state


def _load_into(value: Any, state: Any) -> None:
    """A module takes the weights whichever of its parts, or of the saved one's, are compiled."""
    value = _inner(value)
    if isinstance(value, torch.nn.Module):
        keys = [*dict(value.named_modules()), *value.state_dict()]
        state = _torch_files.renamed(state, {_torch_files.plain_key(key): key for key in keys})
    value.load_state_dict(state)


def _inner(value: Any) -> Any:
    """The model inside torch.compile or DataParallel, so that the file fits a plain one."""
    while True:
        if isinstance(value, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            value = value.module
        elif hasattr(value, "_orig_mod"):
            value = value._orig_mod
        else:
            return value


def _random_state() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": _as_lists(numpy.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, numpy.ndarray) else state


def _set_random_state(state: Mapping[str, Any]) -> None:
    saved = state["numpy"]  # The first two releases stored a tuple, of the default generator.
    kind = saved["bit_generator"] if isinstance(saved, dict) else saved[0]
    if kind != numpy.random.get_state(legacy=False)["bit_generator"]:
        numpy.random.set_bit_generator(getattr(numpy.random, kind)())  # type: ignore[attr-defined]
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, device_state in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(device_state, device)
