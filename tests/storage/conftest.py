import pytest

from tune_policies.writer import background


@pytest.fixture(autouse=True)
def _without_rests(monkeypatch):
    """The rests between turns only spare a training run's machine, and these tests have none."""
    monkeypatch.setattr(background, "_REST_FACTOR", 0)
