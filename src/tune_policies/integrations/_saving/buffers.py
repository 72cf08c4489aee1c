"""Copying a PyTorch state into reused memory, since fresh pages cost more than the copy."""

import io
import pickle
import threading
import weakref
from collections import defaultdict
from typing import Any

import numpy
import torch

# A new copy may take at most this share of the free memory.
_SHARE_OF_FREE = 0.5
_SMALL = 16_000_000
# From this size NumPy, unlike PyTorch, asks Linux for huge pages, which fill twice as fast.
_HUGE_PAGES_FROM = 4 * 2**20

_Kind = tuple[int, bool]  # A size in bytes, and whether it is pinned.

_lock = threading.RLock()
_free: dict[_Kind, list[torch.Tensor]] = defaultdict(list)  # Shared by a reused actor's trials.


class Copy:
    """A deep copy whose tensors are on the CPU. Raises `MemoryError` if it would not fit.

    It goes through pickle as `torch.save` does, so it copies whatever that can save, and tensors
    that share a storage share one in the copy. `state` is valid for as long as this object lives.
    """

    # A buffer that is made in inference mode cannot be written outside that mode.
    @torch.inference_mode(False)
    def __init__(self, state: Any) -> None:
        pickled = io.BytesIO()
        splitter = _Splitter(pickled, protocol=5)
        splitter.storages = {}
        splitter.dump(state)
        sources = [_as_bytes(storage) for storage in splitter.storages.values()]
        kinds = [(source.numel(), source.is_cuda) for source in sources]
        buffers = _take(kinds)
        weakref.finalize(self, _give_back, kinds, buffers)
        for buffer, source in zip(buffers, sources, strict=True):
            if source.is_cpu and torch.get_num_threads() == 1:
                buffer.numpy()[:] = source.numpy()  # On one thread this is twice as fast.
            else:
                buffer.copy_(source, non_blocking=source.is_cuda)
        for device in {source.device for source in sources if source.is_cuda}:
            torch.cuda.synchronize(device)
        pickled.seek(0)
        joiner = _Joiner(pickled)
        joiner.buffers = dict(zip(splitter.storages, buffers, strict=True))
        self.state = joiner.load()


class _Splitter(pickle.Pickler):
    """Pickles a state without its tensors' storages, which it collects instead."""

    storages: dict[int, torch.UntypedStorage]

    def persistent_id(self, value: Any) -> tuple[int, str] | None:
        if not isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            return None
        storage: Any = getattr(value, "_untyped_storage", value)
        self.storages[storage._cdata] = storage
        return storage._cdata, str(getattr(value, "dtype", torch.uint8)).removeprefix("torch.")


class _Joiner(pickle.Unpickler):
    """Unpickles that state with the copied buffers as its storages."""

    buffers: dict[int, torch.Tensor]

    def persistent_load(self, id: tuple[int, str]) -> torch.TypedStorage:
        storage, dtype = self.buffers[id[0]].untyped_storage(), getattr(torch, id[1])
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _cost(size: int, pinned: bool) -> int:
    """PyTorch rounds a pinned block up to a power of two."""
    return 1 << (size - 1).bit_length() if pinned and size else size


def require_room(size: int) -> None:
    if size > _SMALL:
        from tune_policies.worker.memory import free_memory

        if size > _SHARE_OF_FREE * free_memory():
            raise MemoryError


def _take(kinds: list[_Kind]) -> list[torch.Tensor]:
    with _lock:
        found = [_free[kind].pop() if _free[kind] else None for kind in kinds]
        missing = sum(
            _cost(*kind) for kind, buffer in zip(kinds, found, strict=True) if buffer is None
        )
        if missing > _SMALL:
            _free.clear()  # The free buffers that are left were made for another model.
        for kind in _free.keys() - set(kinds):
            del _free[kind]
    require_room(missing)
    try:
        return [
            _allocate(*kind) if buffer is None else buffer
            for kind, buffer in zip(kinds, found, strict=True)
        ]
    except RuntimeError as error:  # PyTorch's allocators raise this when memory runs out.
        raise MemoryError from error


def _allocate(size: int, pinned: bool) -> torch.Tensor:
    if pinned or size < _HUGE_PAGES_FROM:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    return torch.from_numpy(numpy.empty(size, numpy.uint8))


def _give_back(kinds: list[_Kind], buffers: list[torch.Tensor]) -> None:
    with _lock:
        for kind, buffer in zip(kinds, buffers, strict=True):
            _free[kind].append(buffer)
