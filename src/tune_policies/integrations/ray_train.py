"""`run_config()`, which joins a run of Ray Train V2 to the trial of Tune that starts it."""

from functools import partial
from typing import Any

import ray

from tune_policies.api.reporting import without_tensors
from tune_policies.errors import needs_extra
from tune_policies.ray_compat import train, worker
from tune_policies.worker.train import relay
from tune_policies.worker.train.link import Link

with needs_extra("train", "tune_policies.integrations.ray_train"):
    from ray.train.v2.api.callback import UserCallback
    from ray.train.v2.api.config import RunConfig

__all__ = ["run_config"]

_NO_LIMIT = (
    "Train keeps every checkpoint in its own folder, which no policy deletes from. Give Train's "
    "CheckpointConfig num_to_keep=1, or leave checkpoint_config out."
)
_OLD_RAY = (
    "Before Ray 2.61, Train's workers cannot be joined to their trial. They write every "
    "checkpoint, and the wanted ones are copied to the trial. Upgrade Ray to skip the other writes."
)
_VALIDATION = (
    "With ray.train.report(validation=...), Train tells no callback the score that comes later, so "
    "a checkpoint is ranked only by the metrics that are reported with it. Score it in the "
    "training loop instead."
)


def run_config(**arguments: Any) -> RunConfig:
    """Train's `RunConfig`, joined to this trial. Call it inside the function that Tune runs.

    The workers then write each wanted checkpoint straight into the trial's folder, and resume from
    there. They report with `tune_policies.report`, or with `ray.train.report` as before. Before Ray
    2.61 they write every checkpoint to Train's folder, and the wanted ones are copied.

    Example:
        TorchTrainer(loop, scaling_config=scaling, run_config=ray_train.run_config()).fit()
    """
    train.require_v2()
    given = list(arguments.pop("callbacks", None) or ())
    # Ray's own callback would report each result a second time.
    own = [one for one in given if type(one).__name__ != "TuneReportCallback"]
    link = Link("run_config()")
    if not arguments.get("storage_path"):
        arguments["storage_path"], arguments["storage_filesystem"] = worker.trial_place()
    arguments["name"] = arguments.get("name") or f"train-{ray.tune.get_context().get_trial_id()}"
    arguments.setdefault("checkpoint_config", ray.train.CheckpointConfig(num_to_keep=1))
    if not train.can_join_workers():
        return RunConfig(**arguments, callbacks=[_Copying(link.relay, is_joined=False), *own])

    from tune_policies.worker.train.rank import join

    hooks = train.hooks(
        started=partial(relay.ask, link.relay, "started"),
        ending=partial(relay.ask, link.relay, "ending"),
        in_worker=partial(join, link.relay, bool(own)),
    )
    return RunConfig(**arguments, callbacks=[hooks, _Copying(link.relay, is_joined=True), *own])


class _Copying(UserCallback):
    """Has the trial copy a checkpoint that the workers wrote to Train's folder.

    It runs in Train's controller. Train may delete a checkpoint when the next one arrives, so the
    controller waits until the copy is made.
    """

    def __init__(self, trial: Any, *, is_joined: bool) -> None:
        self._relay, self._is_joined = trial, is_joined

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any
    ) -> None:
        if checkpoint is None and self._is_joined:
            return  # The workers have told the trial themselves.
        config = run_context.run_config
        doubts = {
            _OLD_RAY: not self._is_joined,
            _NO_LIMIT: checkpoint is not None and config.checkpoint_config.num_to_keep is None,
            _VALIDATION: train.validates_later(),
        }
        warnings = tuple(words for words, holds in doubts.items() if holds)
        content = without_tensors(metrics[0]), checkpoint, train.running_workers(), warnings
        relay.ask(self._relay, "copy", content)
