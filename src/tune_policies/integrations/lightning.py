"""A Lightning callback in place of Ray's, which writes a checkpoint at every validation."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tune_policies.api.reporting import send, should_save
from tune_policies.errors import needs_extra
from tune_policies.integrations._metrics import Names, Selection, hooks
from tune_policies.worker.capture import Save, spill

with needs_extra("lightning", "tune_policies.integrations.lightning"):
    if TYPE_CHECKING or find_spec("lightning") or not find_spec("pytorch_lightning"):
        from lightning.pytorch import Callback, LightningModule, Trainer
        from lightning.pytorch.callbacks import Checkpoint
        from lightning.pytorch.plugins.io import TorchCheckpointIO
        from lightning.pytorch.strategies import Strategy
    else:  # The same library, installed under its older name alone.
        from pytorch_lightning import Callback, LightningModule, Trainer
        from pytorch_lightning.callbacks import Checkpoint
        from pytorch_lightning.plugins.io import TorchCheckpointIO
        from pytorch_lightning.strategies import Strategy

    import torch

    from tune_policies.integrations._buffers import Copy

__all__ = ["RayTrainReportCallback", "TuneReportCheckpointCallback"]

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


_TRAINERS_OWN = ("callbacks", "loops", "lr_schedulers", "optimizer_states")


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
        self._at_start: list[object] = []  # Stands for the weights before a module's own hook.
        self._waiting: Callable[[], None] | None = None
        self._is_reporting = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1 and self._saves and not isinstance(self, RayTrainReportCallback):
            raise ValueError(
                "TuneReportCheckpointCallback is for one process a trial. In the workers of Ray "
                "Train, use RayTrainReportCallback from the same module in its place."
            )
        self._waiting = None  # After an exception there was no teardown.
        self.teardown(trainer, pl_module, stage)
        if "train_epoch_end" in self._on:
            trainer.callbacks = [*trainer.callbacks, _AfterModule(self)]  # type: ignore[attr-defined]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._catch_up()
        trainer.callbacks = [  # type: ignore[attr-defined]
            callback
            for callback in trainer.callbacks  # type: ignore[attr-defined]
            if not (isinstance(callback, _AfterModule) and callback.owner is self)
        ]

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            waiting()

    def _handle(self, hook: str, trainer: Trainer) -> None:
        if trainer.sanity_checking or self._is_reporting:
            return
        if hook in _NEXT:
            self._catch_up()
        if hook.replace("_start", "_end") in self._on and hook in (
            "validation_start",
            "test_start",
        ):
            may_swap = f"on_{hook.replace('_start', '_end')}" in _overridden(trainer)
            self._at_start = _marks(trainer.lightning_module.state_dict()) if may_swap else []
        if hook in self._on and hook in _EARLY:
            self._waiting = partial(self._report, trainer)
        elif hook in self._on and hook in ("validation_end", "test_end") and self._at_start:
            swapped = self._at_start != _marks(trainer.lightning_module.state_dict())
            self._report(trainer, swapped=swapped)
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

    def _report(
        self, trainer: Trainer, without: set[str] | None = None, *, swapped: bool = False
    ) -> None:
        logged = trainer.callback_metrics.items()
        picked = self._pick(trainer, {k: None if k in (without or ()) else v for k, v in logged})
        if not (metrics := {key: value for key, value in picked.items() if value is not None}):
            return
        stale = self._selection.renamed(_unchanged(trainer, self._before_batch))

        def save(folder: Path) -> None:
            trainer.save_checkpoint(folder / self._filename)

        def snapshot() -> Save:
            return self._snapshot(trainer, save)

        if not self._saves:
            send(metrics, stale=stale)
        elif not swapped:
            send(metrics, save=self._quietly(save), snapshot=self._quietly(snapshot), stale=stale)
        elif not should_save({k: v for k, v in metrics.items() if k not in stale}):
            send(metrics, stale=stale)
        else:
            # The module validated other weights, and its own hook, which is next, swaps them back.
            early, marks = self._quietly(snapshot)(), Counter(_marks(self._dump(trainer)))

            def decide() -> None:
                # If it only exchanged two sets that are both saved, loading this one would have it
                # swap the wrong set in. Otherwise this one alone is sure to hold what it validated.
                is_exchange = marks == Counter(_marks(self._dump(trainer)))
                chosen = self._quietly(snapshot) if is_exchange else lambda: early
                send(metrics, snapshot=chosen, stale=stale)

            self._waiting = decide

    def _pick(self, trainer: Trainer, logged: dict[str, Any]) -> dict[str, Any]:
        return self._selection.pick(logged)

    def _quietly(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """Saving calls hooks too, which must not report."""

        def run(*arguments: Any) -> Any:
            was, self._is_reporting = self._is_reporting, True
            try:
                return action(*arguments)
            finally:
                self._is_reporting = was

        return run

    def _dump(self, trainer: Trainer) -> dict[str, Any] | None:
        """What the trainer would write now, with the live tensors."""
        real, trainer.strategy.checkpoint_io = trainer.strategy.checkpoint_io, (io := _KeepingIO())
        try:
            self._quietly(trainer.save_checkpoint)(self._filename)
        finally:
            trainer.strategy.checkpoint_io = real
        return io.checkpoint

    def _snapshot(self, trainer: Trainer, save: Save) -> Save:
        real = trainer.strategy.checkpoint_io
        # An IO of the user's own may not be safe on a thread, and some strategies write shards.
        is_whole = type(trainer.strategy).save_checkpoint is Strategy.save_checkpoint
        if type(real) is not TorchCheckpointIO or not is_whole:
            return spill(save)
        if (checkpoint := self._dump(trainer)) is None:
            return lambda folder: None  # Rank 0 alone writes.
        try:
            copy = Copy(checkpoint)
        except (MemoryError, AttributeError, pickle.PicklingError):
            return spill(lambda folder: real.save_checkpoint(checkpoint, folder / self._filename))
        return lambda folder: real.save_checkpoint(copy.state, folder / self._filename)


class RayTrainReportCallback(TuneReportCheckpointCallback):
    """Takes the place of `ray.train.lightning.RayTrainReportCallback` in Train's workers.

    It reports at the end of each epoch, and saves `checkpoint.ckpt` only if that is wanted.
    """

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(self) -> None:
        super().__init__(filename=self.CHECKPOINT_NAME, on="train_epoch_end")

    def _pick(self, trainer: Trainer, logged: dict[str, Any]) -> dict[str, Any]:
        return {**logged, "epoch": trainer.current_epoch, "step": trainer.global_step}


def _overridden(trainer: Trainer) -> set[str]:
    own = type(trainer.lightning_module).__mro__
    return {name for kind in own[: own.index(LightningModule)] for name in vars(kind)}


def _marks(state: Any) -> list[object]:
    """For each tensor of the module's own state, something that tells it from other weights."""

    def tensors(value: Any) -> Iterator[torch.Tensor]:
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel():
            yield value.detach().to_dense().flatten().float()
        elif isinstance(value, Mapping):
            yield from tensors([inner for key, inner in value.items() if key not in _TRAINERS_OWN])
        elif isinstance(value, list | tuple):
            for inner in value:
                yield from tensors(inner)

    return [repr((len(t), t.sum().item(), t.dot(t).item())) for t in tensors(state)]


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

    def __init__(self, owner: TuneReportCheckpointCallback) -> None:
        self.owner = owner

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.owner._report_epoch(trainer)


class _KeepingIO(TorchCheckpointIO):
    checkpoint: dict[str, Any] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self.checkpoint = checkpoint
