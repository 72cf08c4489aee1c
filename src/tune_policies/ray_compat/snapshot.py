"""Tune's snapshot of an experiment: the one place that pairs a class's checkpoints and results."""

import json
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tune_policies.errors import StorageError
from tune_policies.ray_compat.safe_pickle import Pickled
from tune_policies.records import layout
from tune_policies.stores.store import Item, Store
from tune_policies.text import cause

# Tune writes a snapshot every ten seconds, or more rarely if that is slow.
QUIET_S = 300


@dataclass(frozen=True)
class SnapshotTrial:
    trial_id: str
    ended: bool
    latest: str | None  # What it would resume from.
    results: Mapping[str, Mapping[str, Any]]  # By the path of their checkpoints.


def is_snapshot(name: str) -> bool:
    return name.startswith("experiment_state-") and name.endswith(".json")


def snapshots(store: Store) -> list[Item]:
    """Oldest first. Each start or restore of Tune begins a new one."""
    return sorted(item for item in store.children() if is_snapshot(item.name))


def may_be_running(store: Store) -> bool:
    found = snapshots(store)
    return not found or any(time.time() - (i.modified or time.time()) < QUIET_S for i in found)


def read(store: Store, name: str) -> dict[str, SnapshotTrial]:
    """The trials that have a folder, by its name."""
    trials = {}
    try:
        for trial_json, run_json in _load(store, name)["trial_data"]:
            trial, manager = json.loads(trial_json), _manager(json.loads(run_json)).value
            latest = manager._latest_checkpoint_result
            if folder := trial["relative_logdir"]:
                trials[folder] = SnapshotTrial(
                    trial_id=trial["trial_id"],
                    ended=trial["status"] == "TERMINATED",
                    latest=latest and _path(latest),
                    results={_path(one): one.metrics for one in manager._checkpoint_results},
                )
    except OSError:
        raise
    except Exception as error:
        raise StorageError(f"Cannot read {store.url(name)}: {cause(error)}.") from None
    return trials


def strike_out(store: Store, paths: Collection[str]) -> None:
    """Take checkpoints out of the newest snapshot, so that Tune's results do not name them."""
    for item in snapshots(store)[-1:]:
        state = _load(store, item.name)
        for trial in state["trial_data"]:
            run = json.loads(trial[1])
            manager = _manager(run)
            before, latest = (
                manager.value._checkpoint_results,
                manager.value._latest_checkpoint_result,
            )
            after = [result for result in before if _path(result) not in paths]
            if latest is not None and _path(latest) in paths:
                latest = max(after, key=_path, default=None)
            elif len(after) == len(before):
                continue
            changes = {"_checkpoint_results": after, "_latest_checkpoint_result": latest}
            run["checkpoint_manager"]["value"] = manager.with_attributes(changes).hex()
            trial[1] = json.dumps(run)
        store.write(item.name, json.dumps(state).encode())


def _load(store: Store, name: str) -> Any:
    for pause in (0.1, 0.5):
        try:
            return json.loads(store.read(name))
        except ValueError:  # Tune overwrites it in place, and may be doing so now.
            time.sleep(pause)
    return json.loads(store.read(name))


def _manager(run: Mapping[str, Any]) -> Pickled:
    return Pickled(bytes.fromhex(run["checkpoint_manager"]["value"]))


def _path(result: Any) -> str:
    # The last two parts, since the experiment may have been moved.
    *_, folder, name = result.checkpoint.path.replace("\\", "/").rstrip("/").split("/")
    return layout.join(folder, name)
