"""Transformers callbacks that save an evaluation's weights when the driver wants that result.

They have the trainer write a checkpoint straight into a folder of this package's. So the trainer's
own `output_dir`, its `save_total_limit` and its pushes to the Hub are as the script set them.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tune_policies.errors import needs_extra
from tune_policies.integrations._common.checkpoints import TRAINING_WEIGHTS
from tune_policies.integrations._scoring.evaluation import (
    Earned,
    Evaluation,
    in_place,
    report_earned,
)
from tune_policies.ray_compat import worker

with needs_extra("transformers", "tune_policies.integrations.transformers"):
    from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

    import torch  # isort: skip
    from tune_policies.integrations._loading.builds import Builds
    from tune_policies.integrations._saving import adapters, modules, torch_files
    from tune_policies.integrations._scoring.torch_weights import (
        ForwardWatch,
        TorchWeights,
        from_rank_zero,
    )

__all__ = ["RayTrainReportCallback", "TuneCheckpointCallback"]

_COUNTERS = ("epoch", "step")  # These are true of any checkpoint of the step.
_BUILT = "optimizer_built"  # This file says how the optimizer and its schedule were built.
_BEYOND_THE_ADAPTER = (
    "Training has changed more than the peft adapter, such as {!r}. The checkpoints have that too, "
    "and load_best applies it. peft's own loader does not, and so gives another model."
)


class _EvaluationCallback(TrainerCallback):
    """Follows which weights each evaluation uses, and saves those."""

    _trainer: Any = None

    def __init__(self) -> None:
        self._evaluation: Evaluation | None = None
        self._watch: ForwardWatch | None = None
        self._is_first_batch = True
        self._waiting: Callable[[], None] | None = None
        self._base: adapters.Base | None = None
        self._builds: Builds | None = None
        self._warnings: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        """A search sends the trainer to each trial, perhaps after the script has used it."""
        return {
            **vars(self),
            **dict.fromkeys(["_evaluation", "_watch", "_waiting", "_base", "_builds"]),
        }

    def _folder_name(self) -> str:
        """Of the folder inside a checkpoint that holds the trainer's files."""
        raise NotImplementedError

    def on_train_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        self._trainer = _from_callers("self", Trainer)
        resumed = _from_callers("resume_from_checkpoint", str | Path)
        self._note_base()
        if resumed is not None:
            self._resume(Path(resumed))
        self._expect_evaluation()

    def _note_base(self) -> None:
        """Sharded weights cannot be read here, and only rank 0 writes the model."""
        model = modules.inner(self._trainer.model)
        if self._base is None or self._base.model is not model:
            is_readable = adapters.has_adapter(model) and TorchWeights(model).can_copy
            self._base = adapters.Base(model) if is_readable else None

    def _resume(self, folder: Path) -> None:
        """Finish what the trainer has just loaded from this folder."""
        trainer = self._trainer
        if (folder / adapters.REST).exists():
            adapters.load_rest(trainer.model, folder)
        if (file := folder / TRAINING_WEIGHTS).exists():
            trained = torch.load(file, map_location="cpu", weights_only=True)
            trainer.model.load_state_dict(trained, strict=False)
        if self._builds and (folder / _BUILT).exists():
            objects = _optimizer_and_schedule(trainer)
            loaded = {name: one.state_dict() for name, one in objects.items()}
            was = torch.load(folder / _BUILT, map_location="cpu", weights_only=True)
            for name, state in self._builds.resumed(was, loaded).items():
                objects[name].load_state_dict(state)

    def on_step_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        self._catch_up()
        self._stop_watching()
        self._evaluation = None

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any
    ) -> None:
        """No callback has had the chance to swap the weights yet."""
        if _may_evaluate_next(args, state):
            self._expect_evaluation()

    def on_prediction_step(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        if not self._is_first_batch:
            return
        self._trainer, self._is_first_batch = _from_callers("self", Trainer), False
        if self._evaluation is None:
            self._evaluation = Evaluation(TorchWeights(self._trainer.model), None)
        if not (self._watch and self._watch.looks):
            self._evaluation.see()
        self._stop_watching()

    def on_evaluate(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        self._is_first_batch = True

    def on_predict(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        self._is_first_batch = True
        if self._waiting is None:
            self._evaluation = None

    def on_train_end(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        self._catch_up()
        self._expect_evaluation()  # The script may call `evaluate` next.

    def _expect_evaluation(self) -> None:
        self._stop_watching()
        weights = TorchWeights(self._trainer.model)
        self._evaluation = Evaluation(weights, weights.fingerprints())
        self._watch = ForwardWatch(weights, self._evaluation, _is_evaluating)

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.close()
        self._watch = None

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            waiting()

    def _evaluated(
        self,
        metrics: Mapping[str, Any],
        earned: Collection[str],
        *,
        now: bool = False,
        repeated: Collection[str] = (),
    ) -> None:
        """Report an evaluation that is complete. `earned` names its own metrics."""
        self._catch_up()
        evaluation, self._evaluation = self._evaluation, None
        report = partial(self._report, metrics, evaluation, earned, now=now, repeated=repeated)
        is_swapped = evaluation is not None and evaluation.is_still_swapped_in()
        if from_rank_zero(is_swapped) and self._trainer.is_in_train and evaluation is not None:
            # The checkpoint needs the trained weights too, which the script has yet to put back.
            evaluation.keep_if_wanted({name: metrics[name] for name in earned})
            self._waiting = report
        else:
            report()

    def _report(
        self,
        metrics: Mapping[str, Any],
        evaluation: Evaluation | None,
        earned: Collection[str],
        *,
        now: bool,
        repeated: Collection[str] = (),
    ) -> None:
        choices = [Earned(_COUNTERS, partial(self._save, {}))]
        if evaluation is not None and (differences := evaluation.differences()) is not None:
            choices.insert(0, Earned([*earned, *_COUNTERS], partial(self._save, differences)))
        report_earned(
            metrics,
            choices,
            repeated=repeated,
            now=now,
            agreed=from_rank_zero,
            warnings=self._warnings,
        )

    def _save(self, differences: Mapping[str, Any], folder: Path) -> None:
        """Every rank writes its own files, into its own folder."""
        trainer = self._trainer
        is_untrained = trainer.optimizer is None or trainer.lr_scheduler is None
        settings = {
            "output_dir": str(folder),
            "save_strategy": "no",  # Otherwise the trainer would note this folder as its best.
            "save_total_limit": None,
            "push_to_hub": False,
            "save_on_each_node": False,
            "save_only_model": trainer.args.save_only_model or is_untrained,
        }
        written = folder / f"checkpoint-{trainer.state.global_step}"
        self._note_base()
        with (
            in_place(TorchWeights(trainer.model), differences) as displaced,
            _changed(trainer.args, settings),
        ):
            trainer._save_checkpoint(trainer.model_wrapped, None)
            changed = self._base.write_rest(written) if self._base and written.exists() else []
        if changed and not self._warnings:
            self._warnings.append(_BEYOND_THE_ADAPTER.format(changed[0]))
        if written.exists():
            if self._builds is not None:
                torch.save(torch_files.storable(self._builds.describe()), written / _BUILT)
            if displaced:
                torch.save(displaced, written / TRAINING_WEIGHTS)
            if (arguments := written / "training_args.bin").exists():
                # The trainer stored the arguments as changed for this save.
                torch.save(trainer.args, arguments)
            written.rename(folder / self._folder_name())


class TuneCheckpointCallback(_EvaluationCallback):
    """Has `hyperparameter_search` save an evaluation when the driver wants that result.

    Example:
        trainer.add_callback(TuneCheckpointCallback(trainer))
        trainer.hyperparameter_search(backend="ray", direction="minimize",
                                      callbacks=[KeepBest("objective", "min")])

    Set `save_strategy="no"`: what the trainer's own strategy saves is saved as well.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        # The trainer calls no callback between building its optimizer and loading a checkpoint.
        trainer.create_scheduler = self._create_scheduler  # type: ignore[method-assign]

    def _create_scheduler(self, *arguments: Any, **options: Any) -> Any:
        """Note how the optimizer is built, so that a resume does not undo a change by PBT."""
        trainer = self._trainer
        schedule = type(trainer).create_scheduler(trainer, *arguments, **options)
        self._builds = Builds(_optimizer_and_schedule(trainer))
        return schedule

    def on_train_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        super().on_train_begin(args)
        if worker.in_function_trainable() and self._trainer._trial is not None:
            # This trainer is the trial's own copy. Its report has no hook for a callback.
            self._trainer._report_to_hp_search = self._report_to_search
            self._trainer._tune_save_checkpoint = self._save_closing_evaluation

    def _folder_name(self) -> str:
        return f"checkpoint-{self._trainer.state.global_step}"

    def _report_to_search(self, trial: object, step: int, scores: Mapping[str, Any]) -> None:
        trainer, metrics = self._trainer, dict(scores)
        metrics["objective"] = trainer.objective = trainer.compute_objective(metrics)
        self._evaluated(metrics, metrics, now=trainer.control.should_save)

    def _save_closing_evaluation(self, checkpoint_dir: str) -> None:
        """If training made no evaluation, the search makes one and reports it by itself."""
        if (differences := self._evaluation.differences() if self._evaluation else {}) is None:
            raise RuntimeError(
                "TuneCheckpointCallback: the evaluation used two sets of weights, or changed them, "
                "so no checkpoint has earned its score. Evaluate one fixed set of weights."
            )
        self._save(differences, Path(checkpoint_dir))


class RayTrainReportCallback(_EvaluationCallback):
    """Takes the place of `ray.train.huggingface.transformers.RayTrainReportCallback`.

    It reports each evaluation, with a checkpoint if that is wanted. A step that the trainer's own
    strategy saves without an evaluation is reported too, with a checkpoint that has no score.
    """

    CHECKPOINT_NAME = "checkpoint"

    def __init__(self) -> None:
        super().__init__()
        # The metrics of the data sets that have been evaluated so far.
        self._scores: dict[str, Any] = {}
        self._reported_step: int | None = None
        self._reported_logs = 0

    def _folder_name(self) -> str:
        return self.CHECKPOINT_NAME

    def on_evaluate(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        super().on_evaluate(args)
        self._trainer = trainer = _from_callers("self", Trainer)
        self._scores.update(kwargs["metrics"])
        # With a dict of data sets the trainer calls this for each, and one result holds them all.
        sets = list(_from_callers("eval_dataset", dict, function="evaluate") or ())
        if sets and _from_callers("eval_dataset_name", str, function="evaluate") != sets[-1]:
            return
        scores, self._scores = self._scores, {}
        self._reported_step = trainer.state.global_step
        logs, repeated = self._logs()
        self._evaluated({**logs, **scores}, scores, repeated=repeated - scores.keys())

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        self._catch_up()
        if self._reported_step != state.global_step and self._trainer is not None:
            logs, repeated = self._logs()
            self._report(logs, None, (), now=True, repeated=repeated)

    def _logs(self) -> tuple[dict[str, Any], set[str]]:
        """The newest value of each log, as Ray reports them, and those that it has sent before."""
        state = self._trainer.state
        logs = {name: value for entry in state.log_history for name, value in entry.items()}
        new = {name for entry in state.log_history[self._reported_logs :] for name in entry}
        self._reported_logs = len(state.log_history)
        return {**logs, "step": state.global_step}, logs.keys() - new - set(_COUNTERS)


def _optimizer_and_schedule(trainer: Any) -> dict[str, Any]:
    """The optimizer is taken from the schedule, since Accelerate wraps the trainer's."""
    schedule = trainer.lr_scheduler
    return {"optimizer": getattr(schedule, "optimizer", None), "lr_scheduler": schedule}


def _may_evaluate_next(args: TrainingArguments, state: TrainerState) -> bool:
    """Whether the step that is ending may be evaluated. A wrong answer only costs a copy."""
    done, epoch = state.global_step, state.epoch or 0.0
    if args.eval_strategy == "no" or not done or done + 1 >= state.max_steps:
        return args.eval_strategy != "no"
    if args.eval_strategy == "steps":
        return (done + 1) % state.eval_steps == 0
    return math.floor(epoch * (done + 1) / done + 1e-6) > math.floor(epoch + 1e-6)


def _is_evaluating() -> bool:
    """False in a forward pass that a callback of the script's makes for itself."""
    return _from_callers("self", Trainer, function="evaluation_loop") is not None


def _from_callers(name: str, kind: Any, function: str | None = None) -> Any:
    """The nearest caller's variable of this name and type. Callbacks are not given the trainer."""
    frame = inspect.currentframe()
    while frame is not None:
        if function in (None, frame.f_code.co_name) and isinstance(frame.f_locals.get(name), kind):
            return frame.f_locals[name]
        frame = frame.f_back
    return None


@contextmanager
def _changed(owner: object, values: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        vars(owner).update(values)
        yield
    finally:
        vars(owner).update(before)
