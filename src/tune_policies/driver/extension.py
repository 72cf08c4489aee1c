"""The driver's part in an extension, from the start of `fit()`. `api/extending.py` plans it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ray.tune import Callback
from ray.tune.experiment import Trial

from tune_policies.core.records import layout
from tune_policies.core.records.types import Run
from tune_policies.driver.stopping import OwnStopper
from tune_policies.experiment.reader.lookup import Reader
from tune_policies.experiment.reader.status import read_state
from tune_policies.ray_compat import actors, extending, stopping
from tune_policies.ray_compat.controller import Tune, actor_of, callbacks_of
from tune_policies.ray_compat.extending import Extension
from tune_policies.storage.store import Store
from tune_policies.text import log, plural
from tune_policies.worker import resuming


@dataclass(eq=False)
class Request(Callback):
    """Carries an extension to the run's session. After that, `fit()` is an ordinary restore."""

    extension: Extension | None


def refuse_if_running(store: Store, run: Run) -> None:
    if read_state(store, run) == "running":
        raise ValueError(
            f"extend: the experiment in {store.url()} is still running. Wait until it has ended. "
            "If it was killed in the last two minutes, finish it with Tuner.restore first."
        )


class Extending:
    """In a run that was never extended, this does nothing."""

    def __init__(self, tune: Tune) -> None:
        """Reopen the restored run in memory, if `extend` has asked for that."""
        self._tune = tune
        self._silent: set[Trial] = set()  # The chosen trials that have yet to report.
        requests = [c for c in callbacks_of(tune.controller) if isinstance(c, Request)]
        self._request = next((one for one in requests if one.extension is not None), None)
        if self._request is None or (extension := self._request.extension) is None:
            return
        if not tune.settings.resumed:
            raise RuntimeError("extend: Tune could not restore the experiment. Its log says why.")
        if not extending.reopen(tune, extension):
            raise ValueError(
                "extend: every trial had ended by itself, and the search was complete. Pass top= "
                "to train the best trials on, or samples= to draw more."
            )
        for stopper in stopping.members(tune):
            for part in stopper._parts() if isinstance(stopper, OwnStopper) else ():
                if isinstance(part, OwnStopper):
                    part._reopen(extension.trials.keys())

    @contextmanager
    def beginning(self, store: Store, run_id: str) -> Iterator[None]:
        """Put this around the first write of the run's record, which marks the run as running."""
        if self._request is None or (extension := self._request.extension) is None:
            yield
            return
        with store.lock(layout.LOCK):
            run = Reader(store).run_record() or Run(id="")
            refuse_if_running(store, run)
            if run.id != run_id or run.extensions >= extension.number:
                raise ValueError("extend: the experiment has changed since. Call extend again.")
            yield
        extending.take_snapshot(self._tune)  # From here on, a restore carries the extension on.
        self._request.extension = None
        trials, samples = (
            plural(len(extension.trials), "trial"),
            plural(extension.samples, "sample"),
        )
        rest = " The search is also completed." * extension.completes_search
        log.info("Extending the run with %s reopened and %s added.%s", trials, samples, rest)

    def on_trial_start(self, trial: Trial, *, is_function: bool) -> None:
        if is_function and extending.reopened(trial) is not None:
            actors.call(actor_of(trial), resuming.watch)
        if extending.is_chosen(trial):
            self._silent.add(trial)

    def on_trial_result(self, trial: Trial) -> None:
        self._silent.discard(trial)

    def on_trial_complete(self, trial: Trial) -> None:
        if trial in self._silent:
            log.warning(
                "Trial %s ended without a new result, since its function had nothing left to do. "
                "Give extend a config= that lets it train for longer.",
                trial.trial_id,
            )
