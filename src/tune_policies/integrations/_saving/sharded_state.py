"""A state with sharded tensors, as FSDP2 has them, in the format of `torch.distributed.checkpoint`.

`<name>.sharded/` holds each rank's shards, and `rest.pt` with all else, where a shard's place is
taken by None. It loads with any number of ranks, and in a single process.
"""

import pickle
import re
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from tune_policies.integrations._saving import torch_files
from tune_policies.integrations._saving.torch_files import Place

SUFFIX = ".sharded"
# By module, the plain records that a `.metadata` file is made of.
_METADATA_NAMES = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": """BytesStorageMetadata ChunkStorageMetadata Metadata
        MetadataIndex StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING""",
}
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
        state = torch_files.replaced(state, place, lambda _: None)
    return state, shards


def write(folder: Path, name: str, shards: Mapping[Place, Any]) -> None:
    """Write the shards. Every rank must call this."""
    from torch.distributed.checkpoint.state_dict_saver import save

    save({repr(at): one for at, one in shards.items()}, checkpoint_id=folder / f"{name}{SUFFIX}")


def serialize(name: str, shards: Mapping[Place, Any]) -> Callable[[Path], None]:
    """Like `write`, but into memory, since the ranks must plan it together.

    Returns a function that writes the files later.
    """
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
    torch_files.write(home, "rest", {"state": rest, "places": places})


def read(home: Path, like: Callable[[Place], Any] = lambda place: None) -> Any:
    """Read a state.

    A tensor is sharded like the one that `like` gives for its place, and is otherwise whole.
    """
    rest = torch_files.read(home, "rest")
    tensors = _load(home, _metadata(home), {repr(place): like(place) for place in rest["places"]})
    state = rest["state"]
    for place in rest["places"]:
        state = torch_files.replaced(state, place, lambda _, at=place: tensors[repr(at)])  # type: ignore[misc]
    return state


def read_lightning(home: Path) -> dict[str, Any]:
    """The module's whole weights, from a folder that a sharded strategy of Lightning's wrote."""
    metadata = _metadata(home)
    names = {
        key: name
        for key, item in metadata.state_dict_metadata.items()
        for part, _, name in [key.partition(".")]
        if part in ("state_dict", "model") and hasattr(item, "size")
    }
    return {names[key]: one for key, one in _load(home, metadata, dict.fromkeys(names)).items()}


def _load(home: Path, metadata: Any, like: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors under the keys of `like`. Each is whole, unless its value there is sharded."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata
    from torch.distributed.checkpoint.state_dict_loader import load

    class Reader(FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    def empty(key: str, live: Any) -> torch.Tensor:
        stored = metadata.state_dict_metadata[key]
        if type(stored) is not TensorStorageMetadata:  # PyTorch would unpickle any other item.
            raise pickle.UnpicklingError(f"The item {key} of a sharded checkpoint is not a tensor.")
        if is_shard(live) and live.shape == stored.size:
            return torch.empty_like(live, dtype=stored.properties.dtype)
        return torch.empty(stored.size, dtype=stored.properties.dtype)

    tensors = {key: empty(key, live) for key, live in like.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # Each rank reads by itself.
        load(tensors, storage_reader=Reader(home), no_dist=True)
    return tensors


def _metadata(home: Path) -> Any:
    """Read `.metadata` safely.

    PyTorch opens whatever path an item names, so the paths are checked here.
    """
    with open(home / ".metadata", "rb") as file:
        metadata = _MetadataOnly(file).load()
    for place in metadata.storage_data.values():
        if not re.fullmatch(r"\w[\w.-]*", name := place.relative_path):
            raise pickle.UnpicklingError(f"A sharded checkpoint names {name!r}, outside itself.")
    return metadata


class _MetadataOnly(pickle.Unpickler):
    """Unpickles only the records of a `.metadata` file.

    PyTorch's own reader would run any code in it.
    """

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # It says where the checkpoint was written.
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _METADATA_NAMES.get(module, "").split():
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"A sharded checkpoint's metadata names {module}.{name}.")
