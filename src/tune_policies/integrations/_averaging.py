"""The mean of several checkpoints' weights."""

import copy
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from tune_policies.integrations import _torch_files
from tune_policies.reader.saved import SavedCheckpoint
from tune_policies.rules.scores import merit


def average(checkpoints: Iterable[SavedCheckpoint], *, name: str = "model") -> dict[str, Any]:
    """The mean of each checkpoint's `<name>.pt`, for `load_state_dict`. It reads one at a time.

    Each tensor keeps its dtype. Integers, such as batch norm's count, come from the best.

    Example:
        model.load_state_dict(average(ranking(results)[:3]))
    """
    ordered = sorted(checkpoints, key=lambda saved: -merit(saved.score, saved.mode))
    if not ordered:
        raise ValueError(
            "average: give at least one checkpoint, as in average(ranking(source)[:3])."
        )
    sums = _Sums()
    for saved in ordered:
        with tempfile.TemporaryDirectory(prefix="tune-policies-") as folder:
            sums.add(
                saved, _torch_files.read(saved.download(Path(folder, "files")), name, mmap=True)
            )
    return sums.mean(len(ordered))


class _Sums:
    def __init__(self) -> None:
        self._state: dict[str, Any] = {}
        self._dtypes: dict[str, torch.dtype] = {}  # Of the tensors that are summed.
        self._tied: dict[str, str] = {}
        self._first: SavedCheckpoint | None = None

    def add(self, saved: SavedCheckpoint, state: dict[str, Any]) -> None:
        if self._first is None:
            self._first = saved
            return self._begin(state)
        if odd := sorted(state.keys() ^ self._state.keys()):
            raise ValueError(
                f"average: only one of {self._first.path} and {saved.path} has {odd[0]!r}."
            )
        for key, value in state.items():
            shape, expected = (tuple(getattr(v, "shape", ())) for v in (value, self._state[key]))
            if shape != expected:
                raise ValueError(
                    f"average: {key!r} has the shape {expected} in {self._first.path}, and {shape} "
                    f"in {saved.path}. Average checkpoints of one architecture."
                )
            if key in self._dtypes:
                self._state[key] += value
        return None

    def mean(self, count: int) -> dict[str, Any]:
        for key in self._state:
            if key in self._dtypes:
                self._state[key] = self._state[key].div_(count).to(self._dtypes[key])
            elif key in self._tied:
                self._state[key] = self._state[self._tied[key]]
        return self._state

    def _begin(self, state: dict[str, Any]) -> None:
        self._state, names = copy.copy(state), dict[object, str]()
        for key, value in state.items():
            if not (torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())):
                self._state[key] = copy.deepcopy(value)
            elif (
                first := names.setdefault((value.data_ptr(), value.shape, value.stride()), key)
            ) != key:
                self._tied[key], self._state[key] = first, torch.empty(value.shape, device="meta")
            else:
                self._dtypes[key] = value.dtype
                self._state[key] = value.detach().to(
                    torch.promote_types(value.dtype, torch.float32), copy=True
                )
