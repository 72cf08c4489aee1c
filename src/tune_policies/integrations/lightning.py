"""A Lightning callback in place of Ray's, which writes a checkpoint at every validation."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tune_policies.errors import needs_extra
from tune_policies.in_trial.capture import Save, spill
from tune_policies.integrations._metrics import Names, Selection, hooks
from tune_policies.plugins.reporting import send

with needs_extra("lightning", "tune_policies.integrations.lightning"):
    if TYPE_CHECKING or find_spec("lightning") or not find_spec("pytorch_lightning"):
        from lightning.pytorch import Callback, LightningModule, Trainer
        from lightning.pytorch.callbacks import Checkpoint
        from lightning.pytorch.plugins.io import TorchCheckpointIO
    else:  # The same library, installed under its older name alone.
        from pytorch_lightning import Callback, LightningModule, Trainer
        from pytorch_lightning.callbacks import Checkpoint
        from pytorch_lightning.plugins.io import TorchCheckpointIO

    from tune_policies.integrations._buffers import Copy

__all__ = ["TuneReportCheckpointCallback"]

_HOOKS = [name.removeprefix("on_") for name in vars(Callback) if name.startswith("on_")]
# Lightning calls these before the module's own, which may log the score. The report then waits
# for one of the hooks below, all of which come before the weights change.
_EARLY = ("train_batch_end", "validation_epoch_end", "test_epoch_end")
_NEXT = (
    "train_batch_start",
    "train_epoch_end",
    "train_end",
    "validation_start",
    "validation_end",
    "test_end",
)


class TuneReportCheckpointCallback(Callback):
    """Reports the logged metrics to Tune, and saves the trainer when the driver wants it.

    A metric that was logged before the weights last changed scores no checkpoint.

    Args:
        metrics: Which to report: all, some by name, or `{name in Tune: logged name}`.
        filename: The checkpoint's file, for `load_from_checkpoint`.
        save_checkpoints: If False, only report.
        on: When to report: a hook's name without "on_", or a list of them. At "train_epoch_end",
            validation metrics from earlier weights are left out.
    """

    def __init__(
        self,
        metrics: Names = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
    ) -> None:
        self._on = hooks(type(self).__name__, "on", on, _HOOKS)
        self._selection, self._filename, self._saves = (
            Selection(metrics),
            filename,
            save_checkpoints,
        )
        self._before_batch: dict[str, Any] = {}
        self._before_validation: dict[str, Any] = {}
        self._validated: set[str] = set()
        self._is_waiting = self._is_reporting = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1 and self._saves:
            raise ValueError(
                "This callback is for one process a trial. For distributed training, use Ray Train "
                "with tune_policies.integrations.ray_train."
            )
        if "train_epoch_end" in self._on:
            trainer.callbacks = [*trainer.callbacks, _AfterModule(self._report_epoch)]  # type: ignore[attr-defined]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, _AfterModule)]  # type: ignore[attr-defined]

    def _handle(self, hook: str, trainer: Trainer) -> None:
        if trainer.sanity_checking or self._is_reporting:
            return
        if self._is_waiting and hook in _NEXT:
            self._is_waiting = False
            self._report(trainer)
        if hook in self._on and hook in _EARLY:
            self._is_waiting = True
        elif hook in self._on and hook != "train_epoch_end":
            self._report(trainer)
        if hook == "train_batch_start":
            self._before_batch = dict(trainer.callback_metrics)
        elif hook == "validation_start":
            self._before_validation = dict(trainer.callback_metrics)
        elif hook == "validation_end":
            self._validated |= trainer.callback_metrics.keys() - _unchanged(
                trainer, self._before_validation
            )

    def _report_epoch(self, trainer: Trainer) -> None:
        self._report(trainer, without=self._validated & _unchanged(trainer, self._before_batch))

    def _report(self, trainer: Trainer, without: set[str] | None = None) -> None:
        logged = trainer.callback_metrics.items()
        picked = self._selection.pick({k: None if k in (without or ()) else v for k, v in logged})
        if not (metrics := {key: value for key, value in picked.items() if value is not None}):
            return
        stale = self._selection.renamed(_unchanged(trainer, self._before_batch))

        def save(folder: Path) -> None:
            trainer.save_checkpoint(folder / self._filename)

        self._is_reporting = True  # Saving calls hooks too.
        try:
            if self._saves:
                send(
                    metrics, save=save, snapshot=lambda: self._snapshot(trainer, save), stale=stale
                )
            else:
                send(metrics, stale=stale)
        finally:
            self._is_reporting = False

    def _snapshot(self, trainer: Trainer, save: Save) -> Save:
        real, copier = trainer.strategy.checkpoint_io, _CopyingIO()
        if type(real) is not TorchCheckpointIO:  # The user's own may not be safe on a thread.
            return spill(save)
        trainer.strategy.checkpoint_io = copier
        try:
            trainer.save_checkpoint(self._filename)
        except MemoryError:
            pass
        finally:
            trainer.strategy.checkpoint_io = real
        if (copy := copier.copy) is None:
            return spill(save)
        return lambda folder: real.save_checkpoint(copy.state, folder / self._filename)


def _forward(hook: str) -> Callable[..., None]:
    def method(
        self: TuneReportCheckpointCallback, trainer: Trainer, *args: Any, **kwargs: Any
    ) -> None:
        self._handle(hook, trainer)

    return method


for _hook in _HOOKS:
    setattr(TuneReportCheckpointCallback, f"on_{_hook}", _forward(_hook))


def _unchanged(trainer: Trainer, before: dict[str, Any]) -> set[str]:
    """Each logging makes a new tensor, even of an equal value. `before` keeps the old alive."""

    def identity(value: Any) -> int:
        return value.data_ptr() if hasattr(value, "data_ptr") else id(value)

    logged = trainer.callback_metrics.items()
    return {
        key for key, value in logged if key in before and identity(value) == identity(before[key])
    }


class _AfterModule(Checkpoint):
    """Lightning calls only this kind of callback after the module's `on_train_epoch_end`."""

    def __init__(self, call: Callable[[Trainer], None]) -> None:
        self._call = call

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._call(trainer)


class _CopyingIO(TorchCheckpointIO):
    copy: Copy | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self.copy = Copy(checkpoint)
