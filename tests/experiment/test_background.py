import threading
import time

import pytest

from tune_policies import best, runtime
from tune_policies.experiment.writer.background import Task, TaskGroup

from support.bare_run import BareRun, assert_whole


@pytest.mark.parametrize("failures", [1, 1000])
def test_a_retry_that_moves_is_waited_for_unless_it_never_gets_further(monkeypatch, failures):
    monkeypatch.setenv("TUNE_POLICIES_WAIT_SECONDS", "0.5")
    tasks, attempts = TaskGroup(), []

    def upload():
        attempts.append(None)
        for _ in range(14):
            time.sleep(0.05)
            task.progress(100)
        if len(attempts) <= failures:
            raise OSError("the last part was refused")

    (task := Task(tasks, "upload", upload)).wake()
    tasks.close()
    assert (task.abandoned, len(attempts) <= 4) == (failures > 1, True)


def test_a_run_closes_where_python_starts_no_more_threads(tmp_path, bucket, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    run = BareRun(tmp_path / "run", bucket.uri)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        run.save("a", 1, {"large": bytes(9_000_000)})
        assert run.close() == []
    for place in (run.root, bucket.uri):
        assert_whole(best(place), tmp_path / "model")


def test_a_thread_that_dies_says_so(said):
    runtime.start("count", lambda: 1 / 0).join()
    assert said() == ["The thread that was to count has died."]
