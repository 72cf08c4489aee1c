"""A Lightning callback in place of Ray's, which writes a checkpoint at every validation."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from tune_policies.errors import needs_extra
from tune_policies.integrations._metrics import Names, Selection
from tune_policies.plugins.reporting import report
from tune_policies.rules import arguments

with needs_extra("lightning", "tune_policies.integrations.lightning"):
    if TYPE_CHECKING or find_spec("lightning") or not find_spec("pytorch_lightning"):
        from lightning.pytorch import Callback, LightningModule, Trainer
    else:  # The same library, installed under its older name alone.
        from pytorch_lightning import Callback, LightningModule, Trainer

__all__ = ["TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback(Callback):
    """Reports the logged metrics to Tune, and saves the trainer when the driver wants it.

    Args:
        metrics: Which to report: all, some by name, or `{name in Tune: logged name}`.
        filename: The checkpoint's file, for `load_from_checkpoint`.
        on: When to report. At "train_epoch_end", validation metrics are left out if the weights
            have changed since they were measured.
    """

    def __init__(
        self,
        metrics: Names = None,
        filename: str = "checkpoint",
        *,
        on: Literal["validation_end", "train_epoch_end"] = "validation_end",
    ) -> None:
        if on not in ("validation_end", "train_epoch_end"):
            arguments.refuse(type(self).__name__, "on", "'validation_end' or 'train_epoch_end'", on)
        self._selection, self._filename, self._on = Selection(metrics), filename, on
        self._before: dict[str, Any] = {}
        self._validated: set[str] = set()
        self._validated_at = -1

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1:
            raise ValueError(
                "This callback is for one process a trial. For distributed training, use Ray Train "
                "with tune_policies.integrations.ray_train."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        logged = trainer.callback_metrics
        self._validated |= {key for key in logged if logged[key] is not self._before.get(key)}
        self._validated_at = trainer.global_step
        if self._on == "validation_end":
            self._report(trainer, stale=set())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._on == "train_epoch_end":
            fresh = self._validated_at == trainer.global_step
            self._report(trainer, stale=set() if fresh else self._validated)

    def _report(self, trainer: Trainer, stale: set[str]) -> None:
        logged = trainer.callback_metrics.items()
        picked = self._selection.pick({k: None if k in stale else value for k, value in logged})
        if metrics := {key: value for key, value in picked.items() if value is not None}:
            report(metrics, save=lambda folder: trainer.save_checkpoint(folder / self._filename))
