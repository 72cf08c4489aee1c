"""Ray Train V2 inside Tune.

Train owns its checkpoint folders and may delete one as soon as the next is reported. So while
Train's controller waits in this callback, the trial copies a wanted checkpoint into its own
folder, where it is ranked, kept and mirrored like any other. Train's folders are only read.
"""

import asyncio
import threading
from typing import Any

import ray
from ray import tune

from tune_policies.errors import needs_extra
from tune_policies.plugins.reporting import should_save, without_tensors
from tune_policies.ray_compat import worker
from tune_policies.text import cause

with needs_extra("train", "tune_policies.integrations.ray_train"):
    from ray.train.v2.api.callback import UserCallback

__all__ = ["TuneReportCallback"]


class _Relay:
    """Carries one report from Train's controller to the trial, and the trial's answer back."""

    def __init__(self) -> None:
        self._reports: asyncio.Queue[Any] = asyncio.Queue()
        self._answers: asyncio.Queue[str | None] = asyncio.Queue()

    async def send(self, report: Any) -> str | None:
        await self._reports.put(report)
        return await self._answers.get()

    async def receive(self) -> Any:
        try:
            return await asyncio.wait_for(self._reports.get(), 1)
        except asyncio.TimeoutError:
            return None

    async def answer(self, problem: str | None) -> None:
        await self._answers.put(problem)


class TuneReportCallback(UserCallback):
    """Takes the place of `ray.tune.integration.ray_train.TuneReportCallback`.

    Make it inside the function that Tune runs, and put it in the trainer's `RunConfig`. Results
    carry the metrics of worker 0, and a checkpoint of Tune's own in place of `checkpoint_path`.
    """

    def __init__(self) -> None:
        if not worker.in_function_trainable():
            raise RuntimeError("Make TuneReportCallback inside the function that Tune runs.")
        self._relay: Any = ray.remote(_Relay).options(num_cpus=0).remote()
        arguments = (self._relay, threading.current_thread())
        threading.Thread(target=_serve, args=arguments, daemon=True).start()

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any
    ) -> None:
        problem = ray.get(self._relay.send.remote((without_tensors(metrics[0]), checkpoint)))
        if problem is not None:
            raise RuntimeError(f"The result could not be reported to Tune: {problem}.")


def _serve(relay: Any, trial_thread: threading.Thread) -> None:
    """Report on behalf of the trial's own thread, which is inside `trainer.fit()`."""
    while trial_thread.is_alive():
        if (received := ray.get(relay.receive.remote())) is None:
            continue
        metrics, checkpoint = received
        problem: str | None = "Tune has stopped the trial"  # tune.report then ends this thread.
        try:
            wanted = checkpoint is not None and should_save(metrics)
            source = tune.Checkpoint(checkpoint.path, checkpoint.filesystem) if wanted else None
            tune.report(metrics, checkpoint=source)
            problem = None
        except Exception as error:
            problem = cause(error)
        finally:
            relay.answer.remote(problem)
