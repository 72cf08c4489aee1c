"""A module's state under its plain keys, whatever wraps or compiles the module."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from tune_policies.integrations._saving import torch_files


def inner(value: Any) -> Any:
    """The model inside torch.compile or DataParallel, so that the file fits a plain one."""
    while True:
        if isinstance(value, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            value = value.module
        elif hasattr(value, "_orig_mod"):
            value = value._orig_mod
        else:
            return value


def state_of(value: Any) -> Any:
    state = inner(value).state_dict()
    return torch_files.renamed(state) if isinstance(value, torch.nn.Module) else state


def load_into(value: Any, state: Any) -> None:
    """Load a state.

    A module takes the weights whichever parts of it, or of the saved module, are compiled.
    """
    value = inner(value)
    if not isinstance(value, torch.nn.Module):
        value.load_state_dict(state)
        return
    keys = [*dict(value.named_modules()), *value.state_dict()]
    state = torch_files.renamed(state, {torch_files.plain_key(key): key for key in keys})
    # bitsandbytes saves how a 4-bit weight is scaled, but `load_state_dict` refuses those keys.
    scales: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, name in quantization_keys(value, state).items():
        scales[name][key.removeprefix(f"{name}.")] = state.pop(key)
    value.load_state_dict(state)
    for name, saved in scales.items():
        weight: Any = value.get_parameter(name)
        weight.quant_state = type(weight.quant_state).from_dict(saved, device=weight.device)
        value.get_submodule(name.rpartition(".")[0]).quant_state = weight.quant_state


def quantization_keys(model: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, str]:
    """The keys that say how a 4-bit weight is scaled, each with the key of that weight."""
    parameters = model.named_parameters(remove_duplicate=False)
    weights = {name for name, one in parameters if getattr(one, "quant_state", None) is not None}
    owners = (
        {key: key.rpartition("weight.")[0] + "weight" for key in state if "weight." in key}
        if weights
        else {}
    )
    return {key: weight for key, weight in owners.items() if weight in weights}


def memory_of(value: Any) -> object:
    """A value that is equal for two tensors only if they are tied."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    if not is_plain or not value.data_ptr():
        return object()
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj()


def with_ties(state: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Add the keys that a file stores under one name only, because `wanted` has them tied."""
    stored = {memory_of(wanted[key]): state[key] for key in wanted if key in state}
    places = {key: memory_of(wanted[key]) for key in wanted if key not in state}
    whole: dict[str, Any] = torch_files.renamed(state)
    whole.update((key, stored[place]) for key, place in places.items() if place in stored)
    return whole
