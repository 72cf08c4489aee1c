"""Leaving a model's frozen weights out of its checkpoint, and checking them when it is loaded.

The saved state is an ordinary state dict with fewer keys. Its `_metadata`, which PyTorch saves with
any state dict, has a fingerprint of each tensor that was left out.
"""

from collections import OrderedDict
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from tune_policies.errors import needs_extra
from tune_policies.integrations import _modules, _sharded, _torch_files

_LEFT_OUT = "tune_policies_left_out"
_CHUNK = 1 << 24  # So many bytes of a tensor on a GPU are handled at a time.


class WithoutFrozen:
    """A model's `state_dict()` and `load_state_dict()`, less its frozen weights."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        # For each parameter: its fingerprint now, and by device type the checksum of those values.
        self._base: dict[str, tuple[str, dict[str, list[int]]]] = {}
        state = _modules.state_of(model)
        for key in self._parameters():
            if _can_be_read(tensor := state.get(key)):
                sums = {} if tensor.is_cpu else {tensor.device.type: _checksum(tensor)}
                self._base[key] = fingerprint(tensor), sums

    def __repr__(self) -> str:
        return f"without_frozen(<{type(self.model).__name__}>)"

    def state_dict(self) -> dict[str, Any]:
        state: Any = _modules.state_of(self.model)
        left_out = {
            key: self._base[key][0]
            for key, parameter in self._parameters().items()
            if not parameter.requires_grad and self._is_unchanged(key, state.get(key))
        }
        for key in left_out:
            del state[key]
        return with_left_out(state, left_out)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _modules.load_into(self.model, completed(state, self.model))

    def _parameters(self) -> dict[str, torch.nn.Parameter]:
        model = _modules.inner(self.model)
        _sharded.refuse_unhandled("without_frozen's model", model)
        named = dict(model.named_parameters(remove_duplicate=False))
        if any(map(_sharded.is_shard, named.values())):
            raise TypeError(
                "without_frozen does not support FSDP2 (fully_shard), or any other model whose "
                "weights are DTensors. Give State the model itself."
            )
        return {_torch_files.plain_key(key): parameter for key, parameter in named.items()}

    def _is_unchanged(self, key: str, tensor: Any) -> bool:
        """Compare by content, since a change through `.data` leaves no other trace."""
        if key not in self._base or not _can_be_read(tensor):
            return False
        base, sums = self._base[key]
        if tensor.is_cpu:
            return fingerprint(tensor) == base
        # A tensor that has moved to its GPU since it was wrapped is read by the host just once.
        if tensor.device.type not in sums and fingerprint(tensor) == base:
            sums[tensor.device.type] = _checksum(tensor)
        is_alike = base.startswith(_kind(tensor))
        return is_alike and sums.get(tensor.device.type) == _checksum(tensor)


def without_frozen(model: torch.nn.Module) -> WithoutFrozen:
    """For `State`: the model, less each parameter that is frozen and still as it is now.

    Wrap the model as soon as it is built. Its checkpoints then load only into the same base.

    Example:
        state = State(model=without_frozen(model), optimizer=optimizer)
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"without_frozen takes a torch.nn.Module, got {type(model).__name__}.")
    return WithoutFrozen(model)


def unwrapped(value: Any) -> Any:
    return value.model if isinstance(value, WithoutFrozen) else value


def left_out_of(state: Any) -> dict[str, str]:
    """The fingerprint of each tensor that a saved state lacks, by its key."""
    return dict((getattr(state, "_metadata", None) or {}).get(_LEFT_OUT, {}))


def with_left_out(state: Mapping[str, Any], left_out: Mapping[str, str]) -> dict[str, Any]:
    marked: Any = OrderedDict(state)
    marked._metadata = {**(getattr(state, "_metadata", None) or {}), _LEFT_OUT: dict(left_out)}
    return marked  # type: ignore[no-any-return]


def completed(state: Any, model: Any) -> Any:
    """Add the model's own tensors for those that were left out, once all are known to be equal."""
    if not (left_out := left_out_of(state)):
        return state
    own = _modules.state_of(model)
    for key, expected in left_out.items():
        found = fingerprint(own[key]) if _can_be_read(own.get(key)) else None
        if found is None or (found != expected and is_compared(key)):
            raise ValueError(
                "The checkpoint leaves out its frozen weights, and this model has another base: "
                f"{key!r} {difference(expected, found)}. Build the model from the same pretrained "
                "weights, in the same dtype, and with the same seed if a frozen layer is random."
            )
    whole = with_left_out(state, {})
    whole.update((key, own[key]) for key in left_out)
    return whole


def is_compared(key: str) -> bool:
    """False for the base's own head, which peft keeps unused beside the head that it trains.

    That head is drawn at random each time that the base is built.
    """
    return "original_module" not in key.split(".")


def difference(expected: str, found: str | None) -> str:
    """How a tensor differs from the recorded one, in words that follow its name."""
    if found is None:
        return "is missing, sharded or not yet loaded"
    was, now = (one.rpartition(":")[0] for one in (expected, found))
    return "has other values" if was == now else f"is {now}, and was {was}"


def fingerprint(tensor: torch.Tensor) -> str:
    """The tensor's dtype, its shape and a hash of its values. It is the same on every device."""
    with needs_extra("torch", "without_frozen"):
        import xxhash

    digest = xxhash.xxh3_128()
    for chunk in _chunks(tensor):
        digest.update(chunk.cpu().numpy().data)
    return _kind(tensor) + digest.hexdigest()


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}:"


def _checksum(tensor: torch.Tensor) -> list[int]:
    """Weighted sums of the tensor's bits, worked out on its own device, where xxHash cannot run.

    Each word is multiplied by a random 64-bit number for its place, so a change leaves its sum as
    it was with a chance of about one in 2 ** 48.
    """
    word = torch.int16 if tensor.element_size() > 1 else torch.uint8
    weights = _weights(tensor.device)
    words = (part for chunk in _chunks(tensor) for part in chunk.view(word).split(len(weights)))
    sums = [(part * weights[: len(part)]).sum() for part in words]
    return torch.stack(sums).tolist()


@cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (1 << 20,), generator=generator, device="cpu").to(
        device
    )


def _chunks(tensor: torch.Tensor) -> list[torch.Tensor]:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return list(flat.view(torch.uint8).split(_CHUNK))


def _can_be_read(tensor: Any) -> bool:
    """Whether a tensor's bytes are its whole value. Any other tensor is always saved."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_quantized or tensor.is_meta)
