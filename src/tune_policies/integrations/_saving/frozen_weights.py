"""Leaving a model's frozen weights out of its checkpoint, and checking them when it is loaded.

The saved state is an ordinary state dict with fewer keys. Its `_metadata`, which PyTorch saves with
any state dict, has a fingerprint of each tensor that was left out.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tune_policies.errors import needs_extra
from tune_policies.integrations._saving import modules, sharded_state, torch_files

_LEFT_OUT = "tune_policies_left_out"
_CHUNK = 1 << 24  # So many bytes of a tensor on a GPU are handled at a time.

# For each tensor: its fingerprint when it was wrapped, and by device type the checksum of that.
_Base = dict[str, tuple[str, dict[str, list[int]]]]
_as_built: WeakKeyDictionary[torch.nn.Module, _Base] = WeakKeyDictionary()


class WithoutFrozen:
    """A model's `state_dict()` and `load_state_dict()`, less its frozen weights."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self._base: _Base = {}
        _as_built.setdefault(modules.inner(model), self._base)
        state = modules.state_of(model)
        for key in self._parameters(state):
            if _can_be_read(tensor := state.get(key)):
                sums = {} if tensor.is_cpu else {tensor.device.type: _checksum(tensor)}
                self._base[key] = fingerprint(tensor), sums

    def __repr__(self) -> str:
        return f"without_frozen(<{type(self.model).__name__}>)"

    def state_dict(self) -> dict[str, Any]:
        state: Any = modules.state_of(self.model)
        left_out = {
            key: self._base[key][0]
            for key, parameter in self._parameters(state).items()
            if not parameter.requires_grad and self._is_unchanged(key, state.get(key))
        }
        for key in left_out:
            del state[key]
        return with_left_out(state, left_out)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        modules.load_into(self.model, completed(state, self.model))

    def _parameters(self, state: Mapping[str, Any]) -> dict[str, torch.nn.Parameter]:
        """The parameter to which each key belongs. A 4-bit weight has several keys."""
        model = modules.inner(self.model)
        sharded_state.refuse_unhandled("without_frozen's model", model)
        named = dict(model.named_parameters(remove_duplicate=False))
        if any(map(sharded_state.is_shard, named.values())):
            raise TypeError(
                "without_frozen does not support FSDP2 (fully_shard), or any other model whose "
                "weights are DTensors. Give State the model itself."
            )
        named = {torch_files.plain_key(key): parameter for key, parameter in named.items()}
        scales = modules.quantization_keys(model, state)
        return named | {key: named[weight] for key, weight in scales.items()}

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
    require_base(left_out, state, model)
    own, whole = modules.state_of(model), with_left_out(state, {})
    whole.update((key, own[key]) for key in left_out)
    return whole


def require_base(left_out: Mapping[str, str], state: Mapping[str, Any], model: Any) -> None:
    """Refuse a model that lacks the values which a checkpoint has left out."""
    own, as_built = modules.state_of(model), _as_built.get(modules.inner(model), {})
    for key, expected in left_out.items():
        found = fingerprint(own[key]) if _can_be_read(own.get(key)) else None
        if found == expected or (found is not None and is_unused_head(key, [*state, *left_out])):
            continue
        if key in as_built and as_built[key][0] == expected:
            raise ValueError(
                f"The checkpoint leaves out {key!r}, which was frozen when it was saved. That "
                "layer has been trained or changed since, so this model no longer has the old "
                "values. A freshly built model will load the checkpoint."
            )
        raise ValueError(
            "The checkpoint leaves out its frozen weights, and this model has another base: "
            f"{key!r} {difference(expected, found)}. Build the model from the same pretrained "
            "weights, in the same dtype, and with the same seed if a frozen layer is random."
        )


def is_unused_head(key: str, keys: Iterable[str]) -> bool:
    """Whether this is the base's own head, which peft keeps unused beside the copy that it trains.

    That head is drawn at random each time that the base is built. `keys` are the whole model's.
    """
    wrapper, found, _ = f".{key}".partition(".original_module.")
    return bool(found) and any(f".{one}".startswith(f"{wrapper}.modules_to_save.") for one in keys)


def fingerprints(state: Mapping[str, Any]) -> dict[str, str]:
    return {key: fingerprint(value) for key, value in state.items() if _can_be_read(value)}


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
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous with any stride, and `view` needs a stride of 1.
    flat = flat.as_strided((flat.numel(),), (1,))
    return list(flat.view(torch.uint8).split(_CHUNK))


def _can_be_read(tensor: Any) -> bool:
    """Whether a tensor's bytes are its whole value. Any other tensor is always saved."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_quantized or tensor.is_meta)
