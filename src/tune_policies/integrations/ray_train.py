"""Ray Train V2 inside Tune."""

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

__all__ = ["TuneReportCallback", "run_config"]

_NO_NAME = (
    "Train's RunConfig has no name, so Train names its folder by the second: two trials can share "
    "one, and after a restore the workers begin again. Use ray_train.run_config(), or give "
    "name=tune.get_context().get_trial_id()."
)
_NO_LIMIT = (
    "Train keeps every checkpoint in its own folder, which no policy deletes from. Use "
    "ray_train.run_config(), or give Train's CheckpointConfig num_to_keep=1."
)
_VALIDATION = (
    "With ray.train.report(validation=...), Train tells no callback the score that comes later, so "
    "a checkpoint is ranked only by the metrics that are reported with it. Score it in the "
    "training loop instead."
)


def run_config(**arguments: Any) -> RunConfig:
    """Train's `RunConfig`, joined to this trial. Call it inside the function that Tune runs.

    The workers then write each wanted checkpoint straight into the trial's folder, and resume from
    there. They report with `tune_policies.report`, or with `ray.train.report` as before.

    Example:
        TorchTrainer(loop, scaling_config=scaling, run_config=ray_train.run_config()).fit()
    """
    from tune_policies.worker.train.rank import join

    train.require()
    given = list(arguments.pop("callbacks", None) or ())
    # Either callback would report each result a second time.
    own = [one for one in given if type(one).__name__ != TuneReportCallback.__name__]
    link = Link("run_config()")
    if not arguments.get("storage_path"):
        arguments["storage_path"], arguments["storage_filesystem"] = worker.trial_place()
    arguments["name"] = arguments.get("name") or f"train-{ray.tune.get_context().get_trial_id()}"
    arguments.setdefault("checkpoint_config", ray.train.CheckpointConfig(num_to_keep=1))
    hooks = train.hooks(
        started=partial(relay.ask, link.relay, "started"),
        ending=partial(relay.ask, link.relay, "ending"),
        in_worker=partial(join, link.relay, bool(own)),
    )
    return RunConfig(
        **arguments, callbacks=[hooks, _Copying(link.relay, only_checkpoints=True), *own]
    )


class _Copying(UserCallback):
    """Train may delete a checkpoint when the next arrives, so it waits while one is copied."""

    def __init__(self, trial: Any, *, only_checkpoints: bool) -> None:
        self._relay, self._only_checkpoints = trial, only_checkpoints

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any
    ) -> None:
        if checkpoint is None and self._only_checkpoints:
            return  # The workers have told the trial themselves.
        config = run_context.run_config
        doubts = {
            _NO_NAME: config.name.startswith("ray_train_run-"),
            _NO_LIMIT: checkpoint is not None and config.checkpoint_config.num_to_keep is None,
            _VALIDATION: train.validates_later(),
        }
        warnings = tuple(words for words, holds in doubts.items() if holds)
        content = without_tensors(metrics[0]), checkpoint, train.running_workers(), warnings
        relay.ask(self._relay, "copy", content)


class TuneReportCallback(_Copying):
    """Takes the place of `ray.tune.integration.ray_train.TuneReportCallback`.

    Make it inside the function that Tune runs, and put it in the trainer's `RunConfig`. Results
    carry the metrics of worker 0, and a checkpoint of Tune's own in place of `checkpoint_path`.
    The workers still write every checkpoint, which `run_config()` spares them.
    """

    def __init__(self) -> None:
        super().__init__(Link("TuneReportCallback()").relay, only_checkpoints=False)
