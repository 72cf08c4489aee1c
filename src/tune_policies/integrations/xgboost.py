"""An XGBoost callback in place of Ray's, which leaves a trial that is stopped early no model."""

from pathlib import Path
from typing import Any

from ray.tune import Checkpoint

from tune_policies.errors import needs_extra
from tune_policies.integrations._metrics import Names, Selection
from tune_policies.plugins.reporting import report

with needs_extra("xgboost", "tune_policies.integrations.xgboost"):
    from xgboost import Booster
    from xgboost.callback import TrainingCallback

__all__ = ["TuneReportCheckpointCallback"]

_MODEL = "model.ubj"


def _save(model: Booster, file: Path) -> None:
    """Without early stopping's mark, at which a loaded model would stop short of this round."""
    marks = {name: model.attr(name) for name in ("best_iteration", "best_score")}
    model.set_attr(**dict.fromkeys(marks))
    try:
        model.save_model(file)
    finally:
        model.set_attr(**marks)


class TuneReportCheckpointCallback(TrainingCallback):
    """Reports each round as "<data set>-<metric>", and saves the model when the driver wants it.

    Args:
        metrics: Which to report: all, some by name, or `{name in Tune: XGBoost's name}`.
        filename: The model's file in the checkpoint.
    """

    def __init__(self, metrics: Names = None, filename: str = _MODEL) -> None:
        super().__init__()
        self._selection, self._filename = Selection(metrics), filename

    def after_iteration(self, model: Any, epoch: int, evals_log: TrainingCallback.EvalsLog) -> bool:
        scores = {
            f"{data}-{metric}": history[-1]
            for data, metrics in evals_log.items()
            for metric, history in metrics.items()
        }
        if isinstance(model, Booster):
            metrics = self._selection.pick(scores)
            report(metrics, save=lambda folder: _save(model, folder / self._filename))
        else:  # xgboost.cv has no one model, and gives each score as (mean, deviation).
            means = {key: s[0] if isinstance(s, tuple) else s for key, s in scores.items()}
            report(self._selection.pick(means))
        return False

    @staticmethod
    def get_model(checkpoint: Checkpoint, filename: str = _MODEL) -> Booster:
        """The model in a checkpoint: `best(results).checkpoint`, or `tune.get_checkpoint()`."""
        with checkpoint.as_directory() as folder:
            return Booster(model_file=f"{folder}/{filename}")
