"""An XGBoost callback in place of Ray's, which leaves a trial that is stopped early no model."""

from typing import Any

from ray.tune import Checkpoint

from tune_policies.api.reporting import send
from tune_policies.core.rules import arguments
from tune_policies.errors import needs_extra
from tune_policies.integrations._metrics import Names, Postprocess, Selection
from tune_policies.worker.capture import Save

with needs_extra("xgboost", "tune_policies.integrations.xgboost"):
    from xgboost import Booster
    from xgboost.callback import TrainingCallback

__all__ = ["TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback(TrainingCallback):
    """Reports each round as "<data set>-<metric>", and saves the model when the driver wants it.

    Args:
        metrics: Which to report: all, some by name, or `{name in Tune: XGBoost's name}`.
        filename: The model's file in the checkpoint.
        frequency: Also save every so many rounds. 0 is never.
        checkpoint_at_end: Also report the finished model, as Ray's callback does. That report
            repeats the last metrics, which do not count as a new score.
        results_postprocessing_fn: Turns the picked metrics into those that are reported.
    """

    CHECKPOINT_NAME = "model.ubj"

    def __init__(
        self,
        metrics: Names = None,
        filename: str = CHECKPOINT_NAME,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Postprocess | None = None,
    ) -> None:
        super().__init__()
        self._selection, self._filename = Selection(metrics), filename
        self._frequency = arguments.whole(type(self).__name__, "frequency", frequency, 0)
        self._at_end, self._postprocess = checkpoint_at_end, results_postprocessing_fn
        self._last: dict[str, Any] | None = None  # Unless that round was due to be saved anyway.

    def after_iteration(self, model: Any, epoch: int, evals_log: TrainingCallback.EvalsLog) -> bool:
        scores = {
            f"{data}-{metric}": history[-1]
            for data, metrics in evals_log.items()
            for metric, history in metrics.items()
        }
        picked = self._selection.pick(scores)
        # xgboost.cv has no one model, and gives each score as (mean, deviation).
        means = {
            key: score[0] if isinstance(score, tuple) else score for key, score in picked.items()
        }
        metrics = self._postprocess(picked) if self._postprocess else means
        if not isinstance(model, Booster):
            send(metrics)
            return False
        is_due = bool(self._frequency) and (epoch + 1) % self._frequency == 0
        self._last = None if is_due else metrics
        send(metrics, snapshot=lambda: self._snapshot_round(model), now=is_due)
        return False

    def after_training(self, model: Any) -> Any:
        # Early stopping may have cut the model back, so the last round's score is not its own.
        if self._at_end and self._last is not None:
            send(
                self._last,
                snapshot=lambda: self._snapshot(model),
                now=True,
                stale=self._last.keys(),
            )
        return model

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Booster:
        """The model in a checkpoint: `best(results).checkpoint`, or `tune.get_checkpoint()`."""
        with checkpoint.as_directory() as folder:
            return Booster(model_file=f"{folder}/{filename}")

    def _snapshot(self, model: Booster) -> Save:
        data = model.save_raw("json" if self._filename.endswith(".json") else "ubj")
        return lambda folder: (folder / self._filename).write_bytes(data)

    def _snapshot_round(self, model: Booster) -> Save:
        """Without early stopping's mark, at which a loaded model would stop short of this round."""
        marks = {name: model.attr(name) for name in ("best_iteration", "best_score")}
        model.set_attr(**dict.fromkeys(marks))
        try:
            return self._snapshot(model)
        finally:
            model.set_attr(**marks)
