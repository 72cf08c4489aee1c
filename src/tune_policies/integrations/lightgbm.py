"""A LightGBM callback in place of Ray's, which leaves a trial that is stopped early no model."""

from ray.tune import Checkpoint

from tune_policies.api.reporting import send
from tune_policies.core.rules import arguments
from tune_policies.errors import needs_extra
from tune_policies.integrations._metrics import Names, Postprocess, Selection
from tune_policies.worker.capture import Save

with needs_extra("lightgbm", "tune_policies.integrations.lightgbm"):
    from lightgbm import Booster
    from lightgbm.callback import CallbackEnv

__all__ = ["TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback:
    """Reports each round as "<data set>-<metric>", and saves the model when the driver wants it.

    Args:
        metrics: Which to report: all, some by name, or `{name in Tune: LightGBM's name}`.
        filename: The model's file in the checkpoint.
        frequency: Also save every so many rounds. 0 is never.
        checkpoint_at_end: Also save the last round.
        results_postprocessing_fn: Turns the picked metrics into those that are reported.
    """

    CHECKPOINT_NAME = "model.txt"

    def __init__(
        self,
        metrics: Names = None,
        filename: str = CHECKPOINT_NAME,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Postprocess | None = None,
    ) -> None:
        self._selection, self._filename = Selection(metrics), filename
        self._frequency = arguments.whole(type(self).__name__, "frequency", frequency, 0)
        self._at_end, self._postprocess = checkpoint_at_end, results_postprocessing_fn

    def __call__(self, env: CallbackEnv) -> None:
        scores = {}
        for data, metric, score, _, *deviation in env.evaluation_result_list or ():
            if any(value is not None for value in deviation):  # From lightgbm.cv.
                scores.update(
                    {f"{data}-{metric}-mean": score, f"{data}-{metric}-stdv": deviation[0]}
                )
            else:
                scores[f"{data}-{metric}"] = score
        picked, rounds = self._selection.pick(scores), env.iteration + 1
        is_due = bool(self._frequency) and rounds % self._frequency == 0

        def snapshot() -> Save:
            text = env.model.model_to_string(num_iteration=-1)  # Every round, whatever the best is.
            return lambda folder: (folder / self._filename).write_bytes(text.encode())

        now = is_due or (self._at_end and rounds == env.end_iteration)
        send(self._postprocess(picked) if self._postprocess else picked, snapshot=snapshot, now=now)

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Booster:
        """The model in a checkpoint: `best(results).checkpoint`, or `tune.get_checkpoint()`."""
        with checkpoint.as_directory() as folder:
            return Booster(model_file=f"{folder}/{filename}")
