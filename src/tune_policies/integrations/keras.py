"""A Keras 3 callback in place of Ray's, which writes a checkpoint at every epoch."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ray.tune import Checkpoint

from tune_policies.api.reporting import send
from tune_policies.errors import needs_extra
from tune_policies.integrations._metrics import Names, Selection, hooks

with needs_extra("keras", "tune_policies.integrations.keras"):
    import keras

__all__ = ["TuneReportCheckpointCallback"]

_MODEL = "model.keras"
_STAGES = ("epoch", "train", "test", "predict", "train_batch", "test_batch", "predict_batch")
_HOOKS = [f"{stage}_{end}" for stage in _STAGES for end in ("begin", "end")]


class TuneReportCheckpointCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Reports Keras's logs to Tune, and saves `model.keras` when the driver wants it.

    Args:
        checkpoint_on: When to report and offer a checkpoint: a hook's name without "on_", or a
            list of them. At "train_end" it always saves. The logs there are the last epoch's, and
            early stopping may have put back other weights, so they do not count as a score.
        report_metrics_on: When to report alone.
        metrics: Which to report: all, some by name, or `{name in Tune: Keras's name}`.
    """

    def __init__(
        self,
        checkpoint_on: str | Sequence[str] = "epoch_end",
        report_metrics_on: str | Sequence[str] = "epoch_end",
        metrics: Names = None,
    ) -> None:
        super().__init__()
        name, self._selection = type(self).__name__, Selection(metrics)
        self._save_on = hooks(name, "checkpoint_on", checkpoint_on, _HOOKS)
        self._report_on = hooks(name, "report_metrics_on", report_metrics_on, _HOOKS)

    @staticmethod
    def get_model(checkpoint: Checkpoint, **options: Any) -> Any:
        """The model in a checkpoint. `options` go to `keras.saving.load_model`."""
        with checkpoint.as_directory() as folder:
            return keras.saving.load_model(f"{folder}/{_MODEL}", **options)

    def _handle(self, hook: str, logs: Mapping[str, Any] | None) -> None:
        if hook in self._save_on or hook in self._report_on:
            metrics, is_end = self._selection.pick(logs or {}), hook == "train_end"
            save = self._save if hook in self._save_on else None
            send(metrics, save=save, now=is_end, stale=metrics.keys() if is_end else ())

    def _save(self, folder: Path) -> None:
        self.model.save(folder / _MODEL)
        # Where Ray's TensorflowCheckpoint looks for the file's name.
        Checkpoint.from_directory(folder).set_metadata({"_model_filename": _MODEL})


def _forward(hook: str) -> Callable[..., None]:
    logs_at = int(hook.startswith("epoch") or "batch" in hook)  # These are given a number first.

    def method(self: TuneReportCheckpointCallback, *args: Any, logs: Any = None, **_: Any) -> None:
        self._handle(hook, args[logs_at] if len(args) > logs_at else logs)

    return method


for _hook in _HOOKS:
    setattr(TuneReportCheckpointCallback, f"on_{_hook}", _forward(_hook))
