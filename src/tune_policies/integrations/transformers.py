"""A Transformers callback that gives `hyperparameter_search` the checkpoints that Tune wants."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from tune_policies.api.reporting import send, should_save
from tune_policies.errors import needs_extra
from tune_policies.ray_compat import worker

with needs_extra("transformers", "tune_policies.integrations.transformers"):
    from transformers import (
        Trainer,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )

__all__ = ["RayTrainReportCallback", "TuneCheckpointCallback"]


class TuneCheckpointCallback(TrainerCallback):
    """Has the trainer save at an evaluation when the driver wants that result.

    Example:
        trainer.add_callback(TuneCheckpointCallback(trainer))
        trainer.hyperparameter_search(backend="ray", callbacks=[KeepBest("objective", "min")])

    Set `save_strategy="no"`: what the trainer's own strategy saves is saved as well.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._step = -1
        self._metrics: dict[str, float] = {}
        self._only_for_tune = False
        self._pushes = False  # Whether `push_to_hub` is the script's setting, and may be off now.

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._put_back(args)
        if not worker.in_function_trainable():
            return
        if state.global_step != self._step:
            self._step, self._metrics, self._only_for_tune = state.global_step, {}, False
        # With several data sets this is called for each, and one result holds them all.
        self._metrics.update(kwargs["metrics"])
        if control.should_save and not self._only_for_tune:
            return
        wanted = True
        with suppress(KeyError):  # The objective may need a data set that is still to come.
            objective = self._trainer.compute_objective(dict(self._metrics))
            wanted = should_save({**self._metrics, "objective": objective})
        control.should_save = self._only_for_tune = wanted
        # The trainer pushes whatever it saves, and this save is not one that the script asked for.
        self._pushes |= args.push_to_hub
        args.push_to_hub = self._pushes and (not wanted or args.save_strategy == "best")

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._put_back(args)
        # The flag that gives Tune its checkpoint also makes the trainer write a copy of its own.
        if self._only_for_tune and self._step == state.global_step and args.save_strategy == "no":
            run_folder = self._trainer._get_output_dir(trial=self._trainer._trial)
            shutil.rmtree(Path(run_folder, f"checkpoint-{state.global_step}"), ignore_errors=True)

    def on_step_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        self._put_back(args)  # An evaluation that the script ran itself is followed by no save.

    on_train_end = on_step_begin

    def _put_back(self, args: TrainingArguments) -> None:
        args.push_to_hub, self._pushes = args.push_to_hub or self._pushes, False


class RayTrainReportCallback(TrainerCallback):
    """Takes the place of `ray.train.huggingface.transformers.RayTrainReportCallback`.

    It reports each evaluation, and has the trainer save only if that result is wanted. Set an
    `eval_strategy`, and `save_strategy="no"`: what the trainer's own strategy saves is not spared.
    """

    CHECKPOINT_NAME = "checkpoint"

    def __init__(self) -> None:
        self._metrics: dict[str, Any] = {}  # Of this step's evaluations, until they are reported.
        self._is_scripts: bool | None = None  # Whether the trainer would save this step anyway.
        self._pushes = False

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._is_scripts is None:
            self._is_scripts = control.should_save or args.save_strategy == "best"
        self._metrics.update(kwargs["metrics"], step=state.global_step)
        control.should_save = self._is_scripts or should_save(self._metrics)
        if not self._is_scripts:  # The trainer pushes whatever it saves.
            self._pushes, args.push_to_hub = self._pushes or args.push_to_hub, False

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        source = Path(args.output_dir or "", f"checkpoint-{state.global_step}")
        is_only_for_tune = self._is_scripts is False

        def save(folder: Path) -> None:
            if args.local_process_index == 0 and source.exists():  # A node's ranks share a folder.
                (shutil.move if is_only_for_tune else shutil.copytree)(
                    source, folder / self.CHECKPOINT_NAME
                )

        metrics = self._metrics or {"step": state.global_step}
        send(metrics, save=save, now=not self._metrics)
        self._begin(args)

    def on_step_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        if self._metrics:
            send(self._metrics)
        self._begin(args)

    on_train_end = on_step_begin

    def _begin(self, args: TrainingArguments) -> None:
        args.push_to_hub = args.push_to_hub or self._pushes
        self._metrics, self._is_scripts, self._pushes = {}, None, False
