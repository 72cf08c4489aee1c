"""Storing the folders that a killed process has left on its node.

The driver does this for a trial, and a trial for its workers of Ray Train. A short task on the
node does the writing.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tune_policies.core.messages import NodeFolder
from tune_policies.ray_compat.worker import Slot
from tune_policies.worker import staging
from tune_policies.worker.write_queue import Copy, Lost


class LeftCopy(Copy):
    """A held checkpoint whose process has died. Under Ray Train it has a folder for each rank."""

    def __init__(self, hold_id: str, slot: Slot, folders: Sequence[NodeFolder]) -> None:
        super().__init__(hold_id, slot.path)
        self._slot, self._folders = slot, folders
        # The driver then knows that a part of it may be on storage, even if it is dropped.
        self.problem = "its process died"

    def write(self) -> None:
        if not self._folders:
            raise Lost("it was a snapshot in the memory of a process that died")
        for place in self._folders:
            _on_node(place, _write, self._slot)

    def discard(self) -> None:
        self._on_each_node(staging.remove)

    def keep(self) -> str | None:
        kept, self._folders = self._on_each_node(staging.keep), ()
        return " and ".join(kept) or None

    def _on_each_node(self, action: Callable[[Path], Any]) -> list[Any]:
        answers = []
        for place in self._folders:
            with suppress(Lost):
                answers.append(_on_node(place, action))
        return answers


def _write(folder: Path, slot: Slot) -> None:
    if not folder.is_dir():
        raise Lost(f"its process died, and its copy in {folder} is gone")
    slot.fill(folder, move=True)


def _on_node(place: NodeFolder, action: Callable[..., Any], *arguments: Any) -> Any:
    node = NodeAffinitySchedulingStrategy(place.node, soft=False)
    task = ray.remote(action).options(num_cpus=0, scheduling_strategy=node)
    try:
        return ray.get(task.remote(Path(place.folder), *arguments))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise Lost("the node that held it is gone") from error
