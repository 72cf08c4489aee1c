import pytest


@pytest.mark.slow
def test_run_config_names_the_ray_that_it_needs(monkeypatch):
    from tune_policies.integrations.ray_train import run_config

    monkeypatch.setattr("tune_policies.ray_compat.checks.VERSION", (2, 43))
    with pytest.raises(RuntimeError, match=r"Ray 2\.61 or later"):
        run_config()
