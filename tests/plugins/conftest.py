import pytest


@pytest.fixture(autouse=True)
def _on_real_ray(ray_cluster):
    pass
