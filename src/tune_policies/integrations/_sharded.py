"""A state with sharded tensors, as FSDP2 has them, in the format of `torch.distributed.checkpoint`.

`<name>.sharded/` holds each rank's shards, and `rest.pt` with all else, where a shard's place is
taken by None. It loads with any number of ranks, and in a single process.
"""

import pickle
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tune_policies.integrations import _torch_files
from tune_policies.integrations._torch_files import Place

SUFFIX = ".sharded"
_UNHANDLED = (
    "ShardedTensor",
    "FullyShardedDataParallel",
    "ZeroRedundancyOptimizer",
    "FlatParameter",
)


def is_shard(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def leaves(state: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(state, Mapping | list | tuple):
        for key, inner in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from leaves(inner, (*place, key))
    else:
        yield place, state


def refuse_unhandled(name: str, value: object) -> None:
    inner = value.modules() if isinstance(value, torch.nn.Module) else [value]
    for kind in (type(one).__name__ for one in inner):
        if kind in _UNHANDLED:
            raise TypeError(
                f"State: {name} is sharded as a {kind}, whose shards it cannot join. Use "
                "torch.distributed.fsdp.fully_shard, or save with torch.distributed.checkpoint."
            )


def split(name: str, state: Any) -> tuple[Any, dict[Place, Any]]:
    """The state with None for each shard, and the shards."""
    shards = {}
    for place, leaf in leaves(state):
        refuse_unhandled(name, leaf)
        if is_shard(leaf):
            shards[place] = leaf
    for place in shards:
        state = _torch_files.replaced(state, place, lambda _: None)
    return state, shards


def write(folder: Path, name: str, shards: Mapping[Place, Any]) -> None:
    """Every rank must call it."""
    from torch.distributed.checkpoint.state_dict_saver import save

    save({repr(at): one for at, one in shards.items()}, checkpoint_id=folder / f"{name}{SUFFIX}")


def serialize(name: str, shards: Mapping[Place, Any]) -> Callable[[Path], None]:
    """`write` into memory now, since the ranks must plan it together. Returns the later write."""
    from fsspec import filesystem
    from torch.distributed.checkpoint.state_dict_saver import save

    memory, root = filesystem("memory"), f"/tune-policies-{secrets.token_hex(8)}"
    save({repr(at): one for at, one in shards.items()}, checkpoint_id=f"memory://{root}")
    files = {Path(path).name: memory.store[path] for path in memory.find(root)}
    memory.rm(root, recursive=True)

    def write_out(folder: Path) -> None:
        (home := folder / f"{name}{SUFFIX}").mkdir(exist_ok=True)
        for file, content in files.items():
            (home / file).write_bytes(content.getbuffer())

    return write_out


def write_rest(folder: Path, name: str, rest: Any, places: list[Place]) -> None:
    (home := folder / f"{name}{SUFFIX}").mkdir(exist_ok=True)
    _torch_files.write(home, "rest", {"state": rest, "places": places})


def read(home: Path, like: Callable[[Place], Any] = lambda place: None) -> Any:
    """A tensor is sharded as `like` gives one for its place, and is otherwise whole."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    with open(home / ".metadata", "rb") as file:
        metadata = _MetadataOnly(file).load()

    class Reader(FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    def empty(place: Place) -> torch.Tensor:
        stored, live = metadata.state_dict_metadata[repr(place)], like(place)
        if is_shard(live) and live.shape == stored.size:
            return torch.empty_like(live, dtype=stored.properties.dtype)
        return torch.empty(stored.size, dtype=stored.properties.dtype)

    rest = _torch_files.read(home, "rest")
    tensors, state = {repr(place): empty(place) for place in rest["places"]}, rest["state"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # Each rank reads by itself.
        load(tensors, storage_reader=Reader(home), no_dist=True)
    for place in rest["places"]:
        state = _torch_files.replaced(state, place, lambda _, at=place: tensors[repr(at)])  # type: ignore[misc]
    return state


class _MetadataOnly(pickle.Unpickler):
    """PyTorch would unpickle anything here, which `weights_only` is there to prevent."""

    def find_class(self, module: str, name: str) -> Any:
        is_record = (
            module.startswith(("torch.distributed.checkpoint", "pathlib")) and "." not in name
        )
        found = (
            super().find_class(module, name) if is_record or module.startswith("torch") else None
        )
        is_class = is_record and isinstance(found, type) and found.__module__.startswith(module)
        if (
            is_class
            or isinstance(found, torch.dtype)
            or found is torch.Size
            or name == "_get_layout"
        ):
            return found
        raise pickle.UnpicklingError(f"A sharded checkpoint's metadata names {module}.{name}.")
