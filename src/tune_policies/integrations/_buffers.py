"""Copying a PyTorch state into reused memory, since fresh pages cost more than the copy."""

import copy
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# A new copy may take at most this share of the free memory.
_SHARE_OF_FREE = 0.5
_SMALL = 16_000_000

_Kind = tuple[int, bool]  # A size in bytes, and whether it is pinned.

_lock = threading.RLock()
_free: dict[_Kind, list[torch.Tensor]] = defaultdict(list)  # Shared by a reused actor's trials.


class Copy:
    """A deep copy whose tensors are on the CPU. Raises `MemoryError` if it would not fit.

    Tensors that share a storage, as tied weights do, share one in the copy. `state` is valid for
    as long as this object lives.
    """

    def __init__(self, state: Any) -> None:
        tensors = [(tensor, _key(tensor)) for tensor in _tensors(state) if _is_plain(tensor)]
        sources = {key: _as_bytes(tensor) for tensor, key in tensors}
        kinds = [(source.numel(), source.is_cuda) for source in sources.values()]
        buffers = _take(kinds)
        weakref.finalize(self, _give_back, kinds, buffers)
        for buffer, source in zip(buffers, sources.values(), strict=True):
            if source.is_cpu and torch.get_num_threads() == 1:
                buffer.numpy()[:] = source.numpy()  # On one thread this is twice as fast.
            else:
                buffer.copy_(source, non_blocking=source.is_cuda)
        for device in {source.device for source in sources.values() if source.is_cuda}:
            torch.cuda.synchronize(device)
        storages = {key: b.untyped_storage() for key, b in zip(sources, buffers, strict=True)}
        copied = {
            id(t): torch.empty(0, dtype=t.dtype, device="cpu").set_(
                storages[key], t.storage_offset(), t.shape, t.stride()
            )
            for t, key in tensors
        }
        self.state = copy.deepcopy(state, copied)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(inner)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (
            tensor.is_quantized
            or tensor.is_meta
            or tensor.is_nested
            or tensor.is_conj()
            or tensor.is_neg()
        )
        and tensor.numel() > 0
    )


def _key(tensor: torch.Tensor) -> tuple[torch.device, int, int]:
    return tensor.device, tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _take(kinds: list[_Kind]) -> list[torch.Tensor]:
    with _lock:
        found = [_free[kind].pop() if _free[kind] else None for kind in kinds]
        missing = sum(
            size for (size, _), buffer in zip(kinds, found, strict=True) if buffer is None
        )
        if missing > _SMALL:
            _free.clear()  # What is left fits another model.
        for kind in _free.keys() - set(kinds):
            del _free[kind]
    if missing > _SMALL:
        from tune_policies.ray_compat.worker import free_memory

        if missing > _SHARE_OF_FREE * free_memory():
            raise MemoryError
    try:
        return [
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            if buffer is None
            else buffer
            for (size, pinned), buffer in zip(kinds, found, strict=True)
        ]
    except RuntimeError as error:  # How PyTorch's allocators refuse.
        raise MemoryError from error


def _give_back(kinds: list[_Kind], buffers: list[torch.Tensor]) -> None:
    with _lock:
        for kind, buffer in zip(kinds, buffers, strict=True):
            _free[kind].append(buffer)
